"""From a loss to an update: backward, loss scaling, averaging, clipping and stepping."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from runner.common import findings
from runner.common.tensors import torch_compat
from runner.common.tensors.devices import PRECISIONS, autocast, map_tensors, to_device
from runner.common.types import Batch
from runner.distributed.ranks import Ranks
from runner.engine.evaluation import Scores
from runner.engine.hook import Phase
from runner.engine.meter import Number
from runner.engine.whole_batch import PartsOfStep
from runner.errors import ConfigError
from runner.loading.base import MicroBatch
from runner.optim.scheduled import Closure, ScheduledOptimizer, checked_clip_norm
from runner.tasks import BatchResult, Task, as_result
from runner.tasks.base import LossOf
from runner.tasks.inspection import has_fit_step, task_parameters

Observer = Callable[[BatchResult, int], None]
"""A callback that gets each batch's result and its number of rows."""
Backward = Callable[[Tensor], object]
FIRST_SCALE = 2.0**16
_HOPELESS_SCALE = 2.0**-24
_NOMINAL_ROWS = 32


@dataclass(frozen=True)
class StepParts:
    """What the trainer builds a step from. Most are its arguments of the same names."""

    model: nn.Module
    task: Task
    optimizers: Mapping[str, ScheduledOptimizer]
    scores: Scores
    """The evaluators to run on the training batches."""
    clip_norm: float | None
    precision: str
    compile: bool | Literal["step"]
    device: torch.device
    ranks: Ranks
    before_update: Callable[[str], None] | None
    """Called with an optimizer's name, when its gradients are ready to be clipped."""
    after_phase: Callable[[Phase], None] | None
    """Called after each part of the step, for a profiler."""
    micro_batch: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ConfigError(f"precision must be fp32, bf16 or fp16, not '{self.precision}'.")
        checked_clip_norm(self.clip_norm)


