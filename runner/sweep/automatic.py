"""`sweep.sampler=auto`: the budget says how far the next job trains, and a model says which."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import ThreadpoolController

from runner.common.status import Status
from runner.store.sweep_records import ModelRecord
from runner.sweep.pause import PausePoint
from runner.sweep.scheduler import RANDOM_SETTINGS, Contender, Limits, Scheduler
from runner.sweep.space import Space
from runner.sweep.surrogate import Array, Encoding, Surrogate, expected_gain, scores_of

_RUNGS = (1 / 20, 1 / 4)
"""The shares of a training at which trials are paused."""
_END = len(_RUNGS)
_HEIGHTS = (0.0, 0.55, 1.0)
"""Where the model places each rung, and the end."""
_PHASES = ((0.12, 0), (0.28, 1), (0.38, _END), (0.42, 0), (0.55, 1), (math.inf, _END))
"""Until this share of a round, jobs train up to that rung. One setting finishes early on, so that
the model learns where short runs mislead."""
_SHORT_PHASES = ((0.35, 0), (0.58, 1), (math.inf, _END))
"""A round that is too short to spare that training explores for longer instead."""
_TRAININGS_PER_ROUND, _SHORT_ROUND = 10, 6.5
_BOLDNESS = (2.5, 1.0, 1.0)
"""How much the model's doubt counts at each rung. Cheap jobs can afford to explore."""
_SPACING = 0.1
"""How far a new setting stays from all others, as a share of each key's range."""
_MOST_MODELLED = 100


