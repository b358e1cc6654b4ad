"""A model of the loss that a setting has at a rung: settings as vectors, and a Gaussian process."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

from runner.sweep.space import Choices, Combination, Dimension, Interval, params_of

Array = NDArray[np.float64]
_MOST_COLUMNS = 8
"""A key with more categories than this gives each a random code of this length."""


class _Numbers:
    """An interval, scaled to [0, 1]."""

    def __init__(self, interval: Interval) -> None:
        self.interval, self.width = interval, 1
        self._scale = np.log if interval.log else np.positive
        margin = 0 if interval.log else (interval.step or 0) / 2  # The ends get a whole share too.
        self._low = self._scale(float(interval.low)) - margin
        self._span = self._scale(float(interval.high)) + margin - self._low

    def encode(self, combination: Combination) -> Array:
        value = params_of(combination).get(self.interval.key)
        if not isinstance(value, int | float) or (self.interval.log and value <= 0):
            return np.array([np.nan])
        return np.array([(self._scale(float(value)) - self._low) / self._span])

    def random(self, draws: np.random.Generator, count: int) -> Array:
        return draws.random((count, 1))

    def nearest(self, points: Array) -> Array:
        return (self._scale(self._values(points)) - self._low) / self._span

    def decode(self, point: Array) -> Combination:
        each, value = self.interval, self._values(point).item()
        return each.at(value if each.step is None else min(round(value), each.high))

    def _values(self, points: Array) -> Array:
        each, scaled = self.interval, self._low + points.clip(0, 1) * self._span
        values = np.clip(np.exp(scaled) if each.log else scaled, float(each.low), float(each.high))
        if each.step is None:
            return values
        return np.round((values - each.low) / each.step) * each.step + each.low


class _Rows:
    """Listed values. Numbers keep their order, and other values are all equally far apart."""

    def __init__(self, choices: Choices) -> None:
        self.rows, listed = choices.rows, list(map(params_of, choices.rows))
        self._codes = {key: _codes([row.get(key) for row in listed]) for key in choices.keys}
        self._table = np.array([self.encode(row) for row in self.rows])
        self.width = self._table.shape[1]

    def encode(self, combination: Combination) -> Array:
        params = params_of(combination)
        return np.concatenate(
            [
                codes.get(repr(params.get(key)), next(iter(codes.values())) * np.nan)
                for key, codes in self._codes.items()
            ]
        )

    def random(self, draws: np.random.Generator, count: int) -> Array:
        return self._table[draws.integers(len(self.rows), size=count)]

    def nearest(self, points: Array) -> Array:
        return self._table[cdist(points, self._table).argmin(1)]

    def decode(self, point: Array) -> Combination:
        return self.rows[cdist([point], self._table).argmin()]


def _codes(values: Sequence[object]) -> dict[str, Array]:
    """A vector for each distinct value, by its `repr`."""
    numbers = sorted({value for value in values if isinstance(value, int | float)})
    names = list(dict.fromkeys(map(repr, values)))
    if len(numbers) == len(names):
        places = np.linspace(0, 1, len(numbers))[:, None]
        return dict(zip(map(repr, numbers), places, strict=True))
    if len(names) <= _MOST_COLUMNS:
        return dict(zip(names, np.eye(len(names)) / 2, strict=True))
    seeded = {name: np.random.default_rng(zlib.crc32(name.encode())) for name in names}
    return {name: draws.random(_MOST_COLUMNS) / 2 for name, draws in seeded.items()}


class Encoding:
    """Turns settings into points, and back. A value that the space doesn't have becomes NaN."""

    def __init__(self, dimensions: Sequence[Dimension]) -> None:
        self._axes = [_Numbers(d) if isinstance(d, Interval) else _Rows(d) for d in dimensions]
        self._widths = [axis.width for axis in self._axes]
        self.width = sum(self._widths)

    def encode(self, combination: Combination) -> Array:
        return np.concatenate([axis.encode(combination) for axis in self._axes])

    def decode(self, point: Array) -> Combination:
        return sum((axis.decode(part) for axis, part in self._parts(point)), ())

    def random(self, draws: np.random.Generator, count: int) -> Array:
        return self._nearest(np.hstack([axis.random(draws, count) for axis in self._axes]))

    def around(self, centres: Array, draws: np.random.Generator, count: int) -> Array:
        """Points near the centres: some values are nudged, and a few are drawn anew."""
        points = centres[draws.integers(len(centres), size=count)]
        chance = np.repeat(draws.random((count, len(self._axes))), self._widths, axis=1)
        steps = draws.normal(size=points.shape) * draws.choice([0.05, 0.15, 0.3], (count, 1))
        nudged = np.where(chance < 0.6, points + steps, points)
        return self._nearest(np.where(chance > 0.9, self.random(draws, count), nudged))

    def _nearest(self, points: Array) -> Array:
        return np.hstack([axis.nearest(part) for axis, part in self._parts(points)])

    def _parts(self, points: Array) -> list[tuple[_Numbers | _Rows, Array]]:
        parts = np.split(points, np.cumsum(self._widths)[:-1], axis=-1)
        return list(zip(self._axes, parts, strict=True))


