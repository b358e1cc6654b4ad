# A linear warm-up, a constant rate, then a linear decay (each in steps, or a fraction below 1)
_target_: runner.optim.schedulers.WarmupStableDecay
total_steps: ${facts.total_steps}
warmup: 50 # In steps, so that runs with different budgets begin alike.
decay: 0.2
min_lr: 0.0
