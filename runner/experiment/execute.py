"""One process's work on a job: build, restore the checkpoint if there is one, and train."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from torch.optim import Optimizer, RMSprop

from runner.common import findings
from runner.common.counter import CounterState
from runner.common.failures import is_out_of_memory
from runner.common.files.addresses import with_addresses
from runner.common.files.json_files import write_json
from runner.common.processes.signals import Interrupted, Signals
from runner.common.status import Status
from runner.common.tensors.rebuild import code_named_in
from runner.common.trees import escaped
from runner.common.types import StateDict
from runner.common.words import override
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.data.splits import Splits
from runner.display.output import Output
from runner.display.training import TrainingDisplay
from runner.distributed.ranks import Ranks
from runner.engine.hook import Hook, RunInfo, Schedule, Stage
from runner.engine.state import CHECKPOINT_HOOK, OptimizerSettings, ReadOnce, TrainerState
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, DataError, StoreError
from runner.experiment import diagnosis
from runner.experiment.assembly.data import limited, make_loaders
from runner.experiment.assembly.optimizers import settings_of
from runner.experiment.assembly.training import Training, build_training, schedule_of
from runner.experiment.provenance import changes, fingerprint, record, trust, versions
from runner.experiment.provenance.same_data import matches_record
from runner.experiment.saved import Job, SavedRun
from runner.experiment.start import show_start, write_start
from runner.hooks.checkpoint import Checkpoint, FinalTest, latest_checkpoint
from runner.hooks.recorder import Recorder, Timer, result_of
from runner.hooks.worst import WorstRows
from runner.loading import Loader
from runner.loading.by_rank import has_own_rows
from runner.loading.indexed import IndexedLoader
from runner.loading.leak_checks import check_held_out
from runner.optim.scheduled import OptimizerState, ScheduledOptimizer
from runner.results.find import last_run
from runner.store.migrations import unrecorded_edits, upgraded_config
from runner.store.places import is_sweep
from runner.store.records import DataRecord, Result
from runner.tasks.inspection import can_evaluate

if TYPE_CHECKING:
    from runner.experiment.sharing.branches import Brancher


def execute(job: Job, ranks: Ranks, output: Output, signals: Signals) -> Result:
    """Train the job's run. If it is refused or can't be built, raise with the folder unchanged."""
    run = job.run
    with (
        findings.gathering(run.config.settings.allow, output.note) as checks,
        record.as_private_as_inputs([run.config], run.folder.path),
    ):
        # Build. A checkpoint comes first, since a resumed run keeps its splits and facts.
        state = _read_checkpoint(job, ranks)
        if state is not None:  # The checkpoint's config may reveal edits that run.json doesn't.
            found = changes.changes_between(state["config"], run.config.shown)
            edits = changes.without(unrecorded_edits(run.record, found), *changes.NO_WORK)
            job = replace(job, changed=edits | job.changed)
        training = _build(job, ranks, is_resumed=state is not None)
        keeper = versions.Keeper(run) if ranks.is_main else None
        optimizer_settings = settings_of(training.config, training.optimizers)
        saver = _checkpoint_hook(run, training.config, optimizer_settings, keeper)
        info = RunInfo(run.record["id"], run.record["name"], run.folder.path, run.config.shown)
        brancher = _brancher(job, training, saver)
        hooks = _all_hooks(job, training, saver, output) | {"_brancher": brancher}
        has_frozen = not all(each.requires_grad for each in training.components.model.parameters())
        if has_frozen and training.config.settings.trainer.cache_frozen:
            from runner.experiment.frozen.hook import CacheFrozen

            hooks["_frozen"] = CacheFrozen(training.data.sample)
        trainer = training.trainer(hooks, info)
        if brancher:
            brancher.look_before(trainer, is_resumed=state is not None)
        for hook in trainer.hooks.values() if job.is_dry else ():
            if shorten := getattr(hook, "before_dry_run", None):  # A hook may cut its work short.
                shorten()
        if job.is_dry and saver.is_scheduled:
            saver.schedule, saver.keep = Schedule(1, "step"), None
        monitored = {trainer.monitor.metric: trainer.monitor.direction}
        run.record["directions"] = trainer.scores.val_directions | monitored

        # Restore, or check a new run's first batch and record its data for a later resume.
        if state is not None:
            _prepare_resume(job, training, state, optimizer_settings)
        else:
            data = training.data
            diagnosis.try_evaluation(trainer, training.val_sets, data)
            fingerprint.check_repeatable(data.loaders["train"], data.sample)
            run.record["data"] = fingerprint.describe(data.splits, data.loaders, ranks)
        decisions = checks.conclude()
        ranks.barrier()  # Every process must have read the folder before the main one writes.
        if keeper:
            write_start(job, training, state, keeper)
            output.keep_log(run.folder.log)
            show_start(job, training, state, decisions, output)

        # Train.
        signals.forward_to(trainer.stopping.on_signal)
        if brancher:
            state = brancher.start(trainer, state, output)
        result = _fit(trainer, training, state, str(run.folder.path))
        if result.status is Status.FAILED:
            from runner.experiment.replay import add_cause

            add_cause(result, job, training, trainer, output)
        if (first := getattr(hooks.get("_stop"), "first", None)) is not None:
            result.update(steps=first.steps, epochs=first.epochs, best=first.best)
            result.metrics = result.metrics | first.metrics
        if keeper:
            with suppress(StoreError):  # A broken folder is reported when the result is written.
                keeper.keep_late_imports(result.steps)
        return result


def _build(job: Job, ranks: Ranks, is_resumed: bool) -> Training:
    """Assemble the training, and give the run the facts that were found."""
    run, origin = job.run, job.origin
    config = run.reachable(run.config)
    if not is_resumed and config.settings.init_from == "last":
        config = config.changed(
            {"init_from": escaped(with_addresses(str(last_run(besides=run.folder.path))))}
        )
    resumed = run if is_resumed else None
    training = build_training(config, ranks, resumed=resumed, built_data=job.data, origin=origin)
    if wanted := getattr(training.components.task, "wanted_settings", None):
        if "monitor.metric" in wanted and is_sweep(run.folder.path.parent):
            words = " ".join(override(key, value) for key, value in wanted.items())
            raise ConfigError(
                f"A sweep must know its metric before it builds a model. Add: {words}"
            )
        training = replace(training, config=training.config.changed(wanted))
    if ranks.size > 1:
        fingerprint.require_same_everywhere(training.data.splits, training.data.loaders, ranks)
    run.config = run.config.without_facts().with_facts(**training.config.facts)
    if run.config.settings.run.name:  # The name may refer to a fact.
        run.record["name"] = record.name_of(run.config)
    return training


def _fit(trainer: Trainer, training: Training, state: TrainerState | None, folder: str) -> Result:
    """Run the loop. A failure or an interruption is returned as the result's outcome."""
    try:
        training.fit(trainer, state)
    except (Exception, KeyboardInterrupt) as error:
        if is_out_of_memory(error):
            diagnosis.blame_model_if_large(error, trainer)
        cause = error if trainer.counter.step else diagnosis.explained(error, training.data)
        return result_of(trainer, folder, trainer.status).ended_by(cause)
    result = result_of(trainer, folder, trainer.status)
    interrupted = trainer.status is Status.INTERRUPTED
    return result.ended_by(Interrupted(trainer.signal)) if interrupted else result


