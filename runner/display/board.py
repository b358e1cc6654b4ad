"""A table as plain values, which the terminal, the report, Markdown and LaTeX each draw."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from rich.table import Table

from runner.display.tables import new_table
from runner.display.text import literal, number
from runner.store.metrics import finite
from runner.store.records import Direction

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
