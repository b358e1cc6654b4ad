# @package _global_
# The 256-128-100 MLP of the Fashion-MNIST benchmark.
defaults:
  - override /data: fashion_mnist
  - override /model: mlp
  - override /scheduler: cosine

model:
  hidden: [256, 128, 100]
  dropout: 0.1
split:
  val: 0.1
loader:
  batch_size: 128
task:
  loss:
    label_smoothing: 0.1
optimizer:
  lr: 2e-3
  weight_decay: 0.05
scheduler:
  warmup: 0.05
trainer:
  epochs: 20
monitor:
  metric: val/accuracy
