# Strips of handwritten digits, labelled with which digits appear
defaults:
  - /task@_global_.task: multilabel
_target_: runner.domains.vision.strips.digit_sets
split: ${split}
strips: 4000
length: 4
