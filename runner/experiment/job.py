"""The work that one `train` or `resume` command has to do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runner.experiment.provenance.changes import Changes
from runner.experiment.provenance.code import Sources
from runner.experiment.saved import SavedRun
from runner.store.records import RunRecord

if TYPE_CHECKING:
    from runner.engine.hook import Hook


@dataclass(frozen=True)
class Origin:
    """The run that a rerun repeats."""

    record: RunRecord
    shown: str
    changed: list[str]
    """The keys that the rerun's overrides change."""
    warnings: list[str]
    """The reasons for which the bits may differ, as far as they are known before building."""
    code: Sources


@dataclass(frozen=True)
class Job:
    """A run that has steps left to take, and whose folder this process has locked."""

    run: SavedRun
    is_new: bool
    changed: Changes = field(default_factory=dict)
    """What differs from the config that ran: by an override, an edit or the environment."""
    was_done: bool = False
    """Whether the run had ended, and goes on only because of those changes."""
    hooks: Mapping[str, Hook] = field(default_factory=dict)
    """Hooks from the caller, besides those in the config."""
    is_dry: bool = False
    """Whether to stop after one step, in a folder that is thrown away."""
    data: object = None
    """What the `data` section builds, if a sweep has built it once for all its trials."""
    origin: Origin | None = None
