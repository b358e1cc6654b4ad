# Trials run on a Ray cluster, or on one that is started here. Needs runner-ml[ray]
_target_: runner.sweep.launchers.Ray
address: null # HOST:PORT, auto or local. Default: RAY_ADDRESS, or else local
cpus: null # For each trial. Default: from trainer.devices, trainer.threads and loader.workers
gpus: null # For each trial; may be a fraction. Default: trainer.devices, if the cluster has GPUs
resources: {} # Ray's custom resources, for each trial.
ship: [] # Files and folders to send besides the Python files.
runtime_env: {} # More of Ray's runtime environment, such as pip.
