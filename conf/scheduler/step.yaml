# Multiply the learning rate by gamma every step_size epochs
_target_: torch.optim.lr_scheduler.StepLR
unit: epoch
step_size: 10
gamma: 0.1
