"""What a sweep trains next, and how far. This is plain logic, with no processes or files.

Cost is counted in trainings: 1 is a trial's whole budget of steps. Values are losses, so lower is
better: a metric that is maximised has its sign turned.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

from runner.common.status import Status
from runner.sweep.pause import PausePoint
from runner.sweep.space import Combination, identity

RANDOM_SETTINGS = 8
"""How many settings a search draws at random, before it learns from results."""
_MAX_FAILURES = 10
"""A search with no limit on its settings ends after this many failures, if nothing else came."""
_LEAST_COST_OF_FAILURE = 0.05
"""So that trials which fail at once still use up a budget."""
_KEPT_PER_RUNG = 5


@dataclass(eq=False)
class Contender:
    """A setting, as a scheduler sees it. Until it is to finish, only its first repeat is run."""

    number: int
    combination: Combination
    status: Status = Status.PENDING
    curve: list[tuple[float, float]] = field(default_factory=list)
    """At each evaluation of the first repeat: the share of its budget done, and its best loss."""
    loss: float = math.inf
    """The mean over its repeats, or the best so far if it is paused."""
    losses: list[float] | None = field(default=None, kw_only=True)
    """With `sweep.objectives`, a finished setting's loss in each."""
    spent: float = 0.0
    kept: float = 0.0
    """The part of `spent` that need not be trained again."""
    goal: int | None = None
    """The rung to which it was last sent. None stands for the end."""

    @cached_property
    def identity(self) -> frozenset[str]:
        return identity(self.combination)

    def loss_at(self, point: PausePoint) -> float | None:
        """The best loss when it was paused at `point`, or would have been, if it got there."""
        index = bisect_left(self.curve, point.progress - 1e-9, key=lambda each: each[0])
        index = max(index, point.evaluations - 1)
        if index < len(self.curve):
            return self.curve[index][1]
        return self.curve[-1][1] if self.curve and self.status == Status.FINISHED else None


class Limits(NamedTuple):
    budget: float = math.inf
    settings: float = math.inf
    repeats: int = 1
    """The trials of each setting: seeds times folds."""
    grace: int = 1


Draw = Callable[[Sequence[Contender]], Combination | None]
"""Gives a setting that is not among the contenders, or None if there is none left."""


class Scheduler:
    """Trains each setting to its end. The subclasses pause settings at `rungs`.

    A scheduler's whole state is in `contenders`. Its caller runs the contender that `next_job`
    gives, up to `pause_point`, and then brings that contender up to date.
    """

    def __init__(self, contenders: list[Contender], limits: Limits, draw: Draw | None) -> None:
        self.contenders, self.limits, self._draw = contenders, limits, draw
        self.rungs: list[PausePoint] = []
        self._room = math.inf

    @property
    def trainings(self) -> float:
        """How much of the budget is used."""
        length = self._usual_length
        return sum(
            max(each.spent / length, _LEAST_COST_OF_FAILURE if each.status == Status.FAILED else 0)
            for each in self.contenders
        )

    @property
    def _usual_length(self) -> float:
        """The share of its budget that a full training takes. Early stopping makes it under 1."""
        if not self._with(Status.FINISHED):
            return 1.0
        return max((each.curve[-1][0] for each in self.contenders if each.curve), default=0) or 1.0

    def next_job(self, time_used: float = 0.0) -> Contender | None:
        """The contender to run now, if any. `time_used` is the share of the time that is gone."""
        running = self._with(Status.RUNNING)
        # A job starts only if it and those under way could all go to their ends within the budget.
        spent, budget = sum(each.spent for each in self.contenders), self.limits.budget
        self._room = budget - spent - sum(map(self._owed, running)) + 1e-6
        chosen = next(iter(self._with(Status.INTERRUPTED)), None)
        if chosen is None and time_used < 1 and self.trainings < budget:
            chosen = self._choose(time_used)
        if chosen is None and not running and (chosen := self._unfinished_leader()):
            chosen.goal = None
        if chosen is not None:
            chosen.status = Status.RUNNING
        return chosen

    def pause_point(self, contender: Contender) -> PausePoint | None:
        goal = contender.goal
        return self.rungs[goal] if goal is not None and goal < len(self.rungs) else None

    def expendable(self) -> list[Contender]:
        """The paused contenders whose checkpoints aren't worth their room on disk."""
        kept = [each for each in self._with(Status.PAUSED) if each.kept]
        return [each for waiting in self._by_rung(kept) for each in waiting[_KEPT_PER_RUNG:]]

    def _choose(self, time_used: float) -> Contender | None:
        return self._new_setting()

    def _new_setting(self) -> Contender | None:
        if self._room < self.limits.repeats:
            return None
        if listed := self._with(Status.PENDING):
            return listed[0]
        if self._draw is None or not self._may_add():
            return None
        if (combination := self._draw(self.contenders)) is None:
            self._draw = None
            return None
        return self._add(combination)

    def _may_add(self) -> bool:
        has_results = self._with(Status.PAUSED, Status.PRUNED, Status.FINISHED)
        is_hopeless = not has_results and len(self._with(Status.FAILED)) >= _MAX_FAILURES
        has_room = len(self.contenders) < self.limits.settings and self._room >= self.limits.repeats
        return has_room and not (is_hopeless and math.isinf(self.limits.settings))

    def _add(self, combination: Combination) -> Contender:
        self.contenders.append(Contender(len(self.contenders), combination))
        return self.contenders[-1]

    def _unfinished_leader(self) -> Contender | None:
        """A paused contender that is ahead of all finished ones, as the winner must be finished."""
        finished = [each for each in self._with(Status.FINISHED) if each.curve]
        best = min((each.curve[-1][1] for each in finished), default=math.inf)
        ahead = [each for each in self._revivable() if each.curve and each.curve[-1][1] < best]
        return min(ahead, key=lambda each: each.curve[-1][1], default=None)

    def _with(self, *statuses: Status) -> list[Contender]:
        return [each for each in self.contenders if each.status in statuses]

    def _owed(self, contender: Contender) -> float:
        """The most that finishing the contender can cost."""
        return self.limits.repeats - contender.kept

    def _revivable(self) -> list[Contender]:
        return [each for each in self._with(Status.PAUSED) if self._owed(each) <= self._room]

    def _rung_of(self, contender: Contender) -> int:
        """The highest rung that the contender has reached, or -1."""
        missed = (n for n, rung in enumerate(self.rungs) if contender.loss_at(rung) is None)
        return next(missed, len(self.rungs)) - 1

    def _by_rung(self, paused: Sequence[Contender]) -> list[list[Contender]]:
        """Those that wait at each rung, best first."""
        groups: list[list[Contender]] = [[] for _ in self.rungs]
        for each in paused if groups else ():
            groups[max(0, self._rung_of(each))].append(each)
        return [sorted(group, key=_latest_loss) for group in groups]


