"""graph.json as terminal tables and as a Mermaid diagram. It needs no torch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len, chop_cells
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from runner.common.graph_record import Graph
from runner.display.graph_folding import Row, fold_layers
from runner.display.text import one_line

_GAP = 3
_NARROWEST_NAME = 16
_UNUSED_SHOWN = 12
# Anything but plain text; an underscore at a word's edge and `](` are Markdown.
_MERMAID_SYNTAX = re.compile(r"[^\w \[\]().,+×≥…-]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(")
_ASCII = str.maketrans({"×": "x", "≥": ">=", "…": "..", "│": "|", "├": "|", "└": "`", "─": "-"})


def render_graph(graph: Graph, depth: int | None = 3) -> RenderableType:
    """The counts, with the layer tree beside them where there is room and below otherwise."""
    return _Summary(graph, fold_layers(graph, depth))


@dataclass
class _Summary:
    graph: Graph
    root: Row

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        plain = options.ascii_only
        counts, tree = _counts(self.graph, plain), _tree(self.root, plain, options.max_width)
        notes = [_text(note, plain) for note in _notes(self.graph, self.root)]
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


def _counts(graph: Graph, ascii_only: bool) -> RenderableType:
    table = Table(box=box.ROUNDED, border_style="dim")
    table.add_column("Name", overflow="fold")
    table.add_column("Type", no_wrap=True)
    table.add_column("Count", justify="right", no_wrap=True)
    sections = ("operator", "green", graph["operators"]), ("layer", "cyan", graph["layers"])
    for kind, style, counts in sections:
        for name, count in counts.items():
            table.add_row(_text(name, ascii_only, style), kind, f"{count:,}")
        table.add_section()
    return Group(
        Text("Graph Summary", style="bold"),
        Text(f"Total operators: {graph['total_operators']:,}"),
        Text(f"Total layers: {graph['total_layers']:,}"),
        table,
    )


def _tree(root: Row, ascii_only: bool, width: int) -> RenderableType:
    headers = ["Layer", "Output", "Calls", "Parameters", "MACs/sample"]
    rows = list(_with_guides(root))
    lines = [
        [_text(cell, ascii_only) for cell in (guide + row.label, *_numbers(row))]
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
    table = Table(
        box=box.ROUNDED if roomy else box.SIMPLE_HEAD,
        border_style="dim",
        show_edge=roomy,
        padding=(0, 1) if roomy else (0, gap - 1, 0, 0),
        pad_edge=roomy,
    )
    for column, header in enumerate(headers):
        table.add_column(header, justify="right" if column > 1 else "left", overflow="fold")
    for (guide, indent, row), line in zip(rows, lines, strict=True):
        name = _name(row, guide, indent, room, ascii_only)
        table.add_row(name, *line[1:], style="bold" if row is root else "")
    return table


def _numbers(row: Row) -> tuple[str, ...]:
    return row.output, row.calls, row.parameters_text, row.macs_text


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
    yield (
        f"{graph['parameters']:,} parameters ({graph['trainable']:,} trainable), "
        f"MACs a sample: {root.macs_text}"
    )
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


def _mermaid_label(parts: list[str]) -> str:
    """Whatever Mermaid could read as syntax, HTML or Markdown becomes an entity code."""
    lines = (_MERMAID_SYNTAX.sub(lambda m: f"#{ord(m[0])};", one_line(p)) for p in parts if p)
    return '"' + "<br/>".join(lines) + '"'
