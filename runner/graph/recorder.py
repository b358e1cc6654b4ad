"""Watching one forward pass: which modules run, and which operators run inside each."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType, FunctionType

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from runner.common.artefacts import Shapes
from runner.common.tensors import torch_compat
from runner.common.tensors.torch_compat import Args, Kwargs, Report, uncompiled
from runner.graph.operators import Call, count_macs, is_hidden, operator_name, shapes_in, tensors_in
from runner.graph.snapshot import Snapshot

Function = Callable[..., object]


@dataclass
class Operator:
    """The calls in one scope that share a name and an output shape."""

    name: str
    shapes: Shapes
    cost_is_known: bool
    macs: int = 0
    calls: int = 0


@dataclass
class Scope:
    """A module, as called from one parent scope."""

    module: nn.Module
    calls: int = 0
    shapes: Shapes = field(default_factory=list)
    children: dict[Hashable, "Scope | Operator"] = field(default_factory=dict)


class Recorder(TorchFunctionMode):
    """Builds the tree of scopes. It leaves hooks and wrappers behind, for `untouched` to remove.

    Forward hooks alone would miss `model.encode(x)` and `layer.forward(x)`, so each module's
    methods are also wrapped, on the instance.
    """

    def __init__(self, model: nn.Module, inputs: Snapshot) -> None:
        super().__init__()
        self.root = Scope(uncompiled(model))
        self.borrowed: set[int] = set()  # Tensors read by a module that doesn't itself hold them.
        self._inputs = inputs
        self._stack: list[Scope] = []
        self._events = 0  # The number of operators and module calls so far.
        self._paused = True
        self._in_attention = False
        self._base_frame: FrameType | None = None
        self._method_frame: FrameType | None = None
        self._modules = {id(m): m for m in model.modules() if uncompiled(m) is m}
        methods_of = {kind: _methods_of(kind) for kind in set(map(type, self._modules.values()))}
        for module in self._modules.values():
            self._watch(module, methods_of[type(module)])

    def run(self, forward: Callable[[], object]) -> None:
        self._base_frame, self._paused = sys._getframe(), False
        try:
            with _watch_scripts(self._record), self:
                forward()
        finally:
            self._base_frame, self._method_frame, self._paused = None, None, True

    def _watch(self, module: nn.Module, methods: set[str]) -> None:
        # A copy of the module that is made during the pass has these hooks too.
        def before(called: nn.Module, args: object, kwargs: object) -> None:
            if called is module and not self._paused:
                self._enter(module, args, kwargs)

        def after(called: nn.Module, args: object, output: object) -> None:
            if called is module and not self._paused:
                self._leave(output, is_call=True)

        # Register through the base class, because a scripted module's own methods refuse hooks.
        nn.Module.register_forward_pre_hook(module, before, prepend=True, with_kwargs=True)
        nn.Module.register_forward_hook(module, after, always_call=True)
        if not isinstance(module, torch.jit.ScriptModule):
            for name in {"forward", *methods}:
                if callable(method := getattr(module, name, None)):
                    vars(module)[name] = self._watched(module, name, method)
        if isinstance(module, LazyModuleMixin):  # Initialising weights is not an operator.
            vars(module)["initialize_parameters"] = self._pause()(module.initialize_parameters)

    def _watched(self, module: nn.Module, name: str, method: Function) -> Function:
        @functools.wraps(method)
        def watched(*args: object, **kwargs: object) -> object:
            if self._paused or any(scope.module is module for scope in self._stack):
                return method(*args, **kwargs)
            self._enter(module, args, kwargs)
            before, output = self._events, None
            try:
                output = method(*args, **kwargs)
            finally:  # A getter such as `get_input_embeddings` is not a call of the layer.
                self._leave(output, is_call=name == "forward" or self._events > before)
            return output

        return watched

    def _enter(self, module: nn.Module, *inputs: object) -> None:
        if not self._stack:
            with self._pause():  # A model may write to its batch, a view of the data set.
                self._inputs.keep(*inputs)
        parent = self._stack[-1] if self._stack else self.root
        scope = next((s for s in (self.root, *self._stack) if s.module is module), None)
        found = scope or parent.children.setdefault(id(module), Scope(module))
        assert isinstance(found, Scope)
        self._stack.append(found)

    def _leave(self, output: object, is_call: bool) -> None:
        scope = self._stack.pop()
        if is_call:
            self._events += 1
            scope.calls += 1
            with self._pause():
                scope.shapes = scope.shapes or shapes_in(output)
        elif not scope.calls and not scope.children:
            (self._stack[-1] if self._stack else self.root).children.pop(id(scope.module), None)

    @contextmanager
    def _pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        is_attention = func is nn.functional.multi_head_attention_forward
        if is_attention and (steps := torch_compat.stepwise_attention()):
            self._in_attention = True
            try:
                with self:
                    return steps(*args, **kwargs)
            finally:
                self._in_attention = False
        output = func(*args, **kwargs)
        self._record(func, args, kwargs, output)
        return output

    def _record(self, function: object, args: Args, kwargs: Kwargs, output: object) -> None:
        if self._paused or (name := operator_name(function)) is None:
            return
        result = args[0] if name == "setitem" else output
        first = next(tensors_in(result), None)
        caller = sys._getframe(2)
        if first is None or (scope := self._current_scope(caller)) is None:
            return
        held = set(map(id, scope.module.parameters(recurse=False)))
        self.borrowed |= set(map(id, tensors_in((args, kwargs)))) - held
        if not is_hidden(name, caller, self._in_attention):
            operands = args[::-1] if function is torch.Tensor.__rmatmul__ else args
            macs, shapes = count_macs(name, Call(operands, kwargs, first)), shapes_in(result)
            key = name, str(shapes), macs is None
            operator = scope.children.setdefault(key, Operator(name, shapes, macs is not None))
            assert isinstance(operator, Operator)
            operator.calls += 1
            operator.macs += macs or 0
            self._events += 1

    def _current_scope(self, frame: FrameType | None) -> Scope | None:
        if self._stack:
            return self._stack[-1]
        # A method bound before the pass, or a property, gets past the wrappers.
        found = None
        while frame is not None and frame is not self._base_frame:
            code = frame.f_code
            if code.co_argcount and code.co_varnames[0] == "self":
                module = self._modules.get(id(frame.f_locals.get("self")))
                found = found if module is None else (module, frame)
            frame = frame.f_back
        if found is None:
            return None
        module, frame = found
        self._enter(module)
        scope = self._stack.pop()
        scope.calls += frame is not self._method_frame
        self._method_frame = frame
        return scope


def torchscript() -> None:
    """The operator, of unknown cost, that stands for a script whose operators can't be seen."""


@contextmanager
def _watch_scripts(report: Report) -> Iterator[None]:
    """Report each operator that TorchScript runs, since its calls don't pass through Python."""
    watcher = torch_compat.operator_watcher()

    def watched(call: Function) -> Function:
        def run(*args: object, **kwargs: object) -> object:
            if watcher:
                with watcher(report):
                    return call(*args, **kwargs)
            report(torchscript, args, kwargs, output := call(*args, **kwargs))
            return output

        return run

    with ExitStack() as stack:
        for kind in (torch.jit.ScriptFunction, torch.ScriptMethod):
            stack.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            kind.__call__ = watched(kind.__call__)  # type: ignore[method-assign,assignment]
        yield


def _methods_of(module_class: type) -> set[str]:
    """The ordinary methods that a class adds to torch's own."""
    return {
        name
        for base in module_class.__mro__
        if not base.__module__.startswith("torch.")
        for name, member in vars(base).items()
        if isinstance(member, FunctionType)
        and not name.startswith("__")
        and not hasattr(nn.Module, name)
        and isinstance(getattr(module_class, name), FunctionType)
    }
