"""One training step: the forward and backward passes of its batches, and the update."""

from collections.abc import Callable, Mapping
from typing import NotRequired, TypedDict

import torch
from torch import Tensor, nn

from runner.common.devices import PRECISIONS, autocast
from runner.common.types import Batch, StateDict
from runner.distributed.ranks import Ranks
from runner.engine.hook import Phase
from runner.engine.meter import Meter, Number
from runner.engine.optimizers import DEFAULT, OptimizerState, ScheduledOptimizer, SchedulerUnit
from runner.engine.scores import Scores
from runner.errors import ConfigError
from runner.loading.base import MicroBatch
from runner.tasks import BatchResult, Task, as_result

LossOf = Callable[[Batch], BatchResult | Tensor]
_NOMINAL_ROWS = 32


class StepState(TypedDict):
    optimizers: dict[str, OptimizerState]
    scaler: NotRequired[StateDict]


class TrainStep:
    """Owns all that a step changes besides the weights: optimizers, schedules and the loss scaler.

    Args:
        model: The module that is trained.
        task: Turns a batch into a loss.
        optimizers: By name. They all descend on that one loss.
        scores: Evaluators to run on the training batches.
        precision: `fp32`, or `bf16` or `fp16` for autocast.
        compile: Whether the task gets the model through `torch.compile`.
        after_phase: Called after each part of the step, for a profiler.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        optimizers: Mapping[str, ScheduledOptimizer],
        scores: Scores,
        *,
        precision: str,
        compile: bool,
        device: torch.device,
        ranks: Ranks,
        after_phase: Callable[[Phase], None] | None,
    ) -> None:
        if precision not in PRECISIONS:
            raise ConfigError(f"precision must be fp32, bf16 or fp16, not '{precision}'.")
        self.model, self.task, self.optimizers, self.scores = model, task, dict(optimizers), scores
        self.precision, self.device, self.ranks = precision, device, ranks
        self.meter = Meter(ranks)
        self.scaler = torch.amp.GradScaler(device.type) if precision == "fp16" else None
        self._called: nn.Module = torch.compile(model) if compile else model  # type: ignore[assignment]
        self._after_phase = after_phase

    def run(self, batches: list[MicroBatch]) -> None:
        """One update of every optimizer, from the gradient of the mean loss over `batches`."""
        owned = [(optimizer, optimizer.parameters()) for optimizer in self.optimizers.values()]
        params = [param for _, each in owned for param in each]
        for param in params:  # Not `optimizer.zero_grad()`, which costs ten times as much.
            param.grad = None
        self.meter.loss.add(*self._gradients(self._fit_batch, batches, params))
        for optimizer, own_params in owned:
            optimizer.apply_gradients(own_params, self.scaler)
        if self.scaler is not None:
            self.scaler.update()
        self.step_schedulers("step")
        self.task.after_step(self.model)
        if self._after_phase:
            self._after_phase("optimizer")

    def step_schedulers(self, unit: SchedulerUnit, metric: float = 0.0) -> None:
        """A `unit` has passed. With an evaluation comes the monitored `metric`."""
        for optimizer in self.optimizers.values():
            if optimizer.unit == unit:
                optimizer.step_scheduler(metric)

    def take_metrics(self) -> dict[str, float]:
        """The means since this was last called, and the learning rates."""
        values = self.meter.take("log") | self.scores.take(self.ranks)
        rates = {
            "lr" if name == DEFAULT else f"lr/{name}": optimizer.lr
            for name, optimizer in self.optimizers.items()
        }
        return {f"train/{name}": value for name, value in values.items()} | rates

    def _fit_batch(self, batch: Batch) -> BatchResult | Tensor:
        return self.task.fit_batch(self._called, batch)

    def _forward(self, loss_of: LossOf, batch: Batch, rows: int) -> BatchResult:
        if self.precision == "fp32":  # Even an empty context shows in a small model's step.
            result = as_result(loss_of(batch), rows)
        else:
            with autocast(self.precision, self.device):
                result = as_result(loss_of(batch), rows)
        if self.scores.evaluators and rows:
            with torch.no_grad():
                self.scores.update(self.task, result)
        if result.values:
            self.meter.add_values(result.values, result.count if rows else 0)
        return result

    def _forward_in_all(self, loss_of: LossOf, batch: Batch, rows: int) -> BatchResult:
        """Inside DDP's or FSDP's wrapper, which need see only the loss."""
        results = []

        def compute_loss() -> Tensor:
            results.append(self._forward(loss_of, batch, rows))
            return results[0].loss

        loss = self.ranks.forward(self.model, compute_loss)
        results[0].loss = loss
        return results[0]

    def _backward(self, loss: Tensor) -> None:
        if self._after_phase:
            self._after_phase("forward")
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()
        if self._after_phase:
            self._after_phase("backward")

    def _gradients(
        self, loss_of: LossOf, batches: list[MicroBatch], params: list[Tensor]
    ) -> tuple[Tensor, Number]:
        """Give `params` the gradient of the mean over all the batches' items, in all processes.

        Returns that mean, and the number of items.
        """
        if len(batches) > 1 or self.ranks.size > 1:
            return self._accumulate(loss_of, batches, params)
        result = self._forward(loss_of, *batches[0])
        self._backward(result.loss * result.count if result.summed else result.loss)
        return result.loss.detach(), result.count

    def _accumulate(
        self, loss_of: LossOf, batches: list[MicroBatch], params: list[Tensor]
    ) -> tuple[Tensor, Number]:
        # How many items there are (tokens, say, or class weights) is known only afterwards. So each
        # batch is weighted against an estimate, and the gradients are corrected at the end.
        ranks, own_rows = self.ranks, sum(rows for _, rows in batches)
        estimate: Number = own_rows if ranks.size == 1 else _NOMINAL_ROWS * len(batches)
        sums: list[Tensor] = []
        total: Number = 0
        for number, (batch, rows) in enumerate(batches, start=1):
            with ranks.micro_batch(self.model, number, len(batches)):
                result = self._forward_in_all(loss_of, batch, rows)
                count = result.count if rows else 0
                if number == 1 and self.scaler is not None and ranks.size > 1:
                    # Scale as one process would, so that fp16 overflows just when it would there.
                    own = result.loss.new_zeros((), dtype=torch.float32)
                    everyone = ranks.all_reduce_sum(own + (own_rows if batches[1:] else count))
                    estimate = everyone + (everyone == 0)
                self._backward(result.loss * (count / (1 if result.summed else estimate)))
            weighted = result.loss.detach().float() * count
            if isinstance(count, Tensor) or not count:  # A mean over nothing may be NaN.
                is_empty = torch.as_tensor(count == 0, device=weighted.device)
                weighted = weighted.masked_fill(is_empty, 0)
            sums.append(weighted)
            total = total + count
        loss_sum = sum(sums[1:], sums[0])
        if ranks.size > 1:
            total = torch.as_tensor(total, dtype=loss_sum.dtype, device=loss_sum.device)
            loss_sum, total = ranks.all_reduce_sum(torch.stack([loss_sum, total]))
        divisor = total + (total == 0)
        correction = ranks.size if result.summed else estimate * ranks.size / divisor
        if isinstance(correction, Tensor) or correction != 1:
            for param in params:
                if param.grad is not None:
                    ranks.local_shard(param.grad).mul_(correction)
        return loss_sum / divisor, total

    def state_dict(self) -> StepState:
        optimizers = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        state: StepState = {"optimizers": optimizers}
        if self.scaler is not None:
            state["scaler"] = self.scaler.state_dict()
        return state

    def load_state_dict(self, state: StepState) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name], self.ranks)
        if self.scaler is not None and "scaler" in state:
            self.scaler.load_state_dict(state["scaler"])
