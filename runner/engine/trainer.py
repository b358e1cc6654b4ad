"""The training loop.

on_train_start
for each epoch:
    on_epoch_start
    for each step:
        on_step_start
        TrainStep.run: forward, backward, on_before_update, update
        the counter advances, and the schedulers with it
        the hooks that evaluate, then those that decide, then those that report:
            on_step_end, on_epoch_end if it has ended, on_due if their schedule says so
        on_metrics, if anything was recorded
        the hooks that save checkpoints, in the same way
on_train_end, however training ended
"""

import copy
import math
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Literal, SupportsFloat, Unpack

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from runner.common import findings
from runner.common.artefacts import prepared
from runner.common.counter import Counter
from runner.common.status import Status
from runner.common.tensors import rng
from runner.common.tensors.devices import choose_device
from runner.common.types import Data
from runner.data.none import NoData
from runner.data.splits import named_sets
from runner.distributed.ranks import Ranks
from runner.engine import checks, state
from runner.engine.evaluation import Evaluation, Scores, evaluate
from runner.engine.gradients import FIRST_SCALE, StepParts, refuse_overflow
from runner.engine.held import HeldState, refuse_unsaved
from runner.engine.hook import Event, Hook, RunInfo
from runner.engine.hook_set import Evaluate, HookSet, Listener
from runner.engine.model_mistakes import ModelTrial
from runner.engine.modes import check_switched, start_training
from runner.engine.monitor import Monitor, Stopping
from runner.engine.step import TrainStep
from runner.engine.trial import keeping_attributes
from runner.errors import ConfigError, NonFiniteError, did_you_mean
from runner.evaluators import Evaluator
from runner.graph import untouched
from runner.loading import Loader, LoadOptions
from runner.loading.base import Batching, BlankLoader
from runner.loading.by_rank import loader_for_rank
from runner.loading.mixing import mixed
from runner.optim.scheduled import ScheduledOptimizer, named_optimizers
from runner.optim.schedulers import Scheduler
from runner.tasks import Classification, Task
from runner.tasks.inspection import has_fit_step, has_own_batch_code, validation_model
from runner.tasks.losses import ignored_label


