"""The layers of graph.json as a tree of rows, with repeated blocks folded."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from runner.common.graph_record import Graph, LayerNode, OperatorNode

SCREEN_ROWS = 30
_LONGEST_GROUP = 48
_LONGEST_MEMBERS = 24


@dataclass
class Row:
    """A layer, the copies of a repeated layer, or a repeating group of layers.

    `parameters`, `macs` and `not_counted` add up all the copies; `output` and `calls` are those
    of one. A group's children are its members. Names are the user's text, not yet escaped.
    """

    name: str
    repeats: int
    output: str
    calls: str
    parameters: int
    shared_parameters: int
    macs: int
    not_counted: int
    operators: list[str] = field(default_factory=list)
    children: list["Row"] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.name} × {self.repeats}" if self.repeats > 1 else self.name

    @property
    def parameters_text(self) -> str:
        if not self.shared_parameters:
            return f"{self.parameters:,}"
        return f"{self.parameters:,} + shared" if self.parameters else "shared"

    @property
    def macs_text(self) -> str:
        if not self.not_counted:
            return f"{self.macs:,}"
        return f"≥ {self.macs:,}" if self.macs else "not counted"

    def walk(self) -> Iterator["Row"]:
        yield self
        for child in self.children:
            yield from child.walk()


def fold_layers(graph: Graph, depth: int | None = 3) -> Row:
    """The root's row, with `depth` levels of layers below it; None is for all of them.

    Neighbours fold when they are alike in every number. If that leaves more than a screen, they
    fold when their classes are alike, and a kind of block is opened only where it first appears.
    """
    nodes, root = graph["nodes"], graph["nodes"][0]
    assert root["type"] == "layer"
    levels = len(nodes) if depth is None else depth
    exact = _RowBuilder(nodes, by_class=False).row([root], 1, levels)
    if sum(1 for _ in exact.walk()) <= SCREEN_ROWS:
        return exact
    return _RowBuilder(nodes, by_class=True).row([root], 1, levels)


class _RowBuilder:
    def __init__(self, nodes: Sequence[LayerNode | OperatorNode], by_class: bool) -> None:
        self.by_class = by_class
        self.layers: dict[int | None, list[LayerNode]] = defaultdict(list)  # By parent.
        self.operators: dict[int | None, list[str]] = defaultdict(list)
        for node in nodes[1:]:
            if node["type"] == "layer":
                self.layers[node["parent"]].append(node)
            else:
                self.operators[node["parent"]].append(node["name"])
        self.opened: set[int] = set()
        self.kinds: dict[int, int] = {}  # Node id -> a number that look-alikes have in common.
        known: dict[Hashable, int] = {}
        for node in reversed(nodes):  # Children come after their parent.
            if node["type"] == "layer":
                self.kinds[node["id"]] = known.setdefault(self._signature(node), len(known))

    def _signature(self, node: LayerNode) -> Hashable:
        children = tuple(self.kinds[child["id"]] for child in self.layers[node["id"]])
        numbers = node["calls"], node["parameters"], node["macs"], node["not_counted"]
        details = self.operators[node["id"]], node["output_shapes"], numbers
        return node["class"], children, None if self.by_class else str(details)

    def row(self, copies: Sequence[LayerNode], repeats: int, levels: int) -> Row:
        """`copies` holds the `repeats` neighbours, in each copy of the blocks around them."""
        first, last = copies[0], copies[repeats - 1]
        row = _total(copies, first["name"], repeats)
        if repeats > 1:
            row.name = f"{first['class']}[{_span(first['attribute'], last['attribute'])}]"
        row.operators = list(dict.fromkeys(self.operators[first["id"]]))
        kind = self.kinds[first["id"]]
        if levels > 0 and not (self.by_class and kind in self.opened):
            self.opened.add(kind)
            row.children = self._rows([self.layers[copy["id"]] for copy in copies], levels - 1)
        return row

    def _rows(self, families: list[list[LayerNode]], levels: int) -> list[Row]:
        """`families` holds the same list of siblings from each copy of their parent."""
        siblings = families[0]
        kinds = [self.kinds[node["id"]] for node in siblings]
        rows, start = [], 0
        while start < len(kinds):
            period, repeats = _repetition(kinds, start)
            if period * repeats == 2 and not self.layers[siblings[start]["id"]]:
                repeats = 1  # Two plain layers read better under their own names.
            stop = start + period * repeats
            if period == 1:
                copies = [node for family in families for node in family[start:stop]]
                rows.append(self.row(copies, repeats, levels))
            else:
                rows.append(self._group([f[start:stop] for f in families], period, levels))
            start = stop
        return rows

    def _group(self, runs: list[list[LayerNode]], period: int, levels: int) -> Row:
        run = runs[0]
        members = ", ".join(node["class"] for node in run[:period])
        if len(members) > _LONGEST_MEMBERS:
            members = f"{period} layers"
        name = f"({members})[{_span(run[0]['attribute'], run[-1]['attribute'])}]"
        group = _total([node for each in runs for node in each], name, len(run) // period)
        group.calls, group.output = "", _shapes_text(run[-1])
        turns = [each[at : at + period] for each in runs for at in range(0, len(run), period)]
        group.children = self._rows(turns, levels)
        return group


def _repetition(kinds: list[int], start: int) -> tuple[int, int]:
    """The length and the count of the repeating pattern that covers most from `start` on."""
    best = (1, 1)
    for period in range(1, min(_LONGEST_GROUP, (len(kinds) - start) // 2) + 1):
        stop = start + period
        while stop < len(kinds) and kinds[stop] == kinds[stop - period]:
            stop += 1
        repeats = (stop - start) // period
        # A few pairs, or a few stages that fold by themselves, read better one by one.
        turn = kinds[start : start + period]
        has_run = any(a == b == c for a, b, c in zip(turn, turn[1:], turn[2:], strict=False))
        worthwhile = repeats > (4 if has_run else 2 if period == 2 else 1)
        if worthwhile and period * repeats > best[0] * best[1]:
            best = (period, repeats)
    return best


def _total(copies: Sequence[LayerNode], name: str, repeats: int) -> Row:
    calls, total = copies[0]["calls"], copies[0]["total_calls"]
    calls_text = f"{calls:,}" if calls == total else f"{calls:,} of {total:,}"
    return Row(
        name=name,
        repeats=repeats,
        output=_common([_shapes_text(copy) for copy in copies]),
        calls=calls_text if all(copy["calls"] == calls for copy in copies) else "varies",
        parameters=sum(copy["parameters"] for copy in copies),
        shared_parameters=sum(copy["shared_parameters"] for copy in copies),
        macs=sum(copy["macs"] for copy in copies),
        not_counted=sum(copy["not_counted"] for copy in copies),
    )


def _common(texts: list[str]) -> str:
    """The shape that copies have in common, with * for a size that differs."""
    if len(set(texts)) == 1:
        return texts[0]
    shapes = [text.strip("()").split(", ") for text in texts]
    if len(set(map(len, shapes))) > 1 or not all(text.endswith(")") for text in texts):
        return "varies"
    sizes = (each[0] if len(set(each)) == 1 else "*" for each in zip(*shapes, strict=True))
    return f"({', '.join(sizes)})"


def _shapes_text(node: LayerNode) -> str:
    shapes = node["output_shapes"]
    if not shapes:
        return "-"
    first = ", ".join("*" if size is None else str(size) for size in shapes[0])
    return f"({first}) +{len(shapes) - 1}" if len(shapes) > 1 else f"({first})"


def _span(first: str, last: str) -> str:
    """`blocks.0` and `blocks.11` give `blocks.0-11`."""
    stem = first.rstrip("0123456789")
    if stem not in (first, last) and stem == last.rstrip("0123456789"):
        return f"{first}-{last.removeprefix(stem)}"
    return f"{first}…{last}"
