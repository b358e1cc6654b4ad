# ROC AUC of the last column: exact, or in bins to bound memory
last_column_auc:
  _target_: runner.evaluators.LastColumnAUC
  bins: null
  prefix: ""
  ignore_index: -100
