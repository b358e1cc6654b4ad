"""The gradient of the mean loss over a step's batches, in all processes."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from runner.common.tensors import torch_compat
from runner.common.tensors.devices import autocast, map_tensors
from runner.common.types import Batch
from runner.distributed.ranks import Ranks
from runner.engine.hook import Phase
from runner.engine.meter import Number
from runner.loading.base import MicroBatch
from runner.tasks import BatchResult, Task, as_result
from runner.tasks.base import LossOf
from runner.tasks.inspection import task_parameters

Observer = Callable[[BatchResult, int], None]
"""Gets each batch's result and its rows."""
_NOMINAL_ROWS = 32
FIRST_SCALE = 2.0**16


class Gradients:
    """Runs forward and backward passes under autocast and the loss scaler.

    With `overlap`, DDP or FSDP averages the gradients during the backward pass. That needs one
    backward pass through all the parameters, so without it they are averaged afterwards.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        precision: str,
        device: torch.device,
        ranks: Ranks,
        overlap: bool,
        after_phase: Callable[[Phase], None] | None,
    ) -> None:
        self.model, self.task, self.precision, self.device = model, task, precision, device
        self.ranks, self.overlap, self._after_phase = ranks, overlap, after_phase
        self.scaler = GradScaler(device.type, FIRST_SCALE) if precision == "fp16" else None
        self._of_task = set(task_parameters(task, model).values())

    def compute(
        self,
        loss_of: LossOf,
        batches: list[MicroBatch],
        params: list[Tensor],
        observe: Observer | None,
        exclusive: bool = False,
    ) -> tuple[Tensor, Number, bool]:
        """Replace the gradients of `params`. With `exclusive`, no other parameter gets one.

        Returns the mean over the items, their number, and whether the gradient is of their sum.
        """
        for param in params:  # Not `optimizer.zero_grad()`, which costs ten times as much.
            param.grad = None
        inputs = [param for param in params if param.requires_grad] if exclusive else None
        if len(batches) > 1 or self.ranks.size > 1:
            return self._accumulate(loss_of, batches, params, observe, inputs)
        result = self._forward(loss_of, *batches[0], observe)
        self.backward(result.loss * result.count if result.summed else result.loss, inputs)
        return result.loss.detach(), result.count, result.summed

    def backward(self, loss: Tensor, inputs: list[Tensor] | None = None) -> None:
        if self._after_phase:
            self._after_phase("forward")
        torch_compat.backward(loss if self.scaler is None else self.scaler.scale(loss), inputs)
        if self._after_phase:
            self._after_phase("backward")

    def _forward(
        self, loss_of: LossOf, batch: Batch, rows: int, observe: Observer | None
    ) -> BatchResult:
        if self.precision == "fp32":  # Even an empty context shows in a small model's step.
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
        """Inside DDP's or FSDP's wrapper, which need see only the loss."""
        results = []

        def compute_loss() -> Tensor:
            results.append(self._forward(loss_of, batch, rows, observe))
            return results[0].loss

        loss = self.ranks.forward(self.model, compute_loss)
        results[0].loss = loss
        return results[0]

    def _accumulate(
        self,
        loss_of: LossOf,
        batches: list[MicroBatch],
        params: list[Tensor],
        observe: Observer | None,
        inputs: list[Tensor] | None,
    ) -> tuple[Tensor, Number, bool]:
        # How many items there are (tokens, say, or class weights) is known only afterwards. So each
        # batch is weighted against an estimate, and the gradients are corrected at the end.
        ranks, own_rows, last = self.ranks, sum(rows for _, rows in batches), len(batches)
        estimate: Number = own_rows if ranks.size == 1 else _NOMINAL_ROWS * last
        forward = self._wrapped_forward if self.overlap else self._forward
        sums: list[Tensor] = []
        total: Number = 0
        for number, (batch, rows) in enumerate(batches, start=1):
            with ranks.micro_batch(self.model, number, last) if self.overlap else nullcontext():
                result = forward(loss_of, batch, rows, observe)
                count = result.count if rows else 0
                if number == 1 and self.scaler is not None and ranks.size > 1:
                    # Scale as one process would, so that fp16 overflows just when it would there.
                    own = result.loss.new_zeros((), dtype=torch.float32)
                    everyone = ranks.all_reduce_sum(own + (own_rows if last > 1 else count))
                    estimate = everyone + (everyone == 0)
                self.backward(result.loss * (count / (1 if result.summed else estimate)), inputs)
            weighted = result.loss.detach().float() * count
            if isinstance(count, Tensor) or not count:  # A mean over nothing may be NaN.
                is_empty = torch.as_tensor(count == 0, device=weighted.device)
                weighted = weighted.masked_fill(is_empty, 0)
            sums.append(weighted)
            total = total + count
        loss_sum = sum(sums[1:], sums[0])
        if ranks.size > 1:
            if not self.overlap:
                ranks.average_gradients(params)
            elif self._of_task and not self._of_task.isdisjoint(params):
                # DDP's wrapper knows only the model.
                ranks.average_gradients([param for param in params if param in self._of_task])
            total = torch.as_tensor(total, dtype=loss_sum.dtype, device=loss_sum.device)
            loss_sum, total = ranks.all_reduce_sum(torch.stack([loss_sum, total]))
        divisor = total + (total == 0)
        correction = ranks.size if result.summed else estimate * ranks.size / divisor
        if isinstance(correction, Tensor) or correction != 1:
            for param in params:
                if param.grad is not None:
                    ranks.local_shard(param.grad).mul_(correction)
        return loss_sum / divisor, total, result.summed
