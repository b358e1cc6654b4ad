# 569 tumours with 30 measurements each, malignant or benign, bundled with scikit-learn
defaults:
  - /task@_global_.task: binary
_target_: runner.data.bundled.breast_cancer
split: ${split}
