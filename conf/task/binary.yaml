# @package _global_
# Two classes, from one logit or two; adds AUC, and precision and recall of class 1
defaults:
  - /evaluators: [classification_error, last_column_auc, precision_recall]
task:
  _target_: runner.tasks.Binary
  loss:
    _target_: torch.nn.CrossEntropyLoss
    label_smoothing: 0.0
    weight: null
  val_loss: null
  evaluate_training: false
  ema: null
evaluators:
  precision_recall:
    positive_label: 1
