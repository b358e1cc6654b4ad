# A linear warm-up (in steps, or a fraction below 1), then a cosine down to min_lr
_target_: runner.optim.schedulers.Cosine
total_steps: ${facts.total_steps}
warmup: 0.05
min_lr: 0.0
