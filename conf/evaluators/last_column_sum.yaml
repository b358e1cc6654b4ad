# Weighted sum and mean of the output's last column
last_column_sum:
  _target_: runner.evaluators.LastColumnSum
  prefix: ""
