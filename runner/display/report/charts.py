"""The data of the report's charts. report.js gives them their look."""

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from runner.display.plots import base_name, in_order, mirrors_accuracy, wants_log
from runner.display.sweeps import value_text
from runner.display.text import printable
from runner.results.curves import Curve
from runner.results.entries import finite

Charts = list[dict[str, Any]]
_MOST_CHARTS = 24


def plain(text: Any) -> str:
    """Plotly reads tags, entities and %{...} in its texts."""
    return html.escape(printable(text), quote=False).replace("%", "&#37;")


def add(charts: Charts, title: str, **chart: Any) -> dict[str, Any]:
    """Returns what the page needs to make room for it."""
    charts.append(chart)
    return {"number": len(charts) - 1, "title": title, "log": chart.get("log")}


def curve_charts(
    runs: Mapping[str, Mapping[str, Curve]],
    monitored: str | None,
    best_step: int | None,
    charts: Charts,
) -> dict[str, Any]:
    """For one run, training and validation share a chart. For several, the runs do."""
    names = in_order(dict.fromkeys(name for curves in runs.values() for name in curves), monitored)
    names = [name for name in names if name == monitored or not mirrors_accuracy(name, names)]
    alone = len(runs) == 1
    panels: dict[str, list[tuple[str, int, Curve]]] = {}
    for name in names:
        for look, (label, curves) in enumerate(runs.items()):
            if name in curves:
                line = (name, int(name.startswith("train/"))) if alone else (label, look)
                panels.setdefault(base_name(name) if alone else name, []).append(
                    (*line, curves[name])
                )
    shown = []
    for title, lines in panels.items():
        curves_here = [curve for _, _, curve in lines]
        if title == "lr" and not any(np.ptp(curve.values) for curve in curves_here):
            continue
        series = [
            {"name": plain(label), "look": look, "x": _short(c.steps, 15), "y": _short(c.values, 6)}
            for label, look, c in lines
        ]
        positive = all(curve.values.min() > 0 for curve in curves_here)
        log = wants_log(curves_here) if positive else None
        heading = lines[0][0] if alone and len(lines) == 1 else title
        options = {"log": log, "alone": alone, "best": best_step}
        shown.append(add(charts, heading, kind="curves", series=series, **options))
        if len(shown) == _MOST_CHARTS:
            break
    return {"charts": shown, "legend": [] if alone else list(runs), "best_step": best_step}


def _short(values: np.ndarray, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]


def parameter_chart(
    key: str, metric: str, points: Sequence[Mapping[str, Any]], charts: Charts
) -> dict[str, Any]:
    """Each point has `x`, `y`, a `label`, and a `role`: best, whole or cut."""
    values = [point["x"] for point in points]
    if all(finite(value) is not None for value in values):
        log = min(values) > 0 and max(values) >= 20 * min(values)
        axis, ticks = "log" if log else "linear", sorted(set(values))
    else:
        values = [value_text(value) for value in values]
        axis, ticks = "category", sorted(set(values), key=_naturally)
        values = [ticks.index(value) for value in values]
    few = axis == "category" or len(ticks) <= 8
    heights = [point["y"] for point in points]
    return add(
        charts,
        key,
        kind="parameter",
        axis=axis,
        log=max(heights) > 12 * min(heights) if min(heights) > 0 else None,
        metric=plain(metric),
        ticks=list(range(len(ticks))) if axis == "category" else ticks if few else None,
        names=[plain(value_text(tick)) for tick in ticks] if few else None,
        points=[
            {"x": x, "y": point["y"], "role": point["role"], "label": plain(point["label"])}
            for x, point in zip(values, points, strict=True)
        ],
    )


def _naturally(text: str) -> list[Any]:
    """[32] before [128]."""
    return [float(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", text))]


def matrix_chart(name: str, artefact: Mapping[str, Any], charts: Charts) -> dict[str, Any]:
    rows = artefact["rows"]
    labels = [plain(label) for label in artefact.get("labels") or range(len(rows))]
    return add(charts, name, kind="matrix", labels=labels, rows=rows)
