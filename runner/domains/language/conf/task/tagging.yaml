# A tag for each word; cross-entropy, accuracy, and the F1 of spans
defaults:
  - /evaluators@_global_.evaluators: [classification_error, chunk]
_target_: runner.tasks.Tagging
loss:
  _target_: torch.nn.CrossEntropyLoss
  label_smoothing: 0.0
  weight: null
val_loss: null
evaluate_training: false
ema: null
