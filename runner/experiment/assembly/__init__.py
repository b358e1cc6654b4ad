"""From a config to a run's objects. Start with `training.build_training`."""
