"""Artefacts in the terminal: the tables, matrices, pictures and texts that a run publishes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from runner.common.artefacts import MEDIA, Artefact, Cell
from runner.common.words import counted
from runner.display.board import Board, Column
from runner.display.text import cell_text, literal, one_line, printable, short_path
from runner.store.media import MediaFiles
from runner.store.migrations import is_legacy_media

_MAX_ROWS = 60
_MAX_CHARACTERS = 4000


def render_artefact(name: str, artefact: Artefact, run: Path | None = None) -> RenderableType:
    """The artefact as a Rich renderable. `run` is the folder in which it is stored."""
    if artefact.get("kind") in MEDIA and not is_legacy_media(artefact):
        return _media(name, artefact, run)
    if artefact.get("kind") == "matrix":
        rows = artefact["rows"]
        labels = [printable(label) for label in artefact.get("labels") or range(len(rows))]
        return _Matrix(name, labels, rows)
    if artefact.get("kind") == "table":
        return _table(name, artefact["columns"], artefact["rows"])
    return literal(f"{name}: of a kind that can't be drawn here.")


def _media(name: str, artefact: Artefact, run: Path | None) -> RenderableType:
    """A text artefact's latest text, or the folder that holds an image artefact's pictures."""
    noun = "text" if artefact["kind"] == "text" else "picture"
    about = f"a {noun}"
    if run is not None:
        about = counted(len(artefact["history"]), noun) if "history" in artefact else f"{noun}s"
        folder = short_path(MediaFiles(run).folder_of(artefact.get("name", name)))
        about += f" in {folder}, the last of step {artefact['step']:,}"
    lines = [Text.assemble((one_line(name), "bold"), one_line(f": {about}"))]
    if caption := str(artefact.get("caption") or ""):
        lines.append(literal(caption[:_MAX_CHARACTERS], "dim"))
    if noun == "text" and (text := str(artefact.get("text", ""))):
        head = "\n".join(text[:_MAX_CHARACTERS].split("\n")[:_MAX_ROWS])
        lines.append(literal(head.replace("\r\n", "\n")))
        if len(head) < len(text):
            lines.append(Text(f"and {len(text) - len(head):,} more characters", "dim"))
    return Group(*lines)


def _table(title: str, heads: Sequence[str], rows: Sequence[Sequence[Cell]]) -> Board:
    columns = [
        Column(head, "left" if any(isinstance(row[place], str) for row in rows) else "right")
        for place, head in enumerate(heads)
    ]
    board = Board(columns, rows[:_MAX_ROWS], title=title)
    if (more := len(rows) - _MAX_ROWS) > 0:
        board.caption = Text(f"and {more:,} more rows", "table.caption", justify="center")
    return board


@dataclass
class _Matrix:
    """A confusion matrix. A terminal that is too narrow gets the commonest confusions."""

    title: str
    labels: list[str]
    rows: Sequence[Sequence[Cell]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        unbounded = options.update_width(9999)
        for heads in (self.labels, [str(n) for n in range(len(self.labels))]):
            table = self._grid(heads)
            if console.measure(table, options=unbounded).maximum <= options.max_width:
                yield table
                return
        wrong = [
            (self.labels[true], self.labels[predicted], count)
            for true, row in enumerate(self.rows)
            for predicted, count in enumerate(row)
            if count and true != predicted
        ]
        wrong.sort(key=lambda row: row[2], reverse=True)
        yield _table(f"{self.title}: commonest errors", ["true", "predicted", "count"], wrong[:15])

    def _grid(self, heads: list[str]) -> Table:
        rows = []
        for true, (label, counts) in enumerate(zip(self.labels, self.rows, strict=False)):
            cells = [
                Text(cell_text(count), "green" if true == guess else "red" if count else "dim")
                for guess, count in enumerate(counts)
            ]
            name = label if heads[true] == label else f"{true} {label}"
            rows.append([Text(name, "cyan"), *cells])
        columns = [Column("true \\ predicted", "left", overflow="widen")]
        columns += [Column(head, "right", overflow="widen") for head in heads]
        table = Board(columns, rows, title=self.title).to_terminal()
        table.padding = (0, 0, 0, 1)
        return table
