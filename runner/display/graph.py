"""graph.json as a tree of layers with repeats folded, in the terminal and in Mermaid. No torch."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from rich import box
from rich.cells import cell_len, chop_cells
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from runner.common.artefacts import Graph, LayerNode, OperatorNode
from runner.display.board import Board, Column
from runner.display.text import one_line

_SCREEN_ROWS = 30
_LONGEST_GROUP = 48
_LONGEST_MEMBERS = 24
_GAP = 3
_NARROWEST_NAME = 16
_UNUSED_SHOWN = 12
_COMMONEST = 6
# Matches anything but plain text. An underscore at a word's edge and `](` are Markdown.
_MERMAID_SYNTAX = re.compile(r"[^\w \[\]().,+×≥…-]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(")
_ASCII = str.maketrans({"×": "x", "≥": ">=", "…": "..", "│": "|", "├": "|", "└": "`", "─": "-"})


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

    @property
    def figures(self) -> tuple[str, ...]:
        return self.output, self.calls, self.parameters_text, self.macs_text

    def walk(self) -> Iterator["Row"]:
        yield self
        for child in self.children:
            yield from child.walk()


def fold_layers(graph: Graph, depth: int | None = 3) -> Row:
    """The root's row, with `depth` levels of layers below it. None means every level.

    Adjacent layers share a row if all their numbers match. If that leaves more than a screen,
    matching classes suffice, and a kind of block is expanded only where it first appears.
    """
    nodes, root = graph["nodes"], graph["nodes"][0]
    assert root["type"] == "layer"
    levels = len(nodes) if depth is None else depth
    exact = _RowBuilder(nodes, by_class=False).row([root], 1, levels)
    if sum(1 for _ in exact.walk()) <= _SCREEN_ROWS:
        return exact
    return _RowBuilder(nodes, by_class=True).row([root], 1, levels)


def render_graph(graph: Graph, depth: int | None = 3, lines: int | None = None) -> RenderableType:
    """The counts, with the layer tree beside them where there is room and below otherwise.

    If that takes more than `lines`, only the commonest counts and the tree's top levels are shown.
    """
    return (
        _Fitted(graph, depth or 0, lines) if lines else _Summary(graph, fold_layers(graph, depth))
    )


def to_mermaid(graph: Graph, depth: int | None = 3) -> str:
    """The folded layer tree as a flowchart. An arrow runs from a layer to each that it calls."""
    rows = list(fold_layers(graph, depth).walk())
    names = {id(row): f"n{number}" for number, row in enumerate(rows)}
    lines = ["flowchart LR"]
    for row in rows:
        parts = [row.label, ", ".join(row.operators), row.output]
        if row.parameters or row.shared_parameters:
            parts.append(f"parameters {row.parameters_text}")
        if row.macs or row.not_counted:
            parts.append(f"MACs {row.macs_text}")
        label = _mermaid_label(parts)
        lines.append(names[id(row)] + (f"[[{label}]]" if row.repeats > 1 else f"[{label}]"))
    lines += [f"{names[id(row)]} --> {names[id(child)]}" for row in rows for child in row.children]
    if graph["unused"]:
        lines.append(f"unused[{_mermaid_label(['Unused', *_unused(graph)])}]")
        lines.append("style unused stroke-dasharray: 4 4")
    return "\n    ".join(lines) + "\n"


@dataclass
class _Fitted:
    graph: Graph
    depth: int
    lines: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        shorter = [(depth, _COMMONEST) for depth in range(min(self.depth, 8), -1, -1)]
        for depth, most in ((self.depth, None), *shorter):
            root = fold_layers(self.graph, depth)
            if sum(1 for _ in root.walk()) < self.lines:  # Laying out a long tree is slow.
                drawn = console.render_lines(_Summary(self.graph, root, most), options, pad=False)
                if len(drawn) <= self.lines:
                    break
        yield SegmentLines(drawn, new_lines=True)


@dataclass
class _Summary:
    graph: Graph
    root: Row
    most: int | None = None
    """How many operators, and how many layers, a shortened summary lists."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        plain = options.ascii_only
        counts = _counts(self.graph, plain, self.most)
        tree = _tree(self.root, plain, options.max_width)
        notes = [_text(note, plain) for note in _notes(self.graph, self.root)]
        if self.most:
            tree = tree if self.root.children else Group()
            notes.append(Text("This is shortened. `runner summary` shows all of it."))
        unbounded = options.update_width(10_000)
        left, right = (console.measure(t, options=unbounded).maximum for t in (counts, tree))
        if left + _GAP + right <= options.max_width:
            both = Table.grid()
            both.add_column(width=left + _GAP)
            both.add_column(max_width=options.max_width - left - _GAP)
            both.add_row(counts, Group(tree, *notes))
            yield both
        else:
            yield from (counts, tree, *notes)


def _text(words: str, ascii_only: bool, style: str = "") -> Text:
    """Names come from the user, so markup isn't interpreted and control codes are escaped."""
    words = one_line(words)
    if ascii_only:
        words = words.translate(_ASCII).encode("ascii", "backslashreplace").decode()
    return Text(words, style=style)