def _checkpoint_hook(
    run: SavedRun,
    config: Config,
    settings: dict[str, OptimizerSettings],
    keeper: versions.Keeper | None,
) -> Checkpoint:
    """The run's saver. With `hooks.checkpoint` off, it still saves weights, and on a signal."""

    def note_progress(trainer: Trainer) -> Callable[[], None]:
        if keeper:
            keeper.keep_late_imports(trainer.counter.step)
        so_far = result_of(trainer, str(run.folder.path), Status.INTERRUPTED)
        return lambda: write_json(run.folder.result, so_far, durable=False)

    section = config.settings.hooks.checkpoint
    return Checkpoint(
        run.folder.path,
        schedule_of(section) if section else Schedule(unit="never"),
        keep=section.keep if section else 2,
        extra={"config": run.config.shown, "settings": settings},
        after_saving=note_progress,
        best=section.best if section else 1,
    )


def _brancher(job: Job, training: Training, saver: Checkpoint) -> "Brancher | None":
    if job.sharing is None:
        return None
    from runner.experiment.sharing.branches import Brancher

    return Brancher(job.sharing, job.run, training, saver)


def _all_hooks(
    job: Job, training: Training, saver: Checkpoint, output: Output
) -> dict[str, Hook | None]:
    """The hooks that work on the run's folder or the terminal, and then those of the config."""
    config, data, is_main = training.config, training.data, training.ranks.is_main
    own: dict[str, Hook | None] = {CHECKPOINT_HOOK: saver}
    if is_main:
        own |= {"_recorder": Recorder(job.run.folder), "_display": TrainingDisplay(output)}
        own["_timer"] = Timer(job.run.folder)
    if is_main and config.settings.trainer.profile:
        from runner.hooks.profile import Profile

        own["_profile"] = Profile(job.run.folder.path / "trace.json")
    test_sets = data.of_split("test")
    if (test_sets or data.splits.load_test) and can_evaluate(training.components.task, "test"):
        load = (
            partial(_late_test_sets, job.run, training) if data.splits.load_test else test_sets.copy
        )
        own["_test"] = FinalTest(load, saver, batches=1 if job.is_dry else None)
    if job.is_dry:  # A dry run builds its loggers to check their settings, but doesn't run them.
        kept = {key: hook for key, hook in training.hooks.items() if not key.startswith("loggers.")}
        return own | kept | {"_stop": _TwoSteps()}
    if worst := config.settings.hooks.worst:
        own["worst"] = WorstRows(saver, worst.rows, data.splits.val_origins)
    if (wanted := config.settings.hooks.baselines) and (wanted.linear or wanted.boosted):
        from runner.hooks.baselines import Baselines

        names = [name for name, is_wanted in wanted if is_wanted]
        held_out = [sets for sets in (training.val_sets, test_sets) if sets]
        own["baselines"] = Baselines(names, data.splits.train, held_out, saver)
    return own | training.hooks | dict(job.hooks if is_main else {})


