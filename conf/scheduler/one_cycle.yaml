# Up to optimizer.lr and down again, with momentum moving the other way
_target_: runner.optim.schedulers.OneCycle
total_steps: ${facts.total_steps}
warmup: 0.3
div_factor: 25.0
final_div_factor: 10000.0
cycle_momentum: true
