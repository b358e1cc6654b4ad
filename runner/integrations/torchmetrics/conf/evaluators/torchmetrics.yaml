# Any torchmetrics metric, by class name; add its arguments with +
torchmetrics:
  _target_: runner.evaluators.TorchMetric
  metric: ???
  name: null
  needs: probabilities
  direction: auto
  values: null
  prefix: ""