class Automatic(Scheduler):
    """Each job is the paused or new setting with the most expected improvement for its cost.

    `model` keeps the tuned kernel from one command to the next.
    """

    def __init__(
        self,
        contenders: list[Contender],
        limits: Limits,
        space: Space,
        seed: int,
        model: ModelRecord,
    ) -> None:
        super().__init__(contenders, limits, None)
        self.space, self.seed, self.model = space, seed, model
        self.rungs = [PausePoint(limits.grace, share) for share in _RUNGS]
        self._encoding = Encoding(space.dimensions)
        self._surrogate = Surrogate(self._encoding.width, len(space.dimensions))
        self._known_points: list[Array] = []
        self._libraries = ThreadpoolController()

    def _choose(self, time_used: float) -> Contender | None:
        length = self._usual_length
        self.rungs = [PausePoint(self.limits.grace, share * length) for share in _RUNGS]
        spent = self.trainings + sum(map(self._committed, self._with(Status.RUNNING))) / length
        used = max(spent / self.limits.budget, time_used)
        if used >= 1:
            return None
        whole = spent / used / self.limits.repeats if used else 0
        rounds = max(1, round(whole / _TRAININGS_PER_ROUND))
        phases = _SHORT_PHASES if whole < _SHORT_ROUND else _PHASES
        done, position = divmod(used * rounds, 1)
        first = next(rung for until, rung in phases if position < until)
        if first < _END and self._room < self.limits.repeats and self._with(Status.RUNNING):
            return None  # The room comes back when the running jobs pause.
        with self._libraries.limit(limits=1):  # The cores are the trials'.
            for rung in range(first, _END + 1):
                if self._must_wait(rung):
                    return None
                if chosen := self._best_job(rung, _SPACING / (1 + done)):
                    chosen.goal = None if rung == _END else rung
                    return chosen
        return None

    def _committed(self, contender: Contender) -> float:
        """What a running job is expected to cost."""
        if (point := self.pause_point(contender)) is None:
            return self._owed(contender) * self._usual_length
        return max(0, point.progress - contender.kept)

    def _must_wait(self, rung: int) -> bool:
        """Whether too many of the shorter jobs, which this one should learn from, still run."""
        shorter = [each for each in self._with(Status.RUNNING) if _goal_of(each) < rung]
        informed = [each for each in self.contenders if self._rung_of(each) >= max(0, rung - 1)]
        return len(shorter) > len(informed) / 4

    def _best_job(self, rung: int, spacing: float) -> Contender | None:
        draws = np.random.default_rng([self.seed, len(self.contenders), rung])
        known, may_add = {each.identity for each in self.contenders}, self._may_add()
        for option in self._options(rung, spacing, may_add, draws):
            if isinstance(option, Contender):
                return option
            if self.space.is_new(combination := self._encoding.decode(option), known):
                return self._add(combination)
        left = self.space.untried(known) if rung == _END and may_add else []
        return self._add(left[draws.integers(len(left))]) if left else None

    def _options(
        self, rung: int, spacing: float, may_add: bool, draws: np.random.Generator
    ) -> list[Contender | Array]:
        """Paused contenders and the points of new settings, the most promising first."""
        points, modelled = self._points(), self._modelled(draws)
        revivable = set(self._revivable())
        paused = [each for each in modelled if each in revivable and self._rung_of(each) < rung]
        if not (may_add or paused):
            return []
        fresh = self._encoding.random(draws, 100)
        is_early = rung == 0 and len(self.contenders) < RANDOM_SETTINGS
        if is_early or (best := self._fit(modelled, rung)) is None:
            return [*paused, *self._apart(fresh, spacing)] if may_add else [*paused]
        tried = points[[each.number for each in modelled]]
        leaders = tried[self._surrogate.predict(tried, _HEIGHTS[rung])[0].argsort()[:4]]
        fresh = np.r_[fresh, self._encoding.around(leaders, draws, 200)]
        fresh = self._apart(fresh, spacing, may_crowd=rung == _END) if may_add else fresh[:0]
        if not (options := [*paused, *fresh]):
            return []
        placed = np.r_[points[[each.number for each in paused]], fresh]
        mean, deviation = self._surrogate.predict(placed, _HEIGHTS[rung])
        share = self.limits.repeats if rung == _END else _RUNGS[rung]
        costs = (
            share - np.array([each.kept for each in paused] + [0] * len(fresh)) / self._usual_length
        )
        gains = expected_gain(mean, deviation * _BOLDNESS[rung], best) / costs.clip(share / 10)
        return [options[n] for n in np.argsort(-gains, kind="stable")]

    def _apart(self, points: Array, spacing: float, may_crowd: bool = False) -> Array:
        """The points that aren't close to a tried one. Else the model would pick at one spot."""
        tried = np.nan_to_num(self._points(), nan=np.inf)
        gaps = cdist(points, tried).min(1, initial=np.inf)
        least = spacing * len(self.space.dimensions) ** 0.5
        return points[gaps > (min(least, gaps.max() / 2) if may_crowd else least)]

    def _points(self) -> Array:
        new = self.contenders[len(self._known_points) :]
        self._known_points += [self._encoding.encode(each.combination) for each in new]
        return np.reshape(self._known_points, (-1, self._encoding.width))

    def _modelled(self, draws: np.random.Generator) -> list[Contender]:
        """The contenders that the model sees: of very many, the best at each rung and a sample."""
        is_inside = [np.isfinite(point).all() for point in self._points()]
        every = [each for each in self.contenders if is_inside[each.number]]
        if len(every) <= _MOST_MODELLED:
            return every
        finished = sorted(self._with(Status.FINISHED), key=lambda each: each.loss)
        groups = (finished, self._with(Status.RUNNING), *self._by_rung(self._with(Status.PAUSED)))
        best = {each for group in groups for each in group[: _MOST_MODELLED // 6]}
        shuffled = [every[n] for n in draws.permutation(len(every))]
        return sorted(shuffled, key=lambda each: each not in best)[:_MOST_MODELLED]

    def _observations(self, contender: Contender) -> Iterator[tuple[int, float]]:
        """The contender's loss at each rung. A failure is the worst loss at all later ones."""
        for rung in range(_END + 1):
            loss = contender.loss_at(self.rungs[rung]) if rung < _END else None
            if rung == _END and contender.status == Status.FINISHED:
                loss = contender.loss
            if loss is not None or contender.status == Status.FAILED:
                yield rung, math.inf if loss is None else loss

    def _fit(self, modelled: list[Contender], rung: int) -> float | None:
        """Fit the model, and return the score to beat at the rung. None if nothing is known."""
        points = self._points()
        seen = [(each.number, *found) for each in modelled for found in self._observations(each)]
        if not seen:
            return None
        numbers, rungs, losses = map(np.array, zip(*seen, strict=True))
        inputs, scores = np.c_[points[numbers], np.take(_HEIGHTS, rungs)], scores_of(losses)
        age = len(self.contenders) + sum(self._rung_of(each) > 0 for each in self.contenders)
        fits = len(self.model.get("kernel", ())) == len(self._surrogate.usual)
        if not fits or age >= 1.3 * self.model.get("age", 0):
            self.model.update({"age": age, "kernel": self._surrogate.tuned(inputs, scores)})
        self._surrogate.fit(inputs, scores, self.model["kernel"])
        # A running job counts as having met the model's expectation, so the next goes elsewhere.
        if running := [each for each in modelled if each.status == Status.RUNNING]:
            for each in running:
                point, height = points[[each.number]], _HEIGHTS[_goal_of(each)]
                inputs = np.r_[inputs, np.c_[point, height]]
                scores = np.r_[scores, self._surrogate.predict(point, height)[0]]
            self._surrogate.fit(inputs, scores, self.model["kernel"])
        if rung == _END and (ended := inputs[:, -1] == _HEIGHTS[_END]).any():
            return float(scores[ended].min())
        mean, _ = self._surrogate.predict(points[np.unique(numbers)], _HEIGHTS[rung])
        return float(mean.min()) + (rung == _END)  # The first to finish should be a safe choice.


def _goal_of(contender: Contender) -> int:
    return _END if contender.goal is None else min(contender.goal, _END)
