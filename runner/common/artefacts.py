"""Results that aren't single numbers: tables, matrices and the graph summary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Required, TypedDict

if TYPE_CHECKING:
    from runner.common.graph_record import Graph

Cell = str | float | None


class Artefact(TypedDict, total=False):
    kind: Required[Literal["table", "matrix", "graph"]]
    rows: Sequence[Sequence[Cell]]
    columns: Sequence[str]
    """A table's headings."""
    images: Sequence[str]
    """A PNG thumbnail in base64 for each row of a table."""
    searched: int
    """How many rows a table of the worst ones was chosen from."""
    labels: Sequence[str]
    """The names of a matrix's rows, which are also those of its columns."""
    graph: Graph
    depth: int
    """How many levels of the graph's modules to show."""
    quiet: bool
    """Whether it is only stored, and not printed."""
    name: str
    step: int
    """These two are added when it is stored."""


def with_labels(artefact: Artefact, classes: Sequence[str] | None) -> Artefact:
    """A matrix with a row for each class gets the classes' names, unless it has its own."""
    if classes and artefact.get("kind") == "matrix" and len(classes) == len(artefact["rows"]):
        return {"labels": classes, **artefact}
    return artefact
