# Weights & Biases; what is null here is left to its own settings
wandb:
  _target_: runner.integrations.trackers.wandb.WandB
  project: null
  entity: null
  group: null # Default, for a trial: its sweep
  tags: null
  mode: null # online, offline or disabled
