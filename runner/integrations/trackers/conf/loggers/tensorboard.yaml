# TensorBoard event files; see them with `tensorboard --logdir runs`
tensorboard:
  _target_: runner.integrations.trackers.tensorboard.TensorBoard
  dir: null # Default: tensorboard/ in the run's folder
