# @package _global_
# Which digits appear in a strip of handwritten ones
defaults:
  - override /data: digit_sets
  - override /model: spotter
  - override /scheduler: cosine
optimizer: { lr: 5e-3 }
trainer: { epochs: 8 }
monitor: { metric: val/micro_f1 }
