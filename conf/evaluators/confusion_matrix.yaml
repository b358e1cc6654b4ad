# A table of true against predicted classes, and balanced accuracy
confusion_matrix:
  _target_: runner.evaluators.ConfusionMatrix
  threshold: 0.5
  max_classes: 100
  prefix: ""
  ignore_index: -100
