# RMSprop
_target_: torch.optim.RMSprop
lr: 1e-3
alpha: 0.99
momentum: 0.0
weight_decay: 0.0
