# Precision, recall and F1 of tagged spans, such as named entities
chunk:
  _target_: runner.evaluators.Chunk
  labels: null  # The tag of each id; by default, the data's classes
  prefix: ""
  ignore_index: -100
