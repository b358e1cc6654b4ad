# Error and accuracy: top-k for class ids, by threshold for multi-label
classification_error:
  _target_: runner.evaluators.ClassificationError
  top_k: 1
  threshold: 0.5
  prefix: ""
  ignore_index: -100
