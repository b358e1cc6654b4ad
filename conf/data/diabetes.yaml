# Disease progression of 442 patients from 10 measurements, bundled with scikit-learn
defaults:
  - /task@_global_.task: regression
_target_: runner.data.bundled.diabetes
split: ${split}
