"""Which settings affect a result, and which may change in a resume, a rerun or a sweep."""

import re

from runner.common.secrets import is_credential
from runner.common.trees import Tree, differences, is_within, lookup
from runner.common.words import override
from runner.config.settings import Settings
from runner.errors import ConfigError

Changes = dict[str, tuple[object, object]]
LABELS = ("run.tags", "run.note", "allow")
"""These keys describe a run, and don't affect what it computes."""
LAUNCH_KEYS = ("run.dir", "sweep", "launcher")
"""These keys say where and how a run was launched, not what it computes."""
NO_WORK = (*LAUNCH_KEYS, *LABELS)
REPORTING_KEYS = ("run", "loggers")
MACHINE_KEYS = (
    *("trainer.device", "trainer.devices", "trainer.threads", "trainer.micro_batch"),
    "loader.workers",
)
"""A requeued job or a later trial may be given other values for these keys, and must go on."""
_MAY_CHANGE = (
    *("trainer", "optimizer", "optimizers", "scheduler", "hooks", "loggers", "evaluators"),
    *("loader.workers", "loader.eval_batch_size", "run.name", "imports", *LABELS),
)
_BATCHING = ("loader.batch_size", "trainer.accumulate")
_DATA_LOCATION = re.compile(r"data\.(.*[._])?(path|root|dir|file|folder|url)s?(\W\d+\W?)?")
_COUNT = re.compile(r".*[._](max|min|num|n)_\w+s")
"""Keys such as data.max_files, which match `_DATA_LOCATION` but hold a count."""
_FIXED = re.compile(
    r"optimizer(s\.[^.]+)?\.(_target_|match|groups(\..*match)?)"
    r"|trainer.(overfit_batches|limit_train_batches|batch_per_process)"
)


class Unstored(str):
    """Stands in `Changes` for a value from the environment."""


def changes_between(old: Tree, new: Tree) -> Changes:
    """The (old, new) values of the keys that differ, except derived ones such as facts."""
    return without(differences(old, new), "facts", "data.split")


def describe(changes: Changes) -> str:
    def shown(value: object) -> str:
        return "null" if value is None else str(value)

    lines = [f"  {key}: {shown(old)} -> {shown(new)}" for key, (old, new) in changes.items()]
    return "\n".join(lines[:12] + ([f"  and {len(lines) - 12} more"] if len(lines) > 12 else []))


def is_data_location(key: str) -> bool:
    return bool(_DATA_LOCATION.fullmatch(key)) and not _COUNT.fullmatch(key)


def is_location(key: str) -> bool:
    """Whether the key says where the data or an adapter's base is. Their content is checked."""
    return is_data_location(key) or key == "model.base"


def affects_result(key: str) -> bool:
    """Whether changing this key makes trials incomparable. Data is compared by content instead."""
    neutral = (*LAUNCH_KEYS, *REPORTING_KEYS, *MACHINE_KEYS, "hooks.log", "hooks.checkpoint")
    is_setting = key.partition(".")[0] in Settings.model_fields
    is_access = is_data_location(key) or is_credential(key)
    return is_setting and not (is_within(key, *neutral) or is_access)


def without(changes: Changes, *keys: str) -> Changes:
    """The changes outside these keys and sections."""
    return {key: change for key, change in changes.items() if not is_within(key, *keys)}


def warm_start_command(run: str) -> str:
    """The command that starts a new run from this one's weights."""
    return f"runner train {override('init_from', run)} ..."


def refuse_unfit(old: Tree, new: Tree, run: str, also: Changes, streamed: bool = False) -> None:
    """Raise for the changes that a checkpoint can't be carried across.

    `also` may have changes that the trees don't show, as they come from the environment.
    """
    found = changes_between(old, new)
    unseen = {key: pair for key, pair in also.items() if isinstance(pair[1], Unstored)}
    # The same rows make up each step, however they are cut into batches.
    is_fixed = streamed or lookup(new, "loader.drop_last") or unseen.keys() & set(_BATCHING)
    same_steps = not is_fixed and _rows_per_step(old) == _rows_per_step(new)

    def fits(key: str) -> bool:
        if key in _BATCHING:
            return same_steps
        if _FIXED.fullmatch(key) or (key == "loader.workers" and streamed):
            return False
        return is_within(key, *_MAY_CHANGE) or is_location(key)

    if unfit := {key: change for key, change in (found | unseen).items() if not fits(key)}:
        advice = f"To start a new run from its weights: {warm_start_command(run)}"
        if unfit.keys() & unseen.keys():
            advice = f"Set the environment as it was when the run began. {advice}"
        if unfit.keys() & set(_BATCHING) and not streamed:
            advice += "\nloader.batch_size may change if batch_size x trainer.accumulate stays."
        raise ConfigError(
            f"These can't change in the middle of a run:\n{describe(unfit)}\n{advice}"
        )


def _rows_per_step(tree: Tree) -> object:
    size, batches = (lookup(tree, key) for key in _BATCHING)
    return size * batches if isinstance(size, int) and isinstance(batches, int) else (size, batches)
