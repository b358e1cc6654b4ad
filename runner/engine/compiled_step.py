"""`trainer.compile=step`: the forward pass, the backward pass and the update as one graph.

Dynamo captures the task's forward pass, and guards all that it reads from Python, so a changed
attribute or mode is noticed. The choice between compiled and eager depends only on saved state,
as the two round differently and a resumed run must choose alike.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from types import FunctionType
from typing import TYPE_CHECKING, TypedDict, cast

import torch
from torch import Tensor
from torch.fx import GraphModule

from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, map_tensors
from runner.common.tensors.torch_compat import has_tensor_hooks
from runner.common.types import Batch
from runner.engine.compiled_graph import TrainingGraph, structure_of
from runner.engine.gradients import StepParts
from runner.errors import warn
from runner.tasks import BatchResult, as_result
from runner.tasks.inspection import deferred_checks, has_fit_step

if TYPE_CHECKING:
    from torch._dynamo.types import GuardFilterEntry

_DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # A hook that is added later must be noticed.
    "use_numpy_random_stream": True,
    "record_runtime_overhead": False,
    "recompile_limit": 256,
}
"""These settings apply only while the step is captured, so other compiled code is unaffected."""
_MOST_GRAPHS = 6
_UNUSUAL_STEPS_IN_A_ROW = 20
_CHANGING_VALUE = (
    "the model or the task reads a Python value that keeps changing, such as the step's number. "
    "Keep that value in a tensor or a buffer"
)


class CompiledState(TypedDict):
    shapes: list[torch.Size] | None
    """The shapes in the run's first batch. Only batches like it are compiled."""
    graphs: list[str]
    """A digest of each forward graph so far."""
    is_off: bool


class CompiledStep:
    """The compiled training step. It supports one batch a step, in a single process."""

    def __init__(self, parts: StepParts) -> None:
        model, task, precision, device = parts.model, parts.task, parts.precision, parts.device
        self.task, self.optimizers, self.device = task, list(parts.optimizers.values()), device
        keeps_outputs = bool(parts.scores.evaluators)
        may_update = parts.before_update is None and len(self.optimizers) == 1
        self._graph_optimizer = self.optimizers[0] if may_update else None
        """The optimizer whose update may go into the graph, as no hook reads its gradients."""
        self._clip_norm = parts.clip_norm
        self.state: CompiledState = {"shapes": None, "graphs": [], "is_off": False}
        self.has_updated = False
        """Whether the last step's graph had the update in it."""
        self._graphs: dict[str, TrainingGraph] = {}
        self._params: list[Tensor] = []
        self._structure: object = None
        self._made_for: list[Tensor] = []
        """The weights that `_graphs` train."""
        self._captures = self._captures_in_a_row = self._unusual_steps = 0
        self._has_begun = False

        def forward(batch: Batch, rows: int) -> tuple[object, ...]:
            with autocast(precision, device):
                result = as_result(task.fit_batch(model, batch), rows)
            _objective(result.loss * result.count if result.summed else result.loss)
            scored = (result.output, result.target, result.weight, result.extras)
            kept = scored if keeps_outputs else (None,) * 4
            return result.loss, result.count, *kept, result.values, result.summed

        self._forward = _capturing(cast(FunctionType, forward), self._backend)

    def run(self, batch: Batch, rows: int) -> BatchResult | None:
        """Take the compiled step, or return None if the caller must take it eagerly."""
        if self.state["is_off"] or not self._has_first_shapes(batch):
            return None
        self._params = [param for each in self.optimizers for param in each.parameters()]
        if has_tensor_hooks(self._params):
            self.give_up("a weight has a hook on its gradient")
            return None
        for param in self._params:
            param.grad = None
        self._has_begun, before = False, self._captures
        checks = deferred_checks(self.task)
        earlier = checks.take()  # Dynamo would make a graph for each state of the checks.
        try:
            result = BatchResult(*self._call_forward(batch, rows))
        except Exception as error:
            if self._has_begun:
                raise
            self.give_up(_reason(error))
            return None
        finally:
            checks.add(earlier)
        self._captures_in_a_row = self._captures_in_a_row + 1 if self._captures > before > 0 else 0
        if self._captures_in_a_row == 2:
            self.give_up(_CHANGING_VALUE)
        return result

    def _call_forward(self, batch: Batch, rows: int) -> Batch:
        """Patching Dynamo's config takes as long as a small step, so only a capture does it."""
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                return self._forward(batch, rows)
        except RuntimeError:
            if self._has_begun:
                raise
        with torch._dynamo.config.patch(_DYNAMO_SETTINGS):
            return self._forward(batch, rows)

    def _has_first_shapes(self, batch: Batch) -> bool:
        """Whether the batch is shaped like the first, which runs eagerly to start the optimizer."""
        shapes = _shapes(batch)
        if shapes == self.state["shapes"]:
            self._unusual_steps = 0
            return True
        if self.state["shapes"] is None:
            self.state["shapes"] = shapes
        self._unusual_steps += 1
        if self._unusual_steps == _UNUSUAL_STEPS_IN_A_ROW:
            warn(
                "trainer.compile=step compiles only batches shaped like the first, and most are "
                "not. Pad them to one length, or use trainer.compile=true."
            )
        return False

    def give_up(self, reason: str) -> None:
        if not self.state["is_off"]:
            self.state["is_off"] = True
            _warn_of_eager(reason)

    def _backend(self, graph: GraphModule, inputs: Sequence[Tensor]) -> Callable[..., object]:
        self._captures += 1
        forward = _with_objective_last(graph)
        code = [each.code for each in forward.modules() if isinstance(each, GraphModule)]
        kinds = [(each.shape, each.stride(), each.dtype, each.requires_grad) for each in inputs]
        digest = hashlib.sha256(f"{code}{kinds}".encode()).hexdigest()
        return partial(self._descend, forward, digest)

    def _descend(self, forward: GraphModule, digest: str, *inputs: Tensor) -> Sequence[Tensor]:
        only = self._graph_optimizer
        update = only and structure_of(only.optimizer)
        clip_norm = (only and only.clip_norm) or self._clip_norm
        structure = (update, clip_norm, len(self._params))
        if structure != self._structure or not all(map(is_, self._params, self._made_for)):
            self._structure, self._made_for, self._graphs = structure, self._params, {}
        training = self._graphs.get(digest)
        if training is None or not training.is_for(inputs):
            if digest not in (graphs := self.state["graphs"]):
                if len(graphs) == _MOST_GRAPHS:
                    raise RuntimeError(_CHANGING_VALUE)
                graphs.append(digest)
            optimizer = only.optimizer if only and update else None
            with rng.fork_rng(device=self.device):
                training = TrainingGraph(forward, inputs, set(self._params), optimizer, clip_norm)
            self._graphs[digest] = training
        self._has_begun, self.has_updated = True, bool(update)
        return training(*inputs)


