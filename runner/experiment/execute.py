"""One process's work on a job: build, restore, train."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np

from runner.common import findings
from runner.common.failures import is_out_of_memory
from runner.common.files.atomic import replacing, write_json
from runner.common.processes.signals import Interrupted, Signals
from runner.common.status import Status
from runner.common.trees import escaped
from runner.display.output import Output
from runner.display.training import TrainingDisplay
from runner.distributed.ranks import Ranks
from runner.engine.hook import Hook, RunInfo, Schedule
from runner.engine.state import CHECKPOINT_HOOK, OptimizerSettings, ReadOnce, TrainerState
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, StoreError
from runner.experiment import damage, diagnosis
from runner.experiment.assembly.hooks import schedule_of
from runner.experiment.assembly.optimizers import settings_of
from runner.experiment.assembly.trained_rows import TrainedRows
from runner.experiment.assembly.training import Training, build_training
from runner.experiment.assembly.transforms import EarlierRun
from runner.experiment.diagnosis import blame_model_if_large
from runner.experiment.dry_run import for_one_step
from runner.experiment.header import show_header
from runner.experiment.job import Job
from runner.experiment.model_files import describe_inputs, keep_pretrained
from runner.experiment.provenance import (
    changes,
    drift,
    environment,
    fingerprint,
    likeness,
    record,
    versions,
)
from runner.experiment.resume import prepare_resume, records_by_process
from runner.experiment.saved import SavedRun
from runner.experiment.source_files import record_source_files
from runner.hooks.checkpoint import Checkpoint, latest_checkpoint
from runner.hooks.final_test import FinalTest
from runner.hooks.recorder import Recorder, result_of
from runner.hooks.worst import WorstRows
from runner.results.find import last_run
from runner.store.migrations import upgraded_config, upgraded_runtime
from runner.store.records import Result, Resume
from runner.tasks.inspection import can_evaluate


def execute(job: Job, ranks: Ranks, output: Output, signals: Signals) -> Result:
    """Raises if the job is refused or can't be built; the folder is then as it was."""
    with (
        findings.gathering(job.run.config.settings.allow, output.note) as checks,
        record.as_private_as_inputs([job.run.config], job.run.folder.path),
    ):
        return _execute(job, ranks, output, signals, checks)


def _execute(
    job: Job, ranks: Ranks, output: Output, signals: Signals, checks: findings.Checks
) -> Result:
    run, folder = job.run, job.run.folder
    state = latest_checkpoint(folder, ranks)
    if state is not None:
        state = cast(TrainerState, ReadOnce(state))
        state["config"] = upgraded_config(state["config"], run.record)
        changes.refuse_unfit(state["config"], run.config.shown, folder.shown, also=job.changed)
        if "processes" in run.record["data"]:
            records_by_process(run, ranks.size)
        job = replace(job, changed=drift.since_checkpoint(run, state["config"]) | job.changed)
    elif job.was_done:
        raise ConfigError(
            f"{folder.shown} has no checkpoint to go on from. To start from its weights: "
            + changes.warm_start(folder.shown)
        )
    config = run.reachable(run.config)
    if state is None and config.settings.init_from == "last":
        config = config.changed({"init_from": escaped(str(last_run(besides=folder.path)))})
    training = build_training(
        config,
        ranks,
        resumed=run if state else None,
        built_data=job.data,
        earlier=EarlierRun(upgraded_runtime(job.origin.record), job.origin.changed)
        if job.origin
        else None,
    )
    keeper = versions.Keeper(run) if ranks.is_main else None
    run.config = run.config.without_facts().with_facts(**training.config.facts)
    if ranks.size > 1:
        fingerprint.require_same_everywhere(training.data.splits, training.data.loaders, ranks)
    if run.config.settings.run.name:
        run.record["name"] = record.name_of(run.config)
    settings = settings_of(training.config, training.optimizers)
    trainer = training.trainer(
        _all_hooks(job, training, _checkpoint_hook(run, settings, keeper), output),
        RunInfo(run.record["id"], run.record["name"], folder.path, run.config.shown),
    )
    monitor = trainer.monitor
    run.record["directions"] = trainer.scores.val_directions | {monitor.metric: monitor.direction}
    if state is None:
        diagnosis.try_evaluation(trainer, training.val_sets, training.data)
        fingerprint.warn_unless_repeatable(training.data.loaders["train"], training.data.sample)
        run.record["data"] = fingerprint.describe(
            training.data.splits, training.data.loaders, ranks
        )
    else:
        prepare_resume(job, training, state, settings)
    decisions = checks.conclude()
    ranks.barrier()  # None may still be reading the folder when the first one writes to it.
    if keeper:
        _write_start(job, training, state, keeper)
        output.keep_log(folder.log)
        for doubt in run.record["rerun"]["doubts"] if job.origin else ():
            output.warn(f"The same bits can't be promised. {doubt}")
        _announce(job, state, output)
        show_header(output, training, folder.shown, decisions, with_data=state is None)
    signals.forward_to(trainer.stopping.on_signal)
    result = _fit(trainer, training, state, str(folder.path))
    if keeper:
        with suppress(StoreError):  # Writing the result reports it, without losing the outcome.
            keeper.keep_late_imports(result.steps)
    return result