class Trainer:
    """Trains a model in place. Hooks get this object, and read its attributes.

    Args:
        model: The module to train. It is moved to `device`.
        task: Turns a batch into a loss. The default is classification.
        optimizer: One, or several by name. The default is the task's own, or else AdamW.
        scheduler: A learning-rate scheduler of `optimizer`.
        scheduler_unit: Whether it is stepped after each `step` or each `epoch`. By default it is
            `epoch` for the schedulers that torch documents by epoch, and otherwise `step`.
        evaluators: What is measured on validation data, besides the loss.
        hooks: A list, or a mapping by name. Evaluation every epoch and logging every 50 steps are
            added, unless there is an `Evaluate` or a `Log`, or that name maps to None.
        monitor: The metric that decides which weights are best.
        seed: Fixes the data's order, dropout and augmentation.
        accumulate: How many batches make up a step.
        micro_batch: The most rows in a pass. `auto` halves that whenever memory runs out.
        clip_norm: The largest gradient norm.
        device: `cpu`, `cuda`, `cuda:N` or `mps`; `auto` takes the best there is.
        precision: `fp32`, or `bf16` or `fp16` for autocast.
        compile: Whether training batches go through `torch.compile`. With `step`, the backward
            pass and the update are compiled with them.
        frozen: Modules that stay in evaluation mode, such as frozen batch norm.
        ranks: This process's rank and its peers, if several train together.
        run: The run's id, name, folder and config, under the `runner` command.
        classes: The names of the class ids, to label a confusion matrix with.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        task: Task | None = None,
        optimizer: Optimizer | Mapping[str, Optimizer | ScheduledOptimizer] | None = None,
        scheduler: Scheduler | None = None,
        scheduler_unit: str | None = None,
        evaluators: Iterable[Evaluator] | Mapping[str, Evaluator] = (),
        hooks: Iterable[Hook] | Mapping[str, Hook | None] = (),
        monitor: Monitor | str = "val/loss",
        seed: int = 0,
        accumulate: int = 1,
        micro_batch: int | Literal["auto"] = "auto",
        clip_norm: float | None = None,
        device: str | torch.device = "auto",
        precision: str = "fp32",
        compile: bool | Literal["step"] = False,
        frozen: Sequence[nn.Module] = (),
        ranks: Ranks | None = None,
        run: RunInfo | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        checks.check_arguments(model, task, optimizer, accumulate, micro_batch)
        self.model, self.task = model, Classification() if task is None else task
        self.seed, self.accumulate, self.precision = seed, accumulate, precision
        self.frozen, self.run, self.classes = frozen, run, classes
        self.ranks = ranks or Ranks()
        self.device = choose_device(device)
        if not self.ranks.sharded:  # FSDP calls prepare() earlier, before it shards the model.
            self.task.prepare(model.to(self.device), self.device)
        given = self.task.own_optimizers(model) if optimizer is None else optimizer
        optimizers = named_optimizers(model, given, scheduler, scheduler_unit)
        checks.check_coverage(model, self.task, optimizers.values())
        self.scores = Scores(evaluators, ignored_label(self.task), classes)
        self.monitor = Monitor(monitor) if isinstance(monitor, str) else monitor
        self.monitor.resolve_mode(self.scores.val_directions | {"train/loss": "min"})
        for schedule in filter(None, (each.schedule for each in optimizers.values())):
            schedule.follow_monitor(self.monitor.direction)
        self.hooks = HookSet(hooks, self.task.own_hooks())
        on_training = copy.deepcopy(self.scores.evaluators) if self.task.evaluate_training else {}
        before_update = self.hooks.emitter("on_before_update", self)
        after_phase = self.hooks.emitter("after_phase", self)
        settings = clip_norm, precision, compile, self.device, self.ranks
        hooked, scores = (before_update, after_phase), Scores(on_training)
        parts = StepParts(model, self.task, optimizers, scores, *settings, *hooked, micro_batch)
        self.step: TrainStep = getattr(self.task, "make_step", TrainStep)(parts)
        self.stopping = Stopping(self.ranks)
        self.held = HeldState(self)
        self.changed_flags = state.ChangedFlags(model)
        self._is_checked = run is not None  # The command checks a run before it makes its folder.
        self.history: deque[dict[str, float]] = deque(maxlen=10_000)
        """The latest rows of metrics."""
        self._begin(BlankLoader(LoadOptions()), {}, Counter(None, epochs=1))

    def _begin(self, train: Loader, val: dict[str, Loader], counter: Counter) -> None:
        """Reset the state that belongs to a single `fit`."""
        self.train_data, self.counter, self.validation = train, counter, Validation(self, val)
        self.val_data = next(iter(val.values()), None)
        """The first validation set."""
        self.status = Status.RUNNING
        self.metrics: dict[str, float] = {}
        """The last value of each metric."""
        self.between_steps = False
        """Whether the loop has ended without an exception, so that the state is safe to save."""
        self._row: dict[str, float] = {}
        for part in (self.monitor, self.stopping, self.step.meter, self.step.scores):
            part.reset()

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, or the first of several."""
        return next(iter(self.step.optimizers.values())).optimizer

    def fit(
        self,
        train: Data,
        val: Data = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        resume: state.TrainerState | None = None,
        **loading: Unpack[Batching],
    ) -> dict[str, float]:
        """Train for `epochs` or `steps`, and return the last value of each metric.

        `train` and `val` are DataLoaders or Datasets, and `val` may be a mapping of several. With
        None for `train`, every batch is None. For a Dataset, `loading` takes `batch_size`,
        `shuffle`, `drop_last`, `workers` and `collate`. `resume` takes a `state_dict()`.
        """
        train_data = self._loaders(NoData() if train is None else train, "train", loading)["train"]
        if loading and isinstance(train, DataLoader) and isinstance(val, DataLoader | None):
            raise ConfigError(
                f"{', '.join(loading)} would have no effect on a DataLoader. "
                "Set it there, or pass the Dataset."
            )
        val_sets = {} if val is None else self._loaders(val, "val", loading)
        per_epoch = train_data.steps_per_epoch(self.accumulate)
        self._begin(train_data, val_sets, Counter(per_epoch, epochs=epochs, steps=steps))
        self.task.counter, planned = self.counter, self.counter.total_steps
        with findings.gathering():
            in_epochs = checks.epochs_in(train_data, epochs, self.counter)
            for schedule in filter(None, (each.schedule for each in self.step.optimizers.values())):
                schedule.choose_unit(in_epochs, planned, "scheduler_unit")
            if train_data.is_blank:
                checks.check_no_epochs(epochs, self.step.optimizers.values(), self.hooks)
            if resume is None and not self._is_checked:
                # A trial batch could advance state that can't be restored, such as an iterator.
                tries_model = not has_own_batch_code(self.task)
                self.check(train_data, planned, bool(val_sets), tries_model)
        self._is_checked = True
        with ExitStack() as cleanup:
            stream = rng.derive_seed(self.seed, "train", self.ranks.rank)
            cleanup.enter_context(rng.fork_rng(stream, self.device))
            for loader in (train_data, *val_sets.values()):
                cleanup.callback(loader.close)
            self.held.add_data()
            restored = None if resume is None else state.upgraded(resume)
            if restored is not None:
                state.restore(self, restored)
            elif has_fit_step(self.task):  # For other tasks, DDP's wrapper does this.
                self.ranks.broadcast_parameters(self.model)
            self.step.set_training(True)
            cleanup.callback(self.step.set_training, False)
            start_training(self.model, self.frozen)
            for listener in (*reversed(self.hooks.listeners["on_train_end"]), None):
                cleanup.push(partial(self._end, listener))
            # Start hooks run again on a resume, so they must not consume training's random numbers.
            with rng.fork_rng(device=self.device):
                self.hooks.start(self)
            self.changed_flags = state.ChangedFlags(self.model)
            self.held.keeper.mark_start()
            if restored is not None:
                state.restore_held(self, restored, is_last=True)
                self.changed_flags.load_state_dict(restored["flags"])
                restored = None
            if isinstance(resume, state.ReadOnce):
                resume.clear()
            self._loop(planned)
            self.step.meter.read()
            if self.counter.finished or (self.stopping.status and self.counter.step > 1):
                self.step.gradients.check_scale(self.counter.step)
            self.between_steps = True
            unfinished = Status.PAUSED if self.stopping.is_paused else Status.INTERRUPTED
            done = Status.FINISHED if self.counter.finished else unfinished
            self.status = self.stopping.status or done
            for hook in self.hooks.values() if self.status is unfinished else ():
                getattr(hook, "before_pause", lambda _: None)(self)
        return self.metrics

    def check(
        self, train: Loader, steps: int | None, evaluates: bool, tries_model: bool = True
    ) -> None:
        """Report the mistakes that a trial batch shows. `steps` is the budget."""
        checks.check_spelling(self.task)
        check_switched(start_training(self.model, self.frozen))
        self.step.late.plan()
        own = [name for name, each in self.step.of_task.items() if each.requires_grad]
        if own and self.ranks.sharded:
            findings.fail(
                "untrained_parameter",
                f"trainer.strategy=fsdp trains only the model, and not {own[0]}. Keep that in the "
                "model, add it to `freeze`, or use ddp.",
            )
        if self.ranks.sharded or not tries_model:  # FSDP tries the model before sharding it.
            return
        trial = ModelTrial(self.model, self.task, train, self.precision)
        trial.check(evaluates)
        if (axis := trial.conventions.get("class_axis")) is not None:
            # Keep the class axis that the trial inferred: a later batch's shape may be ambiguous.
            self.task.conventions = {**self.task.conventions, "class_axis": axis}
        may_skip = self.precision == "fp16" and not has_fit_step(self.task)
        # Try the loss scale that skipping every step would reach, less a margin for other batches.
        # What fails even at a scale of 0 is no overflow, and is left for a replay to name.
        least = FIRST_SCALE * 0.5 ** (min(steps or 0, 40) + 3)
        if may_skip and steps and trial.overflows(least) and not trial.overflows(0):
            refuse_overflow()

    def _end(
        self, listener: Listener | None, _: object, error: BaseException | None, __: object
    ) -> None:
        """Call one `on_train_end`. Every hook gets to clean up, even if another has raised."""
        if error is not None:
            self.status = Status.after(error)
        if listener is not None:
            listener(self)

    def _loop(self, planned: int | None) -> None:
        """Take steps until training ends. `planned` is the total that schedulers were sized for."""
        counter, hooks, step, clock = self.counter, self.hooks, self.step, self.step.meter.clock
        began = time.monotonic() - counter.minutes * 60
        by_minute = any(hook.schedule and hook.schedule.unit == "minute" for hook in hooks.values())
        same_clock = self.ranks.all_reduce_max(by_minute)[0]
        clock.switch("hooks")
        for hook in hooks.values() if self.val_data and not counter.step else ():
            due = hook.schedule
            if isinstance(hook, Evaluate) and due and due.start == 0 and due.unit != "never":
                self.validation.run_before_training(hook.batches)
        while not self.ending:
            clock.switch("hooks")
            if counter.is_first_step_of_epoch:
                self.task.carried = None
                hooks.emit("on_epoch_start", self)
            position = (counter.epoch, counter.step_in_epoch, self.accumulate)
            clock.switch("loading")
            for batches, ends_epoch in self.train_data.steps(*position):
                if self.task.mixup or self.task.cutmix:
                    how = self.task.mixup, self.task.cutmix, self.train_data.options, counter.step
                    batches = [mixed(part, *how, number) for number, part in enumerate(batches)]
                clock.switch("hooks")
                if ends_epoch is not None:
                    counter.set_epoch_length(ends_epoch)
                for listener in hooks.listeners["on_step_start"]:
                    listener(self)
                clock.switch("compute")
                step.run(batches)
                for _, rows in batches:
                    clock.samples += rows
                minutes = (time.monotonic() - began) / 60
                counter.advance(self.ranks.all_reduce_max(minutes)[0] if same_clock else minutes)
                step.step_schedulers("step", counter.step)
                if counter.epoch_ended:
                    step.step_schedulers("epoch", counter.epoch)
                    if planned is not None and counter.total_steps != planned:
                        checks.check_planned_length(step.optimizers.values(), planned, counter)
                clock.switch("hooks")
                if self._after_step():
                    return
                clock.switch("loading")

    def _after_step(self) -> bool:
        """Evaluate, decide, report and checkpoint. Returns whether to leave the loop."""
        self.hooks.after_step(self, checkpoint_stage=False)
        self.validation.read_recorded(self._row)
        signal, any_row = self.stopping.agree(bool(self._row))
        if ending := self.ending:
            self.hooks.catch_up(self)
        if self._row:
            self.flush()
        if any_row:
            self.stopping.agree()  # A hook may have said stop on seeing the row.
        self.hooks.after_step(self, checkpoint_stage=True)
        if after_phase := self.step.parts.after_phase:
            after_phase("hooks")
        return ending or bool(signal) or self.stopping.is_paused

    @property
    def ending(self) -> bool:
        """Whether no step will follow, because the budget is spent or a hook said stop."""
        return self.stopping.status is not None or self.counter.finished

    @property
    def signal(self) -> int:
        """The number of the signal that will stop training after this step, or 0."""
        return self.stopping.signal

    def stop(self, status: str = "early_stopped") -> None:
        """End training after this step. At the end of the budget, the run counts as finished."""
        self.stopping.ask(status, too_late=self.counter.finished)

    def record(self, values: Mapping[str, SupportsFloat]) -> None:
        """Add values to this step's row of metrics."""
        if "step" in values or "epoch" in values:
            raise ConfigError("Each row has its `step` and `epoch` already. Record other names.")
        self._row.update({name: float(value) for name, value in values.items()})

    def flush(self) -> None:
        """Hand what was recorded to the hooks, as one row."""
        row = {"step": self.counter.step, "epoch": self.counter.epoch} | self._row
        self.metrics.update(self._row)
        self._row = {}
        self.history.append(row)
        self.step.gradients.check_scale(None)
        self.report("on_metrics", row)

    def publish(self, name: str, artefact: Mapping[str, object]) -> None:
        """Hand an image, a text, a table or a matrix to the hooks that show and store them."""
        self.report("on_artefact", name, prepared(name, artefact, self.classes))

    def report(self, event: Event, *arguments: object) -> None:
        if self.hooks.listeners[event]:
            with rng.fork_rng(device=self.device):  # Reporting must not affect training's RNG.
                self.hooks.emit(event, self, *arguments)

    def validate(self, batches: int | None = None) -> None:
        """Evaluate now, and let the monitor and a plateau schedule act on it."""
        if self.validation.sets:
            self.validation.run(batches)

    def evaluate(
        self, data: Data, *, split: str = "val", **loading: Unpack[Batching]
    ) -> dict[str, float]:
        """Score `data`, or a mapping of several sets. The values are named `<split>/<name>`."""
        loaders = self._loaders(data, split, loading)
        try:
            return self.score(loaders).metrics
        finally:
            for loader in loaders.values() if not isinstance(data, Loader) else ():
                loader.close()

    def score(self, loaders: Mapping[str, Loader], batches: int | None = None) -> Evaluation:
        model = validation_model(self.task, self.model)
        self.ranks.broadcast_buffers(model)
        how = self.precision, batches, self.step.held_out_passes
        scoring = partial(evaluate, model, self.task, loaders, self.scores, *how)
        watching = self.held.attributes.watching_evaluation()
        with self.step.meter.clock.timing("evaluation"), self.step.evaluation_weights(), watching:
            return self.ranks.with_weights(model, scoring, casts=True)

    def _loaders(self, data: Data, split: str, loading: Batching) -> dict[str, Loader]:
        for name in loading:
            if name not in Batching.__annotations__:
                advice = did_you_mean(name, (*Batching.__annotations__, "epochs", "steps"))
                raise ConfigError(f"There is no argument '{name}'. {advice}")
        options = LoadOptions(seed=self.seed, device=self.device, ranks=self.ranks, **loading)
        options = replace(options, shard=self.train_data.options.shard)
        sets = named_sets(split, data).items()
        return {name: loader_for_rank(each, options.for_split(split)) for name, each in sets}

    def state_dict(self) -> state.TrainerState:
        """A copy of all that `fit(resume=...)` needs. Take it in the checkpoint stage."""
        refuse_unsaved((captured := state.capture(self))["processes"])
        return copy.deepcopy(captured)


