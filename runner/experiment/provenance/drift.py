"""What has changed since a run began, though no override asked for it. Nothing here imports torch.

That covers its config.yaml, the environment and the code. `same_data` checks the data itself.
"""

from __future__ import annotations

from typing import NamedTuple

from runner.common.secrets import is_credential
from runner.common.status import Status
from runner.common.trees import Tree, is_within, lookup
from runner.config import Config
from runner.errors import warn
from runner.experiment.provenance import changes, environment, versions
from runner.experiment.provenance.changes import (
    MACHINE_KEYS,
    NO_WORK,
    REPORTING_KEYS,
    Changes,
    Unstored,
)
from runner.experiment.saved import SavedRun
from runner.store.migrations import unrecorded_edits
from runner.store.records import DataRecord


def with_edits(run: SavedRun, overridden: Changes) -> Changes:
    """Add the edits made to config.yaml by hand. An override may take one back."""
    edits = changes.without(run.edits, *NO_WORK)
    if edits:
        warn(f"{run.folder.config} was edited: {', '.join(edits)}. That counts as an override.")
    both = {key: (edits.get(key, pair)[0], pair[1]) for key, pair in (edits | overridden).items()}
    return {key: (old, new) for key, (old, new) in both.items() if old != new}


def since_checkpoint(run: SavedRun, saved: Tree) -> Changes:
    """The edits that only the checkpoint's config, `saved`, reveals."""
    found = unrecorded_edits(run.record, changes.changes_between(saved, run.config.shown))
    return changes.without(found, *NO_WORK)


def of_environment(run: SavedRun) -> Changes:
    """The values that the environment has changed, but for machines, locations and credentials."""
    keys = environment.changed_keys(run.config, run.record.get("environment"))
    free = (*MACHINE_KEYS, "loader.eval_batch_size", "init_from")
    return {
        key: (lookup(run.config.shown, key), Unstored("another value from the environment"))
        for key in keys
        if not (key in free or changes.is_location(key) or is_credential(key))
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


def rerun_warnings(old: SavedRun, config: Config, changed: Changes) -> list[str]:
    """Why a rerun may not give the same bits, as far as is known before it is built."""
    found = _history_warnings(old)
    if edits := changes.without(old.edits, *REPORTING_KEYS):
        found.append(f"{old.folder.config} was edited after training: {', '.join(edits)}.")
    keys = environment.changed_keys(config, old.record.get("environment"))
    if keys := [key for key in keys if key not in changed and not is_credential(key)]:
        found.append(f"The environment gives other values than in training: {', '.join(keys)}.")
    if not old.distrust and (change := versions.describe_change(old)):  # Such as a running script.
        found.append(change)
    return found


def _history_warnings(old: SavedRun) -> list[str]:
    """What happened to the run on its way, which a run from the start doesn't repeat."""
    found, shown = [], old.folder.shown
    for resume in (each for each in old.record["resumes"] if each["step"]):
        keys = sorted(key for key in resume["changed"] if not is_within(key, *REPORTING_KEYS))
        keys += [key for key in ("device", "threads", "processes") if key in resume]
        if keys:
            found.append(
                f"{shown} was resumed at step {resume['step']:,} with changes to "
                f"{', '.join(keys)}. The rerun has its last settings from the start."
            )
    if len(ran := versions.of_run(old)) > 1 and ran[-1]["step"]:
        found.append(
            f"{shown} was trained by {len(ran)} versions of the code. The rerun has the "
            f"last, in {ran[-1]['folder']}, from the start."
        )
    if (result := old.result()) and (result.status == Status.PRUNED or not result.status.is_done):
        found.append(f"{shown} did not use its budget ({result.status}), but the rerun will.")
    return found
