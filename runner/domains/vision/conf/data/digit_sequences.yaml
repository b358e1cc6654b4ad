# Strips of handwritten digits of varying length, labelled with the digits in order
defaults:
  - /task@_global_.task: ctc
  - override /model: crnn
_target_: runner.domains.vision.strips.digit_sequences
split: ${split}
strips: 3000
shortest: 2
longest: 6
