"""A figure for a paper, drawn with matplotlib."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.display.plots import wants_log
from runner.display.text import one_line
from runner.errors import warn
from runner.results.bands import Band
from runner.results.curves import Curve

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


@dataclass
class CurveFigure:
    panels: Mapping[str, Sequence[Band | None]]
    """For each metric, a band for each label."""
    labels: Sequence[str]
    x: str
    title: str | None = None
    log: bool | None = None
    inches: tuple[float, float] | None = None

    def render(self, kind: str) -> bytes:
        """The file's content, which is the same each time. `kind` is pdf, png or svg."""
        import matplotlib.style

        content = io.BytesIO()
        with (
            matplotlib.style.context(["default", _STYLE]),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", UserWarning)
            self._draw().savefig(content, format=kind, dpi=300, metadata=_UNDATED[kind])
        messages = [str(each.message) for each in caught]
        if kind != "svg" and any("missing from" in message for message in messages):
            warn(
                "The font lacks some letters of the names. Give others with --label, or write .svg."
            )
        if any("constrained_layout" in message for message in messages):
            warn(
                "The figure is too small for its text. Give a larger --size, or a shorter --label."
            )
        return content.getvalue()

    def _draw(self) -> Figure:
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D

        across = min(2, len(self.panels))
        down = math.ceil(len(self.panels) / across)
        width = self.inches[0] if self.inches else across * _PANEL_INCHES[0]
        letters = int(width * _LETTERS_AN_INCH)
        drawn = [n for n in range(len(self.labels)) if any(b[n] for b in self.panels.values())]
        labels = [textwrap.fill(one_line(self.labels[n]), max(10, letters - 8)) for n in drawn]
        columns = max(1, min(len(labels), letters // (max(map(len, labels)) + 7)))
        lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
        height = down * _PANEL_INCHES[1] + 0.18 * lines + 0.2 * bool(self.title)
        figure = Figure(self.inches or (width, height), layout="constrained")
        for place, (metric, bands) in enumerate(self.panels.items(), 1):
            self._panel(figure.add_subplot(down, across, place), metric, bands)
        # Blank at first: a legend drops a name that starts with an underscore.
        handles = [Line2D([], [], color=_colour(n), linestyle=_dash(n)) for n in drawn]
        legend = figure.legend(
            handles,
            [" "] * len(labels),
            loc="outside lower center",
            ncols=columns,
            handlelength=2.6,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
        if self.title:
            figure.suptitle(textwrap.fill(one_line(self.title), letters - 8), parse_math=False)
        return figure

    def _panel(self, axes: Axes, metric: str, bands: Sequence[Band | None]) -> None:
        from matplotlib.ticker import MaxNLocator

        drawn = [(place, band) for place, band in enumerate(bands) if band]
        for place, (x, mean, edges, *_) in reversed(drawn):  # The first lies on top.
            colour, marker = _colour(place), "o" if len(x) == 1 else ""
            axes.plot(x, mean, color=colour, linestyle=_dash(place), marker=marker, markersize=3)
            if edges and marker:
                axes.vlines(x, *edges, color=colour, alpha=0.5)
            elif edges:
                axes.fill_between(x, *edges, color=colour, alpha=0.18, linewidth=0)
        means = [Curve(band.x, band.mean) for _, band in drawn]
        lowest = min(curve.values.min() for curve in means)
        if self.log and lowest <= 0:
            warn(f"{metric} is not always above zero, so its axis is linear.")
        elif wants_log(means) if self.log is None else self.log:
            axes.set_yscale("log")
            # A band that reaches zero would stretch the axis without end.
            axes.set_ylim(bottom=max(axes.get_ylim()[0], lowest / 3))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.set_xlabel(self.x)
        axes.set_ylabel(textwrap.fill(one_line(metric), 32), parse_math=False)


def _colour(place: int) -> str:
    return _COLOURS[place % len(_COLOURS)]


def _dash(place: int) -> tuple[float, Sequence[float]]:
    return 0, _DASHES[place % len(_DASHES)]
