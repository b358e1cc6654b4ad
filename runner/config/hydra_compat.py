"""Keys under `hydra`, which work here or name their equivalent, and Hydra's own resolvers.

`${now:...}` and `${hydra:...}` are filled in once, so that a resume sees the same values.
"""

import os
import re
from collections.abc import Mapping
from datetime import datetime
from functools import partial

from hydra.core.override_parser.types import Quote, QuotedString

from runner.common.trees import KeyPath, Tree, assign, dotted, escaped, is_within, leaves
from runner.config.validate import SettingError
from runner.errors import ConfigError, did_you_mean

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
    "hydra.sweep.subdir": ("${hydra.job.num}",),
}
_LOGGING = ("hydra.job_logging", "hydra.hydra_logging")
"""These have no effect, as all that a run prints is kept in train.log."""
_ADVICE = {
    "hydra.job.chdir": "The working folder never changes, so files with relative names are not "
    "written to run.dir. To accept that, add hydra.job.chdir=false.",
    "hydra.job.env_set": "Set the variables in the shell; ${oc.env:NAME} reads them.",
    "hydra.mode": "For a sweep, use `runner sweep` or `runner train -m`.",
    "hydra.verbose": "Use --debug.",
    "hydra.output_subdir": "The config is saved as config.yaml in the run's folder.",
    "hydra.sweep.subdir": "Trials are numbered folders in sweep.dir.",
    "hydra.sweeper.direction": "Use monitor.metric and monitor.mode.",
    "hydra.sweeper": "Use sweep.sampler=grid|auto|random|tpe and sweep.trials.",
    "hydra.launcher": "Use launcher=local|ray|slurm, and the keys under `launcher`.",
    "hydra.callbacks": "Use `hooks`.",
}
_LAUNCHERS = {"submitit": "slurm", "ray": "ray"}
OUTPUT_DIR = "${hydra:runtime.output_dir}"
"""This expression stays unresolved in the config: a run's folder is made later, and may move."""
_HYDRA = re.compile(r"(?<!\\)\$\{\s*hydra:\s*([^}]*?)\s*\}")
_PLAIN_PATH = re.compile(r"[\w/.-]*", re.ASCII)
_NOW = re.compile(r"(?<!\\)\$\{now:([^}]*)\}")


def is_hydra_key(key: str) -> bool:
    return is_within(key.replace("/", "."), "hydra")


def equivalent(key: str, value: object) -> str | None:
    """runner's key for a Hydra key, or None if the setting is a no-op. Raises for any other."""
    for old, new in _RENAMED.items():
        if is_within(key, old):
            return new + key.removeprefix(old)
    plain = key.replace("/", ".")
    if str(value).lower() in _NO_OPS.get(key, ()) or is_within(plain, *_LOGGING):
        return None
    if key == "hydra/launcher":
        name = next((ours for theirs, ours in _LAUNCHERS.items() if theirs in str(value)), "local")
        advice = f"Use launcher={name}, and sweep.jobs for how many trials run at once."
    else:
        advice = next(
            (text for prefix, text in _ADVICE.items() if is_within(plain, prefix)),
            "Folders are set with run.dir and sweep.dir; `runner config` shows every key.",
        )
    raise ConfigError(f"{key} has no effect in runner. {advice}")


def fill(tree: Tree, choices: Mapping[str, object], now: datetime) -> dict[KeyPath, str]:
    """Resolve `${hydra:...}` and `${now:...}` in place. Returns the values that had `now`."""
    timed = {}
    for path, text in list(leaves(tree, in_lists=True)):
        if not (isinstance(text, str) and "${" in text):
            continue
        if whole := _HYDRA.fullmatch(text):
            assign(tree, path, _value(path, choices, whole))
            continue
        text = _HYDRA.sub(partial(_text, path, choices), text)
        assign(tree, path, with_time(text, now))
        if _NOW.search(text):
            timed[path] = text
    return timed


def with_time(text: str, now: datetime) -> str:
    return _NOW.sub(lambda match: now.strftime(match[1]), text)


def _text(path: KeyPath, choices: Mapping[str, object], match: re.Match[str]) -> str:
    value, before = str(_value(path, choices, match)), match.string[: match.start()]
    is_argument = before.count("${") > before.count("}")
    if match[1] == "runtime.cwd" and is_argument and not _PLAIN_PATH.fullmatch(value):
        # In an argument, as in ${oc.env:DATA,${hydra:runtime.cwd}/data}, the path needs quotes.
        return "${oc.select:_," + QuotedString(value, Quote.single).with_quotes() + "}"
    return value


def _value(path: KeyPath, choices: Mapping[str, object], match: re.Match[str]) -> object:
    known: Tree = {"runtime.cwd": escaped(os.path.realpath(".")), "job.name": "train"}
    known |= {"runtime.output_dir": OUTPUT_DIR, "run.dir": OUTPUT_DIR}
    known |= {f"runtime.choices.{group}": option for group, option in choices.items()}
    known["runtime.choices"] = dict(choices)
    if match[1] in known:
        return known[match[1]]
    problem = "which isn't available here. Refer to a config key, such as ${run.dir}. A hook finds "
    problem += "the run's folder as trainer.run.folder."
    if (group := match[1].removeprefix("runtime.choices.")) != match[1]:
        problem = f"but no defaults list has that group. {did_you_mean(group, choices)}"
    raise SettingError(dotted(path), f"{dotted(path)} has {match[0]}, {problem}")
