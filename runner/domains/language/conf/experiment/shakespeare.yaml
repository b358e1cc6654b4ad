# @package _global_
# A character-level GPT that learns a megabyte of text in seconds on a CPU. Needs data.path.
defaults:
  - override /data: text
  - override /optimizer: muon_fp32
  - override /scheduler: cosine

data:
  context: 64
  stride: 1 # Rows start anywhere, so a longer run doesn't see the same ones again.
split:
  val: 0.1
model:
  width: 64
  depth: 2
  heads: 2
  positions: rotary
  qk_norm: true
  activation: relu2
  zero_init: true
  tie_head: false
task:
  generate: { max_new_tokens: 300, temperature: 0.8 }
loader:
  batch_size: 16
  eval_batch_size: 64
optimizer:
  lr: 7e-3
  weight_decay: 0.1
  momentum: 0.9
  betas: [0.9, 0.95]
scheduler:
  warmup: 0.02
trainer:
  steps: 600
hooks: # An epoch has a row for each character, and would never end.
  evaluate: { every: 1000, unit: step }
  checkpoint: { every: 1000, unit: step }
