# Mean absolute error, root mean squared error and R2
regression:
  _target_: runner.evaluators.Regression
  prefix: ""
