"""A table of plain values, which the terminal, the HTML report, Markdown and LaTeX each draw."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from runner.common.status import Direction, Status
from runner.display.scores import score
from runner.display.text import cell_text, literal, one_line, setting_text
from runner.store.metrics import finite

STATUS_STYLES: dict[str, str] = {
    Status.FINISHED: "green",
    Status.EARLY_STOPPED: "green",
    Status.RUNNING: "cyan",
    Status.PRUNED: "yellow",
    Status.PAUSED: "yellow",
    Status.INTERRUPTED: "yellow",
    Status.FAILED: "bold red",
    Status.DAMAGED: "red",
    Status.PENDING: "dim",
    Status.SKIPPED: "dim",
}
_CELL_STYLES = {"best": "bold", "setting": "cyan"}
_MARKDOWN = str.maketrans(
    {sign: f"\\{sign}" for sign in "\\`*_[]|~$"} | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
)
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # LaTeX would take a bracket or star at the start of a row for an argument of `\\`.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "†": r"$\dagger$",
    }
)
_LIGATURE = re.compile(r"([-',])(?=\1)")
_MINUS = re.compile(r"(?<![\w-])-(?=\d)")


class Cell(NamedTuple):
    text: str
    value: object = None
    """The number by which the report sorts the cell."""
    style: Literal["", "name", "status", "setting", "best"] = ""
    coloured: Text | None = None
    """The text in colours of its own, for the terminal."""

    @property
    def sort_key(self) -> float | None:
        return finite(self.value)

    def __rich__(self) -> Text:
        if self.coloured is not None:
            return self.coloured
        if self.style == "status":
            return literal(self.text, STATUS_STYLES.get(self.text, "dim"))
        return literal(self.text, _CELL_STYLES.get(self.style, ""))


class Column(NamedTuple):
    head: str = ""
    align: Literal["left", "right"] | None = None
    """By default, a column of numbers is aligned right, and any other left."""
    better: Direction | None = None
    """Whether min or max is better, so that the report can sort the best values first."""
    overflow: Literal["fold", "cut", "widen"] = "fold"
    """What a narrow terminal does with a long word. `widen` takes the room from other columns."""
    min_width: int | None = None
    max_width: int | None = None


@dataclass
class Board:
    """A table. Whatever its texts hold, they are shown as text and never read as markup.

    Args:
        columns: A heading or a `Column` for each. Without any heading, there is no header row.
        rows: Each has a value for each column: a text, a number, None or a `Cell`.
        title: Shown above the table.
        caption: Shown below it.
        rules_after: The rows, by position, under which the terminal draws a line.
    """

    columns: Sequence[str | Column]
    rows: Sequence[Sequence[object]]
    _: KW_ONLY
    title: str = ""
    caption: str | Text = ""
    rules_after: Collection[int] = ()

    def __post_init__(self) -> None:
        width = max(map(len, (self.columns, *self.rows)))  # A user's rows may be ragged.
        self.cells = [[*map(_as_cell, row), *[Cell("")] * (width - len(row))] for row in self.rows]
        self.layout = [self._aligned(place) for place in range(width)]
        """Each column as a `Column`, with its alignment settled."""

    def _aligned(self, place: int) -> Column:
        given = self.columns[place] if place < len(self.columns) else ""
        column = given if isinstance(given, Column) else Column(str(given))
        if column.align:
            return column
        cells = (row[place] for row in self.cells)
        is_numeric = all(cell.sort_key is not None or cell.text in ("", "-") for cell in cells)
        return column._replace(align="right" if is_numeric else "left")

    def __rich__(self) -> Table:
        return self.to_terminal()

    def to_terminal(self) -> Table:
        caption = self.caption
        table = Table(
            title=literal(self.title, "bold") if self.title else None,
            title_justify="left",
            caption=caption if isinstance(caption, Text) else literal(caption, "dim"),
            caption_justify="left",
            show_header=any(column.head for column in self.layout),
            box=box.ROUNDED,
            border_style="dim",
        )
        for column in self.layout:
            table.add_column(
                literal(column.head),
                justify=column.align or "left",
                overflow="fold" if column.overflow == "fold" else "ellipsis",
                no_wrap=column.overflow == "widen",
                min_width=column.min_width,
                max_width=column.max_width,
            )
        for place, row in enumerate(self.cells):
            table.add_row(*(cell.__rich__() for cell in row), end_section=place in self.rules_after)
        return table

    def to_markdown(self, remarks: Iterable[str] = ()) -> str:
        def text(cell: Cell) -> str:
            escaped = _markdown(cell.text)
            return f"**{escaped}**" if cell.style == "best" else escaped

        heads = [_markdown(column.head) for column in self.layout]
        rules = ["---:" if column.align == "right" else ":---" for column in self.layout]
        rows = [heads, rules, *(map(text, row) for row in self.cells)]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([table, *map(_markdown, filter(None, [self.caption, *remarks]))]) + "\n"

    def to_latex(self, remarks: Iterable[str] = ()) -> str:
        def text(cell: Cell) -> str:
            escaped = _latex(cell.text)
            escaped = escaped if cell.sort_key is None else _MINUS.sub("$-$", escaped)
            return f"\\textbf{{{escaped}}}" if cell.style == "best" else escaped

        alignments = "".join("r" if column.align == "right" else "l" for column in self.layout)
        lines = [
            r"% Needs \usepackage{booktabs}.",
            r"\begin{table}",
            r"\centering",
            f"\\caption{{{_latex(self.caption)}}}",
            r"\smallskip\small",
            f"\\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            " & ".join(_latex(column.head) for column in self.layout) + r" \\",
            r"\midrule",
            *(" & ".join(map(text, row)) + r" \\" for row in self.cells),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
            *(f"% {_latex(remark)}" for remark in remarks),
        ]
        return "\n".join(lines) + "\n"


def number_cell(value: float | None, is_best: bool = False, metric: str = "") -> Cell:
    return Cell(score(metric, value), value, "best" if is_best else "")


def setting_cells(settings: Mapping[str, object], keys: Iterable[str]) -> list[Cell]:
    """The values of these keys, with a dash for one that is absent."""
    return [Cell(setting_text(settings.get(k, "-"), 6), settings.get(k), "setting") for k in keys]


def status_cell(status: str) -> Cell:
    return Cell(status, style="status")


def settings_table(title: str, values: Mapping[str, object]) -> Table:
    """Names on the left and values on the right, for the terminal."""
    rows = [
        [Cell(name, style="setting"), value if isinstance(value, Text | Cell) else str(value)]
        for name, value in values.items()
    ]
    columns = [Column(align="left", overflow="widen"), Column(align="left")]
    table = Board(columns, rows, title=title).to_terminal()
    table.min_width = min(len(title), 78)  # Keep the title on one line.
    return table


def _as_cell(value: object) -> Cell:
    if isinstance(value, Cell):
        return value
    if isinstance(value, Text):
        return Cell(value.plain, coloured=value)
    return Cell(cell_text(value), value)


def _markdown(text: object) -> str:
    return one_line(text).translate(_MARKDOWN)


def _latex(text: object) -> str:
    escaped = _LIGATURE.sub(r"\1{}", one_line(text).translate(_LATEX))
    return f"{{}}{escaped}" if escaped.startswith("(") else escaped
