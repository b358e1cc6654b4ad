"""One process's work on a job: build, restore, train."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import cast

from runner.common import findings
from runner.common.failures import is_out_of_memory
from runner.common.files.json_files import write_json
from runner.common.processes.signals import Interrupted, Signals
from runner.common.status import Status
from runner.common.trees import escaped
from runner.display.output import Output
from runner.display.training import TrainingDisplay
from runner.distributed.ranks import Ranks
from runner.engine.hook import Hook, RunInfo, Schedule, Stage
from runner.engine.state import CHECKPOINT_HOOK, OptimizerSettings, ReadOnce, TrainerState
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, StoreError
from runner.experiment import diagnosis
from runner.experiment.assembly.hooks import schedule_of
from runner.experiment.assembly.optimizers import settings_of
from runner.experiment.assembly.training import Training, build_training
from runner.experiment.assembly.transforms import EarlierRun
from runner.experiment.job import Job
from runner.experiment.provenance import (
    changes,
    drift,
    fingerprint,
    record,
    versions,
)
from runner.experiment.resume import prepare_resume, records_by_process
from runner.experiment.saved import SavedRun
from runner.experiment.start import show_start, write_start
from runner.hooks.checkpoint import Checkpoint, FinalTest, latest_checkpoint
from runner.hooks.recorder import Recorder, result_of
from runner.hooks.worst import WorstRows
from runner.results.find import last_run
from runner.store.migrations import upgraded_config, upgraded_runtime
from runner.store.records import Result
from runner.tasks.inspection import can_evaluate


def execute(job: Job, ranks: Ranks, output: Output, signals: Signals) -> Result:
    """Train the job's run. If it is refused or can't be built, raise with the folder unchanged."""
    run = job.run
    with (
        findings.gathering(run.config.settings.allow, output.note) as checks,
        record.as_private_as_inputs([run.config], run.folder.path),
    ):
        # Build. A checkpoint comes first, since a resumed run keeps its splits and facts.
        state = _read_checkpoint(job, ranks)
        if state is not None:
            job = replace(job, changed=drift.since_checkpoint(run, state["config"]) | job.changed)
        training = _build(job, ranks, is_resumed=state is not None)
        keeper = versions.Keeper(run) if ranks.is_main else None
        optimizer_settings = settings_of(training.config, training.optimizers)
        saver = _checkpoint_hook(run, optimizer_settings, keeper)
        trainer = _make_trainer(job, training, saver, output)

        # Restore, or check a new run's first batch.
        if state is not None:
            prepare_resume(job, training, state, optimizer_settings)
        else:
            _check_new_run(run, training, trainer)
        decisions = checks.conclude()
        ranks.barrier()  # Every process must have read the folder before the main one writes.
        if keeper:
            write_start(job, training, state, keeper)
            output.keep_log(run.folder.log)
            show_start(job, training, state, decisions, output)

        # Train.
        signals.forward_to(trainer.stopping.on_signal)
        result = _fit(trainer, training, state, str(run.folder.path))
        if keeper:
            with suppress(StoreError):  # Writing the result reports it, and keeps the outcome.
                keeper.keep_late_imports(result.steps)
        return result


def _read_checkpoint(job: Job, ranks: Ranks) -> TrainerState | None:
    """The latest checkpoint, if there is one. Raises if the job can't continue from it."""
    run, folder = job.run, job.run.folder
    found = latest_checkpoint(folder, ranks)
    if found is None:
        if job.was_done:
            raise ConfigError(
                f"{folder.shown} has no checkpoint to go on from. To start from its weights: "
                + changes.warm_start_command(folder.shown)
            )
        return None
    state = cast(TrainerState, ReadOnce(found))
    state["config"] = upgraded_config(state["config"], run.record)
    changes.refuse_unfit(state["config"], run.config.shown, folder.shown, also=job.changed)
    if "processes" in run.record["data"]:
        records_by_process(run, ranks.size)  # Raises for another number of processes.
    return state


