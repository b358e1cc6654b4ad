"""The contract for a section of the HTML report, built-in or a plug-in's.

A plug-in lists a function under `[report_sections]` in its plugin.toml. `runner report` calls it
for each run that it shows in detail, and leaves the section out if it returns None:

    def files(run: ReportedRun) -> Section | None:
        sizes = [[file.name, file.stat().st_size] for file in run.folder.glob("*.json")]
        return Section("Files", [Board(["file", "bytes"], sizes)]) if sizes else None

Every text is shown as it is, never as HTML. If the function raises, the report says so and goes on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runner.display.board import Board
from runner.store.records import Result


@dataclass(frozen=True)
class ReportedRun:
    """What a section is told of a run. The run may be anyone's, so run nothing that it names."""

    folder: Path
    settings: Mapping[str, object]
    """The config's values by dotted key, as in `optimizer.lr`."""
    result: Result
    """The status, steps, epochs, metrics and best step, as `runner.train` returns them."""
    rows: bool
    """Whether `--rows` was given. Without it, show no rows, texts or images from the data."""


class Notice(NamedTuple):
    """Lines in a highlighted box."""

    text: str


class Command(NamedTuple):
    """A command line to copy, after a few words on what it is for."""

    purpose: str
    line: str


class Picture(NamedTuple):
    """`image` is an array, a PIL image, a matplotlib figure, an image file's path or its bytes."""

    image: object
    caption: str = ""


class Bar(NamedTuple):
    """One bar of a `BarChart`. `low` and `high` are the ends of its error bar."""

    label: str
    value: float
    low: float
    high: float


class BarChart(NamedTuple):
    """Horizontal bars. `axis` names the values, and `board` is shown beside the chart."""

    title: str
    axis: str
    bars: Sequence[Bar]
    board: Board | None = None


class LineChart(NamedTuple):
    """Named lines of (x, y) points. `axis` names x, and `board` is shown beside the chart."""

    title: str
    axis: str
    lines: Mapping[str, Sequence[tuple[float, float | None]]]
    board: Board | None = None
    diagonal: bool = False
    """Whether to draw y = x as well."""


Part = str | Board | Notice | Command | Picture | BarChart | LineChart
"""A plain string is a paragraph."""


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part]
    subtitle: str = ""
    withheld: Sequence[str] = ()
    """The names of what is left out for lack of `--rows`. The report lists them."""


SectionMaker = Callable[[ReportedRun], Section | None]
