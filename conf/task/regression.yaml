# Numbers to predict; squared error, with MAE, RMSE and R2 in the target's units
defaults:
  - /evaluators@_global_.evaluators: [regression]
_target_: runner.tasks.Regression
loss:
  _target_: torch.nn.MSELoss
val_loss: null
evaluate_training: false
ema: null
mean: ${facts.target_mean}
std: ${facts.target_std}