class Gradients:
    """The operations that every kind of step is made of. It owns the loss scaler.

    An update is `compute`, `prepare`, `step` and `update_scale`. A step that runs the forward pass
    itself calls `clear`, `backward` and `average` in place of `compute`.
    """

    def __init__(self, parts: StepParts) -> None:
        self.model, self.task, self.ranks = parts.model, parts.task, parts.ranks
        self.precision, self.device, self.clip_norm = parts.precision, parts.device, parts.clip_norm
        self._before_update, self._after_phase = parts.before_update, parts.after_phase
        self._overlaps = not has_fit_step(self.task)
        """Whether DDP or FSDP averages the gradients during the backward pass. That needs a single
        backward pass through all the parameters."""
        is_scaled = self.precision == "fp16"
        self.scaler = GradScaler(self.device.type, FIRST_SCALE) if is_scaled else None
        self.stepped: set[Optimizer] = set()
        """The optimizers that the scaler has stepped since its scale was updated."""
        self._in_before_update = False
        self._of_task = set(task_parameters(self.task, self.model).values())

    def compute(
        self,
        loss_of: LossOf,
        batches: list[MicroBatch],
        params: list[Tensor],
        observe: Observer | None,
        exclusive: bool = False,
    ) -> tuple[Tensor, Number, bool]:
        """Give `params` the gradient of the mean loss over the batches of all processes.

        With `exclusive`, no other parameter gets a gradient. Returns the mean over the items, their
        number, and whether the gradient is of their sum.
        """
        self.clear(params)
        inputs = [param for param in params if param.requires_grad] if exclusive else None
        if len(batches) == 1 and self.ranks.size == 1:
            result = self._forward(loss_of, *batches[0], observe)
            self.backward(result.loss * result.count if result.summed else result.loss, inputs)
            return result.loss.detach(), result.count, result.summed
        # How many items there are (tokens, say, or class weights) is known only afterwards. So each
        # batch is weighted against an estimate, and the gradients are corrected at the end.
        ranks, own_rows, last = self.ranks, sum(rows for _, rows in batches), len(batches)
        estimate: Number = own_rows if ranks.size == 1 else _NOMINAL_ROWS * last
        forward = self._wrapped_forward if self._overlaps else self._forward
        loss_of = PartsOfStep(self.task, loss_of, batches, ranks, self.device)
        sums: list[Tensor] = []
        total: Number = 0
        for number, (batch, rows) in enumerate(batches, start=1):
            with ranks.micro_batch(self.model, number, last) if self._overlaps else nullcontext():
                result = forward(loss_of, batch, rows, observe)
                count = result.count if rows else 0
                if number == 1 and self.scaler is not None and ranks.size > 1:
                    # Scale as a single process would, so that fp16 overflows at the same steps.
                    own = result.loss.new_zeros((), dtype=torch.float32)
                    everyone = ranks.all_reduce_sum(own + (own_rows if last > 1 else count))
                    estimate = everyone + (everyone == 0)
                self.backward(result.loss * (count / (1 if result.summed else estimate)), inputs)
            weighted = result.loss.detach().float() * count
            if isinstance(count, Tensor) or not count:  # A mean over nothing may be NaN.
                is_empty = to_device(torch.as_tensor(count == 0), weighted.device)
                weighted = weighted.masked_fill(is_empty, 0)
            sums.append(weighted)
            total = total + count
        loss_sum = sum(sums[1:], sums[0])
        if ranks.size > 1:
            if not self._overlaps:
                self.average(params)
            elif self._of_task and not self._of_task.isdisjoint(params):
                # DDP's wrapper knows only the model.
                self.average(param for param in params if param in self._of_task)
            total = to_device(torch.as_tensor(total, dtype=loss_sum.dtype), loss_sum.device)
            loss_sum, total = ranks.all_reduce_sum(torch.stack([loss_sum, total]))
        divisor = total + (total == 0)
        correction = ranks.size if result.summed else estimate * ranks.size / divisor
        if isinstance(correction, Tensor) or correction != 1:
            for param in params:
                if param.grad is not None:
                    ranks.local_shard(param.grad).mul_(correction)
        return loss_sum / divisor, total, result.summed

    def clear(self, params: Iterable[Tensor]) -> None:
        for param in params:  # Not `optimizer.zero_grad()`, which costs ten times as much.
            param.grad = None

    def backward(
        self, loss: Tensor, inputs: list[Tensor] | None = None, run: Backward | None = None
    ) -> None:
        """Add the scaled loss's gradients. `run`, if given, does the backward pass itself."""
        if self._after_phase:
            self._after_phase("forward")
        scaled = loss if self.scaler is None else self.scaler.scale(loss)
        if run is None:
            torch_compat.backward(scaled, inputs)
        else:
            run(scaled)
        if self._after_phase:
            self._after_phase("backward")

    def average(self, params: Iterable[Tensor]) -> None:
        """Average these gradients over the processes."""
        if self.ranks.size > 1:
            self.ranks.average_gradients(list(params))

    def prepare(self, chosen: Mapping[str, ScheduledOptimizer]) -> None:
        """Unscale these optimizers' gradients, show them to the hooks, and clip them."""
        scaler, together = self.scaler, []
        for name, each in chosen.items():
            are_read = self._before_update or each.closures or each.clip_norm or self.clip_norm
            if scaler is not None and are_read:
                scaler.unscale_(each.optimizer)
            if self._before_update:
                self._in_before_update = True
                self._before_update(name)
                self._in_before_update = False
            if each.clip_norm is not None:
                nn.utils.clip_grad_norm_(each.parameters(), each.clip_norm)
            elif self.clip_norm is not None:
                together += each.parameters()
        if together and self.clip_norm is not None:
            nn.utils.clip_grad_norm_(together, self.clip_norm)

    def clip(self, params: list[Tensor], limit: float, by_value: bool = False) -> None:
        """Clip before `prepare` or in its hooks. `limit` is for the unscaled gradients."""
        if self.scaler is not None and not self._in_before_update:
            # torch's clipping takes a number, and reading the scale would wait for the device.
            bound = self.scaler.scale(torch.full((), float(limit), device=self.device))
            grads = [param.grad for param in params if param.grad is not None]
            share = ((nn.utils.get_total_norm(grads) + 1e-6).reciprocal() * bound).clamp(max=1)
            for grad in grads:
                grad.clamp_(-bound, bound) if by_value else grad.mul_(share)
        elif by_value:
            nn.utils.clip_grad_value_(params, limit)
        else:
            nn.utils.clip_grad_norm_(params, limit)

    def step(self, optimizer: Optimizer, *closure: Closure, **options: object) -> object:
        """Step the optimizer. Under fp16, an update whose gradients overflowed is skipped."""
        if self.scaler is None:
            return optimizer.step(*closure, **options)  # type: ignore[call-overload]
        self.stepped.add(optimizer)
        return self.scaler.step(optimizer, *closure, **options)

    def update_scale(self) -> None:
        """Call this after a step, and before an optimizer's second update within a step."""
        if self.scaler is not None and self.stepped:
            self.scaler.update()
            self.stepped.clear()

    def check_scale(self, steps: int | None) -> None:
        """Fail if fp16 skips every update, each halving the scale. `steps` is given at the end."""
        if self.scaler is None or not self.scaler.is_enabled():
            return
        scale = self.scaler.get_scale()
        if scale < _HOPELESS_SCALE or (steps and scale == FIRST_SCALE * 0.5**steps):
            refuse_overflow()

    def _forward(
        self, loss_of: LossOf, batch: Batch, rows: int, observe: Observer | None
    ) -> BatchResult:
        if self.precision == "fp32":  # Even an empty context manager slows a small model's step.
            result = as_result(loss_of(batch), rows)
        else:
            with autocast(self.precision, self.device):
                result = as_result(loss_of(batch), rows)
        if self.task.carried is not None:
            self.task.carried = map_tensors(self.task.carried, Tensor.detach)
        if observe:
            observe(result, rows)
        return result

    def _wrapped_forward(
        self, loss_of: LossOf, batch: Batch, rows: int, observe: Observer | None
    ) -> BatchResult:
        """`_forward` inside DDP's or FSDP's wrapper, which has to see only the loss."""
        results = []

        def compute_loss() -> Tensor:
            results.append(self._forward(loss_of, batch, rows, observe))
            return results[0].loss

        results[0].loss = self.ranks.forward(self.model, compute_loss)
        return results[0]


def refuse_overflow() -> None:
    findings.fail(
        "fp16_overflow",
        "Under fp16 the gradients overflow, so every step is skipped and nothing is learnt. Set "
        "trainer.precision=bf16, or scale the inputs and targets down.",
    )
