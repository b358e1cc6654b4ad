"""Watch one pass: which modules run, and which operators run inside each."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from runner.graph.costs import Call, count_macs
from runner.graph.operators import (
    ATTENTION_STEPS,
    is_preparation,
    operator_name,
    shapes_in,
    tensors_in,
)
from runner.graph.scripted import watch_scripts
from runner.graph.snapshot import Snapshot

Shapes = list[list[int | None]]


@dataclass
class Operator:
    """The calls in one scope that share a name and an output shape."""

    name: str
    shapes: Shapes
    macs: int | None
    calls: int = 0


@dataclass
class Scope:
    """A module, as called from one parent scope."""

    module: nn.Module
    calls: int = 0
    shapes: Shapes = field(default_factory=list)
    children: dict[Any, "Scope | Operator"] = field(default_factory=dict)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, found without importing the compiler."""
    while type(module).__name__ == "OptimizedModule":
        module = module.get_submodule("_orig_mod")
    return module


class Recorder(TorchFunctionMode):
    """Builds the tree of scopes. It leaves wrappers on the modules for `untouched` to remove.

    Forward hooks would miss `model.encode(x)` and `layer.forward(x)`, and scripted modules
    refuse them, so each module's methods are wrapped on the instance instead.
    """

    def __init__(self, model: nn.Module, inputs: Snapshot) -> None:
        super().__init__()
        self.root = Scope(unwrapped(model))
        self.borrowed: set[int] = set()  # Tensors read by a module that doesn't itself hold them.
        self._inputs = inputs
        self._stack: list[Scope] = []
        self._events = 0
        self._paused = False
        self._in_attention = False
        self._base: FrameType | None = None
        self._method_frame: FrameType | None = None
        self._modules = {id(m): m for m in model.modules() if unwrapped(m) is m}
        for module in self._modules.values():
            self._wrap_methods(module)

    def run(self, forward: Callable[[], Any]) -> None:
        self._base = sys._getframe()
        try:
            with self, watch_scripts(self._record):
                forward()
        finally:
            self._base = self._method_frame = None

    def _wrap_methods(self, module: nn.Module) -> None:
        own = vars(module)
        own["_compiled_call_impl"] = None
        names = {"_call_impl"}
        if not isinstance(module, torch.jit.ScriptModule):
            names |= {"forward", *_methods_of(type(module))}
        for name in names:
            if callable(method := getattr(module, name, None)):
                own[name] = self._watched(module, name, method)
        if isinstance(module, LazyModuleMixin):  # Drawing its first weights is no operator.
            own["initialize_parameters"] = self._pause()(module.initialize_parameters)

    def _watched(self, module: nn.Module, name: str, method: Callable[..., Any]) -> Any:
        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            inside = any(scope.module is module for scope in self._stack)
            if self._base is None or self._paused or (inside and name != "_call_impl"):
                return method(*args, **kwargs)
            if not self._stack:
                with self._pause():  # A model may write to its batch, a view of the data set.
                    self._inputs.keep(args, kwargs)
            with self._inside(module) as scope:
                before = self._events
                output = method(*args, **kwargs)
                with self._pause():
                    # A getter such as `get_input_embeddings` is no run of the layer.
                    if name in ("_call_impl", "forward") or self._events > before:
                        self._events += 1
                        scope.calls += 1
                        scope.shapes = scope.shapes or shapes_in(output)
            return output

        return watched

    @contextmanager
    def _inside(self, module: nn.Module) -> Iterator[Scope]:
        parent = self._stack[-1] if self._stack else self.root
        scope: Any = next((s for s in (self.root, *self._stack) if s.module is module), None)
        scope = scope or parent.children.setdefault(id(module), Scope(module))
        self._stack.append(scope)
        try:
            yield scope
        finally:
            self._stack.pop()
            if not scope.calls and not scope.children:
                parent.children.pop(id(module), None)

    @contextmanager
    def _pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.multi_head_attention_forward:
            return self._open_attention(func, args, kwargs)
        output = func(*args, **kwargs)
        self._record(func, args, kwargs, output)
        return output

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        name = None if self._paused else operator_name(function)
        if name is None:
            return
        result = args[0] if name == "setitem" else output
        first = next(tensors_in(result), None)
        caller = sys._getframe(2)
        if first is None or (scope := self._current_scope(caller)) is None:
            return
        held = {id(tensor) for tensor in scope.module._parameters.values()}
        self.borrowed |= {id(tensor) for tensor in tensors_in((args, kwargs))} - held
        if name in ATTENTION_STEPS if self._in_attention else not is_preparation(name, caller):
            operands = args[::-1] if function is torch.Tensor.__rmatmul__ else args
            macs = count_macs(name, Call(operands, kwargs, first))
            self._add(scope, name, shapes_in(result), macs)

    def _open_attention(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run torch's multi-head attention step by step; it would reach a mode as one call."""
        names = function.__globals__ | {"has_torch_function": lambda _: False}
        opened = FunctionType(function.__code__, names, argdefs=function.__defaults__)
        opened.__kwdefaults__ = function.__kwdefaults__
        self._in_attention = True
        try:
            with self:
                return opened(*args, **kwargs)
        finally:
            self._in_attention = False

    def _current_scope(self, frame: FrameType | None) -> Scope | None:
        if self._stack:
            return self._stack[-1]
        # A method bound before the pass, or a property, gets past the wrappers.
        found = None
        while frame is not None and frame is not self._base:
            code = frame.f_code
            if code.co_argcount and code.co_varnames[0] == "self":
                module = self._modules.get(id(frame.f_locals.get("self")))
                found = found if module is None else (module, frame)
            frame = frame.f_back
        if found is None:
            return None
        with self._inside(found[0]) as scope:
            scope.calls += found[1] is not self._method_frame
            self._method_frame = found[1]
        return scope

    def _add(self, scope: Scope, name: str, shapes: Shapes, macs: int | None) -> None:
        self._events += 1
        fresh = Operator(name, shapes, None if macs is None else 0)
        operator: Any = scope.children.setdefault((name, str(shapes), macs is None), fresh)
        operator.calls += 1
        if macs:
            operator.macs += macs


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
