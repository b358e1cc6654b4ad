"""`runner plot`: a figure for a paper, with a line and a band for each group of repeats."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from runner.common.words import first_few
from runner.display.plots import Plots, Series, XAxis, wants_log
from runner.display.standings import caveats, group_label
from runner.display.text import one_line
from runner.errors import UserError, did_you_mean, warn
from runner.results.compare import provenance_of
from runner.results.curves import Curve, Curves, curves_by, saved_points, seconds_curve
from runner.results.entries import RunEntry
from runner.results.groups import Group, repeat_of
from runner.results.metrics import is_of_optimizer, to_plot
from runner.results.standings import Standings
from runner.results.uncertainty import Repeat, Sample, averaged, margin_of, mean_of, spread_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which the colour-blind can tell apart. The dashes are for grey print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
_DASHES = ((), (4, 1.5), (6, 1.5, 1, 1.5), (1, 1.5), (5, 1, 1, 1, 1, 1))
_STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.3,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.3,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "runner",
}
CREATOR = "runner plot"
_UNDATED = {"pdf": {"CreationDate": None, "Creator": CREATOR}, "svg": {"Date": None}, "png": {}}
_PANEL_INCHES = (3.3, 2.3)
_LETTERS_AN_INCH = 15
_MOST_POINTS = 2000
_MOST_PANELS = 12
_COUNTS = ("step", "epoch")
_BANDS = {"sd": "± standard deviation", "ci": "and 95% confidence interval", "range": "and range"}
Inches = tuple[float, float]


class Band(NamedTuple):
    """The mean of a group's curves, and the lower and upper edge of the band around it."""

    x: np.ndarray
    mean: np.ndarray
    edges: tuple[np.ndarray, np.ndarray] | None
    repeats: int
    is_cut: bool = False
    """Whether some repeats go on beyond the end of the band."""


