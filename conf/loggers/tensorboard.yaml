# TensorBoard event files; see them with `tensorboard --logdir runs`
tensorboard:
  _target_: runner.hooks.loggers.TensorBoard
  dir: null # Default: tensorboard/ in the run's folder
