"""What the report says about its runs together, and the page itself."""

import base64
import hashlib
import json
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from runner.common.files import strict
from runner.display.listing import setting_text
from runner.display.report.boards import runs_board, sweep_section
from runner.display.report.charts import curve_charts
from runner.display.report.details import details_of
from runner.display.run_view import catch_up, monitored_by, unless_damaged
from runner.display.text import number, printable
from runner.results.compare import differing_settings, labels_of
from runner.results.curves import CurveReader
from runner.results.entries import Entry
from runner.results.query import sort
from runner.results.read import current_sweep, ranked_trials

_BUCKETS = 600


class Report:
    def __init__(self, named: Sequence[Entry], title: str | None = None, top: int = 10) -> None:
        self.sweeps = [entry for entry in named if entry.kind == "sweep"]
        self.single = [entry for entry in named if entry.kind == "run"]
        self.trials = [ranked_trials(sweep) for sweep in self.sweeps]
        self.runs = [*self.single, *(trial for trials in self.trials for trial in trials)]
        self.entries = [*self.sweeps, *self.runs]
        self.labels = dict(zip(map(id, self.runs), labels_of(self.runs), strict=True))
        self.title = title or self._title(named)
        # Each source has its turn, so that one sweep doesn't crowd out the rest.
        sources = [sort(self.single, "best"), *self.trials]
        turns = [(place, run) for runs in sources for place, run in enumerate(runs)]
        self.featured = [run for _, run in sorted(turns, key=lambda turn: turn[0])][:top]

    def _title(self, named: Sequence[Entry]) -> str:
        if len(named) == 1:
            return self.labels.get(id(named[0]), named[0].name)
        return f"{len(self.runs):,} runs compared"

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for entry in self.entries for note in entry.notes))

    def to_html(self, maker: str) -> str:
        from plotly.offline import get_plotlyjs

        curves = {}
        for run in self.featured:
            reader = CurveReader(run.path / "metrics.jsonl")
            catch_up(run, reader.update())
            curves[self.labels[id(run)]] = {
                k: c.thinned(_BUCKETS) for k, c in reader.curves.items()
            }
            run.notes += reader.notes
        charts: list[dict[str, Any]] = []
        monitored = monitored_by(self.featured[0]) if self.featured else None
        best_step = (self.runs[0].best or {}).get("step") if len(self.runs) == 1 else None
        content = {
            "curves": curve_charts(curves, monitored, best_step, charts),
            "sweeps": self._sweep_sections(charts),
            "board": self._board(),
            "details": self._details(charts),
        }
        scripts = [get_plotlyjs().replace("</script", "<\\/script"), _asset("report.js")]
        environment = Environment(
            autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.finalize = _finalize
        environment.filters.update(number=number, setting=setting_text)
        return environment.from_string(_asset("report.html")).render(
            **content,
            title=self.title,
            runs=len(self.runs),
            notes=self.notes,
            made=f"{datetime.now():%Y-%m-%d %H:%M}",
            maker=maker,
            style=Markup(_asset("report.css")),
            scripts=[Markup(script) for script in scripts],
            hashes=Markup(" ".join(map(_hash, scripts))),
            charts=Markup(
                json.dumps(strict(charts), separators=(",", ":")).replace("<", "\\u003c")
            ),
        )

    def _sweep_sections(self, charts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        sections = []
        for entry in self.sweeps:
            if sweep := current_sweep(entry):
                with unless_damaged(entry, "sweep.json"):
                    sections.append(sweep_section(entry, sweep, charts))
        return sections

    def _board(self) -> dict[str, Any] | None:
        """The runs that were named, and beside them the best trial of each sweep."""
        runs = [*self.single, *(trials[0] for trials in self.trials if trials)]
        if len(runs) < 2:
            return None
        runs = sort(runs, "best")
        return runs_board(runs, [self.labels[id(run)] for run in runs])

    def _details(self, charts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        differing = differing_settings(self.runs) if len(self.runs) > 1 else [{}] * len(self.runs)
        keys = {key for row in differing for key in row}
        return [details_of(run, self.labels[id(run)], keys, charts) for run in self.featured]


def _asset(name: str) -> str:
    return (files("runner.display.report") / name).read_text(encoding="utf-8")


def _finalize(value: Any) -> Any:
    return value if isinstance(value, Markup) else printable(value)


def _hash(script: str) -> str:
    """The page's policy lets these scripts run, and no others."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
