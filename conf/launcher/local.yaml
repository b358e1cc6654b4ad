# Trials run on this machine, each in its own process
_target_: runner.sweep.launchers.Local
fork: true # Start trials as copies of a warm process, where that is safe.
share_data: true # Prepare the data once for all trials.
