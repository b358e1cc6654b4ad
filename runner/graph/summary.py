"""One watched pass in, the content of graph.json out."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.rnn import PackedSequence

from runner.common.graph_record import Graph
from runner.graph.operators import tensors_in
from runner.graph.recorder import Operator, Recorder, Scope, unwrapped
from runner.graph.snapshot import Snapshot, untouched

FORMAT = 1


def summarize(model: nn.Module, forward: Callable[[], Any], samples: int) -> Graph:
    """Describe what `forward()` runs inside `model`, in eval mode, and leave no trace.

    `samples` is the number of rows in the batch, by which the multiply-accumulates are divided.
    The result is plain JSON; docs/summary.md gives its shape.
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


def summarize_call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Graph:
    """Summarize `model(*args, **kwargs)`, taking the number of samples from the first input."""
    samples = _samples(model, [*args, *kwargs.values()])
    return summarize(model, lambda: model(*args, **kwargs), samples)


def _samples(model: nn.Module, inputs: list[Any]) -> int:
    if inputs and isinstance(inputs[0], PackedSequence):
        return int(inputs[0].batch_sizes[0])
    first = next((tensor for tensor in tensors_in(inputs) if tensor.dim()), None)
    if first is None:
        return 1
    if hasattr(model, "batch_first") and first.is_floating_point():  # torch's sequence layers.
        return first.size(0 if model.batch_first else 1) if first.dim() > 2 else 1
    return first.size(0)


def _summarize(
    model: nn.Module, forward: Callable[[], Any], samples: int, gradients: bool
) -> Graph:
    with untouched(model), Snapshot() as inputs, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Training will give those that apply to it.
        torch.set_grad_enabled(gradients)
        torch.backends.mha.set_fastpath_enabled(False)  # It runs a whole layer as one kernel.
        with suppress(NotImplementedError):  # An exported program has only one mode.
            model.eval()
        recorder = Recorder(model, inputs)
        recorder.run(forward)
        if not recorder.root.calls and not recorder.root.children:
            raise ValueError(f"The batch was processed without running {_class_name(model)}.")
        # Still inside, where lazy modules have their sizes.
        return _Report(recorder, samples).graph()


class _Report:
    def __init__(self, recorder: Recorder, samples: int) -> None:
        self.root, self.borrowed, self.samples = recorder.root, recorder.borrowed, samples
        self.model = recorder.root.module
        self.paths = _paths(self.model)
        self.nodes: list[dict[str, Any]] = []
        self.counted: set[int] = set()
        self.calls: Counter[int] = Counter()
        self.layers: dict[int, nn.Module] = {}
        for scope in _scopes(self.root):
            self.calls[id(scope.module)] += scope.calls
            self.layers[id(scope.module)] = scope.module

    def graph(self) -> Graph:
        self._add_layer(self.root, None, "model")
        operators: Counter[str] = Counter()
        not_counted: Counter[str] = Counter()
        for node in self.nodes:
            if node["type"] == "operator":
                operators[node["name"]] += node["calls"]
                not_counted[node["name"]] += node["not_counted"]
        layers = Counter(_class_name(module) for module in self.layers.values())
        return {
            "format": FORMAT,
            "total_operators": operators.total(),
            "total_layers": layers.total(),
            "operators": dict(operators.most_common()),
            "layers": dict(layers.most_common()),
            "parameters": _size(self.model.parameters()),
            "trainable": _size(p for p in self.model.parameters() if p.requires_grad),
            "macs": self.nodes[0]["macs"],
            "not_counted": dict((+not_counted).most_common()),
            "samples": self.samples,
            "unused": list(self._unused(self.model, set())),
            "nodes": self.nodes,
        }

    def _add_node(
        self, kind: str, name: str, parent: dict[str, Any] | None, source: Scope | Operator
    ) -> dict[str, Any]:
        self.nodes.append(
            {
                "id": len(self.nodes),
                "parent": parent["id"] if parent else None,
                "type": kind,
                "name": name,
                "scope": f"{parent['scope']}/{name}" if parent else name,
                "calls": source.calls,
                "output_shapes": source.shapes,
            }
        )
        return self.nodes[-1]

    def _add_layer(
        self, scope: Scope, parent: dict[str, Any] | None, attribute: str
    ) -> tuple[int, int]:
        """Add a layer's nodes; return its MACs for the batch and its calls of unknown cost."""
        module, kind = scope.module, _class_name(scope.module)
        node = self._add_node("layer", f"{kind}[{attribute}]", parent, scope)
        parameters = list(module.parameters())
        first_seen = _size(p for p in parameters if id(p) not in self.counted)
        self.counted.update(map(id, module.parameters(recurse=False)))
        nearby = _paths(module)
        macs = unknown = 0
        for child in scope.children.values():
            if isinstance(child, Scope):
                path = nearby.get(id(child.module)) or self.paths.get(id(child.module), "?")
                cost = self._add_layer(child, node, path)
            else:
                cost = self._add_operator(child, node)
            macs, unknown = macs + cost[0], unknown + cost[1]
        self.counted.update(map(id, parameters))
        node |= {
            "macs": round(macs / self.samples),
            "not_counted": unknown,
            "class": kind,
            "attribute": attribute,
            "path": self.paths.get(id(module), attribute),
            "total_calls": self.calls[id(module)],
            "parameters": first_seen,
            "shared_parameters": _size(parameters) - first_seen,
        }
        return macs, unknown

    def _add_operator(self, operator: Operator, parent: dict[str, Any]) -> tuple[int, int]:
        node = self._add_node("operator", operator.name, parent, operator)
        node["macs"] = None if operator.macs is None else round(operator.macs / self.samples)
        node["not_counted"] = operator.calls if operator.macs is None else 0
        return operator.macs or 0, node["not_counted"]

    def _unused(self, parent: nn.Module, seen: set[int]) -> Iterator[dict[str, Any]]:
        """The outermost modules of which nothing ran and no tensor was read."""
        if isinstance(parent, torch.jit.ScriptModule):  # What ran inside can't be seen.
            return
        for module in map(unwrapped, parent.children()):
            if id(module) in seen or (isinstance(module, _HOLDERS) and not len(module)):
                continue
            seen.add(id(module))
            if id(module) in self.layers or self._took_part(module):
                yield from self._unused(module, seen)
            else:
                path = self.paths[id(module)]
                name = f"{_class_name(module)}[{path}]"
                yield {"name": name, "path": path, "parameters": _size(module.parameters())}

    def _took_part(self, module: nn.Module) -> bool:
        return any(id(part) in self.layers for part in module.modules()) or any(
            id(tensor) in self.borrowed for tensor in (*module.parameters(), *module.buffers())
        )


_HOLDERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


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
            if id(child := unwrapped(wrapper)) not in paths:
                paths[id(child)] = f"{paths[id(parent)]}.{name}".removeprefix(".")
                queue.append(child)
    return paths


def _class_name(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(module.original_name)
    return type_before_parametrizations(module).__name__


def _size(parameters: Iterable[nn.Parameter]) -> int:
    return sum(p.numel() for p in parameters if not nn.parameter.is_lazy(p))
