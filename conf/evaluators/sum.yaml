# Weighted sum and mean of each row's output, or of its label
sum:
  _target_: runner.evaluators.Sum
  of: output
  prefix: ""
