"""Curves in the terminal. plotext draws the lines, and Rich the names, which it can escape."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from runner.display.text import one_line
from runner.results.curves import Curve, Curves
from runner.results.metrics import base_name

COLOURS = (39, 208, 41, 170, 203, 178, 99, 245)
"""Terminal colour numbers that are legible on a dark and on a light background."""
_MARKS = "*o+x#@%="
_MIN_WIDTH = 48
_GAP = 2
_ASCII = str.maketrans({"─": "-", "│": "|"} | dict.fromkeys("┌┐└┘┤├┬┴┼", "+"))


class Series(NamedTuple):
    label: str
    curve: Curve
    style: int
    """The index of the series' colour or mark."""


class XAxis(NamedTuple):
    name: str = "step"
    log: bool = False
    ticks: Sequence[str] = ()
    """The names of its positions, if its values are no numbers."""
    joined: bool = True


Panels = dict[str, list[Series]]
"""The curves of each plot, by its title."""


def run_panels(curves: Curves, names: Sequence[str]) -> Panels:
    """For one run: the training and validation curves of a metric share a panel."""
    panels: Panels = {}
    for name in names:
        panel = panels.setdefault(base_name(name, curves), [])
        style = {"train": 1, "test": 2}.get(name.partition("/")[0], 0)
        while any(each.style == style for each in panel):  # Taken by another set or optimizer.
            style = max(2, style + 1)
        panel.append(Series(name, curves[name], style))
    return panels


def overlaid_panels(runs: Mapping[str, Curves], names: Sequence[str]) -> Panels:
    """For several runs: a panel for each metric, with a curve for each run."""
    styled = list(enumerate(runs.items()))
    return {
        name: [Series(label, run[name], style) for style, (label, run) in styled if name in run]
        for name in names
    }


def first_panels(panels: Panels, count: int = 4) -> Panels:
    return dict(list(panels.items())[:count])


def wants_log(curves: Iterable[Curve]) -> bool:
    """Whether the curves need a log scale, because a linear axis would flatten most of them."""
    values = np.concatenate([curve.values for curve in curves])
    return bool(values.min() > 0 and values.max() / 12 > np.median(values))


