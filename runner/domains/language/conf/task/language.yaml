# The next token at every position; cross-entropy and perplexity
defaults:
  - /evaluators@_global_.evaluators: [perplexity]
_target_: runner.tasks.Language
loss:
  _target_: torch.nn.CrossEntropyLoss
  label_smoothing: 0.0
  weight: null
val_loss: null
evaluate_training: false
ema: null
generate: null # Options such as max_new_tokens, with which `runner predict` continues prompts.