def _checkpoint_hook(
    run: SavedRun, settings: dict[str, OptimizerSettings], keeper: versions.Keeper | None
) -> Checkpoint:
    """Even with `hooks.checkpoint` off, it saves the weights, and a checkpoint on a signal."""

    def note_progress(trainer: Trainer) -> Callable[[], None]:
        if keeper:
            keeper.keep_late_imports(trainer.counter.step)
        so_far = result_of(trainer, str(run.folder.path), Status.INTERRUPTED)
        return lambda: write_json(run.folder.result, so_far, durable=False)

    section = run.config.settings.hooks.checkpoint
    return Checkpoint(
        run.folder.path,
        schedule_of(section) if section else Schedule(unit="never"),
        keep=section.keep if section else 2,
        extra={"config": run.config.shown, "settings": settings},
        after_saving=note_progress,
        best=section.best if section else 1,
    )


def _all_hooks(
    job: Job, training: Training, saver: Checkpoint, output: Output
) -> dict[str, Hook | None]:
    config, data, is_main = training.config, training.data, training.ranks.is_main
    own: dict[str, Hook | None] = {CHECKPOINT_HOOK: saver}
    if is_main:
        own |= {"_recorder": Recorder(job.run.folder), "_display": TrainingDisplay(output)}
    if is_main and config.settings.trainer.profile:
        from runner.hooks.profile import Profile

        own["_profile"] = Profile(job.run.folder.path / "trace.json")
    if (test_sets := data.of_split("test")) and can_evaluate(training.components.task, "test"):
        own["_test"] = FinalTest(test_sets, saver, batches=1 if job.is_dry else None)
    if job.is_dry:
        return own | for_one_step(training.hooks)
    if worst := config.settings.hooks.worst:
        own["worst"] = WorstRows(saver, worst.rows, data.splits.val_origins)
    if (wanted := config.settings.hooks.baselines) and (wanted.linear or wanted.boosted):
        from runner.hooks.baselines import Baselines

        names = [name for name, is_wanted in wanted if is_wanted]
        held_out = [sets for sets in (training.val_sets, test_sets) if sets]
        own["baselines"] = Baselines(names, data.splits.train, held_out, saver)
    return own | training.hooks | dict(job.hooks if is_main else {})


