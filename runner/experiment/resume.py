"""Fitting a checkpoint to the run that is about to go on from it."""

import math
import warnings

from torch.optim import Optimizer, RMSprop

from runner.common.counter import CounterState
from runner.common.types import StateDict
from runner.config.arguments import parameters_of
from runner.engine.state import OptimizerSettings, TrainerState
from runner.errors import ConfigError, DataError
from runner.experiment.assembly.training import Training
from runner.experiment.job import Job
from runner.experiment.provenance import changes
from runner.experiment.provenance.same_data import matches_record
from runner.experiment.saved import SavedRun
from runner.loading.by_rank import has_own_rows
from runner.loading.indexed import IndexedLoader
from runner.optim.scheduled import OptimizerState, ScheduledOptimizer
from runner.store.records import DataRecord


def prepare_resume(
    job: Job, training: Training, state: TrainerState, settings: dict[str, OptimizerSettings]
) -> None:
    """Raise if the run can't go on exactly. Otherwise, bring `state` in line with its config."""
    _check_data(job, training, state)
    _check_work_is_left(job, state["counter"])
    changed = changes.changes_between(state["config"], job.run.config.shown) | job.changed
    if changes.without(changed, *changes.LABELS):
        state["stop_status"] = None  # Asking for a change is asking to go on.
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


def records_by_process(run: SavedRun, size: int) -> list[DataRecord]:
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
        recorded = records_by_process(run, ranks.size)[ranks.rank]
    if not matches_record(recorded, splits, loader, counter["epoch"], batches_done):
        raise DataError(
            f"The data has changed since {run.folder.shown} began, so it can't go on exactly. Put "
            "the data back, or start a new run from these weights: "
            + changes.warm_start_command(run.folder.shown)
        )
    if not isinstance(loader, IndexedLoader) or "rows" in state["data"]:
        changes.refuse_unfit(state["config"], run.config.shown, run.folder.shown, True, job.changed)
    elif loader.steps_per_epoch(accumulate) != counter["steps_per_epoch"]:
        raise ConfigError(
            "loader.batch_size or trainer.accumulate has changed with the environment."
        )


def _check_work_is_left(job: Job, counter: CounterState) -> None:
    """An override must take effect, so there must be steps left for it to act on."""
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
    """Rewrite a checkpoint's state, which would otherwise put the old settings back.

    The moments stay. The schedule is replayed, as if it had been the new one from the start.
    """
    groups, saved_groups = new.optimizer.param_groups, saved["optimizer"]["param_groups"]
    _refuse_new_moments(new.optimizer, saved_groups)
    earlier = saved.pop("scheduler", None) or {}
    if new.follows_evaluations and "num_bad_epochs" in earlier:
        counts = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
        saved["scheduler"] = {name: earlier[name] for name in counts}
        for group, saved_group, old_lr in zip(groups, saved_groups, old_lrs, strict=True):
            group["lr"] *= saved_group["lr"] / old_lr if old_lr else 1  # Keep its reductions.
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
    """torch makes these settings' running averages at the first step, or never."""
    names = ["amsgrad", *(["centered", "momentum"] if isinstance(optimizer, RMSprop) else [])]
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        for name in (name for name in names if group.get(name) and not saved.get(name)):
            raise ConfigError(
                f"optimizer.{name} can't be switched on in the middle of a run, as the checkpoint "
                "has no state for it. Start a new run from these weights with init_from."
            )
