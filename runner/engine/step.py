"""One training step: the updates that its batches lead to."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.types import Batch, StateDict
from runner.engine.gradients import Gradients, Observer, StepParts
from runner.engine.meter import Meter, Number
from runner.engine.passes import Passes
from runner.engine.split_trial import SplitTrial
from runner.errors import ConfigError, did_you_mean
from runner.loading.base import MicroBatch
from runner.optim.scheduled import DEFAULT, LateParameters, OptimizerState, ScheduledOptimizer
from runner.optim.schedulers import Unit
from runner.tasks import BatchResult
from runner.tasks.base import LossOf
from runner.tasks.inspection import deferred_checks, has_fit_step, task_parameters

if TYPE_CHECKING:
    from runner.engine.compiled_step import CompiledState, CompiledStep


Optimizers = Mapping[str, ScheduledOptimizer]


class StepState(TypedDict):
    optimizers: dict[str, OptimizerState]
    scaler: NotRequired[StateDict]
    compiled: NotRequired[CompiledState]
    passes: NotRequired[dict[str, int]]


class TrainStep:
    """Owns all that a step changes besides the weights: optimizers, schedules and the loss scaler.

    A task's `fit_step` gets this object, and calls `update`. Without a `fit_step`, all the
    optimizers minimise the loss of `fit_batch`.
    """

    def __init__(self, parts: StepParts) -> None:
        model, task, optimizers = parts.model, parts.task, parts.optimizers
        self.model, self.task, self.optimizers = model, task, dict(optimizers)
        self.parts, self.scores, self.ranks = parts, parts.scores, parts.ranks
        self._has_fit_step = has_fit_step(task)
        if self._has_fit_step and self.ranks.sharded:
            raise ConfigError(
                f"{type(task).__name__}.fit_step can't be used with trainer.strategy=fsdp. Use ddp."
            )
        for optimizer in self.optimizers.values():
            if optimizer.needs_closure:
                self._check_closure(optimizer)
        self.of_task = task_parameters(task, model)
        """The task's own parameters."""
        trainable = {} if self.ranks.sharded else self.of_task
        self.late = LateParameters(model, trainable, optimizers.values())
        self.gradients = Gradients(parts)
        self.passes = Passes(parts.micro_batch, "training")
        self.held_out_passes = Passes(parts.micro_batch, "evaluation")
        self.meter = Meter(self.ranks, deferred_checks(task))
        self.micro_batches: list[MicroBatch] = []
        """This process's share of each batch of the current step, with its number of rows."""
        self.loss: tuple[Number, Number] = (math.nan, 0)
        """The step's `train/loss`, and the number of items that it is the mean of."""
        self._unchecked = set(optimizers)
        self._evaluating = False
        self._model_for_task = model
        self._compiled: CompiledStep | None = None
        if parts.compile == "step":
            from runner.engine.compiled_step import compiled_step

            self._compiled = compiled_step(parts)
        elif parts.compile:
            self._model_for_task = torch.compile(model)  # type: ignore[assignment]

    @property
    def batches(self) -> list[Batch]:
        return [batch for batch, _ in self.micro_batches]

    def run(self, micro_batches: list[MicroBatch]) -> None:
        self.micro_batches, self.loss = micro_batches, (math.nan, 0)
        if self.late.waiting:
            self.late.admit()
        for each in self.optimizers.values():
            each.lr = each.optimizer.param_groups[0].get("lr")
        if self._has_fit_step:
            self.ranks.broadcast_buffers(self.model)  # As DDP's wrapper does.
        self.make_updates()
        self.meter.loss.add(*self.loss)
        if self.gradients.stepped:
            self.gradients.update_scale()
        self.task.after_step(self.model)
        if self.parts.after_phase:
            self.parts.after_phase("optimizer")

    def make_updates(self) -> None:
        """Train on `self.micro_batches` through `self.gradients`, and set `self.loss`."""
        if self._has_fit_step:
            self.task.fit_step(self._model_for_task, self)
        elif not (self._compiled and self._run_compiled(self._compiled)):
            self._update(self.optimizers, self._fit_batch, exclusive=False)

    def _run_compiled(self, compiled: CompiledStep) -> bool:
        """Try the compiled step. Returns False if the step must run eagerly instead."""
        if len(self.micro_batches) > 1:
            compiled.give_up("it takes one batch a step, without trainer.accumulate")
        (batch, rows), carried = self.micro_batches[0], self.task.carried
        if rows > (self.passes.rows or rows):
            compiled.give_up("it takes a batch in one pass, without trainer.micro_batch")
        if (result := compiled.run(batch, rows)) is None:
            return False
        self._observe(result, rows)
        self.loss = result.loss, result.count
        if not compiled.has_updated:
            loss = result.loss * result.count if result.summed else result.loss
            self._step_optimizers(self.optimizers, loss, self._fit_batch, carried, exclusive=False)
        return True

    def update(self, name: str, loss_of: LossOf) -> Tensor:
        """See `runner.tasks.base.Step`."""
        if name not in self.optimizers:
            raise ConfigError(
                f"There is no optimizer '{name}'. {did_you_mean(name, self.optimizers)}"
            )
        loss = self._update({name: self.optimizers[name]}, loss_of, len(self.optimizers) > 1)
        if name != DEFAULT:
            self.meter.add_values({f"{name}_loss": loss}, self.loss[1])
        return loss

    def _fit_batch(self, batch: Batch) -> BatchResult | Tensor:
        return self.task.fit_batch(self._model_for_task, batch)

    def _observe(self, result: BatchResult, rows: int) -> None:
        if self.scores.evaluators and rows and not (self._has_fit_step and result.output is None):
            with torch.no_grad():
                self.scores.update(self.task, result)
        if result.values:
            self.meter.add_values(result.values, result.count if rows else 0)

    def _update(self, chosen: Optimizers, loss_of: LossOf, exclusive: bool) -> Tensor:
        params = _parameters(chosen)
        stepped = self.gradients.stepped
        if stepped and any(each.optimizer in stepped for each in chosen.values()):
            self.gradients.update_scale()
        carried = self.task.carried
        mean, count, summed = self._compute(chosen, params, loss_of, self._observe, exclusive)
        self.loss = mean, count
        if exclusive and self._unchecked:
            self._check_first_update(next(iter(chosen)), params)
        self._step_optimizers(chosen, mean * count if summed else mean, loss_of, carried, exclusive)
        return mean

    def _compute(
        self,
        chosen: Optimizers,
        params: list[Tensor],
        loss_of: LossOf,
        observe: Observer | None,
        exclusive: bool,
    ) -> tuple[Tensor, Number, bool]:
        """`Gradients.compute` on the step's batches, in passes that fit in memory."""
        passes, parts = self.passes, self.parts

        def compute(batches: list[MicroBatch]) -> tuple[Tensor, Number, bool]:
            turns = iter(range(len(batches)))

            def observe_once(result: BatchResult, rows: int) -> None:
                if passes.rows and isinstance(result.count, Tensor) and result.loss.itemsize == 8:
                    result.count = result.count.double()  # Or the parts' shares would be float32.
                if observe and next(turns) == passes.done:
                    passes.is_spoilt = True
                    observe(result, rows)
                    passes.is_spoilt, passes.done = False, passes.done + 1

            return self.gradients.compute(loss_of, batches, params, observe_once, exclusive)

        how = parts.precision, parts.device, self.ranks, self.scores
        trial = SplitTrial(self.model, self.task, loss_of, *how)
        return passes.run(compute, self.micro_batches, trial, params, next(iter(chosen)))

    def _check_first_update(self, name: str, params: list[Tensor]) -> None:
        trainable = [param for param in params if param.requires_grad]
        if name in self._unchecked and trainable and all(p.grad is None for p in trainable):
            findings.fail(
                "untrained_parameter",
                f"The loss of the update '{name}' doesn't depend on that optimizer's parameters, "
                "so it trains nothing. Look for a detach(), or check the name.",
            )
        self._unchecked.discard(name)

    def _step_optimizers(
        self, chosen: Optimizers, loss: Tensor, loss_of: LossOf, carried: Batch, exclusive: bool
    ) -> None:
        """Step on the gradients of `loss`. The other arguments let a closure recompute them."""
        gradients = self.gradients
        gradients.prepare(chosen)
        for each in chosen.values():
            if each.closures is None:
                gradients.step(each.optimizer)
                continue

            def recompute(optimizer: ScheduledOptimizer = each) -> Tensor:
                self._check_closure(optimizer)
                self.task.carried = carried
                params = _parameters(chosen)
                again, count, summed = self._compute(chosen, params, loss_of, None, exclusive)
                gradients.prepare(chosen)
                return again * count if summed else again

            closure = each.closures.closure(_parameters(chosen), loss, recompute)
            gradients.step(each.optimizer, closure)

    def _check_closure(self, optimizer: ScheduledOptimizer) -> None:
        """Refuse the setups in which an optimizer can't use a closure to recompute the loss."""
        if self.parts.precision == "fp16":
            problem = "with trainer.precision=fp16, which scales it. Use bf16"
        elif self.ranks.sharded:
            problem = "with trainer.strategy=fsdp. Use ddp"
        elif len(self.optimizers) > 1 and not self._has_fit_step:
            problem = "on a loss that other optimizers share. Give the task a fit_step"
        else:
            return
        name = type(optimizer.optimizer).__name__
        raise ConfigError(f"{name} evaluates the loss itself, which it can't do {problem}.")

    def step_schedulers(self, unit: Unit, done: int, metric: float = math.nan) -> None:
        """Step the schedulers of `unit`, of which `done` have passed. `metric` is the monitor's."""
        for each in self.optimizers.values():
            if each.schedule is not None and (call := each.schedule.calls.get(unit)):
                call(done, metric)

    def set_training(self, training: bool) -> None:
        """Switch optimizers like schedule-free ones between training and evaluation weights."""
        self._evaluating = not training
        for each in self.optimizers.values():
            each.set_training(training)

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Swap the evaluation weights into the model, then restore the training ones exactly."""
        params = _parameters({n: each for n, each in self.optimizers.items() if each.has_modes})
        if self._evaluating or not params:
            yield
            return
        before = [param.detach().clone() for param in params]
        self.set_training(False)
        try:
            yield
        finally:
            # Switching back has rounding errors, and evaluating must not change the run.
            self.set_training(True)
            for param, values in zip(params, before, strict=True):
                param.detach().copy_(values)

    def take_metrics(self) -> dict[str, float]:
        """The means since this was last called, and the learning rates."""
        values = self.meter.take("log") | self.scores.compute(self.ranks)
        self.scores.reset()
        metrics = {f"train/{name}": value for name, value in values.items()}
        for name, each in self.optimizers.items():
            if each.lr is not None:
                metrics["lr" if name == DEFAULT else f"lr/{name}"] = each.lr
        return metrics

    def _named_parameters(self) -> dict[str, nn.Parameter]:
        return self.of_task | dict(self.model.named_parameters())

    def halved(self) -> dict[str, int]:
        """The rows in a pass of training and of evaluation, where memory has run out."""
        both = (self.passes, self.held_out_passes)
        return {each.use: each.rows for each in both if each.is_auto and each.rows}

    def state_dict(self) -> StepState:
        state: StepState = {"optimizers": {}}
        for name, each in self.optimizers.items():
            saved = state["optimizers"][name] = each.state_dict()
            if self.late.is_on:
                saved["joined"] = copy.deepcopy(each.joined)
            if added := each.optimizer.param_groups[each.initial_groups :]:
                names = {param: key for key, param in self._named_parameters().items()}
                saved["added_groups"] = [
                    [names[param] for param in group["params"] if param in names] for group in added
                ]
        if self.gradients.scaler is not None:
            state["scaler"] = self.gradients.scaler.state_dict()
        if self._compiled is not None:
            state["compiled"] = self._compiled.state
        if halved := self.halved():
            state["passes"] = halved
        return state

    def load_state_dict(self, state: StepState) -> None:
        weights = self._named_parameters()
        self._unchecked.clear()
        for name, optimizer in self.optimizers.items():
            saved, have = state["optimizers"][name], len(optimizer.optimizer.param_groups)
            for names in saved.get("added_groups", [])[have - optimizer.initial_groups :]:
                optimizer.optimizer.add_param_group({"params": [weights[each] for each in names]})
            optimizer.forget_joined()
            for number, names in enumerate(saved.get("joined", [])):
                for each in names:
                    optimizer.join(number, each, weights[each])
            self.late.is_on = "joined" in saved
            optimizer.load_state_dict(saved, self.ranks.shard_like)
        self.late.refresh()
        if self.gradients.scaler is not None and "scaler" in state:
            self.gradients.scaler.load_state_dict(state["scaler"])
        if self._compiled is not None and "compiled" in state:
            self._compiled.state = copy.deepcopy(state["compiled"])
        for passes in (self.passes, self.held_out_passes):
            if passes.is_auto and passes.use in state.get("passes", {}):
                passes.rows = state["passes"][passes.use]
                passes.announce()


def _parameters(chosen: Optimizers) -> list[Tensor]:
    return [param for each in chosen.values() for param in each.parameters()]
