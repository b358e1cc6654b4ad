"""One process's work on a job: build, restore, train."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.common.files import replacing, write_json
from runner.common.signals import Interrupted, Signals
from runner.common.status import Status
from runner.common.trees import Tree
from runner.display.output import Output
from runner.display.training import TrainingDisplay
from runner.distributed.ranks import Ranks
from runner.engine.hook import Hook
from runner.engine.schedule import Schedule
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, DataError
from runner.experiment import changes, fingerprint, first_step, provenance
from runner.experiment.build.hooks import build_hooks, schedule_of
from runner.experiment.build.optimizers import apply_new_settings, settings_of
from runner.experiment.build.parts import Setup
from runner.experiment.header import show_header
from runner.experiment.inputs import describe_inputs
from runner.experiment.outcome import result_of
from runner.experiment.pretrained import from_run_folder, keep_pretrained
from runner.experiment.saved import SavedRun
from runner.hooks import Checkpoint
from runner.hooks.final_test import FinalTest
from runner.hooks.profile import Profile
from runner.hooks.recorder import Recorder
from runner.hooks.worst import WorstRows
from runner.loading.indexed import IndexedLoader
from runner.store.records import Result

if TYPE_CHECKING:
    from runner.experiment.lifecycle import Job

State = dict[str, Any]


@dataclass(frozen=True)
class RunInfo:
    """What hooks find as `trainer.run`."""

    id: str
    name: str
    folder: Path
    config: Tree
    """As in config.yaml: values from the environment are not resolved."""


def execute(job: Job, ranks: Ranks, output: Output, signals: Signals) -> Result:
    """Raises if the job is refused or can't be built; the folder is then as it was."""
    run, folder = job.run, job.run.folder
    saver = _saver(run)
    state = saver.latest(ranks)
    if state is not None:
        changes.refuse_unfit(state["config"], run.config.shown, folder.shown)
    elif job.was_done:
        raise ConfigError(
            f"{folder.shown} has no checkpoint to go on from. To start from its weights: "
            f"runner train init_from={shlex.quote(folder.shown)} ..."
        )
    config = run.reachable(run.config)
    if state is None:
        setup = Setup(config, ranks)
    else:
        setup = Setup(from_run_folder(config, folder), ranks, run.split_rows())
    run.config = run.config.with_facts(**setup.config["facts"])
    if ranks.size > 1:
        fingerprint.require_same_everywhere(setup.splits, setup.loaders, ranks)
    if state is None:
        setup.load_initial_weights()
    choices = setup.tune(None if state is None else run.record)
    trainer = setup.trainer(_hooks(job, setup, saver, output))
    name = run.config["run.name"] and provenance.name_of(run.config)
    run.record["name"] = name or run.record["name"]
    directions = {f"val/{key}": better for key, better in trainer.scores.directions.items()}
    run.record["directions"] = directions | {trainer.monitor.metric: trainer.monitor.mode}
    trainer.run = RunInfo(run.record["id"], run.record["name"], folder.path, run.config.shown)
    settings = settings_of(setup.config, trainer.optimizer)
    saver.extra = {"config": run.config.shown, "settings": settings}
    if state is None:
        first_step.rehearse_evaluation(trainer, setup)
    else:
        _check_data(run, setup, state)
        _check_work_is_left(job, setup, state)
        apply_new_settings(trainer.updater, state, settings)
    ranks.wait_for_all()  # None may still be reading the folder when the first one writes to it.
    if ranks.is_main:
        _write_start(job, setup, choices, state)
        output.keep_log(folder.log)
        _announce(job, state, output)
        show_header(output, setup, choices, folder.shown, with_data=state is None)
    return _fit(trainer, setup, state, signals)


def _saver(run: SavedRun) -> Checkpoint:
    node = run.config["hooks.checkpoint"]
    if node is None or "_target_" in node:
        saver = Checkpoint(run.folder.path, Schedule(unit="never"))
    else:
        saver = Checkpoint(run.folder.path, schedule_of(node), node["keep"])

    def note_progress(trainer: Trainer) -> Callable[[], None]:
        so_far = result_of(str(run.folder.path), "interrupted", trainer)
        return lambda: write_json(run.folder.result, so_far, durable=False)

    saver.after_saving = note_progress
    return saver


def _hooks(job: Job, setup: Setup, saver: Checkpoint, output: Output) -> dict[str, Hook | None]:
    is_main = setup.ranks.is_main
    own: dict[str, Hook | None] = {"_checkpoint": saver}
    if is_main:
        own |= {"_recorder": Recorder(job.run.folder), "_display": TrainingDisplay(output)}
    if is_main and setup.config["trainer.profile"]:
        own["_profile"] = Profile(job.run.folder.path / "trace.json")
    if "test" in setup.loaders:
        own["_test"] = FinalTest(setup.loaders["test"], saver)
    if (worst := setup.config["hooks.worst"]) and "_target_" not in worst:
        own["worst"] = WorstRows(saver, worst["rows"], setup.splits.val_origins)
    return own | build_hooks(setup.config, is_main) | dict(job.hooks if is_main else {})


