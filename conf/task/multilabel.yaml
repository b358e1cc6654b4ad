# Any number of labels a row; binary cross-entropy, precision and recall
defaults:
  - /evaluators@_global_.evaluators: [precision_recall, classification_error]
_target_: runner.tasks.MultiLabel
loss:
  _target_: torch.nn.BCEWithLogitsLoss
val_loss: null
evaluate_training: false
ema: null
