# @package _global_
# No data set: every batch is None, and the budget is in steps. For a task of your own.
defaults:
  - /task: custom
data:
  _target_: runner.data.none.no_data
trainer:
  steps: 1000
hooks:
  evaluate: { every: 100, unit: step }
  checkpoint: { every: 500, unit: step }
