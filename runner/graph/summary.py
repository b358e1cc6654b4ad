"""Recording one forward pass, and building the content of graph.json from it."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.rnn import PackedSequence

from runner.common.artefacts import Graph, LayerNode, Node, OperatorNode, UnusedModule
from runner.common.tensors.torch_compat import uncompiled
from runner.graph.operators import tensors_in
from runner.graph.recorder import Operator, Recorder, Scope
from runner.graph.snapshot import Snapshot, untouched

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
    with untouched(model), Snapshot() as inputs, warnings.catch_warnings():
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
