"""Whether data and initial weights, read again, are what a run was trained on.

A resume, a rerun, a repeated command, `eval` and a sweep all ask here.
"""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from runner.common import findings
from runner.common.processes.signals import release_signals
from runner.common.trees import is_within
from runner.config import Config
from runner.config.imports import make_importable
from runner.data.splits import Splits
from runner.distributed.ranks import Ranks
from runner.errors import RunnerWarning
from runner.experiment.assembly.data import BuiltData, RunData, build_data, make_loaders, read_data
from runner.experiment.assembly.facts import with_open_facts, with_task_fact
from runner.experiment.assembly.training import check_arguments
from runner.experiment.model_files import from_run_folder
from runner.experiment.provenance import changes, environment
from runner.experiment.provenance.fingerprint import fingerprint, probes_agree, weights_digest
from runner.experiment.provenance.record import DataReading
from runner.experiment.saved import Origin, SavedRun
from runner.loading import Loader
from runner.store.records import DataRecord, RunRecord


def reproducibility_warnings(origin: Origin, new: RunRecord, data: RunData) -> list[str]:
    """How a rerun's data, initial weights and setup differ from `origin`'s, overrides aside."""
    old, found = origin.record, []
    asked = [key for key in origin.changed if not changes.is_location(key)]
    if not any(is_within(key, "data", "split", "task", "loader.inputs") for key in asked):
        if "data" in old and not matches_record(old["data"], data.splits, data.loaders["train"]):
            found.append(f"The data has changed since {origin.shown} was trained.")
        elif old.get("split_digest") not in (None, new.get("split_digest")):
            found.append("The data is split into other rows than before.")
    before, now = old.get("initial_weights"), new.get("initial_weights")
    if before and now and before["digest"] != now["digest"] and "init_from" not in asked:
        found.append(f"The weights of init_from, in {now['file']}, have changed.")
    pairs = {key: (old.get(key), new.get(key)) for key in ("device", "processes")}
    pairs = {} if any(key.startswith("trainer.device") for key in asked) else pairs
    pairs |= {key: (old.get("versions", {}).get(key), now) for key, now in new["versions"].items()}
    if other := [f"{key} is {b}, not {a}" for key, (a, b) in pairs.items() if a not in (None, b)]:
        found.append(f"The setup differs: {'; '.join(other)}.")
    return found


def matches_record(
    recorded: DataRecord, splits: Splits, loader: Loader, epoch: int = 0, batches_done: int = 0
) -> bool:
    """Whether the data is what a run recorded. Only rows that are still to come are probed."""
    is_same = fingerprint(splits) == recorded["fingerprint"]
    return is_same and probes_agree(recorded["probes"], splits, loader, epoch, batches_done)


def read_again(
    run: SavedRun, config: Config, build: Callable[[Config], BuiltData] = build_data
) -> Splits:
    check_arguments(config, ("data",))
    # Training has already judged this data.
    with warnings.catch_warnings(action="ignore", category=RunnerWarning), findings.recording():
        return read_data(config, run.split_rows(), build(config))[0]


def is_same_data(run: SavedRun, config: Config, splits: Splits) -> bool:
    recorded = run.record["data"]
    if fingerprint(splits) != recorded["fingerprint"]:
        return False
    if not recorded["probes"]:
        return True
    config = config.changed({"loader.drop_last": False, "trainer.overfit_batches": None})
    loader = make_loaders(Splits(splits.train), config, torch.device("cpu"), Ranks())["train"]
    return probes_agree(recorded["probes"], splits, loader)


def changed_input(run: SavedRun) -> str | None:
    """The input that has changed since training, as the start of a sentence. None if none has."""
    if "init_from" in environment.changed_keys(run.config, run.record.get("environment")):
        return "The environment's value of init_from has"
    initial = run.record.get("initial_weights")
    file = Path(initial["file"] if initial else "")
    if initial and file.is_file() and weights_digest(file) != initial["digest"]:
        return f"The weights of init_from, in {file}, have"
    if "data" not in run.record or "processes" in run.record["data"]:
        return None  # One process can't check data that shards itself.
    config = from_run_folder(run.reachable(run.config), run.folder)
    threads = torch.get_num_threads()
    torch.set_num_threads(run.record.get("threads", threads))  # Computed data may depend on it.
    try:
        return None if is_same_data(run, config, read_again(run, config)) else "The data has"
    finally:
        torch.set_num_threads(threads)


def first_changed(
    readings: Sequence[DataReading], built: Sequence[object], _signals: object
) -> int | None:
    """The first trial whose data has since changed. A sweep calls this in a child process.

    `built` has, for each reading, the data if it is built already, or else None.
    """
    release_signals()
    make_importable()
    for (number, config, recorded), data in zip(readings, built, strict=True):
        if "processes" in recorded:  # One process can't check data that shards itself.
            continue
        with with_task_fact(config).in_scratch_folder() as scratch, findings.recording():
            if (threads := scratch.settings.trainer.threads) != "auto":
                torch.set_num_threads(threads)
            splits, _ = read_data(scratch, built=data)
            sized = with_open_facts(scratch, splits)
            loader = make_loaders(splits, sized, torch.device("cpu"), Ranks())["train"]
            if not matches_record(recorded, splits, loader):
                return number
    return None
