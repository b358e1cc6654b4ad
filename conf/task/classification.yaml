# One class a row; cross-entropy and accuracy
defaults:
  - /evaluators@_global_.evaluators: [classification_error]
_target_: runner.tasks.Classification
loss:
  _target_: torch.nn.CrossEntropyLoss
  label_smoothing: 0.0
  weight: null
val_loss: null
evaluate_training: false
ema: null
