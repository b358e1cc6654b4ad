# @package _global_
# A five-convolution network for Fashion-MNIST, sized to train in minutes on two CPU cores.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn
  - override /scheduler: cosine

data:
  flip: true
model:
  channels: [32, 32, 64]
  convolutions: [1, 2, 2]  # one only at 28x28, where a convolution costs the most
  batch_norm: true
  hidden: [128]
  dropout: 0.1
split:
  val: 0.1
loader:
  batch_size: 64
task:
  loss:
    label_smoothing: 0.1
optimizer:
  lr: 3e-3
  weight_decay: 0.1
scheduler:
  warmup: 0.15
trainer:
  epochs: 12
monitor:
  metric: val/accuracy
