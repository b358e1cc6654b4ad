"""Recording one forward pass, and building the content of graph.json from it."""

import functools
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType, FunctionType

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from runner.common.artefacts import Graph, LayerNode, Node, OperatorNode, Shapes, UnusedModule
from runner.common.tensors import torch_compat
from runner.common.tensors.torch_compat import Args, Kwargs, Report, uncompiled
from runner.graph.operators import Call, count_macs, is_hidden, operator_name, shapes_in, tensors_in
from runner.graph.snapshot import Snapshot, untouched

Function = Callable[..., object]
FORMAT = 1
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def summarize(model: nn.Module, forward: Callable[[], object], samples: int) -> Graph:
    """Describe what `forward()` runs inside `model`, in eval mode, and leave no trace.

    `forward` runs one batch of `samples` rows, by which the multiply-accumulates are divided.
    """
    if samples < 1:
        raise ValueError(f"A graph summary needs a batch of at least one sample, got {samples}.")
    try:
        return _summarize(model, forward, samples, gradients=False)
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
    # The model differentiates inside its forward pass, as physics-informed ones do.
    return _summarize(model, forward, samples, gradients=True)


def summarize_call(model: nn.Module, /, *args: object, **kwargs: object) -> Graph:
    """Summarize `model(*args, **kwargs)`, taking the number of samples from the first input."""
    samples = _samples(model, [*args, *kwargs.values()])
    return summarize(model, lambda: model(*args, **kwargs), samples)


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
        self.borrowed: set[int] = set()  # Ids of tensors read outside their own module.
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


def _samples(model: nn.Module, inputs: list[object]) -> int:
    if inputs and isinstance(inputs[0], PackedSequence):
        return int(inputs[0].batch_sizes[0])
    first = next((tensor for tensor in tensors_in(inputs) if tensor.dim()), None)
    if first is None:
        return 1
    if hasattr(model, "batch_first") and first.is_floating_point():  # torch's sequence layers.
        return first.size(0 if model.batch_first else 1) if first.dim() > 2 else 1
    return first.size(0)


def _summarize(
    model: nn.Module, forward: Callable[[], object], samples: int, gradients: bool
) -> Graph:
    # A frozen base on a GPU may be larger than the host's free memory.
    restoring = untouched(model, large_frozen=all(each.is_cpu for each in model.parameters()))
    with restoring, Snapshot() as inputs, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Training repeats the warnings that apply to it.
        torch.set_grad_enabled(gradients)
        torch.backends.mha.set_fastpath_enabled(False)  # The fast path hides a layer's steps.
        with suppress(NotImplementedError):  # An exported program has only one mode.
            model.eval()
        recorder = Recorder(model, inputs)
        recorder.run(forward)
        if not recorder.root.calls and not recorder.root.children:
            raise ValueError(f"The batch was processed without running {_class_name(model)}.")
        # Build the graph before `untouched` makes lazy modules uninitialised again.
        return _GraphBuilder(recorder, samples).graph()


