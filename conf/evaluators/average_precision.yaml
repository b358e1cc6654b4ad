# Average precision, of the positive class or the mean over classes or labels
average_precision:
  _target_: runner.evaluators.AveragePrecision
  bins: null
  prefix: ""
  ignore_index: -100
