"""Which settings may change when a run is continued."""

import re

from runner.common.trees import Tree, differences, is_within, lookup
from runner.common.words import override
from runner.errors import ConfigError

Changes = dict[str, tuple[object, object]]
LABELS = ("run.tags", "run.note", "allow")
"""They describe a run, and are no part of its work."""
_MAY_CHANGE = (
    *("trainer", "optimizer", "optimizers", "scheduler", "hooks", "loggers", "evaluators"),
    *("loader.workers", "loader.eval_batch_size", "run.name", "imports", *LABELS),
)
_BATCHING = ("loader.batch_size", "trainer.accumulate")
_LOCATION = re.compile(r"data\.(.*[._])?(path|root|dir|file|folder|url)|model\.base")
_FIXED = re.compile(
    r"optimizer(s\.[^.]+)?\.(_target_|match|groups(\..*match)?)|trainer.overfit_batches"
)


class Unstored(str):
    """Stands in `Changes` for a value from the environment."""


def changes_between(old: Tree, new: Tree) -> Changes:
    found = differences(old, new)
    derived = ("facts", "data.split")
    return {key: change for key, change in found.items() if not is_within(key, *derived)}


def describe(changes: Changes) -> str:
    def said(value: object) -> str:
        return "null" if value is None else str(value)

    lines = [f"  {key}: {said(old)} -> {said(new)}" for key, (old, new) in changes.items()]
    return "\n".join(lines[:12] + ([f"  and {len(lines) - 12} more"] if len(lines) > 12 else []))


def is_location(key: str) -> bool:
    """Whether it says where the data or an adapter's base is. Their content is checked."""
    return bool(_LOCATION.fullmatch(key))


def warm_start(run: str) -> str:
    """The command that starts a new run from this one's weights."""
    return f"runner train {override('init_from', run)} ..."


def refuse_unfit(
    old: Tree, new: Tree, run: str, streamed: bool = False, also: Changes | None = None
) -> None:
    """Raise for the changes that a checkpoint can't be carried across.

    `also` may have some that the trees don't show, as they come from the environment.
    """
    found = changes_between(old, new)
    unseen = {key: pair for key, pair in (also or {}).items() if isinstance(pair[1], Unstored)}
    # The same rows make up each step, however they are cut into batches.
    same_steps = (
        not (streamed or lookup(new, "loader.drop_last") or unseen.keys() & set(_BATCHING))
        and len({_rows_a_step(tree) for tree in (old, new)}) == 1
    )

    def fits(key: str) -> bool:
        if key in _BATCHING:
            return same_steps
        if _FIXED.fullmatch(key) or (key == "loader.workers" and streamed):
            return False
        return is_within(key, *_MAY_CHANGE) or is_location(key)

    if unfit := {key: change for key, change in (found | unseen).items() if not fits(key)}:
        advice = f"To start a new run from its weights: {warm_start(run)}"
        if unfit.keys() & unseen.keys():
            advice = f"Set the environment as it was when the run began. {advice}"
        if unfit.keys() & set(_BATCHING) and not streamed:
            advice += "\nloader.batch_size may change if batch_size x trainer.accumulate stays."
        raise ConfigError(
            f"These can't change in the middle of a run:\n{describe(unfit)}\n{advice}"
        )


def _rows_a_step(tree: Tree) -> object:
    size, batches = (lookup(tree, key) for key in _BATCHING)
    return size * batches if isinstance(size, int) and isinstance(batches, int) else (size, batches)
