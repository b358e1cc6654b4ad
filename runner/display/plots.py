"""Curves in the terminal. plotext draws the lines; names stay with Rich, so they stay text."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from runner.display.listing import one_line
from runner.errors import UserError, did_you_mean
from runner.results.curves import Curve

COLOURS = (39, 208, 41, 170, 203, 178, 99, 245)
"""Of the 256, and legible on a dark or a light ground."""
_MARKS = "*o+x#@%="
_SPLITS = ("train", "val", "test")
_NARROWEST = 48
_GAP = 2
_USUAL = 4
_ASCII = str.maketrans({"─": "-", "│": "|"} | dict.fromkeys("┌┐└┘┤├┬┴┼", "+"))


@dataclass
class Series:
    label: str
    curve: Curve
    look: int
    """Which colour or mark it has."""


def base_name(metric: str) -> str:
    split, _, rest = metric.partition("/")
    return rest if split in _SPLITS and rest else metric


def mirrors_accuracy(name: str, names: Container[str]) -> bool:
    return name.endswith("error") and f"{name.removesuffix('error')}accuracy" in names


def in_order(names: Iterable[str], monitored: str | None) -> list[str]:
    """The metrics that make curves, the most telling first."""
    names = [name for name in names if name != "epoch" and not name.startswith("test/")]
    first = ("loss", base_name(monitored or "val/loss"))

    def rank(name: str) -> tuple[bool, bool, bool, bool]:
        mirrors = mirrors_accuracy(name, names)
        later = base_name(name) not in first
        return (
            later,
            later and mirrors,
            not name.startswith(("val/", "train/")),
            base_name(name) != "loss",
        )

    return sorted(names, key=rank)


def choose(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The metrics that `--metric` names: in full, without the split, or by a pattern."""
    chosen = []
    for pattern in (
        part for each in patterns for part in ([each] if each in names else each.split(","))
    ):
        found = [n for n in names if pattern in (n, base_name(n)) or fnmatchcase(n, pattern)]
        if not found:
            raise UserError(f"There is no metric '{pattern}'. {did_you_mean(pattern, names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def run_panels(
    curves: Mapping[str, Curve], monitored: str | None, patterns: Sequence[str] = ()
) -> dict[str, list[Series]]:
    """One run: a panel a metric, with its training and validation curves together."""
    names = choose(list(curves), patterns) if patterns else _usual(curves, monitored)
    panels: dict[str, list[Series]] = {}
    for name in names:
        look = {"train": 1, "test": 2}.get(name.partition("/")[0], 0)
        panels.setdefault(base_name(name), []).append(Series(name, curves[name], look))
    for series in panels.values():
        series.sort(key=lambda each: each.look)
    return panels if patterns else dict(list(panels.items())[:_USUAL])


def overlaid_panels(
    runs: Mapping[str, Mapping[str, Curve]], monitored: str | None, patterns: Sequence[str] = ()
) -> dict[str, list[Series]]:
    """Several runs: a panel a metric, with a curve a run."""
    every = {name: curve for curves in runs.values() for name, curve in curves.items()}
    names = choose(list(every), patterns) if patterns else _usual(every, monitored)[:_USUAL]
    return {
        name: [
            Series(label, curves[name], look)
            for look, (label, curves) in enumerate(runs.items())
            if name in curves
        ]
        for name in names
    }


def _usual(curves: Mapping[str, Curve], monitored: str | None) -> list[str]:
    """Without a rate that never moves, or an error that only mirrors an accuracy."""
    return [
        name
        for name in in_order(curves, monitored)
        if (name != "lr" or np.ptp(curves[name].values) > 0)
        and (name == monitored or not mirrors_accuracy(name, curves))
    ]


def wants_log(curves: Iterable[Curve]) -> bool:
    """Whether a linear axis would flatten most of what there is to see."""
    values = np.concatenate([curve.values for curve in curves])
    return bool(values.min() > 0 and values.max() / 12 > np.median(values))


