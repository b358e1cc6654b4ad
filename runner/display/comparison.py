"""Runs side by side: as tables, as a JSON document and as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from runner.common.spreadsheet import cell
from runner.display.listing import setting_text, status_style
from runner.display.tables import new_table
from runner.display.text import literal, number
from runner.results.compare import differing_settings, keys_of, labels_of, scores_of
from runner.results.entries import Entry

_WIDEST = 28


@dataclass
class Comparison:
    entries: Sequence[Entry]

    def __post_init__(self) -> None:
        self.labels = labels_of(self.entries)
        self.settings = differing_settings(self.entries)
        self.keys = keys_of(self.settings)
        self.scores = scores_of(self.entries)

    def document(self) -> dict[str, Any]:
        """Each list under `settings` and `metrics` has a value for each of `runs`, in order."""
        return {
            "runs": [
                {"id": entry.id, "name": entry.name, **entry.result, "notes": entry.notes}
                for entry in self.entries
            ],
            "settings": {key: [row.get(key) for row in self.settings] for key in self.keys},
            "metrics": {score["name"]: score["values"] for score in self.scores},
            "best": {score["name"]: score["best"] for score in self.scores if score["best"]},
        }

    def to_csv(self) -> str:
        """A row a run, with every digit."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_MINIMAL)
        names = ["id", "name", "dir", "status", "steps", "epochs", *self.keys]
        writer.writerow(map(cell, [*names, *(score["name"] for score in self.scores)]))
        for place, (e, settings) in enumerate(zip(self.entries, self.settings, strict=True)):
            row = [e.id, e.name, str(e.path), e.status, e.steps, e.epochs]
            row += [settings.get(key) for key in self.keys]
            writer.writerow(map(cell, [*row, *(score["values"][place] for score in self.scores)]))
        return text.getvalue()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """A column a run, in as many tables as the width calls for."""
        heads = ["status", "steps", *self.keys, *(score["name"] for score in self.scores)]
        columns = [list(self._column(place)) for place in range(len(self.entries))]
        room = options.max_width - max(literal(head).cell_len for head in heads) - 4
        batches: list[list[list[Text]]] = [[]]
        used = 0
        for column in columns:
            width = min(_WIDEST, max(text.cell_len for text in column)) + 3
            if batches[-1] and used + width > room:
                batches.append([])
                used = 0
            batches[-1].append(column)
            used += width
        yield from (self._table(heads, batch) for batch in batches)
        same = "" if self.keys or len(columns) < 2 else "The settings are the same. "
        yield Text(f"{same}* marks the best. Metrics are last values, unless they say best.", "dim")

    def _column(self, place: int) -> Iterator[Text]:
        entry, settings = self.entries[place], self.settings[place]
        yield literal(self.labels[place])
        yield literal(entry.status, status_style(entry.status))
        yield Text(f"{entry.steps:,}")
        for key in self.keys:
            yield literal(setting_text(settings[key])) if key in settings else Text("-", "dim")
        for score in self.scores:
            value = number(score["values"][place])
            yield Text(f"* {value}", "bold green") if place in score["best"] else Text(value)

    def _table(self, heads: list[str], columns: list[list[Text]]) -> Table:
        table = new_table()
        table.add_column(style="cyan", overflow="fold")
        for column in columns:
            table.add_column(column[0], justify="right", overflow="fold", max_width=_WIDEST)
        for row, head in enumerate(heads, 1):
            cells = [column[row] for column in columns]
            if any(text.plain != "-" for text in cells):
                table.add_row(literal(head), *cells)
            if row in (2, 2 + len(self.keys)):
                table.add_section()
        return table
