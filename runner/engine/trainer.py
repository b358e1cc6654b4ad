"""The training loop."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.common import rng
from runner.common.devices import choose_device
from runner.distributed.ranks import Ranks
from runner.engine import checks, state
from runner.engine.counter import Counter
from runner.engine.evaluation import evaluate
from runner.engine.hook import Hook
from runner.engine.hook_set import HookSet
from runner.engine.meter import Meter
from runner.engine.monitor import Monitor
from runner.engine.optimizers import fastest
from runner.engine.scores import Scores
from runner.engine.step import Updater, autocast
from runner.errors import ConfigError, NonFiniteError
from runner.evaluators import Evaluator
from runner.loading import Loader, LoadOptions, make_loader
from runner.tasks import BatchResult, Classification, Task, as_result

STOPS = (None, "early_stopped", "pruned")


class Trainer:
    """Trains `model` in place. Hooks and tasks read its attributes."""

    counter: Counter
    train_data: Loader
    val_data: Loader | None
    run: Any = None
    """Under the command, the run's `id`, `name`, `folder` and `config`."""
    classes: Sequence[str] | None = None
    """The names of the class ids, to label a confusion matrix with."""

    def __init__(
        self,
        model: nn.Module,
        *,
        task: Task | None = None,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        scheduler_unit: str = "step",
        evaluators: Iterable[Evaluator] | Mapping[str, Evaluator] = (),
        hooks: Iterable[Hook] | Mapping[str, Hook | None] = (),
        monitor: Monitor | str = "val/loss",
        seed: int = 0,
        accumulate: int = 1,
        clip_norm: float | None = None,
        device: str | torch.device = "auto",
        precision: str = "fp32",
        compile: bool = False,
        frozen: Sequence[nn.Module] = (),
        ranks: Ranks | None = None,
    ) -> None:
        if type(accumulate) is not int or accumulate < 1:
            raise ConfigError(f"accumulate must be at least 1, not {accumulate!r}.")
        checks.check_kinds(model, task, optimizer, clip_norm)
        self.ranks = ranks or Ranks()
        self.device = choose_device(device)
        self.model = model
        self.task = Classification() if task is None else task
        if not self.ranks.sharded:  # Or this was done before the model was cut up.
            self.task.prepare(model.to(self.device), self.device)
        if optimizer is None:
            factory, settings = fastest(torch.optim.AdamW, model, {})
            optimizer = factory(model.parameters(), **settings)
        checks.check_wiring(model, self.task, optimizer, scheduler)
        self._left_out = checks.frozen_outside(model, optimizer)
        self.optimizer = optimizer
        self.updater = Updater(
            optimizer, scheduler, scheduler_unit, clip_norm, precision, self.device, self.ranks
        )
        self.scores = Scores(evaluators)
        on_training = self.scores.evaluators if self.task.evaluate_training else {}
        self.train_scores = Scores(copy.deepcopy(on_training))
        self.monitor = Monitor(monitor) if isinstance(monitor, str) else monitor
        directions = {f"val/{name}": better for name, better in self.scores.directions.items()}
        self.monitor.settle(directions | {"train/loss": "min"})
        if self.updater.scheduler_unit == "evaluation" and scheduler.mode != self.monitor.mode:
            scheduler.mode = self.monitor.mode
            scheduler.best = scheduler.mode_worse = -scheduler.mode_worse
        self.hooks = HookSet(hooks)
        self.seed, self.accumulate, self.precision = seed, accumulate, precision
        self.frozen = frozen
        self._compiled: Any = torch.compile(model) if compile else model
        self.signal = 0
        """Set to a signal's number, from its handler, to stop after the step in progress."""
        self.history: deque[dict[str, float]] = deque(maxlen=10_000)
        """The latest rows of metrics."""

    def fit(
        self,
        train: Any,
        val: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        resume: dict[str, Any] | None = None,
        **loading: Any,
    ) -> dict[str, float]:
        """Train for `epochs` or `steps`, and return the last value of each metric.

        `train` and `val` are DataLoaders or Datasets. For a Dataset, `loading` takes `batch_size`,
        `shuffle`, `drop_last`, `workers` and `collate`. `resume` takes a `state_dict()`.
        """
        self.train_data = self._loader(train, "train", loading)
        checks.check_loading_applies(loading, train, val)
        self.val_data = None if val is None else self._loader(val, "val", loading)
        steps_per_epoch = self.train_data.steps_per_epoch(self.accumulate)
        self.counter = self.task.counter = Counter(steps_per_epoch, epochs=epochs, steps=steps)
        self.meter = Meter(self.ranks)
        self.monitor.reset()
        self.metrics: dict[str, float] = {}
        self.status = "running"
        self.stop_status: str | None = None
        self._stop_asked: str | None = None
        self.between_steps = False
        """Whether the loop was left in good order, with a state that is fit to save."""
        self._row: dict[str, float] = {}
        with ExitStack() as cleanup:
            stream = rng.derive_seed(self.seed, "train", self.ranks.rank)
            cleanup.enter_context(rng.fork_rng(stream, self.device))
            for loader in filter(None, (self.train_data, self.val_data)):
                cleanup.callback(loader.close)
            if resume is not None:
                checks.check_resume(resume)
                state.restore(self, resume)
            self.model.train()
            for module in self.frozen:
                module.eval()
            for listener in (*reversed(self.hooks.listeners["on_train_end"]), None):
                cleanup.push(partial(self._end, listener))
            with rng.fork_rng(device=self.device):  # Or a resume would draw these twice.
                self.hooks.start(self)
            self._loop()
            self.meter.read()
            self.between_steps = True
            self.status = self.stop_status or ("finished" if self.ending else "interrupted")
        return self.metrics

    def _end(self, listener: Callable[[Any], None] | None, failure: Any, *_: object) -> None:
        """Every hook gets to clean up, also after another has failed to."""
        if failure is not None:
            self.status = "interrupted" if issubclass(failure, KeyboardInterrupt) else "failed"
        if listener is not None:
            listener(self)

    def _loop(self) -> None:
        counter, hooks, updater = self.counter, self.hooks, self.updater
        fit = self.ranks.synchronised(self.model, self._fit_function())
        on_step_start = hooks.listeners["on_step_start"]
        self._began = time.monotonic() - counter.minutes * 60
        self._agree_on_time = self.ranks.size > 1 and self.ranks.largest(hooks.use_minutes)[0]
        while not self.ending:
            if counter.is_first_step_of_epoch:
                hooks.emit("on_epoch_start", self)
            position = (counter.epoch, counter.step_in_epoch, self.accumulate)
            for group, ends_epoch in self.train_data.groups(*position):
                if ends_epoch is not None:
                    counter.set_epoch_length(ends_epoch)
                for listener in on_step_start:
                    listener(self)
                updater.step(fit, group, self.meter)
                self.task.after_step(self.model)
                counter.advance()
                if updater.scheduler_unit == "epoch" and counter.epoch_ended:
                    updater.scheduler.step()
                if self._after_step():
                    return

    def _fit_function(self) -> Callable[[Any, int], BatchResult]:
        task, model, scores = self.task, self._compiled, self.train_scores

        def fit(batch: Any, rows: int) -> BatchResult:
            if self.precision == "fp32":
                result = as_result(task.fit_batch(model, batch), rows)
            else:
                with autocast(self.precision, self.device):
                    result = as_result(task.fit_batch(model, batch), rows)
            if scores.evaluators and rows:
                with torch.no_grad():
                    scores.update(task, result)
            return result

        return fit

    def _after_step(self) -> bool:
        """Evaluate, decide, report, checkpoint. Returns whether to leave the loop."""
        counter, hooks = self.counter, self.hooks
        if self.updater.lap:
            self.updater.lap("optimizer")
        minutes = (time.monotonic() - self._began) / 60
        counter.minutes_before_step = counter.minutes
        counter.minutes = self.ranks.largest(minutes)[0] if self._agree_on_time else minutes
        hooks.after_step(self, checkpoint_stage=False)
        signal, reporting = self._agree() if self.ranks.size > 1 else (self.signal, False)
        ending = self.ending
        if ending:
            hooks.catch_up(self)
        elif signal:
            self.signal = int(signal)
        if self._row:
            self.flush()
        if reporting:
            self._agree()  # A hook may have said stop on seeing the row.
        hooks.after_step(self, checkpoint_stage=True)
        if self.updater.lap:
            self.updater.lap("hooks")
        return ending or bool(signal)

    def _agree(self) -> tuple[int, bool]:
        """Stop if any process asked to. Returns any one's signal, and whether any has a row."""
        asked = STOPS.index(self._stop_asked or self.stop_status)
        signal, stop, reporting = self.ranks.largest(self.signal, asked, bool(self._row))
        self.stop_status = STOPS[int(stop)]
        return int(signal), bool(reporting)

    @property
    def ending(self) -> bool:
        """Whether no step will follow, because the budget is spent or a hook said stop."""
        return self.stop_status is not None or self.counter.finished

    def stop(self, status: str = "early_stopped") -> None:
        """End training after this step. At the end of the budget, the run counts as finished."""
        if status not in STOPS:
            raise ConfigError(f"A run can stop as early_stopped or pruned, not as '{status}'.")
        if not self.counter.finished:
            self._stop_asked = status
            if self.ranks.size == 1:  # Several must first agree, or one would end alone.
                self.stop_status = status

    def record(self, values: Mapping[str, Any]) -> None:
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
        if self._left_out:
            checks.check_thawed(self._left_out, self.optimizer)
        self._tell("on_metrics", row)

    def publish(self, name: str, artefact: dict[str, Any]) -> None:
        """Hand a table or matrix to the hooks that show and store such things."""
        if artefact.get("kind") == "matrix" and len(self.classes or ()) == len(artefact["rows"]):
            artefact = {"labels": self.classes} | artefact
        self._tell("on_artefact", name, artefact)

    def _tell(self, event: str, *arguments: Any) -> None:
        if self.hooks.listeners[event]:
            with rng.fork_rng(device=self.device):  # How often we report must not matter.
                self.hooks.emit(event, self, *arguments)

    def validate(self) -> None:
        """Evaluate now, and let the monitor and a plateau schedule act on it."""
        if self.val_data is None:
            return
        self.recent_loss = self.meter.take("evaluation").get("loss", math.nan)
        self._tell("on_evaluation_start")
        metrics = self.evaluate(self.val_data)
        if not math.isfinite(metrics["val/loss"]):
            raise NonFiniteError(
                f"The validation loss is {metrics['val/loss']} at step {self.counter.step}.\n"
                "Try a lower optimizer.lr, and check the validation data for NaN."
            )
        self.record(metrics)
        self.monitor.update(metrics | {"train/loss": self.recent_loss}, self.counter.step)
        if self.updater.scheduler_unit == "evaluation":
            self.updater.scheduler.step(self.monitor.value)
        for name, artefact in self.scores.artefacts().items():
            self.publish(f"val/{name}", artefact)
        self._tell("on_evaluation_end", metrics)

    def evaluate(self, data: Any, *, split: str = "val", **loading: Any) -> dict[str, float]:
        """Score `data`. The values are named `<split>/<name>`."""
        loader = self._loader(data, split, loading)
        model = self.task.validation_model(self.model)
        self.ranks.share_buffers(model)
        try:
            scoring = partial(evaluate, model, self.task, loader, self.scores, self.precision)
            values = self.ranks.with_weights(model, scoring)
        finally:
            if loader is not data:
                loader.close()
        return {f"{split}/{name}": value for name, value in values.items()}

    def _loader(self, data: Any, split: str, loading: dict[str, Any]) -> Loader:
        checks.check_loading(loading)
        if split != "train":
            loading = loading | {"shuffle": False, "drop_last": False}
        options = LoadOptions(
            seed=self.seed, split=split, device=self.device, ranks=self.ranks, **loading
        )
        return make_loader(data, options)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that `fit(resume=...)` needs. Take it in the checkpoint stage."""
        return copy.deepcopy(state.capture(self))