class Halving(Scheduler):
    """Asynchronous successive halving: the best third at each rung goes on, now or later."""

    factor: ClassVar = 3
    fewest_rivals: ClassVar = 1

    def __init__(self, contenders: list[Contender], limits: Limits, draw: Draw | None) -> None:
        super().__init__(contenders, limits, draw)
        self.rungs = [PausePoint(limits.grace * self.factor**n) for n in range(20)]

    def _choose(self, time_used: float) -> Contender | None:
        chosen = self._promoted() or self._new_setting()
        if chosen is not None:
            rung = self._rung_of(chosen) + 1
            rivals = len(self._losses(rung)) + len(self._on_their_way(rung))
            chosen.goal = rung if rivals >= self.fewest_rivals else None  # Nothing could stop it.
        return chosen

    def _promoted(self) -> Contender | None:
        for rung, waiting in reversed(list(enumerate(self._by_rung(self._revivable())))):
            if not waiting:
                continue
            best, losses = waiting[0], self._losses(rung)
            if len(losses) <= max(2, self.fewest_rivals) and self._on_their_way(rung):
                continue
            if best not in losses or self._has_earned(best, losses):
                return best
        return None

    def _has_earned(self, contender: Contender, losses: dict[Contender, float]) -> bool:
        return contender in sorted(losses, key=losses.__getitem__)[: max(1, len(losses) // 3)]

    def _losses(self, rung: int) -> dict[Contender, float]:
        found = ((each, each.loss_at(self.rungs[rung])) for each in self.contenders)
        return {each: loss for each, loss in found if loss is not None}

    def _on_their_way(self, rung: int) -> list[Contender]:
        running = self._with(Status.RUNNING)
        bound = (each for each in running if each.goal is None or each.goal >= rung)
        return [each for each in bound if self._rung_of(each) < rung]


class Median(Halving):
    """A contender goes on unless it is behind the median of three or more rivals."""

    factor: ClassVar = 2
    fewest_rivals: ClassVar = 3

    def _has_earned(self, contender: Contender, losses: dict[Contender, float]) -> bool:
        rivals = [loss for each, loss in losses.items() if each is not contender]
        return len(rivals) < self.fewest_rivals or losses[contender] <= statistics.median(rivals)


def _latest_loss(contender: Contender) -> float:
    return contender.curve[-1][1] if contender.curve else math.inf