def _check_data(run: SavedRun, setup: Setup, state: State) -> None:
    loader, counter, recorded = setup.loaders["train"], state["counter"], run.record["data"]
    accumulate = setup.config["trainer.accumulate"]
    done = (counter["step"] - counter["epoch_began_at"]) * accumulate
    if fingerprint.fingerprint(setup.splits) != recorded["fingerprint"] or (
        not fingerprint.probes_agree(
            recorded["probes"], setup.splits, loader, counter["epoch"], done
        )
    ):
        raise DataError(
            f"The data has changed since {run.folder.shown} began, so it can't go on exactly. Put "
            "the data back, or start a new run from these weights: "
            f"runner train init_from={shlex.quote(run.folder.shown)} ..."
        )
    if not isinstance(loader, IndexedLoader):
        changes.refuse_unfit(state["config"], run.config.shown, run.folder.shown, streamed=True)
    elif loader.steps_per_epoch(accumulate) != counter["steps_per_epoch"]:
        raise ConfigError(
            "loader.batch_size or trainer.accumulate has changed with the environment."
        )


def _check_work_is_left(job: Job, setup: Setup, state: State) -> None:
    """An override must take effect, so there must be steps left for it to act on."""
    unit = "step" if setup.budget["steps"] else "epoch"
    key, done, budget = f"trainer.{unit}s", state["counter"][unit], setup.budget[f"{unit}s"]
    into_next = unit == "epoch" and state["counter"]["step"] > state["counter"]["epoch_began_at"]
    if budget < done + into_next:
        raise ConfigError(f"{key}={budget} is less than the run has done ({done}). Give more.")
    if job.changed and budget == done and (job.was_done or key not in job.changed):
        raise ConfigError(
            f"{job.run.folder.shown} has used its budget, so {', '.join(job.changed)} would have "
            f"no effect. Add a longer one, such as {key}={2 * budget}."
        )
    if changes.changes_between(state["config"], job.run.config.shown):
        state["stop_status"] = None  # Asking for a change is asking to go on.


def _write_start(job: Job, setup: Setup, choices: dict[str, Any], state: State | None) -> None:
    run, folder = job.run, job.run.folder
    folder.remove_partial_files()
    if state is None:
        run.record["versions"] = provenance.versions()
        run.record["data"] = {
            "fingerprint": fingerprint.fingerprint(setup.splits),
            "probes": fingerprint.probe_rows(setup.splits, setup.loaders["train"]),
            "rows": {name: loader.rows for name, loader in setup.loaders.items()},
        }
        write_json(folder.preprocessing, describe_inputs(setup), durable=False)
        keep_pretrained(setup.config, setup.splits, setup.model, folder)
        folder.split_rows.unlink(missing_ok=True)
        if setup.rows:
            with replacing(folder.split_rows) as partial, partial.open("wb") as file:
                np.savez(file, allow_pickle=False, **setup.rows)
        for title, table in setup.splits.tables.items():
            folder.write_artefact(f"data/{title}", table)
    if not job.is_new:
        new = {key: value for key, value in choices.items() if run.record.get(key, value) != value}
        resumed = {
            "time": provenance.now(),
            "command": provenance.command_line(),
            "step": 0 if state is None else state["counter"]["step"],
            "changed": {key: {"from": a, "to": b} for key, (a, b) in job.changed.items()},
            "versions": provenance.versions(),
        }
        run.record["resumes"].append(resumed | new)
    provenance.copy_own_code(folder.code)
    run.record.update(choices)
    if not job.is_new:
        # First: a run with a longer budget must never read as finished.
        stands = Result.empty(str(folder.path), Status.INTERRUPTED)
        if state is not None:
            stands.update(steps=state["counter"]["step"], epochs=state["counter"]["epoch"])
        write_json(folder.result, stands)
    run.write()


def _announce(job: Job, state: State | None, output: Output) -> None:
    shown = job.run.folder.shown
    if state is not None:
        output.note(f"Resuming {shown} from step {state['counter']['step']}.")
    elif not job.is_new:
        output.note(f"{shown} was stopped before its first checkpoint, so it starts over.")
    if job.changed:
        output.note(f"Changed:\n{changes.describe(job.changed)}")


def _fit(trainer: Trainer, setup: Setup, state: State | None, signals: Signals) -> Result:
    error: BaseException | None = None
    signals.deliver = lambda number: setattr(trainer, "signal", number)
    try:
        trainer.fit(setup.loaders["train"], setup.loaders.get("val"), resume=state, **setup.budget)
        status = trainer.status
        if status == "interrupted":
            error = Interrupted(trainer.signal)
    except (Exception, KeyboardInterrupt) as raised:
        status, error = "interrupted" if isinstance(raised, KeyboardInterrupt) else "failed", raised
    result = result_of(str(trainer.run.folder), status, trainer)
    if error is not None and not result["steps"]:
        error = first_step.explained(error, setup)
    result.exception = error
    return result