def _write_start(
    job: Job, training: Training, state: TrainerState | None, keeper: versions.Keeper
) -> None:
    run, folder, runtime = job.run, job.run.folder, training.components.runtime
    folder.remove_partial_files()
    if state is None:
        run.record["versions"] = record.versions()
        _write_data_description(run, training)
        # The file's name would give away a value from the environment.
        if training.initial and "init_from" not in environment.keys_from_environment(run.config):
            file = training.initial.file.absolute()
            run.record["initial_weights"] = {
                "file": str(file),
                "digest": fingerprint.weights_digest(file, training.ranks.sharded),
            }
    if preprocessing := training.data.splits.preprocessing:
        record_source_files(run, preprocessing.source_files())
    if sealed := environment.seal(run.config):
        run.record["environment"] = sealed
    else:
        run.record.pop("environment", None)
    keeper.keep(state["counter"]["step"] if state else 0)
    if not job.is_new:
        so_far = Result.empty(str(folder.path), Status.INTERRUPTED)
        if state is not None:
            so_far.steps, so_far.epochs = state["counter"]["step"], state["counter"]["epoch"]
        # Before the config: a run with a longer budget must never read as finished.
        write_json(folder.result, so_far)
        resume: Resume = {
            "time": record.now(),
            "command": record.command_line(),
            "step": so_far.steps,
            "changed": {key: {"from": old, "to": new} for key, (old, new) in job.changed.items()},
            "versions": record.versions(),
        }
        different = {key: new for key, new in runtime.items() if run.record.get(key, new) != new}
        run.record["resumes"].append(cast(Resume, {**resume, **different}))
    run.record = {**run.record, **runtime}
    if job.origin:
        run.record["rerun"]["doubts"] += likeness.doubts(job.origin, run.record, training)
    run.write()


def _write_data_description(run: SavedRun, training: Training) -> None:
    data, folder = training.data, run.folder
    old = training.initial.run if training.initial else None
    if old:
        old.copy_into(folder)
    if rows := TrainedRows.of(data.splits, old.rows if old else None):
        rows.write(folder.trained_rows)
    described = describe_inputs(training.config, data.splits, data.sample)
    write_json(folder.preprocessing, described, durable=False)
    run.remember()  # At once, so that a kill leaves the run trusted.
    run.record["inputs_digest"] = damage.digest_of(described)
    keep_pretrained(training.config, data.splits, training.components.model, folder)
    folder.split_rows.unlink(missing_ok=True)
    run.record.pop("split_digest", None)
    if data.rows:
        run.record["split_digest"] = damage.split_digest(data.rows)
        with replacing(folder.split_rows) as partial, partial.open("wb") as file:
            np.savez(file, **data.rows)  # type: ignore[arg-type]
    for title, table in data.splits.tables.items():
        folder.write_artefact(f"data/{title}", table)


def _announce(job: Job, state: TrainerState | None, output: Output) -> None:
    shown = job.run.folder.shown
    if state is not None:
        output.note(f"Resuming {shown} from step {state['counter']['step']}.")
    elif not job.is_new:
        output.note(f"{shown} was stopped before its first checkpoint, so it starts over.")
    if job.changed:
        output.note(f"Changed:\n{changes.describe(job.changed)}")


def _fit(trainer: Trainer, training: Training, state: TrainerState | None, folder: str) -> Result:
    config, loaders = training.config, training.data.loaders
    named = {name.removeprefix("val/"): loader for name, loader in training.val_sets.items()}
    try:
        trainer.fit(
            loaders["train"],
            training.val_sets.get("val", named or None),
            epochs=config.settings.trainer.epochs,
            steps=config.settings.trainer.steps,
            resume=state,
        )
    except (Exception, KeyboardInterrupt) as error:
        if is_out_of_memory(error):
            blame_model_if_large(error, trainer)
        cause = error if trainer.counter.step else diagnosis.explained(error, training.data)
        return result_of(trainer, folder, trainer.status).ended_by(cause)
    result = result_of(trainer, folder, trainer.status)
    interrupted = trainer.status is Status.INTERRUPTED
    return result.ended_by(Interrupted(trainer.signal)) if interrupted else result
