# Stochastic gradient descent; set momentum=0.9 for the usual momentum
_target_: torch.optim.SGD
lr: 0.1
momentum: 0.0
nesterov: false
weight_decay: 0.0
