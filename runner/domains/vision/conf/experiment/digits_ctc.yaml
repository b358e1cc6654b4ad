# @package _global_
# A CRNN reads strips of handwritten digits of varying length, with CTC loss
defaults:
  - override /data: digit_sequences
  - override /model: crnn
  - override /scheduler: cosine
optimizer: { lr: 5e-3 }
trainer: { epochs: 6, clip_norm: 5.0 }
monitor: { metric: val/token_error_rate }