def compiled_step(parts: StepParts) -> CompiledStep | None:
    """A `CompiledStep`, or None with a warning if this run's step can't be compiled."""
    if has_fit_step(parts.task):
        obstacle = "the task has a fit_step"
    elif parts.ranks.size > 1:
        obstacle = "it is for one process"
    elif parts.precision == "fp16":
        obstacle = "fp16 needs a loss scaler; use bf16"
    elif parts.device.type == "mps":
        obstacle = "it is for a CPU or CUDA"
    elif any(each.needs_closure for each in parts.optimizers.values()):
        obstacle = "the optimizer needs a closure"
    else:
        return CompiledStep(parts)
    _warn_of_eager(obstacle)
    return None


def _capturing(function: FunctionType, backend: Callable[..., object]) -> Callable[..., Batch]:
    """`function`, with its tensor operations going to `backend` as one graph, or raising."""
    torch.compiler.allow_in_graph(_objective)
    # Dynamo keeps its graphs on the code object, which every trainer would otherwise share.
    code = function.__code__.replace()
    return torch.compile(
        FunctionType(code, function.__globals__, closure=function.__closure__),
        backend=lambda graph, inputs, **_: backend(graph, inputs),
        fullgraph=True,
        dynamic=False,
        options={"guard_filter_fn": _needed_guards},
    )


def _needed_guards(guards: Sequence["GuardFilterEntry"]) -> list[bool]:
    """Drop the guards on runner's own globals, which never change and take half of the time."""
    return [not guard.name.startswith("G['__import_runner_dot_") for guard in guards]


def _objective(loss: Tensor) -> Tensor:
    """Marks, in the forward graph, what is to be minimised."""
    return loss


def _with_objective_last(forward: GraphModule) -> GraphModule:
    [marker] = [node for node in forward.graph.nodes if node.target is _objective]
    *_, output = forward.graph.nodes
    output.args = ((*output.args[0], marker.args[0]),)
    marker.replace_all_uses_with(marker.args[0])
    forward.graph.erase_node(marker)
    forward.recompile()
    return forward


def _reason(error: BaseException) -> str:
    """Why compiling failed, in a line."""
    text = str(getattr(error, "inner_exception", None) or error).strip()
    if "C++ compiler" in text:
        return "there is no working C++ compiler. Install g++, or name one in CXX"
    line = text.partition("\n")[0].rstrip(".")[:200] or type(error).__name__
    frames = getattr(error, "real_stack", None)
    return f"{line} (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else line


def _shapes(batch: Batch) -> list[torch.Size]:
    if type(batch) in (tuple, list):  # The usual case, for which `map_tensors` is slow.
        shapes = [part.shape for part in batch if type(part) is Tensor and not part.is_nested]
        if len(shapes) == len(batch):
            return shapes
    tensors: list[Tensor] = []
    map_tensors(batch, tensors.append)
    return [torch.Size() if each.is_nested else each.shape for each in tensors]


def _warn_of_eager(reason: str) -> None:
    warn(f"The step runs eagerly, despite trainer.compile=step: {reason}.")
