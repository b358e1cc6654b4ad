"""Drawing settings with Optuna's samplers."""

import math
import random
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import optuna
from optuna import distributions
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import FrozenTrial, TrialState

from runner.common.files.atomic import replacing
from runner.common.status import Direction, Status
from runner.results.ranking import front_of
from runner.sweep.scheduler import RANDOM_SETTINGS, Contender
from runner.sweep.space import Combination, Dimension, Interval, Space, identity, params_of

STUDY_NAME = "sweep"
_MAX_DRAWS = 200
_MOST_BEST, _MOST_LATEST = 25, 100
"""TPE learns from only so many settings, so that a draw doesn't get ever slower."""
_STATES = {
    Status.FINISHED: TrialState.COMPLETE,
    Status.PAUSED: TrialState.PRUNED,
    Status.PRUNED: TrialState.PRUNED,
    Status.FAILED: TrialState.FAIL,
}


class Search:
    """Optuna's random or TPE sampler. One trial of its study stands for one setting.

    The study is made anew for each draw. Optuna lets neither an ended trial go on nor a list of
    values grow, and a sweep allows both.
    """

    def __init__(
        self, space: Space, sampler: str, seed: int, modes: Sequence[Direction] = ()
    ) -> None:
        self.space, self.sampler, self.seed = space, sampler, seed
        self._signs = [-1 if mode == "max" else 1 for mode in modes]
        """Those of `sweep.objectives`, if the sweep has any."""
        self.dimensions = {" + ".join(d.keys): d for d in space.dimensions}
        self.distributions = {name: _distribution(d) for name, d in self.dimensions.items()}
        self._params: dict[int, dict[str, str | float]] = {}
        optuna.logging.set_verbosity(optuna.logging.WARNING)

    def draw(self, contenders: Sequence[Contender]) -> Combination | None:
        """A combination that is neither tried nor excluded, or None if there is none left."""
        # Seeded by the setting's number, so that a resumed sweep draws what an unbroken one would.
        draws = random.Random(f"{self.seed}/{len(contenders)}")
        known = {each.identity for each in contenders}
        if self.sampler == "tpe":
            with warnings.catch_warnings(action="ignore"):  # Old versions call these experimental.
                sampler = optuna.samplers.TPESampler(
                    n_startup_trials=RANDOM_SETTINGS,
                    constant_liar=True,  # Keeps trials that run side by side from being alike.
                    seed=draws.getrandbits(32),
                )
                study = optuna.create_study(sampler=sampler, directions=self._directions(1))
                study.add_trials(map(self._trial, _history(contenders)))
                if self.space.is_new(combination := self._ask(study), known):
                    return combination
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(draws.getrandbits(32)))
        for _ in range(_MAX_DRAWS):
            if self.space.is_new(combination := self._ask(study), known):
                return combination
        left = self.space.untried(known)
        return draws.choice(left) if left else None

    def write_journal(self, path: Path, curves: Mapping[Contender, list[float]], sign: int) -> None:
        """Store the study for Optuna's own tools. `sign` turns a loss into the metric's value."""
        with replacing(path) as partial:
            partial.touch()
            study = optuna.create_study(
                study_name=STUDY_NAME,
                storage=storage_at(partial),
                directions=self._directions(sign),
            )
            for contender, values in curves.items():
                trial = self._trial(contender, sign)
                trial.intermediate_values = dict(enumerate(values, 1))
                study.add_trial(trial)

    def _directions(self, sign: int) -> list[str]:
        return ["maximize" if each < 0 else "minimize" for each in self._signs or [sign]]

    def _ask(self, study: optuna.Study) -> Combination:
        params = study.ask(self.distributions).params
        return sum((_row(d, params[name]) for name, d in self.dimensions.items()), ())

    def _trial(self, contender: Contender, sign: int = 1) -> FrozenTrial:
        if contender.number not in self._params:
            found = ((name, _param(d, contender)) for name, d in self.dimensions.items())
            self._params[contender.number] = {name: v for name, v in found if v is not None}
        params, state = self._params[contender.number], _STATES.get(contender.status)
        losses = (contender.losses if self._signs else [contender.loss]) or [math.inf]
        values = [each * loss for each, loss in zip(self._signs or [sign], losses, strict=False)]
        if state is not None and math.inf in losses:
            state = TrialState.FAIL
        return optuna.trial.create_trial(
            state=TrialState.RUNNING if state is None else state,
            values=None if state in (None, TrialState.FAIL) else values,
            params=params,
            distributions={name: self.distributions[name] for name in params},
            user_attrs={"setting": contender.number},
            intermediate_values={len(contender.curve): contender.loss},
        )


def storage_at(path: Path) -> JournalStorage:
    return JournalStorage(JournalFileBackend(str(path), JournalFileOpenLock(str(path))))


def _history(contenders: Sequence[Contender]) -> list[Contender]:
    best = sorted(contenders, key=lambda each: (each.status != Status.FINISHED, each.loss))
    front = front_of({n: each.losses for n, each in enumerate(contenders) if each.losses})
    kept = {*best[:_MOST_BEST], *contenders[-_MOST_LATEST:], *(contenders[n] for n in front)}
    return [each for each in contenders if each in kept]


def _labels(dimension: Dimension) -> list[str]:
    return [" ".join(str(override.text) for override in row) for row in dimension.rows]


def _distribution(each: Dimension) -> distributions.BaseDistribution:
    if isinstance(each, Interval):
        if each.step is None:
            return distributions.FloatDistribution(each.low, each.high, each.log)
        return distributions.IntDistribution(each.low, each.high, each.log, each.step)
    if each.ordered or len(set(_labels(each))) < each.size:
        return distributions.IntDistribution(0, len(each.rows) - 1)
    return distributions.CategoricalDistribution(_labels(each))


def _row(dimension: Dimension, param: str | float) -> Combination:
    """The values that Optuna's `param` stands for: a label, a number or an index."""
    if isinstance(param, str):
        return dimension.rows[_labels(dimension).index(param)]
    return dimension.at(param) if isinstance(dimension, Interval) else dimension.rows[int(param)]


def _param(dimension: Dimension, contender: Contender) -> str | float | None:
    """The inverse of `_row`. None for a value that the space no longer has."""
    if isinstance(dimension, Interval):
        value = params_of(contender.combination).get(dimension.key)
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        off_step = dimension.step and (value - dimension.low) % dimension.step
        return value if dimension.low <= value <= dimension.high and not off_step else None
    own = {word for word in contender.identity if word.partition("=")[0] in dimension.keys}
    index = next((n for n, row in enumerate(dimension.rows) if identity(row) == own), None)
    by_label = isinstance(_distribution(dimension), distributions.CategoricalDistribution)
    return _labels(dimension)[index] if by_label and index is not None else index
