"""The data of the report's charts. report.js gives them their look."""

import html
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from runner.common.artefacts import Artefact
from runner.common.words import natural_order
from runner.display.plots import first_panels, overlaid_panels, run_panels, wants_log
from runner.display.sections import BarChart, LineChart
from runner.display.sweeps import value_text
from runner.display.text import printable
from runner.results.curves import Curves
from runner.results.metrics import to_plot
from runner.store.metrics import finite
from runner.store.sweep_records import Params

Context = dict[str, object]
"""Values for report.html or report.js. Python code only writes them."""
_MAX_CURVE_CHARTS = 24


class Point(NamedTuple):
    """One setting of a sweep."""

    params: Params
    mean: float
    label: str
    role: Literal["best", "ranked", "unranked"]


class Charts:
    """Collects the charts' data. Each `add_` method returns what the page needs to place them."""

    def __init__(self) -> None:
        self.data: list[Context] = []

    def _add(self, title: str, log: bool | None = None, **chart: object) -> Context:
        """`log` is whether the y axis starts as logarithmic, or None if it can't be."""
        self.data.append(chart)
        return {"number": len(self.data) - 1, "title": title, "log": log}

    def add_curves(
        self, runs: Mapping[str, Curves], monitored: str, best_step: int | None
    ) -> list[Context]:
        """Add a chart per metric, shared by one run's splits, or by several runs."""
        names, alone = to_plot(runs, monitored), len(runs) == 1
        first = next(iter(runs.values()))
        panels = run_panels(first, names) if alone else overlaid_panels(runs, names)
        figures = []
        for title, lines in first_panels(panels, _MAX_CURVE_CHARTS).items():
            series = [
                {"name": _escape(label), "style": style, "x": _rounded(x, 15), "y": _rounded(y, 6)}
                for label, (x, y), style in lines
            ]
            curves = [line.curve for line in lines]
            log = wants_log(curves) if all(curve.values.min() > 0 for curve in curves) else None
            heading = lines[0].label if alone and len(lines) == 1 else title
            figures.append(
                self._add(heading, log, kind="curves", series=series, alone=alone, best=best_step)
            )
        return figures

    def add_parameter(
        self, key: str, metric: str, points: Sequence[Point], most_ticks: int = 8
    ) -> Context:
        """Add a scatter plot of the metric against one key. A few values get a tick each."""
        values = [point.params[key] for point in points]
        xs = [x for x in map(finite, values) if x is not None]
        if len(xs) == len(values):
            axis = "log" if min(xs) > 0 and max(xs) >= 20 * min(xs) else "linear"
            names = list(map(value_text, sorted(set(xs))))
        else:
            axis, names = "category", sorted(set(map(value_text, values)), key=natural_order)
            xs = [names.index(value_text(value)) for value in values]
        has_ticks = axis == "category" or len(names) <= most_ticks
        low, high = min(point.mean for point in points), max(point.mean for point in points)
        return self._add(
            key,
            log=high > 12 * low if low > 0 else None,
            kind="parameter",
            axis=axis,
            metric=_escape(metric),
            ticks=sorted(set(xs)) if has_ticks else None,
            names=list(map(_escape, names)) if has_ticks else None,
            points=[
                {"x": x, "y": point.mean, "role": point.role, "label": _escape(point.label)}
                for x, point in zip(xs, points, strict=True)
            ],
        )

    def add_matrix(self, title: str, artefact: Artefact) -> Context:
        rows = artefact["rows"]
        labels = [_escape(label) for label in artefact.get("labels") or range(len(rows))]
        return self._add(title, kind="matrix", labels=labels, rows=rows)

    def add_bars(self, chart: BarChart) -> Context:
        bars = [
            {"label": _escape(str(label)[:40]), "values": [float(v), float(low), float(high)]}
            for label, v, low, high in chart.bars
        ]
        return self._add(chart.title, kind="bars", axis=_escape(chart.axis), bars=bars)

    def add_lines(self, chart: LineChart) -> Context:
        lines = {
            _escape(name): [[float(x), None if y is None else float(y)] for x, y in points]
            for name, points in chart.lines.items()
        }
        if not lines:
            raise ValueError(f"The chart '{chart.title}' has no line.")
        axis, diagonal = _escape(chart.axis), bool(chart.diagonal)
        return self._add(chart.title, kind="lines", axis=axis, lines=lines, diagonal=diagonal)


def _escape(text: object) -> str:
    """Escape the tags, entities and %{...} that Plotly would interpret in a text."""
    return html.escape(printable(text), quote=False).replace("%", "&#37;")


def _rounded(values: np.ndarray, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]
