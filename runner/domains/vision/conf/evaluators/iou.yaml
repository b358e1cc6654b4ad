# Intersection over union: the mean over the classes, or of one class
iou:
  _target_: runner.evaluators.IoU
  positive_label: null
  threshold: 0.5
  class_axis: null
  prefix: ""
  ignore_index: -100
