# Precision, recall and F1: macro and micro, or of one class
precision_recall:
  _target_: runner.evaluators.PrecisionRecall
  positive_label: null
  threshold: 0.5
  convention: sklearn
  prefix: ""
  ignore_index: -100