class Validation:
    """Runs validation during one `fit`, and updates the monitor. `sets` may be empty."""

    def __init__(self, trainer: Trainer, sets: dict[str, Loader]) -> None:
        self._trainer, self.sets = trainer, sets
        self.recent_loss = math.nan
        """The mean training loss between the last two evaluations."""
        evaluated = trainer.scores.val_directions.keys() | ({"train/loss"} if sets else set())
        self.monitors_records = trainer.monitor.metric not in evaluated
        """Whether the monitored value may come from `trainer.record` instead."""
        self._count = 0

    def run(self, batches: int | None) -> None:
        trainer = self._trainer
        self.recent_loss = trainer.step.meter.take("evaluation").get("loss", math.nan)
        with trainer.step.evaluation_weights():
            trainer.report("on_evaluation_start")
            found = trainer.score(self.sets, batches)
            if not math.isfinite(loss := found.metrics.get("val/loss", 0.0)):
                raise NonFiniteError(
                    f"The validation loss is {loss} at step {trainer.counter.step}.\n"
                    "Try a lower optimizer.lr, and check the validation data for NaN."
                )
            trainer.record(found.metrics)
            self._count += 1
            values = found.metrics | {"train/loss": self.recent_loss}
            if trainer.monitor.metric in values:
                self._update_monitor(values[trainer.monitor.metric])
            for name, artefact in found.artefacts.items():
                trainer.publish(name, artefact)
            trainer.report("on_evaluation_end", found.metrics)

    def run_before_training(self, batches: int | None) -> None:
        """Report the starting weights' values, and leave no trace on what training does.

        The monitor never sees them, so they can't be the best, stop a run or lower its rate.
        """
        trainer = self._trainer
        with ExitStack() as stack:
            for loader in (trainer.train_data, *self.sets.values()):
                stack.enter_context(loader.keeping_position())
                stack.callback(loader.close)
            stack.enter_context(keeping_attributes(trainer.task))
            if not trainer.ranks.sharded:  # A layer may initialise itself from its first batch.
                model = validation_model(trainer.task, trainer.model)
                stack.enter_context(untouched(model, large_frozen=False))
            for hook in trainer.hooks.values():  # It gets no event, but may speed evaluation up.
                if around := getattr(hook, "around_first_evaluation", None):
                    stack.enter_context(around(trainer))
            found = trainer.score(self.sets, batches)
        for name, artefact in found.artefacts.items():
            trainer.publish(name, artefact)
        trainer.history.append(row := {"step": 0, "epoch": 0} | found.metrics)
        trainer.report("on_metrics", row)

    def read_recorded(self, row: dict[str, float]) -> None:
        """Update the monitor if a hook has recorded its metric this step, in any process."""
        trainer, monitor = self._trainer, self._trainer.monitor
        if not self.monitors_records or monitor.step == trainer.counter.step:
            return
        own = row.get(monitor.metric)
        if trainer.ranks.all_reduce_max(own is not None)[0]:
            self._update_monitor(next(v for v in trainer.ranks.gather(own) if v is not None))
            trainer.report("after_recorded_monitor")
        elif monitor.step is None:
            has_first_evaluation = self._count == 1 and "val/loss" in row
            is_expected = has_first_evaluation and monitor.metric.startswith("val/")
            if is_expected or trainer.counter.finished:
                monitor.report_missing([*(trainer.metrics | row)], is_expected and monitor.strict)

    def _update_monitor(self, value: float) -> None:
        counter = self._trainer.counter
        self._trainer.monitor.update(value, counter.step)
        self._trainer.step.step_schedulers("evaluation", counter.epoch, value)
