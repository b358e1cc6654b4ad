# Laid over runner's own defaults. `runner config` prints the whole result.
defaults:
  - model: my_net # conf/model/my_net.yaml
  - data: spirals # conf/data/spirals.yaml
  - _self_

optimizer:
  lr: 0.01
trainer:
  epochs: 15
