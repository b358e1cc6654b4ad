"""Keys under `hydra`, which either work here or name their equivalent."""

from runner.common.trees import is_within
from runner.errors import ConfigError

SEARCHPATH = "hydra.searchpath"
_RENAMED = {
    SEARCHPATH: SEARCHPATH,
    "hydra.run.dir": "run.dir",
    "hydra.job.name": "run.name",
    "hydra.sweep.dir": "sweep.dir",
    "hydra.sweeper.params": "sweep.params",
    "hydra.sweeper.n_trials": "sweep.trials",
    "hydra.sweeper.n_jobs": "sweep.jobs",
    "hydra.launcher.n_jobs": "sweep.jobs",
}
# These values ask for what runner does anyway.
_NO_OPS = {
    "hydra.job.chdir": ("false",),
    "hydra.output_subdir": ("none",),
    "hydra.verbose": ("false",),
    "hydra.mode": ("run",),
    "hydra/launcher": ("basic",),
    "hydra/sweeper": ("basic",),
    "hydra/job_logging": ("default", "disabled", "none", "colorlog"),
    "hydra/hydra_logging": ("default", "disabled", "none", "colorlog"),
}
_ADVICE = {
    "hydra.job.chdir": "The working folder never changes. Set the run's folder with run.dir.",
    "hydra.job.env_set": "Set the variables in the shell; ${oc.env:NAME} reads them.",
    "hydra.mode": "For a sweep, use `runner sweep` or `runner train -m`.",
    "hydra.verbose": "Use --debug.",
    "hydra.output_subdir": "The config is saved as config.yaml in the run's folder.",
    "hydra.sweep.subdir": "Trials are numbered folders in sweep.dir.",
    "hydra.sweeper.direction": "Use monitor.metric and monitor.mode.",
    "hydra.sweeper": "Use sweep.sampler=grid|random|tpe and sweep.trials.",
    "hydra.launcher": "Use launcher=local|ray|slurm, and the keys under `launcher`.",
    "hydra.callbacks": "Use `hooks`.",
    "hydra.job_logging": "What is printed is kept in train.log. For trackers, use `loggers`.",
    "hydra.hydra_logging": "What is printed is kept in train.log.",
}
_LAUNCHERS = {"submitit": "slurm", "ray": "ray"}


def is_hydra_key(key: str) -> bool:
    return is_within(key.replace("/", "."), "hydra")


def equivalent(key: str, value: object) -> str | None:
    """The key that does the same here, or None if there is nothing to do."""
    for old, new in _RENAMED.items():
        if is_within(key, old):
            return new + key.removeprefix(old)
    if str(value).lower() in _NO_OPS.get(key, ()):
        return None
    if key == "hydra/launcher":
        name = next((ours for theirs, ours in _LAUNCHERS.items() if theirs in str(value)), "local")
        advice = f"Use launcher={name}, and sweep.jobs for how many trials run at once."
    else:
        plain = key.replace("/", ".")
        advice = next(
            (text for prefix, text in _ADVICE.items() if is_within(plain, prefix)),
            "Folders are set with run.dir and sweep.dir; `runner config` shows every key.",
        )
    raise ConfigError(f"{key} has no effect in runner. {advice}")
