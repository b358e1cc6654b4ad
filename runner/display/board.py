"""A table as plain values, which the terminal, the report, Markdown and LaTeX each draw."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from rich import box
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

from runner.display.text import literal, number
from runner.store.metrics import finite
from runner.store.records import Direction


def new_table(
    title: str | None = None, show_header: bool = True, caption_justify: JustifyMethod = "center"
) -> Table:
    heading = None if title is None else literal(title, "bold")
    table = Table(title=heading, title_justify="left", box=box.ROUNDED, border_style="dim")
    table.show_header, table.caption_justify = show_header, caption_justify
    return table


def settings_table(title: str, rows: Mapping[str, object]) -> Table:
    """Names on the left, values on the right."""
    table = new_table(title, show_header=False)
    table.min_width = min(len(title), 78)
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(literal(name), value if isinstance(value, Text) else literal(value))
    return table


_STYLES = {"best": "bold", "setting": "cyan"}


class Cell(NamedTuple):
    text: str
    value: object = None
    style: Literal["", "name", "status", "setting", "best"] = ""

    @property
    def sort_key(self) -> float | None:
        return finite(self.value)


class Board(NamedTuple):
    """`directions` says for some headings whether min or max is better."""

    heads: Sequence[str]
    rows: list[list[Cell]]
    directions: Mapping[str, Direction | None] = {}
    caption: str = ""

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds only numbers."""
        return [
            all(row[at].sort_key is not None or row[at].text in ("", "-") for row in self.rows)
            for at in range(len(self.heads))
        ]


def number_cell(value: float | None, is_best: bool = False) -> Cell:
    return Cell(number(value), value, "best" if is_best else "")


def board_table(board: Board, title: str) -> Table:
    table = new_table(title, caption_justify="left")
    table.caption = literal(board.caption, "dim") if board.caption else None
    for head, is_numeric in zip(board.heads, board.numeric, strict=True):
        table.add_column(literal(head), justify="right" if is_numeric else "left", overflow="fold")
    for row in board.rows:
        table.add_row(*(literal(cell.text, _STYLES.get(cell.style, "")) for cell in row))
    return table
