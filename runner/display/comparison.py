"""Runs side by side in the terminal."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from runner.display.output import Output
from runner.display.plots import COLOURS, Plots, first_panels, overlaid_panels
from runner.display.results import STATUS_STYLES
from runner.display.tables import new_table
from runner.display.text import literal, number, setting_text
from runner.results.compare import Comparison
from runner.results.curves import read_curves
from runner.results.metric_names import to_plot

_MAX_WIDTH = 28


def show_comparison(output: Output, comparison: Comparison, patterns: list[str]) -> None:
    """The tables, and the curves of as many runs as there are colours."""
    drawn = zip(comparison.labels, comparison.runs[: len(COLOURS)], strict=False)
    curves = {label: read_curves(run, buckets=1000) for label, run in drawn}
    panels = overlaid_panels(curves, to_plot(curves, comparison.runs[0].monitored, patterns))
    output.show(_Tables(comparison))
    if panels:
        output.show(Plots(panels if patterns else first_panels(panels), one_legend=True))
    if panels and len(curves) < len(comparison.runs):
        output.note(f"The curves are those of the first {len(curves)}.")


@dataclass
class _Tables:
    """A column for each run, in as many tables as the width calls for."""

    comparison: Comparison

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        keys, scores = self.comparison.keys, self.comparison.scores
        heads = ["status", "steps", *keys, *(score.name for score in scores)]
        columns = [list(self._column(place)) for place in range(len(self.comparison.runs))]
        room = options.max_width - max(literal(head).cell_len for head in heads) - 4
        batches: list[list[list[Text]]] = [[]]
        used = 0
        for column in columns:
            width = min(_MAX_WIDTH, max(text.cell_len for text in column)) + 3
            if batches[-1] and used + width > room:
                batches.append([])
                used = 0
            batches[-1].append(column)
            used += width
        yield from (self._table(heads, batch) for batch in batches)
        same = "" if keys or len(columns) < 2 else "The settings are the same. "
        yield Text(f"{same}* marks the best. Metrics are last values, unless they say best.", "dim")

    def _column(self, place: int) -> Iterator[Text]:
        run, settings = self.comparison.runs[place], self.comparison.settings[place]
        yield literal(self.comparison.labels[place])
        yield literal(run.status, STATUS_STYLES[run.status])
        yield Text(f"{run.steps:,}")
        for key in self.comparison.keys:
            yield literal(setting_text(settings[key])) if key in settings else Text("-", "dim")
        for score in self.comparison.scores:
            value = number(score.values[place])
            yield Text(f"* {value}", "bold green") if place in score.best else Text(value)

    def _table(self, heads: list[str], columns: list[list[Text]]) -> Table:
        table = new_table()
        table.add_column(style="cyan", overflow="fold")
        for column in columns:
            table.add_column(column[0], justify="right", overflow="fold", max_width=_MAX_WIDTH)
        for row, head in enumerate(heads, 1):
            cells = [column[row] for column in columns]
            if any(text.plain != "-" for text in cells):
                table.add_row(literal(head), *cells)
            if row in (2, 2 + len(self.comparison.keys)):
                table.add_section()
        return table