class _GraphBuilder:
    def __init__(self, recorder: Recorder, samples: int) -> None:
        self.root, self.borrowed, self.samples = recorder.root, recorder.borrowed, samples
        self.model = recorder.root.module
        self.paths = _paths(self.model)
        self.nodes: list[LayerNode | OperatorNode] = []
        self.counted: set[int] = set()  # The ids of the parameters that a node has counted.
        self.calls: Counter[int] = Counter()
        self.layers: dict[int, nn.Module] = {}
        self.operators: Counter[str] = Counter()
        self.not_counted: Counter[str] = Counter()
        self.attending: set[int] = set()  # The ids of the modules that call the attention kernel.
        for scope in _scopes(self.root):
            operators = (each for each in scope.children.values() if isinstance(each, Operator))
            if any(each.name == "scaled_dot_product_attention" for each in operators):
                self.attending.add(id(scope.module))
            self.calls[id(scope.module)] += scope.calls
            self.layers[id(scope.module)] = scope.module

    def graph(self) -> Graph:
        macs = self._add_layer(self.root, None, "model")
        layers = Counter(_class_name(module) for module in self.layers.values())
        return {
            "format": FORMAT,
            "total_operators": self.operators.total(),
            "total_layers": layers.total(),
            "operators": dict(self.operators.most_common()),
            "layers": dict(layers.most_common()),
            "parameters": _size(self.model.parameters()),
            "trainable": _size(p for p in self.model.parameters() if p.requires_grad),
            "macs": round(macs / self.samples),
            "not_counted": dict((+self.not_counted).most_common()),
            "samples": self.samples,
            "unused": list(self._unused(self.model, set())),
            "nodes": self.nodes,
        }

    def _node(self, name: str, parent: LayerNode | None, source: Scope | Operator) -> Node:
        return {
            "id": len(self.nodes),
            "parent": parent["id"] if parent else None,
            "name": name,
            "scope": f"{parent['scope']}/{name}" if parent else name,
            "calls": source.calls,
            "output_shapes": source.shapes,
            "not_counted": 0,
        }

    def _add_layer(self, scope: Scope, parent: LayerNode | None, attribute: str) -> int:
        """Add the nodes of a layer and of all that it called. Returns their MACs for the batch."""
        module, kind = scope.module, _class_name(scope.module)
        parameters = list(module.parameters())
        first_seen = _size(p for p in parameters if id(p) not in self.counted)
        node: LayerNode = {
            **self._node(f"{kind}[{attribute}]", parent, scope),
            "type": "layer",
            "macs": 0,
            "class": kind,
            "attribute": attribute,
            "path": self.paths.get(id(module), attribute),
            "total_calls": self.calls[id(module)],
            "parameters": first_seen,
            "shared_parameters": _size(parameters) - first_seen,
        }
        self.nodes.append(node)
        self.counted.update(map(id, module.parameters(recurse=False)))
        nearby, macs, unknown_before = _paths(module), 0, self.not_counted.total()
        for child in scope.children.values():
            if isinstance(child, Scope):
                path = nearby.get(id(child.module)) or self.paths.get(id(child.module), "?")
                macs += self._add_layer(child, node, path)
            else:
                macs += self._add_operator(child, node)
        self.counted.update(map(id, parameters))
        node["macs"] = round(macs / self.samples)
        node["not_counted"] = self.not_counted.total() - unknown_before
        return macs

    def _add_operator(self, operator: Operator, parent: LayerNode) -> int:
        node = self._node(operator.name, parent, operator)
        node["not_counted"] = 0 if operator.cost_is_known else operator.calls
        macs = round(operator.macs / self.samples) if operator.cost_is_known else None
        self.nodes.append({**node, "type": "operator", "macs": macs})
        self.operators[operator.name] += operator.calls
        self.not_counted[operator.name] += node["not_counted"]
        return operator.macs

    def _unused(self, parent: nn.Module, seen: set[int]) -> Iterator[UnusedModule]:
        """The outermost modules of which nothing ran and no tensor was read."""
        if isinstance(parent, torch.jit.ScriptModule):  # A script's calls can't be seen.
            return
        for module in map(uncompiled, parent.children()):
            if id(module) in seen or (isinstance(module, _CONTAINERS) and not len(module)):
                continue
            seen.add(id(module))
            if id(module) in self.layers or self._took_part(module):
                yield from self._unused(module, seen)
            elif not self._is_idle_by_design(module, parent):
                path = self.paths[id(module)]
                name = f"{_class_name(module)}[{path}]"
                yield {"name": name, "path": path, "parameters": _size(module.parameters())}

    def _is_idle_by_design(self, module: nn.Module, parent: nn.Module) -> bool:
        # A wrapper that trains a copy of a module may keep the idle one as `original_module`.
        if module is getattr(parent, "original_module", None):
            return True
        # The attention kernel takes only a dropout's rate. A second idle dropout is suspect.
        dropouts = (each for each in parent.children() if isinstance(each, nn.Dropout))
        idle = [each for each in dropouts if id(each) not in self.layers]
        return id(parent) in self.attending and idle == [module]

    def _took_part(self, module: nn.Module) -> bool:
        return any(id(part) in self.layers for part in module.modules()) or any(
            id(tensor) in self.borrowed for tensor in (*module.parameters(), *module.buffers())
        )


def _scopes(scope: Scope) -> Iterator[Scope]:
    yield scope
    for child in scope.children.values():
        if isinstance(child, Scope):
            yield from _scopes(child)


def _paths(module: nn.Module) -> dict[int, str]:
    """The shortest dotted path from `module` to each module under it."""
    paths = {id(module): ""}
    queue = [module]
    for parent in queue:
        for name, wrapper in parent.named_children():
            if id(child := uncompiled(wrapper)) not in paths:
                paths[id(child)] = f"{paths[id(parent)]}.{name}".removeprefix(".")
                queue.append(child)
    return paths


def _class_name(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(module.original_name)
    return type_before_parametrizations(module).__name__


def _size(parameters: Iterable[nn.Parameter]) -> int:
    return sum(p.numel() for p in parameters if not nn.parameter.is_lazy(p))
