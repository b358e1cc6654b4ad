"""Following the NaN or infinity in a step's loss or gradients back to what first made it."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from traceback import walk_stack
from types import TracebackType
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from runner.common.debugger import POST_MORTEM
from runner.common.failures import is_users_file
from runner.common.tensors.torch_compat import Args, Kwargs
from runner.graph.operators import operator_name, tensors_in
from runner.loading.base import MicroBatch
from runner.store.weights import is_finite

Cause = Literal["data", "given", "mask", "undefined", "overflow"]
_SINGULAR = re.compile(r"sqrt|log|div|pow|norm|std|dist|recip|arc|acos|asin|atan|softmax|attention")
"""These operations can fail on ordinary values. Others need large ones, as exp does in fp16."""
_LARGE, _HUGE = 10, 1e15


class Call(NamedTuple):
    name: str
    place: str = ""
    largest: float = 0.0  # The largest finite input, in magnitude.
    batch: int | None = None  # Which of the step's batches the inputs come from, if any.
    frame: TracebackType | None = None


class Fault(NamedTuple):
    text: str
    cause: Cause
    call: Call
    rows: list[int]  # Their places in the batch. Empty if the tensor has no such axis.


class Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, batches: Sequence[MicroBatch]) -> None:
        super().__init__()
        self.faults = WeakIdKeyDictionary()  # The fault behind each tensor that is not finite.
        self.gradient: Fault | None = None  # The first fault to reach a parameter's gradient.
        self.scalar: Fault | None = None  # The first to reach a single number, such as a loss.
        self._batches, self._made_by, self._base = batches, WeakIdKeyDictionary(), sys._getframe(1)
        self._layers = {id(each): path or "model" for path, each in model.named_modules()}
        for number, (batch, _) in enumerate(batches):
            for tensor in tensors_in(batch):
                place = f", in its tensor of shape {(*tensor.shape,)}"
                call = self._made_by[tensor] = Call("The batch", place, batch=number)
                if not is_finite(tensor):
                    self.faults[tensor] = self._fault(call, tensor, "data")
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if not is_finite(tensor):
                self.faults[tensor] = self._fault(Call(f"'{name}'"), tensor, _of_constant(tensor))

    def __torch_function__(
        self, func: Callable[..., object], _: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        output, name = func(*args, **(kwargs or {})), operator_name(func) or "a copy"
        with torch.no_grad(), suppress(RuntimeError, TypeError):  # As under vmap, reading may fail.
            for tensor in tensors_in(args[0] if name == "setitem" else output):
                if "empty" in name:  # Unused memory may hold NaN.
                    tensor.detach().zero_()
                self._follow(name, [*args, *(kwargs or {}).values()], tensor)
        return output

    def _follow(self, name: str, arguments: list[object], output: Tensor) -> None:
        inputs = list(tensors_in(arguments))
        call = self._call(name, inputs)
        # The node of an autograd.Function appears only after the calls of its forward pass.
        earlier = {each.grad_fn: self._made_by.get(each) for each in inputs if each is not output}
        self._made_by[output] = call
        for each in inputs:
            if each is not output and each not in self.faults and not is_finite(each):
                given = call._replace(name=f"An input of `{name}`")
                self.faults[each] = self._fault(given, each, _of_constant(each))
        known = [each for each in inputs if each in self.faults]
        known.sort(key=lambda each: (not each.isnan().any(), self.faults[each].cause == "mask"))
        fault = self.faults[known[0]] if known else None
        if is_finite(output):
            self.faults.pop(output, None)
        elif output not in self.faults or any(each is output for each in inputs):
            if fault is None or (fault.cause == "mask" and output.isnan().any()):
                is_meant = any(isinstance(each, float) and math.isinf(each) for each in arguments)
                fault = self._fault(call, output, _of_constant(output) if is_meant else None)
            self.faults[output] = fault
            self.scalar = self.scalar or (None if output.dim() or fault.cause == "mask" else fault)
        pending = [output.grad_fn]
        while pending:
            if (node := pending.pop()) and node.next_functions and self not in _notes(node):
                kept = fault if fault and fault.cause != "mask" else None
                self._watch(node, earlier.get(node) or call, kept)
                pending += (each for each, _ in node.next_functions)

    def _watch(self, node: Node, call: Call, forward: Fault | None) -> None:
        """Follow a node of the backward pass. `forward` is a fault in the values that it kept."""
        notes, earlier = _notes(node), [each for each, _ in node.next_functions]
        notes[self] = None  # Replaced by the fault of the gradient that the node gets.
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            call = call._replace(name=f"`{node.name()}`")

        def after(given: Sequence[Tensor | None], got: Sequence[Tensor | None]) -> None:
            for target, gradient in zip(earlier, given, strict=False):
                if target is not None and gradient is not None and not is_finite(gradient):
                    size = max(call.largest, largest(got))
                    own = call._replace(name=f"The backward pass of {call.name}", largest=size)
                    fault = notes[self] or forward or self._fault(own, gradient, None)
                    self.faults[gradient] = fault
                    _notes(target)[self] = _notes(target).get(self) or fault
                    if not target.next_functions:
                        self.gradient = self.gradient or fault

        node.register_hook(after)

    def _call(self, name: str, inputs: list[Tensor]) -> Call:
        layer, line, opened = "", "", None
        for frame, number in takewhile(lambda at: at[0] is not self._base, walk_stack(None)):
            code = frame.f_code
            module = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
            if not layer and id(module) in self._layers:
                layer = f" in {type(module).__name__}[{self._layers[id(module)]}]"
            if not line and is_users_file(code.co_filename):
                line = f", at {code.co_filename}:{number}"
                if POST_MORTEM.get():  # A frame keeps its tensors in memory.
                    opened = TracebackType(None, frame, frame.f_lasti, number)
        calls = (self._made_by[each] for each in inputs if each in self._made_by)
        batch = max((each.batch for each in calls if each.batch is not None), default=None)
        return Call(f"`{name}`", layer + line, largest(inputs), batch, opened)

    def _fault(self, call: Call, tensor: Tensor, cause: Cause | None) -> Fault:
        bad, rows = ~tensor.isfinite(), list[int]()
        if call.batch is not None and bad.shape[:1] == (self._batches[call.batch][1],):
            rows = bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist()
        verb, value = "holds" if cause else "gave", tensor[bad][0].item()
        if cause is None:
            limit = _HUGE if _SINGULAR.search(call.name) else _LARGE
            cause = "overflow" if call.largest >= limit else "undefined"
        size = f", from values of up to {call.largest:.2g}" if cause == "overflow" else ""
        return Fault(f"{call.name} {verb} {value}{size}{call.place}", cause, call, rows)


def largest(values: object) -> float:
    """The largest finite magnitude in any float tensor among `values`."""
    floats = (t.detach() for t in tensors_in(values) if t.is_floating_point() and t.numel())
    return max((t.to_dense().abs().nan_to_num(0, 0, 0).max().item() for t in floats), default=0.0)


def _notes(node: Node) -> dict[Tracer, Fault | None]:
    return node.metadata  # type: ignore[return-value]  # torch types this property as a method.


def _of_constant(tensor: Tensor) -> Cause:
    return "given" if tensor.isnan().any() else "mask"  # Infinity without arithmetic is a mask.
