# A language model that continues a prompt, a chat or plain text
defaults:
  - /evaluators@_global_.evaluators: [perplexity, text_match]
_target_: runner.tasks.CausalLM
loss:
  _target_: torch.nn.CrossEntropyLoss
  label_smoothing: 0.0
val_loss: null
ema: null
tokenizer: ${oc.select:model.hf_processor,null}
longest_answer: ${facts.longest_answer}
generate: # Any setting of the model's generate
  max_new_tokens: null # Default: a little more than the longest answer, or else 128
  do_sample: null # Default: only if temperature, top_k or top_p is set
