"""The content of graph.json. docs/summary.md describes it for users."""

from typing import Literal, TypedDict

Shapes = list[list[int | None]]
"""The shape of each tensor of an output. None is a ragged dimension."""


class Node(TypedDict):
    id: int
    """Its place in `nodes`, where a parent comes before its children."""
    parent: int | None
    name: str
    scope: str
    """The names from the root down to it, joined by slashes."""
    calls: int
    output_shapes: Shapes
    not_counted: int
    """How many operator calls have an unknown cost, which `macs` leaves out."""


class OperatorNode(Node):
    type: Literal["operator"]
    macs: int | None


_Class = TypedDict("_Class", {"class": str})


class LayerNode(Node, _Class):
    type: Literal["layer"]
    macs: int
    attribute: str
    """Its dotted path from the layer that called it. `path` starts from the model."""
    path: str
    total_calls: int
    """From all scopes together."""
    parameters: int
    shared_parameters: int
    """Those that an earlier node has counted."""


class UnusedModule(TypedDict):
    name: str
    path: str
    parameters: int


class Graph(TypedDict):
    format: int
    total_operators: int
    total_layers: int
    operators: dict[str, int]
    layers: dict[str, int]
    parameters: int
    trainable: int
    macs: int
    """Multiply-accumulates for one sample, as in the nodes."""
    not_counted: dict[str, int]
    samples: int
    unused: list[UnusedModule]
    nodes: list[LayerNode | OperatorNode]
