"""Which steps run as compiled code.

Dynamo captures the task's forward pass, and guards all that it reads from Python, so a changed
attribute or mode is noticed. The choice between compiled and eager depends only on saved state,
as the two round differently and a resumed run must choose alike.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import is_
from types import FunctionType
from typing import TypedDict, cast

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, map_tensors
from runner.common.tensors.torch_compat import has_tensor_hooks
from runner.common.types import Batch
from runner.engine.compiled import compiler
from runner.engine.compiled.graph import Descent, objective, with_objective_last
from runner.engine.compiled.updates import structure_of
from runner.errors import warn
from runner.optim.scheduled import ScheduledOptimizer
from runner.tasks import BatchResult, Task, as_result
from runner.tasks.inspection import deferred_checks

_MOST_GRAPHS = 6
_ODD_STEPS_IN_A_ROW = 20
_CHANGES = (
    "the model or the task reads a Python value that keeps changing, such as the step's number. "
    "Keep that value in a tensor or a buffer"
)


class CompiledState(TypedDict):
    shapes: list[torch.Size] | None
    """Of the run's first batch. Only batches like it are compiled."""
    graphs: list[str]
    """A digest of each forward graph so far."""
    is_off: bool


class CompiledStep:
    """One batch's step, in one process.

    Args:
        model, task, optimizers, clip_norm, precision: As in `TrainStep`.
        may_update: Whether nothing has to see the gradients before the update.
        keeps_outputs: Whether evaluators want the outputs of training batches.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        optimizers: Mapping[str, ScheduledOptimizer],
        clip_norm: float | None,
        precision: str,
        device: torch.device,
        may_update: bool,
        keeps_outputs: bool,
    ) -> None:
        self.task, self.optimizers, self.device = task, list(optimizers.values()), device
        self._only = self.optimizers[0] if may_update and len(optimizers) == 1 else None
        self._clip_norm = clip_norm
        self.state: CompiledState = {"shapes": None, "graphs": [], "is_off": False}
        self.has_updated = False
        """Whether the last step's graph had the update in it."""
        self._descents: dict[str, Descent] = {}
        self._params: list[Tensor] = []
        self._structure: object = None
        self._made_for: list[Tensor] = []
        """The weights that `_descents` train."""
        self._captures = self._captures_in_a_row = self._odd_steps = 0
        self._has_begun = False

        def forward(batch: Batch, rows: int) -> tuple[object, ...]:
            with autocast(precision, device):
                result = as_result(task.fit_batch(model, batch), rows)
            objective(result.loss * result.count if result.summed else result.loss)
            scored = (result.output, result.target, result.weight, result.extras)
            return (
                result.loss,
                result.count,
                *(scored if keeps_outputs else [None] * 4),
                result.values,
                result.summed,
            )

        self._forward = compiler.Captured(cast(FunctionType, forward), self._backend, [objective])

    def run(self, batch: Batch, rows: int) -> BatchResult | None:
        """None if the step is still to be taken, eagerly."""
        if self.state["is_off"] or not self._is_usual(batch):
            return None
        self._params = [param for each in self.optimizers for param in each.parameters()]
        if has_tensor_hooks(self._params):
            self.give_up("a weight has a hook on its gradient")
            return None
        for param in self._params:
            param.grad = None
        self._has_begun, before = False, self._captures
        checks = deferred_checks(self.task)
        earlier = checks.take()  # Or each state of these would be a graph.
        try:
            result = BatchResult(*cast(Batch, self._forward(batch=batch, rows=rows)))
        except Exception as error:
            if self._has_begun:
                raise
            self.give_up(compiler.reason(error))
            return None
        finally:
            checks.add(earlier)
        self._captures_in_a_row = self._captures_in_a_row + 1 if self._captures > before > 0 else 0
        if self._captures_in_a_row == 2:
            self.give_up(_CHANGES)
        return result

    def _is_usual(self, batch: Batch) -> bool:
        """The first step is eager too: it starts the optimizer, and explains mistakes better."""
        shapes = _shapes(batch)
        if shapes == self.state["shapes"]:
            self._odd_steps = 0
            return True
        if self.state["shapes"] is None:
            self.state["shapes"] = shapes
        self._odd_steps += 1
        if self._odd_steps == _ODD_STEPS_IN_A_ROW:
            warn(
                "trainer.compile=step compiles only batches shaped like the first, and most are "
                "not. Pad them to one length, or use trainer.compile=true."
            )
        return False

    def give_up(self, reason: str) -> None:
        if not self.state["is_off"]:
            self.state["is_off"] = True
            warn_of_eager(reason)

    def _backend(self, graph: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., object]:
        self._captures += 1
        forward = with_objective_last(graph)
        code = [each.code for each in forward.modules() if isinstance(each, GraphModule)]
        kinds = [(each.shape, each.stride(), each.dtype, each.requires_grad) for each in inputs]
        return partial(
            self._descend, forward, hashlib.sha256(f"{code}{kinds}".encode()).hexdigest()
        )

    def _descend(self, forward: GraphModule, digest: str, *inputs: Tensor) -> Sequence[Tensor]:
        only = self._only
        update = only and structure_of(only.optimizer)
        clip_norm = (only and only.clip_norm) or self._clip_norm
        structure = (update, clip_norm, len(self._params))
        if structure != self._structure or not all(map(is_, self._params, self._made_for)):
            self._structure, self._made_for, self._descents = structure, self._params, {}
        descent = self._descents.get(digest)
        if descent is None or not descent.is_for(inputs):
            if digest not in (graphs := self.state["graphs"]):
                if len(graphs) == _MOST_GRAPHS:
                    raise RuntimeError(_CHANGES)
                graphs.append(digest)
            optimizer = only.optimizer if only and update else None
            with rng.fork_rng(device=self.device):
                descent = Descent(forward, inputs, set(self._params), optimizer, clip_norm)
            self._descents[digest] = descent
        self._has_begun, self.has_updated = True, bool(update)
        return descent(*inputs)


def _shapes(batch: Batch) -> list[torch.Size]:
    if type(batch) in (tuple, list):  # The usual case, for which `map_tensors` is slow.
        shapes = [part.shape for part in batch if type(part) is Tensor and not part.is_nested]
        if len(shapes) == len(batch):
            return shapes
    tensors: list[Tensor] = []
    map_tensors(batch, tensors.append)
    return [torch.Size() if each.is_nested else each.shape for each in tensors]


def warn_of_eager(reason: str) -> None:
    warn(f"The step runs eagerly, despite trainer.compile=step: {reason}.")
