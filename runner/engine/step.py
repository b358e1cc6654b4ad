"""One training step: the updates that its batches lead to."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.tensors.devices import PRECISIONS
from runner.common.types import Batch, StateDict
from runner.distributed.ranks import Ranks
from runner.engine import checks
from runner.engine.compiled.step import CompiledState, CompiledStep, warn_of_eager
from runner.engine.evaluation import Scores
from runner.engine.gradients import FIRST_SCALE, Gradients
from runner.engine.hook import Phase
from runner.engine.meter import Meter, Number
from runner.errors import ConfigError, did_you_mean
from runner.loading.base import MicroBatch
from runner.optim.scheduled import (
    DEFAULT,
    Closure,
    LateParameters,
    OptimizerState,
    ScheduledOptimizer,
    checked_clip_norm,
)
from runner.optim.schedulers import Unit
from runner.tasks import BatchResult, Task
from runner.tasks.base import LossOf
from runner.tasks.inspection import deferred_checks, has_fit_step, task_parameters

_HOPELESS_SCALE = 2.0**-24


class StepState(TypedDict):
    optimizers: dict[str, OptimizerState]
    scaler: NotRequired[StateDict]
    compiled: NotRequired[CompiledState]


class TrainStep:
    """Owns all that a step changes besides the weights: optimizers, schedules and the loss scaler.

    A task's `fit_step` gets this object, and calls `update`.

    Args:
        model: The module that is trained.
        task: Turns a batch into a loss.
        optimizers: By name. Unless the task has a `fit_step`, they all descend on one loss.
        scores: Evaluators to run on the training batches.
        clip_norm: The largest gradient norm of an update, for optimizers without their own.
        precision: `fp32`, or `bf16` or `fp16` for autocast.
        compile: Whether the task gets the model through `torch.compile`; or `step`, to compile
            the backward pass and the update with it.
        before_update: Called with an optimizer's name, when its gradients are ready to be clipped.
        after_phase: Called after each part of the step, for a profiler.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        optimizers: Mapping[str, ScheduledOptimizer],
        scores: Scores,
        *,
        clip_norm: float | None,
        precision: str,
        compile: bool | Literal["step"],
        device: torch.device,
        ranks: Ranks,
        before_update: Callable[[str], None] | None,
        after_phase: Callable[[Phase], None] | None,
    ) -> None:
        if precision not in PRECISIONS:
            raise ConfigError(f"precision must be fp32, bf16 or fp16, not '{precision}'.")
        self.model, self.task, self.optimizers, self.scores = model, task, dict(optimizers), scores
        self.clip_norm, self.precision, self.ranks = checked_clip_norm(clip_norm), precision, ranks
        self._has_fit_step = has_fit_step(task)
        if self._has_fit_step and ranks.sharded:
            raise ConfigError(
                f"{type(task).__name__}.fit_step can't be used with trainer.strategy=fsdp. Use ddp."
            )
        for name, optimizer in self.optimizers.items():
            if optimizer.needs_closure:
                self._check_closure(name)
        overlap = not self._has_fit_step
        self.of_task = task_parameters(task, model)
        self.late = LateParameters(
            model, {} if ranks.sharded else self.of_task, optimizers.values()
        )
        self.gradients = Gradients(model, task, precision, device, ranks, overlap, after_phase)
        self.meter = Meter(ranks, deferred_checks(task))
        self.micro_batches: list[MicroBatch] = []
        """The step in progress: this process's share of each batch, and its rows."""
        self.loss: tuple[Number, Number] = (math.nan, 0)
        """Its `train/loss`, and the number of items which that is the mean of."""
        self._called: nn.Module = torch.compile(model) if compile and compile != "step" else model  # type: ignore[assignment]
        self._before_update, self._after_phase = before_update, after_phase
        self._scaled: set[str] = set()
        self._unchecked = set(optimizers)
        self._evaluating = False
        self._compiled = self._compiled_step(device) if compile == "step" else None

    def _compiled_step(self, device: torch.device) -> CompiledStep | None:
        obstacles = {
            "the task has a fit_step": self._has_fit_step,
            "it is for one process": self.ranks.size > 1,
            "fp16 needs a loss scaler; use bf16": self.precision == "fp16",
            "it is for a CPU or CUDA": device.type not in ("cpu", "cuda"),
            "the optimizer needs a closure": any(
                each.needs_closure for each in self.optimizers.values()
            ),
        }
        for reason in (reason for reason, holds in obstacles.items() if holds):
            warn_of_eager(reason)
            return None
        parts = (self.model, self.task, self.optimizers, self.clip_norm, self.precision, device)
        return CompiledStep(*parts, self._before_update is None, bool(self.scores.evaluators))

    @property
    def batches(self) -> list[Batch]:
        """The batches of the step in progress. There are several only under accumulation."""
        return [batch for batch, _ in self.micro_batches]

    def run(self, micro_batches: list[MicroBatch]) -> None:
        self.micro_batches, self.loss = micro_batches, (math.nan, 0)
        if self.late.waiting:
            self.late.admit()
        for each in self.optimizers.values():
            each.lr = each.optimizer.param_groups[0].get("lr")
        if self._has_fit_step:
            self.ranks.broadcast_buffers(self.model)  # As DDP's wrapper does.
            self.task.fit_step(self._called, self)
        elif not (self._compiled and self._run_compiled(self._compiled)):
            self._update(self.optimizers, self._fit_batch, False)
        self.meter.loss.add(*self.loss)
        if self._scaled:
            self._update_scale()
        self.task.after_step(self.model)
        if self._after_phase:
            self._after_phase("optimizer")

    def _run_compiled(self, compiled: CompiledStep) -> bool:
        """Returns whether it took the step."""
        if len(self.micro_batches) > 1:
            compiled.give_up("it takes one batch a step, without trainer.accumulate")
        (batch, rows), carried = self.micro_batches[0], self.task.carried
        if (result := compiled.run(batch, rows)) is None:
            return False
        self._observe(result, rows)
        self.loss = result.loss, result.count
        if not compiled.has_updated:
            loss = result.loss * result.count if result.summed else result.loss
            self._descend(self.optimizers, loss, self._fit_batch, carried, False)
        return True

    def update(self, name: str, loss_of: LossOf) -> Tensor:
        """Update the parameters of one optimizer, and no others, on a loss of this step's batches.

        `loss_of(batch)` returns what `fit_batch` may. The result is the detached mean, which is
        logged as `train/<name>_loss`. The step's last one is also `train/loss`.
        """
        if name not in self.optimizers:
            raise ConfigError(
                f"There is no optimizer '{name}'. {did_you_mean(name, self.optimizers)}"
            )
        loss = self._update({name: self.optimizers[name]}, loss_of, len(self.optimizers) > 1)
        if name != DEFAULT:
            self.meter.add_values({f"{name}_loss": loss}, self.loss[1])
        return loss

    def _fit_batch(self, batch: Batch) -> BatchResult | Tensor:
        return self.task.fit_batch(self._called, batch)

    def _observe(self, result: BatchResult, rows: int) -> None:
        if self.scores.evaluators and rows and not (self._has_fit_step and result.output is None):
            with torch.no_grad():
                self.scores.update(self.task, result)
        if result.values:
            self.meter.add_values(result.values, result.count if rows else 0)

    def _update(
        self, chosen: Mapping[str, ScheduledOptimizer], loss_of: LossOf, exclusive: bool
    ) -> Tensor:
        params = _parameters(chosen)
        if not self._scaled.isdisjoint(chosen):
            self._update_scale()
        carried, batches = self.task.carried, self.micro_batches
        mean, count, summed = self.gradients.compute(
            loss_of, batches, params, self._observe, exclusive
        )
        self.loss = mean, count
        if exclusive and self._unchecked:
            self._check_first_update(next(iter(chosen)), params)
        self._descend(chosen, mean * count if summed else mean, loss_of, carried, exclusive)
        return mean

    def _check_first_update(self, name: str, params: list[Tensor]) -> None:
        trainable = [param for param in params if param.requires_grad]
        if name in self._unchecked and trainable and all(p.grad is None for p in trainable):
            findings.fail(
                "untrained_parameter",
                f"The loss of the update '{name}' doesn't depend on that optimizer's parameters, "
                "so it trains nothing. Look for a detach(), or check the name.",
            )
        self._unchecked.discard(name)

    def _descend(
        self,
        chosen: Mapping[str, ScheduledOptimizer],
        loss: Tensor,
        loss_of: LossOf,
        carried: Batch,
        exclusive: bool,
    ) -> None:
        """Step on the gradients of `loss`. The rest is for a closure, which computes them again."""
        self.prepare_gradients(chosen)
        for name, each in chosen.items():
            if each.closures is None:
                self.step_optimizer(name)
                continue

            def recompute(name: str = name) -> Tensor:
                self._check_closure(name)
                self.task.carried = carried
                again, count, summed = self.gradients.compute(
                    loss_of, self.micro_batches, _parameters(chosen), None, exclusive
                )
                self.prepare_gradients(chosen)
                return again * count if summed else again

            self.step_optimizer(name, each.closures.closure(_parameters(chosen), loss, recompute))

    def prepare_gradients(self, chosen: Mapping[str, ScheduledOptimizer]) -> None:
        """Unscale these optimizers' gradients, show them to the hooks, and clip them."""
        scaler, together = self.gradients.scaler, []
        for name, each in chosen.items():
            are_read = self._before_update or each.closures or each.clip_norm or self.clip_norm
            if scaler is not None and are_read:
                scaler.unscale_(each.optimizer)
            if self._before_update:
                self._before_update(name)
            if each.clip_norm is not None:
                nn.utils.clip_grad_norm_(each.parameters(), each.clip_norm)
            elif self.clip_norm is not None:
                together += each.parameters()
        if together and self.clip_norm is not None:
            nn.utils.clip_grad_norm_(together, self.clip_norm)

    def step_optimizer(self, name: str, *closure: Closure) -> None:
        """Under fp16, an update whose gradients overflowed is skipped."""
        optimizer = self.optimizers[name].optimizer
        if self.gradients.scaler is None:
            optimizer.step(*closure)  # type: ignore[arg-type]
        else:
            self.gradients.scaler.step(optimizer, *closure)
            self._scaled.add(name)

    def _update_scale(self) -> None:
        """Once a step, and before an optimizer's second update in it."""
        if self.gradients.scaler is not None:
            self.gradients.scaler.update()
        self._scaled.clear()

    def check_scale(self, steps: int | None) -> None:
        """Under fp16, each skipped update halves the scale. `steps` are given at the end."""
        if (scaler := self.gradients.scaler) is None or not scaler.is_enabled():
            return
        scale = scaler.get_scale()
        if scale < _HOPELESS_SCALE or (steps and scale == FIRST_SCALE * 0.5**steps):
            refuse_overflow()

    def _check_closure(self, name: str) -> None:
        shares_loss = len(self.optimizers) > 1 and not self._has_fit_step
        checks.check_closure(self.optimizers[name], self.precision, self.ranks, shares_loss)

    def step_schedulers(self, unit: Unit, done: int, metric: float = math.nan) -> None:
        """`done` of this unit have passed. With an evaluation comes the monitored `metric`."""
        for each in self.optimizers.values():
            if each.schedule is not None and (call := each.schedule.calls.get(unit)):
                call(done, metric)

    def set_training(self, training: bool) -> None:
        """Switch the optimizers that have one set of weights to train, and one to evaluate."""
        self._evaluating = not training
        for each in self.optimizers.values():
            each.set_training(training)

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Inside, the model has the weights to evaluate and save. Training's come back exactly."""
        params = [
            p for each in self.optimizers.values() if each.has_modes for p in each.parameters()
        ]
        if self._evaluating or not params:
            yield
            return
        before = [param.detach().clone() for param in params]
        self.set_training(False)
        try:
            yield
        finally:
            self.set_training(True)  # This rounds, so how often we evaluate would change the run.
            for param, values in zip(params, before, strict=True):
                param.detach().copy_(values)

    def take_metrics(self) -> dict[str, float]:
        """The means since this was last called, and the learning rates."""
        values = self.meter.take("log") | self.scores.take(self.ranks)
        rates = {named("lr", name): each.lr for name, each in self.optimizers.items()}
        known = {name: rate for name, rate in rates.items() if rate is not None}
        return {f"train/{name}": value for name, value in values.items()} | known

    def _named_parameters(self) -> dict[str, nn.Parameter]:
        return self.of_task | dict(self.model.named_parameters())

    def state_dict(self) -> StepState:
        optimizers = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        for name, each in self.optimizers.items():
            if self.late.is_on:
                optimizers[name]["joined"] = copy.deepcopy(each.joined)
            if added := each.optimizer.param_groups[each.initial_groups :]:
                names = {param: key for key, param in self._named_parameters().items()}
                optimizers[name]["added_groups"] = [
                    [names[param] for param in group["params"] if param in names] for group in added
                ]
        state: StepState = {"optimizers": optimizers}
        if self.gradients.scaler is not None:
            state["scaler"] = self.gradients.scaler.state_dict()
        if self._compiled is not None:
            state["compiled"] = self._compiled.state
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


def refuse_overflow() -> None:
    findings.fail(
        "fp16_overflow",
        "Under fp16 the gradients overflow, so every step is skipped and nothing is learnt. Set "
        "trainer.precision=bf16, or scale the inputs and targets down.",
    )


def _parameters(chosen: Mapping[str, ScheduledOptimizer]) -> list[Tensor]:
    return [param for each in chosen.values() for param in each.parameters()]


def named(metric: str, optimizer: str) -> str:
    """The name under which an optimizer's value is logged."""
    return metric if optimizer == DEFAULT else f"{metric}/{optimizer}"
