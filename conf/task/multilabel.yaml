# Any number of labels a row; binary cross-entropy, precision and recall
defaults:
  - /evaluators@_global_.evaluators: [classification_error, precision_recall]
_target_: runner.tasks.MultiLabel
loss:
  _target_: torch.nn.BCEWithLogitsLoss
val_loss: null
evaluate_training: false
ema: null
