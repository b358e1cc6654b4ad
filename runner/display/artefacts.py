"""The artefacts that data readers, evaluators and hooks hand over."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from runner.common.artefacts import MEDIA, Artefact, Cell
from runner.common.words import counted
from runner.display.board import new_table
from runner.display.text import cell_text, literal, one_line, printable
from runner.store.media import MediaFiles

_MAX_ROWS = 60
_MAX_CHARACTERS = 4000


def render_artefact(name: str, artefact: Artefact, run: Path | None = None) -> RenderableType:
    """`run` is the folder in which it is stored."""
    # The first release stored these kinds as JSON, with whatever keys they had.
    if artefact.get("kind") in MEDIA and artefact.keys() & {"png", "text", "history"}:
        return _media(name, artefact, run)
    if artefact.get("kind") == "matrix":
        rows = artefact["rows"]
        labels = [printable(label) for label in artefact.get("labels") or range(len(rows))]
        return _Matrix(name, labels, rows)
    if artefact.get("kind") == "table":
        return _table(name, artefact["columns"], artefact["rows"])
    return literal(f"{name}: of a kind that can't be drawn here.")


def _media(name: str, artefact: Artefact, run: Path | None) -> RenderableType:
    """The last text, or where the pictures are."""
    noun = "text" if artefact["kind"] == "text" else "picture"
    about = f"a {noun}"
    if run is not None:
        about = counted(len(artefact["history"]), noun) if "history" in artefact else f"{noun}s"
        folder = MediaFiles(run).folder_of(artefact.get("name", name))
        here = Path.cwd()
        shown = folder.relative_to(here) if folder.is_relative_to(here) else folder
        about += f" in {shown}, the last of step {artefact['step']:,}"
    lines = [Text.assemble((one_line(name), "bold"), one_line(f": {about}"))]
    if caption := str(artefact.get("caption") or ""):
        lines.append(literal(caption[:_MAX_CHARACTERS], "dim"))
    if noun == "text" and (text := str(artefact.get("text", ""))):
        head = "\n".join(text[:_MAX_CHARACTERS].split("\n")[:_MAX_ROWS])
        lines.append(literal(head.replace("\r\n", "\n")))
        if len(head) < len(text):
            lines.append(Text(f"and {len(text) - len(head):,} more characters", "dim"))
    return Group(*lines)


def _table(title: str, columns: Sequence[str], rows: Sequence[Sequence[Cell]]) -> RenderableType:
    table = new_table(title)
    for position, column in enumerate(columns):
        numeric = all(not isinstance(row[position], str) for row in rows)
        table.add_column(literal(column), justify="right" if numeric else "left", overflow="fold")
    for row in rows[:_MAX_ROWS]:
        table.add_row(*(Text(cell_text(value)) for value in row))
    if len(rows) > _MAX_ROWS:
        table.caption = f"and {len(rows) - _MAX_ROWS:,} more rows"
    return table


@dataclass
class _Matrix:
    """A row for each true class. If that is too wide, the commonest confusions instead."""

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

    def _grid(self, heads: list[str]) -> RenderableType:
        table = new_table(self.title)
        table.padding = (0, 0, 0, 1)
        table.add_column("true \\ predicted", style="cyan", no_wrap=True)
        for head in heads:
            table.add_column(Text(head), justify="right", no_wrap=True)
        for true, row in enumerate(self.rows):
            label = self.labels[true]
            cells = [
                Text(cell_text(count), "green" if true == guess else "red" if count else "dim")
                for guess, count in enumerate(row)
            ]
            table.add_row(Text(label if heads[true] == label else f"{true} {label}"), *cells)
        return table
