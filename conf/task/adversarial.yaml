# A GAN's two updates, with optimizers named generator and discriminator
defaults:
  - /evaluators@_global_.evaluators: []
_target_: runner.tasks.adversarial.Adversarial
ema: null