def _late_test_sets(run: SavedRun, training: Training) -> dict[str, Loader]:
    """Load, check and record the test data that has waited for training to end."""
    config, splits = training.config, training.data.splits.with_test()
    check_held_out(Splits(splits.train, test=splits.test))
    if training.ranks.is_main and splits.test is not None:
        run.record["data"]["held_out"]["test"] = fingerprint.late_test_digest(splits)
        write_json(run.folder.record, run.record)
    only_test, device = Splits(None, test=splits.test), training.components.device
    return limited(make_loaders(only_test, config, device, training.ranks), config)


class _TwoSteps(Hook):
    """Ends a dry run. Its result is the first step's, and the second is there to prove a resume."""

    stage = Stage.DECIDE
    first: Result | None = None

    def on_step_start(self, trainer: Trainer) -> None:
        self.first = result_of(trainer, "", Status.RUNNING) if trainer.counter.step else None

    def on_step_end(self, trainer: Trainer) -> None:
        if trainer.counter.step > 1:
            trainer.stop()
        else:
            trainer.hooks.catch_up(trainer)  # So that the checkpoint has an evaluation's effects.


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
    if run.distrust and (named := code_named_in(state["processes"])):
        raise trust.refusal(run.distrust, named)
    state["config"] = upgraded_config(state["config"], run.record)
    changes.refuse_unfit(state["config"], run.config.shown, folder.shown, job.changed)
    if "processes" in run.record["data"]:
        _records_by_process(run, ranks.size)  # Raises for another number of processes.
    return state


def _prepare_resume(
    job: Job, training: Training, state: TrainerState, settings: dict[str, OptimizerSettings]
) -> None:
    """Raise if the run can't go on exactly. Otherwise, bring `state` in line with its config."""
    _check_data(job, training, state)
    _check_work_is_left(job, state["counter"])
    changed = changes.changes_between(state["config"], job.run.config.shown) | job.changed
    if changes.without(changed, *changes.LABELS):
        state["stop_status"] = None  # A changed setting undoes an early stop.
    for name, optimizer in training.optimizers.items():
        saved, old = state["step"]["optimizers"][name], state["settings"][name]
        sizes = [len(group["params"]) for group in optimizer.optimizer.param_groups]
        for number, names in enumerate(saved.get("joined", [])[: len(sizes)]):
            sizes[number] += len(names)
        added = [len(names) for names in saved.get("added_groups", [])]
        if sizes + added != [len(group["params"]) for group in saved["optimizer"]["param_groups"]]:
            raise ConfigError("The model's trainable parameters are not those of the checkpoint.")
        if old != settings[name] and added:
            raise ConfigError(
                "The optimizer has gained parameter groups in training, so its settings and its "
                "schedule's length can't change now. Start a new run with init_from."
            )
        if old != settings[name]:
            _apply_new_settings(optimizer, saved, old["lrs"], state["counter"])


