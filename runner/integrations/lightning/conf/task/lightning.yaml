# @package _global_
# The model is a LightningModule, whose own steps and optimizers are used
defaults:
  - /evaluators: []
  - override /optimizer: none
task:
  _target_: runner.integrations.lightning.LightningTask
  loss_name: null # The logged value that is val/loss, if its name doesn't tell.
  ignore: [] # Hooks of the module that runner doesn't call, and that may be left out.
  min_epochs: null # A callback's or the module's stop waits for both of these.
  min_steps: null
hooks:
  worst: null