class FigureContent:
    """What a figure shows: a line for each of the first `top` groups, in a panel for each metric.

    A group whose runs are all from one folder in `names` is labelled with that folder's name.
    """

    has_points = False
    """Whether each point is a result of its own, with a marker and an error bar."""
    joined = True
    ticks: Sequence[str] = ()
    """The names of the x axis' positions, if its values are no numbers."""

    def __init__(
        self,
        standings: Standings,
        patterns: Sequence[str],
        top: int,
        x: str,
        kind: str,
        names: Mapping[Path, str],
    ) -> None:
        every = [group for group in standings.groups if _drawn_runs(group)]
        self.groups, self.x, self.kind = every[:top], x, kind
        self.labels = [self._label(group, names) for group in self.groups]
        drawn = [run for group in self.groups for run in _drawn_runs(group)]
        curves = {run: curves_by(run, x) for run in drawn}
        self.saved = {name for run in drawn for name in run.saved_metrics}
        """The metrics of `runner eval --save`. Each group has one point, at its own place."""
        for place, group in enumerate(self.groups if patterns else ()):
            for run in _drawn_runs(group):
                points = saved_points(run).items()
                curves[run] |= {
                    name: Curve(np.array([place]), each.values) for name, each in points
                }
        if not any(curves.values()):
            raise UserError(f"There is no curve to draw: no run has recorded a whole {x} yet.")
        metrics = to_plot({run.label: curves[run] for run in drawn}, drawn[0].monitored, patterns)
        axes = {run: seconds_curve(run) if x == "seconds" else curves[run].get(x) for run in drawn}
        if x not in _COUNTS and not any(axis and len(axis.steps) for axis in axes.values()):
            known = [*_COUNTS, *(name for run in drawn for name in (*curves[run], *run.settings))]
            hint = "" if x in known else did_you_mean(x, known)
            raise UserError(f"These runs neither recorded '{x}' nor differ in it. {hint}")
        if not patterns:
            metrics = [name for name in metrics if name != x] or metrics
            validation = [name for name in metrics if name.startswith("val/")]
            metrics = (validation or [n for n in metrics if not is_of_optimizer(n)] or metrics)[:2]
        if not (metrics := [name for name in metrics if not _is_final_test(name, curves.values())]):
            raise UserError("The test is run once, so it has no curve. `runner compare` shows it.")
        if len(metrics) > _MOST_PANELS:
            raise UserError(f"That is {len(metrics)} metrics. A figure takes up to {_MOST_PANELS}.")
        self.warnings = provenance_of(drawn, [run.label for run in drawn]).warnings
        self.warnings += self._left_out(standings, every)
        self.panels: dict[str, list[Band | None]] = {}
        for metric in metrics:
            bands = []
            for label, runs in zip(self.labels, map(_drawn_runs, self.groups), strict=True):
                having = [(repeat_of(r), curves[r][metric]) for r in runs if metric in curves[r]]
                band = _band_of(having, kind) if having else None
                if band and x not in _COUNTS and metric not in self.saved:
                    band = _over(band, [axes[run] for run in runs])
                bands.append(band)
                if band is None or len(having) < len(runs):
                    why = f"share no {x} of" if having and not band else "don't all have"
                    self.warnings.append(f"The runs of {label} {why} {metric}.")
                elif band.is_cut:
                    self.warnings.append(f"{label} is drawn to where its shortest repeat ends.")
            if any(bands):
                self.panels[metric] = bands
        if not self.panels:
            raise UserError(f"There is no curve to draw. {' '.join(self.warnings[-1:])}")
        self.warnings = list(dict.fromkeys(self.warnings))

    @property
    def about_bands(self) -> str:
        """What the bands or error bars are, as the legend's heading."""
        has_any = any(band and band.edges for bands in self.panels.values() for band in bands)
        return f"Mean {_BANDS[self.kind]} over repeats" if has_any else ""

    def is_log_x(self, asked: bool | None) -> bool:
        """By default, whether the x values are more evenly spread on a logarithmic axis."""
        xs = np.concatenate([band.x for bands in self.panels.values() for band in bands if band])
        low, high, middle = xs.min(), xs.max(), np.median(np.unique(xs))
        if asked and low <= 0:
            warn(f"{self.x} is not always above zero, so its axis is linear.")
        is_geometric = high >= 4 * low > 0 and middle < ((low * high) ** 0.5 + (low + high) / 2) / 2
        by_default = is_geometric and self.x not in (*_COUNTS, "seconds")
        return bool(low > 0 and (by_default if asked is None else asked))

    def in_terminal(self, log: bool | None, log_x: bool) -> Plots:
        """The means, without their bands."""
        panels = {
            metric: [Series(self.labels[n], Curve(*b[:2]), n) for n, b in enumerate(bands) if b]
            for metric, bands in self.panels.items()
        }
        axis = XAxis(self.x, log_x, self.ticks, self.joined)
        return Plots(panels, one_legend=True, x=axis, log=log)

    def lines(self) -> list[dict[str, object]]:
        """Each line's label, runs and plotted points, as plain values."""
        lines: list[dict[str, object]] = []
        for place, (label, group) in enumerate(zip(self.labels, self.groups, strict=True)):
            runs = [str(run.path.absolute()) for run in _drawn_runs(group)]
            bands = {metric: panel[place] for metric, panel in self.panels.items()}
            curves = {metric: _points(band) for metric, band in bands.items() if band}
            about = {"label": label, "settings": group.settings}
            lines.append({**about, "runs": runs, "curves": curves})
        return lines

    def _label(self, group: Group, names: Mapping[Path, str]) -> str:
        runs = _drawn_runs(group)
        sources = {names.get(run.path) or names.get(run.path.parent) for run in runs}
        label = (sources.pop() if len(sources) == 1 else None) or group_label(group)
        remarks = sorted({run.left_out for run in runs} - {""})
        if (repeats := len(set(map(repeat_of, runs)))) > 1:
            remarks.insert(0, f"n={repeats}")
        return f"{label} ({', '.join(remarks)})" if remarks else label

    def _left_out(self, standings: Standings, every: list[Group]) -> list[str]:
        complete = [Group(group.settings, group.counted) for group in self.groups]
        notes = caveats(Standings(standings.keys, complete), [])
        undrawn = [run for g in standings.groups for run in g.runs if run not in _drawn_runs(g)]
        if names := [f"{run.label} ({run.left_out})" for run in undrawn]:
            notes.append(f"Not drawn: {first_few(names)}.")
        if len(every) > len(self.groups):
            some = f"{len(self.groups)} of {len(every):,}"
            notes.append(f"Only the first {some} are drawn. See --top.")
        return notes