@dataclass
class Plots:
    panels: Panels
    height: int = 14
    one_legend: bool = False
    """Whether the panels have the same series, so that they are named once, below."""
    x: XAxis = XAxis()  # noqa: RUF009  # A tuple can't change.
    log: bool | None = None
    """Whether the y axis is logarithmic. By default, as fits."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        across = 2 if len(self.panels) > 1 and options.max_width >= 2 * _MIN_WIDTH + _GAP else 1
        width = min(100, (options.max_width - _GAP * (across - 1)) // across)
        # Without colour, only their marks tell lines apart.
        plain = console.color_system is None or console.no_color
        drawn = []
        for title, series in self.panels.items():
            ordered = sorted(series, key=lambda each: each.style)
            marked = options.ascii_only or (plain and (self.one_legend or len(series) > 1))
            drawn.append(self._panel(title, ordered, width, marked, options.ascii_only))
        for start in range(0, len(drawn), across):
            grid = Table.grid(padding=(0, _GAP))
            for _ in range(across):
                grid.add_column(width=width, no_wrap=True, overflow="crop")
            grid.add_row(*drawn[start : start + across])
            yield grid
        if self.one_legend:
            every = {each.style: each for series in self.panels.values() for each in series}
            yield _legend([every[style] for style in sorted(every)], plain or options.ascii_only)

    def _panel(
        self, title: str, series: Sequence[Series], width: int, marked: bool, ascii_only: bool
    ) -> RenderableType:
        log = wants_log(each.curve for each in series) if self.log is None else self.log
        log = log and all(each.curve.values.min() > 0 for each in series)
        heading = Text(one_line(title if self.one_legend or len(series) > 1 else series[0].label))
        heading.stylize("bold")
        by = f" by {one_line(self.x.name)}{' (log)' if self.x.log else ''}"
        heading.append(f"{by}, log scale" if log else by, "dim")
        if len(series) > 1 and not self.one_legend:
            heading.append("  ").append(_legend(series, marked))
        picture = _draw(series, max(width, 20), self.height, marked, log, self.x)
        return Group(heading, Text.from_ansi(picture.translate(_ASCII) if ascii_only else picture))


def _legend(series: Sequence[Series], marked: bool) -> Text:
    entries = []
    for each in series:
        mark = _MARKS[each.style % len(_MARKS)] if marked else "━━"
        entries.append(Text.assemble((mark, f"color({_colour(each)})"), f" {one_line(each.label)}"))
    return Text("  ").join(entries)


def _colour(series: Series) -> int:
    return COLOURS[series.style % len(COLOURS)]


def _draw(
    series: Sequence[Series], width: int, height: int, marked: bool, log: bool, axis: XAxis
) -> str:
    import plotext

    curves = [each.curve.thinned(2 * width) for each in series]
    curves = [Curve(np.log10(x) if axis.log else x, np.log10(y) if log else y) for x, y in curves]
    (left, right), (low, high) = map(_limits, zip(*curves, strict=True))
    figure = plotext.figure
    plotext.terminal.limit(False, False)
    figure.clear()
    figure.theme("colorless")
    figure.plot_size(width, height)
    # Draw the first series last, on top. Scale to 0..1, as extreme magnitudes upset plotext.
    for each, curve in reversed(list(zip(series, curves, strict=True))):
        symbol = _MARKS[each.style % len(_MARKS)] if marked else "braille"
        marker = plotext.marker(symbol, pixel=plotext.pixel(_colour(each)))
        x, y = _normalised(curve.steps, left, right), _normalised(curve.values, low, high)
        figure.draw(figure.signal(x, y, marker=marker).lines(axis.joined))
    steps, labels = _labelled_ticks(left, right, max(2, width // 12), axis.log)
    if axis.ticks:
        steps, labels = list(range(len(axis.ticks))), list(map(one_line, axis.ticks))
    elif axis.name == "step" and not axis.log:
        steps = [step for step in steps if step == int(step)] or [left]
        labels = [f"{step:,.0f}" for step in steps]
    values, names = _labelled_ticks(low, high, max(2, height // 3), log)
    figure.ruler("x").lim(0, 1)
    figure.ruler("x").ticks(_normalised(steps, left, right), labels)
    figure.ruler("y").lim(0, 1)
    figure.ruler("y").ticks(_normalised(values, low, high), names)
    return str(figure.build().string()).rstrip("\n")


def _limits(parts: Sequence[np.ndarray]) -> tuple[float, float]:
    values = np.concatenate(parts)
    low, high = (float(np.clip(end, -1e300, 1e300)) for end in (values.min(), values.max()))
    margin = 0.0 if high - low > max(1e-7 * abs(high), 1e-300) else abs(high) / 10 + 1e-12
    return low - margin, high + margin


def _normalised(values: Sequence[float] | np.ndarray, low: float, high: float) -> list[float]:
    return ((np.clip(values, low, high) - low) / (high - low)).tolist()


def _labelled_ticks(low: float, high: float, most: int, log: bool) -> tuple[list[float], list[str]]:
    """With `log`, the range and the ticks are exponents."""
    ticks, powers = _ticks(low, high, most), range(math.ceil(low), math.floor(high) + 1)
    if log:
        ticks = list(
            powers[:: -(-len(powers) // most)] if len(powers) > 1 else np.linspace(low, high, 3)
        )
    return ticks, [f"{float(f'{10.0**tick:.3g}'):g}" if log else f"{tick:.7g}" for tick in ticks]


def _ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers in the range: at least two, and about `most`."""
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    ticks: list[float] = []
    for gap in (unit / 2, unit, 2 * unit, 5 * unit, 10 * unit):
        fewer = [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
        if len(fewer) >= 2 and (not ticks or len(ticks) > most + 2):
            ticks = fewer
    return ticks
