# Each trial is a Slurm job, which saves and requeues when preempted. Needs runner-ml[slurm]
_target_: runner.sweep.launchers.Slurm
partition: null
account: null
minutes: 60 # A job's time limit.
cpus: null # For each trial. Default: from trainer.devices, trainer.threads and loader.workers
gpus: null # For each trial. Default: trainer.devices with trainer.device=cuda, or else none
memory_gb: null
requeues: 20 # How often a trial may reach the time limit and go on.
warning_seconds: 90 # How long before the limit it saves.
setup: [] # Shell lines to run first, such as `module load cuda`.
sbatch: {} # Any other flags of sbatch, such as {qos: high}.
cluster: slurm # `local` tries all this out without Slurm.