def render_figure(
    content: FigureContent,
    kind: str,
    title: str | None,
    log: bool | None,
    log_x: bool,
    inches: Inches | None,
) -> bytes:
    """The figure as a file's bytes, with no timestamp in them. `kind` is pdf, png or svg."""
    import matplotlib.style

    file = io.BytesIO()
    with (
        matplotlib.style.context(["default", _STYLE]),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", UserWarning)
        figure = _draw(content, title, log, log_x, inches)
        figure.savefig(file, format=kind, dpi=300, metadata=_UNDATED[kind])
    messages = [str(each.message) for each in caught]
    if kind != "svg" and any("missing from" in message for message in messages):
        warn("The font lacks some letters of the names. Give others with --label, or write .svg.")
    if any("constrained_layout" in message for message in messages):
        warn("The figure is too small for its text. Give a larger --size, or a shorter --label.")
    return file.getvalue()


def _draw(
    content: FigureContent, title: str | None, log: bool | None, log_x: bool, inches: Inches | None
) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    panels = content.panels
    across = min(2, len(panels))
    down = math.ceil(len(panels) / across)
    width = inches[0] if inches else across * _PANEL_INCHES[0]
    letters = int(width * _LETTERS_AN_INCH)
    drawn = [n for n in range(len(content.labels)) if any(b[n] for b in panels.values())]
    labels = [textwrap.fill(one_line(content.labels[n]), max(10, letters - 8)) for n in drawn]
    columns = max(1, min(len(labels), letters // (max(map(len, labels)) + 7)))
    lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    lines += bool(content.about_bands)
    height = down * _PANEL_INCHES[1] + 0.18 * lines + (0.2 if title else 0)
    figure = Figure(inches or (width, height), layout="constrained")
    for place, (metric, bands) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place)
        _draw_panel(axes, content, metric, log, log_x and metric not in content.saved)
        if metric in content.saved:
            axes.set(xticks=[], xlabel="", xlim=(-0.5, len(bands) - 0.5))
    # Set the labels afterwards, as `legend` drops a name that starts with an underscore.
    handles = [Line2D([], [], color=_colour(n), linestyle=_dash(n)) for n in drawn]
    legend = figure.legend(
        handles, [" "] * len(labels), loc="outside lower center", ncols=columns, handlelength=2.6
    )
    legend.set_title(textwrap.fill(content.about_bands, letters))
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    if title:
        figure.suptitle(textwrap.fill(one_line(title), letters - 8), parse_math=False)
    return figure


def _draw_panel(
    axes: Axes, content: FigureContent, metric: str, log: bool | None, log_x: bool
) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator

    drawn = [(place, band) for place, band in enumerate(content.panels[metric]) if band]
    for place, (x, mean, edges, *_) in reversed(drawn):  # Draw the first line on top.
        colour, marker = _colour(place), "o" if len(x) == 1 or content.has_points else ""
        dash = _dash(place) if content.joined else "none"
        axes.plot(x, mean, color=colour, linestyle=dash, marker=marker, markersize=3)
        if edges and marker:
            axes.vlines(x, *edges, color=colour, alpha=0.5)
        elif edges:
            axes.fill_between(x, *edges, color=colour, alpha=0.18, linewidth=0)
    means = [Curve(band.x, band.mean) for _, band in drawn]
    lowest = min(curve.values.min() for curve in means)
    if log and lowest <= 0:
        warn(f"{metric} is not always above zero, so its axis is linear.")
    elif wants_log(means) if log is None else log:
        axes.set_yscale("log")
        # A band that reaches zero would stretch the axis without end.
        axes.set_ylim(bottom=max(axes.get_ylim()[0], lowest / 3))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=content.x in _COUNTS, steps=[1, 2, 5, 10]))
    if log_x:
        axes.set_xscale("log")
        left, right = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if right < 60 * left else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params("x", which="minor", labelbottom=False)
    if content.ticks:
        axes.set_xticks(range(len(content.ticks)), map(one_line, content.ticks), parse_math=False)
    axes.set_xlabel(one_line(content.x), parse_math=False)
    axes.set_ylabel(textwrap.fill(one_line(metric), 32), parse_math=False)


def _colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def _dash(place: int) -> tuple[float, Sequence[float]]:
    return 0, _DASHES[place % len(_DASHES)]


def _drawn_runs(group: Group) -> list[RunEntry]:
    """Runs that were cut short are drawn only if their group has no others."""
    return group.counted or [run for run in group.runs if not run.trained_further and run.steps]


@np.errstate(all="ignore")
def _band_of(curves: Sequence[tuple[Repeat, Curve]], kind: str) -> Band | None:
    """The band over the stretch that every repeat covers, so that each mean has the same runs."""
    if len(curves) == 1:
        return Band(*curves[0][1].thinned(_MOST_POINTS // 2), None, 1)
    starts, ends = ([curve.steps[at] for _, curve in curves] for at in (0, -1))
    x = np.unique(np.concatenate([curve.steps for _, curve in curves]))
    x = x[(x >= max(starts)) & (x <= min(ends))]
    if not len(x):
        return None
    x = x[np.unique(np.linspace(0, len(x) - 1, _MOST_POINTS).round().astype(int))]
    sample = averaged((repeat, np.interp(x, *curve)) for repeat, curve in curves)
    return Band(
        x, mean_of(sample), edges_of(sample, kind), len(sample), max(ends) > 1.05 * min(ends)
    )


def edges_of(sample: Sample, kind: str) -> tuple[np.ndarray, np.ndarray] | None:
    if len(sample) < 2 or kind == "none":
        return None
    if kind == "range":
        return np.min(list(sample.values()), axis=0), np.max(list(sample.values()), axis=0)
    margin = margin_of(sample) if kind == "ci" else spread_of(sample)
    return mean_of(sample) - margin, mean_of(sample) + margin


def _over(band: Band, axes: Sequence[Curve | None]) -> Band | None:
    """The band with each step replaced by the runs' mean x there, where they all recorded x."""
    nan = np.full(len(band.x), np.nan)
    each = [np.interp(band.x, *c, np.nan, np.nan) if c and len(c.steps) else nan for c in axes]
    known = np.isfinite(x := np.mean(each, axis=0))
    edges = band.edges and (band.edges[0][known], band.edges[1][known])
    return band._replace(x=x[known], mean=band.mean[known], edges=edges) if known.any() else None


def _is_final_test(metric: str, runs: Iterable[Curves]) -> bool:
    points = (len(curves[metric].steps) for curves in runs if metric in curves)
    return metric.startswith("test/") and max(points) == 1


def _points(band: Band) -> dict[str, object]:
    low, high = (edge.tolist() for edge in band.edges) if band.edges else (None, None)
    points = {"x": band.x.tolist(), "mean": band.mean.tolist()}
    return {"n": band.repeats, **points, "low": low, "high": high}
