# Multiply the learning rate by factor when monitor.metric stalls for patience evaluations
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.1
patience: 3
threshold: 1e-4
cooldown: 0
min_lr: 0.0