def _counts(graph: Graph, ascii_only: bool, most: int | None) -> RenderableType:
    sections = ("operator", "green", graph["operators"]), ("layer", "cyan", graph["layers"])
    rows = [
        [_text(name, ascii_only, style), kind, count]
        for kind, style, counts in sections
        for name, count in (Counter(counts).most_common(most) if most else counts.items())
    ]
    columns = [Column("Name"), Column("Type", overflow="widen"), Column("Count", overflow="widen")]
    return Group(
        Text("Graph Summary", style="bold"),
        Text(f"Total operators: {graph['total_operators']:,}"),
        Text(f"Total layers: {graph['total_layers']:,}"),
        Board(columns, rows, rules_after=[len(list(graph["operators"])[:most]) - 1]),
    )


def _tree(root: Row, ascii_only: bool, width: int) -> RenderableType:
    headers = ["Layer", "Output", "Calls", "Parameters", "MACs/sample"]
    rows = list(_with_guides(root))
    lines = [
        [_text(cell, ascii_only) for cell in (guide + row.label, *row.figures)]
        for guide, _, row in rows
    ]
    widths = [
        max(len(header), *(line[column].cell_len for line in lines))
        for column, header in enumerate(headers)
    ]
    # When room is short the rules go first, then the padding; then names wrap, never numbers.
    spare = width - sum(widths)
    roomy, gap = spare >= 16, 2 if spare >= 8 else 1
    room = max(width - sum(widths[1:]) - 4 * gap, _NARROWEST_NAME)
    columns = [Column(head, "right" if at > 1 else "left") for at, head in enumerate(headers)]
    for (guide, indent, row), line in zip(rows, lines, strict=True):
        line[0] = _name(row, guide, indent, room, ascii_only)
    table = Board(columns, lines).to_terminal()
    table.rows[0].style = "bold"
    if not roomy:
        table.box, table.padding = box.SIMPLE_HEAD, (0, gap - 1, 0, 0)
        table.show_edge = table.pad_edge = False
    return table


def _name(row: Row, guide: str, indent: str, room: int, ascii_only: bool) -> Text:
    """The row's label after its tree lines. A long one wraps, at its bracket if it can."""
    label = _text(row.label, ascii_only).plain
    room = max(room - len(guide), _NARROWEST_NAME // 2)
    parts = [label]
    if cell_len(label) > room:
        kind, bracket, rest = label.partition("[")
        parts = [*chop_cells(kind, room), *chop_cells(bracket + rest, room)]
    name = Text("\n").join(
        Text.assemble(_text(indent if number else guide, ascii_only, "dim"), part)
        for number, part in enumerate(parts)
    )
    if row.repeats > 1:
        name.highlight_regex(r". \d+$", "bold magenta")
    return name


def _with_guides(row: Row, guide: str = "", indent: str = "") -> Iterator[tuple[str, str, Row]]:
    yield guide, indent, row
    for child in row.children:
        branch, trunk = ("└ ", "  ") if child is row.children[-1] else ("├ ", "│ ")
        yield from _with_guides(child, indent + branch, indent + trunk)


def _notes(graph: Graph, root: Row) -> Iterator[str]:
    parameters = f"{graph['parameters']:,} parameters ({graph['trainable']:,} trainable)"
    yield f"{parameters}, MACs a sample: {root.macs_text}"
    if any(row.repeats > 1 for row in root.walk()):
        yield "Parameters and MACs at and under a × add up all the copies."
    if graph["not_counted"]:
        calls = (f"{name} × {count:,}" for name, count in graph["not_counted"].items())
        yield f"MACs not counted: {', '.join(calls)}"
    if unused := graph["unused"]:
        size = sum(module["parameters"] for module in unused)
        yield f"Unused{f' ({size:,} parameters)' if size else ''}: {', '.join(_unused(graph))}"


def _unused(graph: Graph) -> list[str]:
    names = [module["name"] for module in graph["unused"]]
    hidden = len(names) - _UNUSED_SHOWN
    return names[:_UNUSED_SHOWN] + ([f"and {hidden:,} more"] if hidden > 0 else [])


def _mermaid_label(parts: list[str]) -> str:
    """Whatever Mermaid could read as syntax, HTML or Markdown becomes an entity code."""
    lines = (_MERMAID_SYNTAX.sub(lambda m: f"#{ord(m[0])};", one_line(p)) for p in parts if p)
    return '"' + "<br/>".join(lines) + '"'


class _RowBuilder:
    def __init__(self, nodes: Sequence[LayerNode | OperatorNode], by_class: bool) -> None:
        self.by_class = by_class
        self.layers: dict[int | None, list[LayerNode]] = defaultdict(list)  # By parent's id.
        self.operators: dict[int | None, list[str]] = defaultdict(list)
        for node in nodes[1:]:
            if node["type"] == "layer":
                self.layers[node["parent"]].append(node)
            else:
                self.operators[node["parent"]].append(node["name"])
        self.opened: set[int] = set()
        self.kinds: dict[int, int] = {}  # Node id -> a number shared by layers of one signature.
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
        """One row for `repeats` adjacent layers. `copies` has them for every copy of the parent."""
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
        """The rows of a layer's children. `families` lists the children of each of its copies."""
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