def _build(job: Job, ranks: Ranks, is_resumed: bool) -> Training:
    """Assemble the training, and give the run the facts that were found."""
    run, origin = job.run, job.origin
    config = run.reachable(run.config)
    if not is_resumed and config.settings.init_from == "last":
        config = config.changed({"init_from": escaped(str(last_run(besides=run.folder.path)))})
    training = build_training(
        config,
        ranks,
        resumed=run if is_resumed else None,
        built_data=job.data,
        earlier=EarlierRun(upgraded_runtime(origin.record), origin.changed) if origin else None,
    )
    if ranks.size > 1:
        fingerprint.require_same_everywhere(training.data.splits, training.data.loaders, ranks)
    run.config = run.config.without_facts().with_facts(**training.config.facts)
    if run.config.settings.run.name:  # The name may refer to a fact.
        run.record["name"] = record.name_of(run.config)
    return training


def _make_trainer(job: Job, training: Training, saver: Checkpoint, output: Output) -> Trainer:
    run = job.run
    info = RunInfo(run.record["id"], run.record["name"], run.folder.path, run.config.shown)
    trainer = training.trainer(_all_hooks(job, training, saver, output), info)
    monitor = trainer.monitor
    run.record["directions"] = trainer.scores.val_directions | {monitor.metric: monitor.direction}
    return trainer


def _check_new_run(run: SavedRun, training: Training, trainer: Trainer) -> None:
    """Try an evaluation, and record the data's fingerprint for a later resume."""
    data = training.data
    diagnosis.try_evaluation(trainer, training.val_sets, data)
    fingerprint.warn_unless_repeatable(data.loaders["train"], data.sample)
    run.record["data"] = fingerprint.describe(data.splits, data.loaders, training.ranks)


def _fit(trainer: Trainer, training: Training, state: TrainerState | None, folder: str) -> Result:
    """Run the loop. A failure or an interruption is returned as the result's outcome."""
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
            diagnosis.blame_model_if_large(error, trainer)
        cause = error if trainer.counter.step else diagnosis.explained(error, training.data)
        return result_of(trainer, folder, trainer.status).ended_by(cause)
    result = result_of(trainer, folder, trainer.status)
    interrupted = trainer.status is Status.INTERRUPTED
    return result.ended_by(Interrupted(trainer.signal)) if interrupted else result


def _checkpoint_hook(
    run: SavedRun, settings: dict[str, OptimizerSettings], keeper: versions.Keeper | None
) -> Checkpoint:
    """Even with `hooks.checkpoint` off, this saves the weights, and a checkpoint on a signal."""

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
    """The hooks that work on the run's folder or the terminal, and then those of the config."""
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
        return own | _for_dry_run(training.hooks)
    if worst := config.settings.hooks.worst:
        own["worst"] = WorstRows(saver, worst.rows, data.splits.val_origins)
    if (wanted := config.settings.hooks.baselines) and (wanted.linear or wanted.boosted):
        from runner.hooks.baselines import Baselines

        names = [name for name, is_wanted in wanted if is_wanted]
        held_out = [sets for sets in (training.val_sets, test_sets) if sets]
        own["baselines"] = Baselines(names, data.splits.train, held_out, saver)
    return own | training.hooks | dict(job.hooks if is_main else {})


def _for_dry_run(hooks: Mapping[str, Hook | None]) -> dict[str, Hook | None]:
    """A dry run takes one step. Its loggers were built, to check their settings, but never run."""
    kept = {name: hook for name, hook in hooks.items() if not name.startswith("loggers.")}
    for hook in kept.values():
        if shorten := getattr(hook, "before_dry_run", None):  # A hook may cut its work short.
            shorten()
    return kept | {"_stop": _StopAtOnce()}


class _StopAtOnce(Hook):
    stage = Stage.DECIDE

    def on_step_end(self, trainer: Trainer) -> None:
        trainer.stop()
