# @package _global_
# Fashion-MNIST in five minutes on two cores that multiply bfloat16, after cifar10-airbench.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn
  - override /optimizer: muon
  - override /scheduler: wsd

data:
  crop: 1
  augment: [flip, erase]
model:
  channels: [32, 64, 128]
  convolutions: [1, 2, 2]
  batch_norm: true
  mirror: true
split:
  val: 0
loader:
  batch_size: 128
  eval_batch_size: 250
  drop_last: true
task:
  loss:
    label_smoothing: 0.1
optimizer:
  lr: 3e-3
  weight_decay: 0
  momentum: 0.9
  convolutions: true
  groups:
    ends: { match: [features.0, head.1.weight], weight_decay: 0.1 }
    hidden: { match: [features.4, features.7, features.11, features.14], lr: 0.01, weight_decay: 0.1 }
scheduler:
  warmup: 0.05
  decay: 0.95
trainer:
  epochs: 16
  precision: bf16
  channels_last: true
