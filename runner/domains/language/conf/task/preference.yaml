# DPO: a language model learns to prefer each prompt's chosen answer to its rejected one
defaults:
  - /evaluators@_global_.evaluators: [preference]
_target_: runner.tasks.Preference
beta: 0.1 # The higher, the closer the model stays to how it started
dropout: false # true keeps the model's dropout, and an adapter's
ema: null
tokenizer: ${oc.select:model.hf_processor,null}
longest_answer: ${facts.longest_answer}
generate: # Any setting of the model's generate
  max_new_tokens: null # Default: a little more than the longest answer
  do_sample: null # Default: only if temperature, top_k or top_p is set
