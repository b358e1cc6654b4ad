"""Telling whether trials that name the same data have read the same."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from runner.common import findings
from runner.config import Config
from runner.config.imports import make_importable
from runner.errors import StoreError
from runner.store.records import DataRecord
from runner.store.run_folder import RunFolder
from runner.store.sweep_records import TrialRecord
from runner.sweep.plan import Plan

_MOST_REBUILT = 8


class Witness(NamedTuple):
    """The first trial that read some data, and what its run recorded of it."""

    number: int
    config: Config
    data: DataRecord


class Witnesses:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._first: dict[str, Witness] = {}
        self._weights: dict[str, tuple[int, str]] = {}
        """For each value of `init_from`, the first trial and the digest of what it read."""
        self._contradicted_by: dict[int, int | None] = {}

    def latest(self) -> list[Witness]:
        return list(self._first.values())[-_MOST_REBUILT:]

    def hear(self, trials: Iterable[TrialRecord]) -> None:
        """Note what these have read, as far as they have. Give the earliest first."""
        for trial in (trial for trial in trials if trial["number"] not in self._contradicted_by):
            with suppress(StoreError, KeyError, TypeError, AttributeError):
                number, record = trial["number"], RunFolder(trial["dir"]).read_record()
                data = record["data"]
                config = self._plan.compose(self._plan.parse(trial["overrides"]))
                first = self._first.get(source := _source(config)) or Witness(
                    number, config.changed({}), data
                )
                other = None if _agree(first.data, data) else first.number
                self._first[source] = first
                if weights := record.get("initial_weights"):
                    named = str(config.settings.init_from)
                    earlier, digest = self._weights.setdefault(named, (number, weights["digest"]))
                    other = other if digest == weights["digest"] else earlier
                self._contradicted_by[number] = other

    def contradicted_by(self, trial: TrialRecord) -> int | None:
        """The trial, if any, that read other data or initial weights under the same config."""
        return self._contradicted_by.get(trial["number"])


def _source(config: Config) -> str:
    """All of the config that a fingerprint may depend on."""
    shown, values = config.shown, config.values
    named = (values if not config.in_folder else shown)["data"]
    loader, trainer = config.settings.loader, config.settings.trainer
    return repr(
        [named, values["split"], shown["task"], loader.inputs, trainer.threads, trainer.devices]
    )


def _agree(one: DataRecord, other: DataRecord) -> bool:
    rows = one["probes"].keys() & other["probes"].keys()
    same_rows = all(one["probes"][row] == other["probes"][row] for row in rows)
    return same_rows and one["fingerprint"] == other["fingerprint"]


def first_outdated(witnesses: Sequence[Witness], built: Sequence[object], _: object) -> int | None:
    """Read each one's data again, unless it is `built`. It is for a child process to call."""
    import torch

    from runner.common.processes.signals import release_signals
    from runner.distributed.ranks import Ranks
    from runner.experiment.assembly.data import make_loaders, read_data
    from runner.experiment.assembly.facts import with_open_facts, with_task_fact
    from runner.experiment.provenance import fingerprint

    release_signals()
    make_importable()
    for (number, config, recorded), data in zip(witnesses, built, strict=True):
        if "processes" in recorded:  # It shards itself, so one process reads other data.
            continue
        with with_task_fact(config).in_scratch_folder() as scratch, findings.recording():
            if (threads := scratch.settings.trainer.threads) != "auto":
                torch.set_num_threads(threads)
            splits, _ = read_data(scratch, built=data)
            sized = with_open_facts(scratch, splits)
            loader = make_loaders(splits, sized, torch.device("cpu"), Ranks())["train"]
            same = fingerprint.fingerprint(splits) == recorded["fingerprint"]
            if not (same and fingerprint.probes_agree(recorded["probes"], splits, loader, 0, 0)):
                return number
    return None
