"""The curves of a group's repeats as one: their mean, and a band around it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runner.results.curves import Curve, Curves, read_curves
from runner.results.groups import Group, Member
from runner.results.uncertainty import Repeat, averaged, margin_of, mean_of, spread_of

_MOST_POINTS = 2000


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    edges: tuple[np.ndarray, np.ndarray] | None
    repeats: int
    is_cut: bool = False
    """Whether some repeats go on after its end."""


def drawn_members(group: Group) -> list[Member]:
    """Runs that were cut short are drawn only where their group has no others."""
    return group.counted or [m for m in group.members if not m.has_moved_on and m.run.steps]


def curves_by(member: Member, x: str) -> Curves:
    """`x` is step or epoch."""
    curves = read_curves(member.run)
    epochs = curves.pop("epoch", None)
    if x == "step" or epochs is None:
        return curves
    # A row counts only complete epochs, so the row nearest an epoch's end tells their length.
    counts = [*zip(*epochs, strict=True), (member.run.steps, member.run.epochs)]
    length = min((steps / done for steps, done in counts if steps and done), default=None)
    if length is None:
        return {}
    return {name: Curve(curve.steps / length, curve.values) for name, curve in curves.items()}


@np.errstate(all="ignore")
def band_of(curves: Sequence[tuple[Repeat, Curve]], kind: str) -> Band | None:
    """Over the stretch that every repeat covers, so that the mean is always of the same runs."""
    if len(curves) == 1:
        return Band(*curves[0][1].thinned(_MOST_POINTS // 2), None, 1)
    starts, ends = ([curve.steps[at] for _, curve in curves] for at in (0, -1))
    x = np.unique(np.concatenate([curve.steps for _, curve in curves]))
    x = x[(x >= max(starts)) & (x <= min(ends))]
    if not len(x):
        return None
    x = x[np.unique(np.linspace(0, len(x) - 1, _MOST_POINTS).round().astype(int))]
    sample = averaged((repeat, np.interp(x, *curve)) for repeat, curve in curves)
    mean, edges = mean_of(sample), None
    if len(sample) > 1 and kind == "range":
        edges = np.min(list(sample.values()), axis=0), np.max(list(sample.values()), axis=0)
    elif len(sample) > 1 and kind != "none":
        margin = margin_of(sample) if kind == "ci" else spread_of(sample)
        edges = mean - margin, mean + margin
    return Band(x, mean, edges, len(sample), max(ends) > 1.05 * min(ends))
