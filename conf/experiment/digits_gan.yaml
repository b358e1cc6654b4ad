# @package _global_
# A small GAN draws handwritten digits; runner report shows them improve
defaults:
  - override /model: gan
  - override /task: adversarial
optimizers:
  generator: { match: "generator.*", _target_: torch.optim.Adam, lr: 1e-3, betas: [0.5, 0.99] }
  discriminator: { match: "discriminator.*", _target_: torch.optim.Adam, lr: 2e-3, betas: [0.5, 0.99] }
task: { ema: 0.99 }
split: { val: 0 }
loader: { batch_size: 64 }
trainer: { epochs: 80 }
monitor: { metric: samples/score, mode: max }
hooks:
  checkpoint: { every: 5 }
  samples: { _target_: runner.hooks.samples.Samples, every: 5, unit: epoch, count: 64 }
