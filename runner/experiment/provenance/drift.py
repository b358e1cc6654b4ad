"""Changes to a stored run's config that no override made. They are checked as overrides are."""

from typing import NamedTuple

from runner.common.secrets import is_credential
from runner.common.trees import Tree, is_within, lookup
from runner.config import Config
from runner.errors import warn
from runner.experiment.provenance import changes, environment
from runner.experiment.provenance.changes import Changes, Unstored
from runner.experiment.saved import SavedRun
from runner.store.migrations import unrecorded_edits
from runner.store.records import DataRecord

_NO_WORK = ("run.dir", "sweep", "launcher", *changes.LABELS)
_OF_THE_MACHINE = (
    *("trainer.device", "trainer.devices", "trainer.threads"),
    *("loader.workers", "loader.eval_batch_size", "init_from"),
)
"""A requeued job may be given other values for these, and must go on."""


def with_edits(run: SavedRun, overridden: Changes) -> Changes:
    """Add those made to config.yaml by hand. An override may take one back."""
    edits = {key: pair for key, pair in run.edits.items() if not is_within(key, *_NO_WORK)}
    if edits:
        warn(f"{run.folder.config} was edited: {', '.join(edits)}. That counts as an override.")
    both = {key: (edits.get(key, pair)[0], pair[1]) for key, pair in (edits | overridden).items()}
    return {key: (old, new) for key, (old, new) in both.items() if old != new}


def since_checkpoint(run: SavedRun, saved: Tree) -> Changes:
    """The edits that only the checkpoint's config, `saved`, reveals."""
    found = unrecorded_edits(run.record, changes.changes_between(saved, run.config.shown))
    return {key: pair for key, pair in found.items() if not is_within(key, *_NO_WORK)}


def of_environment(run: SavedRun) -> Changes:
    """Without those that only place the work, or give access. The data's content is checked."""
    return {
        key: (lookup(run.config.shown, key), Unstored("another value from the environment"))
        for key in environment.changed_keys(run.config, run.record.get("environment"))
        if not (key in _OF_THE_MACHINE or changes.is_location(key) or is_credential(key))
    }


class DataReading(NamedTuple):
    """The first trial of a sweep that read some data, and what its run recorded of it."""

    number: int
    config: Config
    data: DataRecord

    def agrees_with(self, other: DataRecord) -> bool:
        ours, theirs = self.data["probes"], other["probes"]
        same_rows = all(ours[row] == theirs[row] for row in ours.keys() & theirs.keys())
        return same_rows and self.data["fingerprint"] == other["fingerprint"]