def _records_by_process(run: SavedRun, size: int) -> list[DataRecord]:
    """Each process's record of data that shards itself. The number of processes can't change."""
    records = run.record["data"].get("processes", [run.record["data"]])
    if len(records) != size:
        raise DataError(
            f"The data of {run.folder.shown} shards itself, so the run can go on only with "
            f"trainer.devices={len(records)}, as it began. To start a new run from its weights: "
            + changes.warm_start_command(run.folder.shown)
        )
    return records


def _check_data(job: Job, training: Training, state: TrainerState) -> None:
    run, splits, loader = job.run, training.data.splits, training.data.loaders["train"]
    counter, accumulate = state["counter"], training.config.settings.trainer.accumulate
    batches_done = (counter["step"] - counter["epoch_began_at"]) * accumulate
    recorded, ranks = run.record["data"], training.ranks
    if any(map(has_own_rows, training.data.loaders.values())):
        recorded = _records_by_process(run, ranks.size)[ranks.rank]
    if not matches_record(recorded, splits, loader, counter["epoch"], batches_done):
        raise DataError(
            f"The data has changed since {run.folder.shown} began, so it can't go on exactly. Put "
            "the data back, or start a new run from these weights: "
            + changes.warm_start_command(run.folder.shown)
        )
    if not isinstance(loader, IndexedLoader) or "rows" in state["data"]:
        old, new = state["config"], run.config.shown
        changes.refuse_unfit(old, new, run.folder.shown, job.changed, streamed=True)
    elif loader.steps_per_epoch(accumulate) != counter["steps_per_epoch"]:
        raise ConfigError(
            "loader.batch_size or trainer.accumulate has changed with the environment."
        )


def _check_work_is_left(job: Job, counter: CounterState) -> None:
    """Raise if the budget leaves no steps for the changed settings to act on."""
    config = job.run.config
    if budget := config.settings.trainer.steps:
        key, done, begun = "trainer.steps", counter["step"], counter["step"]
    else:
        budget, key, done = config.settings.trainer.epochs or 0, "trainer.epochs", counter["epoch"]
        begun = done + (counter["step"] > counter["epoch_began_at"])
    if budget < begun:
        raise ConfigError(f"{key}={budget} is less than the run has done ({done}). Give more.")
    changed = changes.without(job.changed, *changes.LABELS)
    if changed and budget == done and (job.was_done or key not in changed):
        raise ConfigError(
            f"{job.run.folder.shown} has used its budget, so {', '.join(changed)} would have "
            f"no effect. Add a longer one, such as {key}={2 * budget}."
        )


def _apply_new_settings(
    new: ScheduledOptimizer, saved: OptimizerState, old_lrs: list[float], counter: CounterState
) -> None:
    """Write the new settings into a checkpoint's optimizer state, which holds the old ones.

    The moments stay. The schedule is replayed, as if it had been the new one from the start.
    """
    groups, saved_groups = new.optimizer.param_groups, saved["optimizer"]["param_groups"]
    _refuse_new_moments(new.optimizer, saved_groups)
    earlier = saved.pop("scheduler", None) or {}
    if new.follows_evaluations and "num_bad_epochs" in earlier:
        counts = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
        saved["scheduler"] = {name: earlier[name] for name in counts}
        for group, saved_group, old_lr in zip(groups, saved_groups, old_lrs, strict=True):
            group["lr"] *= saved_group["lr"] / old_lr if old_lr else 1  # Keep plateau decay.
    elif new.schedule is not None:
        with warnings.catch_warnings(action="ignore"):
            for unit, call in new.schedule.calls.items():
                for done in range(0 if unit == "evaluation" else counter[unit]):
                    call(done + 1, math.nan)
    # Schedule-free optimizers, among others, keep progress in the groups, beside their arguments.
    arguments, takes_any = parameters_of(type(new.optimizer))
    progress = () if takes_any else new.optimizer.defaults.keys() - arguments.keys()
    saved["optimizer"]["param_groups"] = [
        fresh | {key: old[key] for key in ("params", *progress) if key in old}
        for old, fresh in zip(saved_groups, new.optimizer.state_dict()["param_groups"], strict=True)
    ]


def _refuse_new_moments(optimizer: Optimizer, saved_groups: list[StateDict]) -> None:
    """Refuse switching on a setting whose state torch creates only at the first step."""
    names = ["amsgrad", *(["centered", "momentum"] if isinstance(optimizer, RMSprop) else [])]
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        for name in (name for name in names if group.get(name) and not saved.get(name)):
            raise ConfigError(
                f"optimizer.{name} can't be switched on in the middle of a run, as the checkpoint "
                "has no state for it. Start a new run from these weights with init_from."
            )