@dataclass
class Plots:
    panels: Mapping[str, Sequence[Series]]
    height: int = 14
    one_legend: bool = False
    """Whether the panels have the same series, so that they are named once, below."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        across = 2 if len(self.panels) > 1 and options.max_width >= 2 * _NARROWEST + _GAP else 1
        width = min(100, (options.max_width - _GAP * (across - 1)) // across)
        # Without colour, only their marks tell lines apart.
        plain = console.color_system is None or console.no_color
        several = self.one_legend or any(len(series) > 1 for series in self.panels.values())
        drawn = []
        for title, series in self.panels.items():
            marked = options.ascii_only or (plain and (self.one_legend or len(series) > 1))
            drawn.append(self._panel(title, series, width, marked, options.ascii_only))
        for start in range(0, len(drawn), across):
            grid = Table.grid(padding=(0, _GAP))
            for _ in range(across):
                grid.add_column(width=width, no_wrap=True, overflow="crop")
            grid.add_row(*drawn[start : start + across])
            yield grid
        if self.one_legend and several:
            every = {each.look: each for series in self.panels.values() for each in series}
            yield _legend([every[look] for look in sorted(every)], plain or options.ascii_only)

    def _panel(
        self, title: str, series: Sequence[Series], width: int, marked: bool, ascii_only: bool
    ) -> RenderableType:
        log = wants_log(each.curve for each in series)
        heading = Text(one_line(title if self.one_legend or len(series) > 1 else series[0].label))
        heading.stylize("bold")
        heading.append(" by step, log scale" if log else " by step", "dim")
        if len(series) > 1 and not self.one_legend:
            heading.append("  ").append(_legend(series, marked))
        picture = _draw(series, max(width, 20), self.height, marked, log)
        return Group(heading, Text.from_ansi(picture.translate(_ASCII) if ascii_only else picture))


def _legend(series: Sequence[Series], marked: bool) -> Text:
    return Text("  ").join(
        Text.assemble(
            (_MARKS[each.look % len(_MARKS)] if marked else "━━", f"color({_colour(each)})"),
            f" {one_line(each.label)}",
        )
        for each in series
    )


def _colour(series: Series) -> int:
    return COLOURS[series.look % len(COLOURS)]


def _draw(series: Sequence[Series], width: int, height: int, marked: bool, log: bool) -> str:
    import plotext

    curves = [each.curve.thinned(2 * width) for each in series]
    curves = [Curve(c.steps, np.log10(c.values) if log else c.values) for c in curves]
    (left, right), (low, high) = (_span(np.concatenate(axis)) for axis in zip(*curves, strict=True))
    figure = plotext.figure
    plotext.terminal.limit(False, False)
    figure.clear()
    figure.theme("colorless")
    figure.plot_size(width, height)
    # The first series is drawn last, on top. All is scaled to 0..1, so no magnitude can upset it.
    for each, curve in reversed(list(zip(series, curves, strict=True))):
        symbol = _MARKS[each.look % len(_MARKS)] if marked else "braille"
        marker = plotext.marker(symbol, pixel=plotext.pixel(_colour(each)))
        x, y = _shares(curve.steps, left, right), _shares(curve.values, low, high)
        figure.draw(figure.signal(x, y, marker=marker).lines())
    steps = [t for t in _ticks(left, right, max(2, width // 12)) if t == int(t)] or [left]
    values = _ticks(low, high, max(2, height // 3))
    if log:
        powers = range(math.ceil(low), math.floor(high) + 1)
        values = list(powers[:: -(-len(powers) // max(2, height // 3))])
    names = [f"{10.0**value:g}" if log else f"{value:.7g}" for value in values]
    figure.ruler("x").lim(0, 1)
    figure.ruler("x").ticks(_shares(steps, left, right), [f"{step:,.0f}" for step in steps])
    figure.ruler("y").lim(0, 1)
    figure.ruler("y").ticks(_shares(values, low, high), names)
    return str(figure.build().string()).rstrip("\n")


def _span(values: np.ndarray) -> tuple[float, float]:
    low, high = (float(np.clip(end, -1e300, 1e300)) for end in (values.min(), values.max()))
    margin = 0.0 if high - low > max(1e-7 * abs(high), 1e-300) else abs(high) / 10 + 1e-12
    return low - margin, high + margin


def _shares(values: Sequence[float] | np.ndarray, low: float, high: float) -> list[float]:
    return ((np.clip(values, low, high) - low) / (high - low)).tolist()


def _ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers in the range: at least two, and about `most`."""
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    ticks: list[float] = []
    for gap in (unit / 2, unit, 2 * unit, 5 * unit, 10 * unit):
        fewer = [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
        if len(fewer) >= 2 and (not ticks or len(ticks) > most + 2):
            ticks = fewer
    return ticks