class Surrogate:
    """A Gaussian process over a setting's point and a rung's height, which is from 0 to 1."""

    def __init__(self, width: int, keys: int) -> None:
        smooth = ConstantKernel(1.0) * Matern([0.6 * (keys / 3) ** 0.5] * width + [0.8], nu=2.5)
        # A run's own luck lasts from one rung to the next, and says nothing about its neighbours.
        luck = ConstantKernel(0.1) * RBF([1e-5] * width + [0.6], "fixed")
        self._kernel = smooth + luck + ConstantKernel(1.0, "fixed") + WhiteKernel(0.02)
        self.usual: list[float] = self._kernel.theta.tolist()
        """The logarithms of the kernel's parameters, before any data is seen."""

    def tuned(self, points: Array, scores: Array) -> list[float]:
        """The kernel's most probable parameters. The prior matters, as there are few points."""
        usual = np.array(self.usual)

        def optimise(
            cost: Callable[[Array], tuple[float, Array]], start: Array, bounds: object
        ) -> tuple[Array, float]:
            def with_prior(theta: Array) -> tuple[float, Array]:
                (value, slope), offset = cost(theta), (theta - usual) / 0.8
                return value + offset @ offset / 2, slope + offset / 0.8

            limits = np.c_[usual - 2, usual + 2]
            found = minimize(with_prior, start, jac=True, bounds=limits, options={"maxfun": 10})
            return found.x, found.fun

        model = GaussianProcessRegressor(self._kernel, optimizer=optimise).fit(points, scores)
        return list(model.kernel_.theta.tolist())

    def fit(self, points: Array, scores: Array, theta: Sequence[float]) -> None:
        kernel = self._kernel.clone_with_theta(np.array(theta))
        self._model = GaussianProcessRegressor(kernel, optimizer=None).fit(points, scores)

    def predict(self, points: Array, height: float) -> tuple[Array, Array]:
        """The mean and the standard deviation of each setting's score at that height."""
        placed = np.c_[points, np.full(len(points), height)]
        mean, deviation = self._model.predict(placed, return_std=True)
        return mean, deviation


def scores_of(losses: Array) -> Array:
    """Losses on a scale that spreads the good ones out, and that no wild or failed one distorts."""
    finite = losses[np.isfinite(losses)]
    if len(set(finite)) < 2:
        return np.where(np.isfinite(losses), 0.0, 1.0)
    gaps = finite - finite.min()
    typical = np.median(gaps[gaps > 0])
    capped = np.minimum(losses - finite.min(), max(typical, np.quantile(gaps, 0.9, method="lower")))
    scores = np.log(capped / typical + 1) + 0.5 * ~np.isfinite(losses)
    return np.asarray((scores - scores.mean()) / scores.std())


def expected_gain(mean: Array, deviation: Array, best: float) -> Array:
    """The expected improvement over the score `best`."""
    lead = (best - mean) / deviation
    return np.asarray(deviation * (lead * norm.cdf(lead) + norm.pdf(lead)))
