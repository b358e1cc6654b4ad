"""Runs side by side in the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from runner.display.board import STATUS_STYLES, Board, Cell, Column, number_cell
from runner.display.output import Output
from runner.display.plots import COLOURS, Plots, first_panels, overlaid_panels
from runner.display.results import timing_texts
from runner.display.scores import heading, score
from runner.display.text import literal, setting_text
from runner.results.compare import Comparison, Provenance, Score
from runner.results.curves import read_curves, saved_points
from runner.results.entries import COMPLETE
from runner.results.metrics import matching, mirrors_accuracy, to_plot

_MAX_WIDTH = 28


def comparison_board(comparison: Comparison, patterns: Sequence[str]) -> Board:
    """A row for each run, for Markdown and LaTeX."""
    scores = {each.name: each for each in comparison.at_best}
    last = {s.name: s for s in comparison.scores if s.name.removeprefix("best ") not in scores}
    scores |= last
    names = [name for name in scores if name not in last and not mirrors_accuracy(name, scores)]
    names = [name for name in names if name not in comparison.repeated]
    names = matching(list(scores), patterns) if patterns else names or list(last)
    has_status = any(run.status not in COMPLETE for run in comparison.runs)
    rows = []
    for place, run in enumerate(comparison.runs):
        about = [comparison.labels[place], run.status] if has_status else [comparison.labels[place]]
        values = [setting_text(comparison.settings[place].get(k, "-"), 6) for k in comparison.keys]
        cells = [number_cell(scores[n].values[place], place in scores[n].best, n) for n in names]
        rows.append([*about, *values, *cells])
    caption = "Single runs at their best weights."
    if len(rows) > 1:
        caption += " Bold: the best value."
    if shown := [name for name in names if name in last]:
        caption += f" Last values: {', '.join(shown)}."
    heads = ["run", "status"] if has_status else ["run"]
    return Board([*heads, *comparison.keys, *map(heading, names)], rows, caption=caption)


def labels_by_row(comparison: Comparison) -> dict[str, list[str]]:
    """Each run's tags, note and allowed checks, if any run has some."""
    runs = comparison.runs
    rows = {"tags": [", ".join(run.tags) for run in runs], "note": [run.note for run in runs]}
    if "allow" not in comparison.keys:
        rows["allow"] = [", ".join(run.allowed) for run in runs]
    return {name: texts for name, texts in rows.items() if any(texts)}


def show_comparison(
    output: Output, comparison: Comparison, provenance: Provenance, patterns: list[str]
) -> None:
    """Print the tables, and plot the curves of as many runs as there are colours."""
    drawn = zip(comparison.labels, comparison.runs[: len(COLOURS)], strict=False)
    curves = {
        label: read_curves(run, buckets=1000) | (saved_points(run) if patterns else {})
        for label, run in drawn
    }
    panels = overlaid_panels(curves, to_plot(curves, comparison.runs[0].monitored, patterns))
    times = [timing_texts(run.seconds, run.timing) for run in comparison.runs]
    about = {name: [each.get(name, "") for each in times] for name in max(times, key=len)}
    output.show(_Tables(comparison, about | labels_by_row(comparison) | provenance.rows))
    if panels:
        output.show(Plots(panels if patterns else first_panels(panels), one_legend=True))
    if panels and len(curves) < len(comparison.runs):
        output.note(f"The curves are those of the first {len(curves)}.")


@dataclass
class _Tables:
    """A column for each run, in as many tables as the width calls for."""

    comparison: Comparison
    about: dict[str, list[str]]
    """More rows, with a text for each run."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        keys, scores = self.comparison.keys, self.comparison.shown_scores
        heads = ["status", "steps", *self.about, *keys, *(heading(each.name) for each in scores)]
        columns = [list(self._column(place, scores)) for place in range(len(self.comparison.runs))]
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
        yield from (self._board(heads, batch) for batch in batches)
        same = "" if keys or len(columns) < 2 else "The settings are the same. "
        yield Text(f"{same}* marks the best. Metrics are those of the best weights.", "dim")
        if len(columns) > 1:
            hint = "Single runs can't tell a lead from noise. For repeats, add --group-by KEY."
            yield Text(hint, "dim")

    def _column(self, place: int, scores: Sequence[Score]) -> Iterator[Text]:
        run, settings = self.comparison.runs[place], self.comparison.settings[place]
        yield literal(self.comparison.labels[place])
        yield literal(run.status, STATUS_STYLES[run.status])
        yield Text(f"{run.steps:,}")
        for texts in self.about.values():
            yield literal(texts[place] or "-")
        for key in self.comparison.keys:
            yield literal(setting_text(settings[key])) if key in settings else Text("-", "dim")
        for each in scores:
            value = score(each.name, each.values[place])
            yield Text(f"* {value}", "bold green") if place in each.best else Text(value)

    def _board(self, heads: list[str], runs: list[list[Text]]) -> Board:
        """Each of `runs` is a column, with its label on top. Rows of only dashes are omitted."""
        rows: list[list[object]] = []
        rules, last_about = [], 2 + len(self.about)
        for place, head in enumerate(heads, 1):
            cells = [column[place] for column in runs]
            if any(text.plain != "-" for text in cells):
                rows.append([Cell(head, style="setting"), *cells])
            if place in (last_about, last_about + len(self.comparison.keys)):
                rules.append(len(rows) - 1)
        columns = [Column(column[0].plain, "right", max_width=_MAX_WIDTH) for column in runs]
        return Board(["", *columns], rows, rules_after=rules)
