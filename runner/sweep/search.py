"""Choosing the next setting with Optuna, and telling it how settings ended."""

import random
import warnings
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from runner.errors import RunnerWarning
from runner.sweep.ledger import Row
from runner.sweep.space import Dimension, Interval, Point, Space, identity
from runner.sweep.study import NAME, storage_at

_DRAWS = 200
_MOST_TO_LIST = 100_000
_RANDOM_AT_FIRST = 8
_STATES = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


class Search:
    """One trial of the study stands for one setting, with all its repeats.

    The study is written anew from `settings` at each sitting. Optuna lets neither a failed trial
    run again nor a list of values grow, and a sweep allows both.
    """

    def __init__(
        self, space: Space, options: Row, mode: str, settings: list[Row], journal: Path | None
    ) -> None:
        self.space, self.options = space, options
        self.dimensions = {" + ".join(d.keys): d for d in space.dimensions}
        self.distributions = {name: _distribution(d) for name, d in self.dimensions.items()}
        self.numbers: dict[int, int] = {}
        """Each open setting's trial in the study."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._earlier = _curves(journal) if journal and journal.exists() else {}
        if journal is not None:
            for path in (journal, journal.with_name(f"{journal.name}.lock")):
                path.unlink(missing_ok=True)
        self.study = optuna.create_study(
            study_name=NAME,
            storage=storage_at(journal) if journal else None,
            sampler=optuna.samplers.RandomSampler(0),
            direction="maximize" if mode == "max" else "minimize",
        )
        for setting in settings:
            if setting["status"] != "pending":
                self.enter(setting)

    @property
    def foreseeable(self) -> int:
        """How many settings can be told before any result is in."""
        asked = self.options["trials"] or _RANDOM_AT_FIRST
        return min(asked, _RANDOM_AT_FIRST) if self.options["sampler"] == "tpe" else asked

    def enter(self, setting: Row) -> int | None:
        """Put a setting into the study if it isn't there. Returns its number while it is open."""
        if setting["number"] not in self.numbers:
            params = {name: _coordinate(d, setting) for name, d in self.dimensions.items()}
            params = {name: value for name, value in params.items() if value is not None}
            state = _state(setting) if setting["status"] in _STATES else TrialState.RUNNING
            trial = optuna.trial.create_trial(
                state=state,
                value=setting["mean"] if state in _STATES.values() else None,
                params=params,
                distributions={name: self.distributions[name] for name in params},
                user_attrs={"setting": setting["number"]},
                **self._earlier.get(setting["number"], {}),
            )
            self.study.add_trial(trial)
            if state == TrialState.RUNNING:
                self.numbers[setting["number"]] = len(self.study.get_trials(deepcopy=False)) - 1
        return self.numbers.get(setting["number"])

    def tell(self, setting: Row) -> None:
        if (number := self.numbers.pop(setting["number"], None)) is not None:
            state = _state(setting)
            self.study.tell(
                number, setting["mean"] if state == TrialState.COMPLETE else None, state
            )

    def ask(self, number: int, known: set[frozenset[str]]) -> Point | None:
        """A point that is neither known nor excluded, or None if there is none left."""
        # Seeded by the setting's number, so that a resumed sweep draws what an unbroken one would.
        draws = random.Random(f"{self.options['seed']}/{number}")

        def is_new(point: Point) -> bool:
            return identity(point) not in known and not self.space.excludes(point)

        if self.options["sampler"] == "tpe":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Older versions call these options experimental.
                self.study.sampler = optuna.samplers.TPESampler(
                    n_startup_trials=_RANDOM_AT_FIRST,
                    constant_liar=True,  # Or trials that run side by side would be alike.
                    seed=draws.getrandbits(32),
                )
                trial = self.study.ask(self.distributions)
            if is_new(point := self._point(trial.params)):
                trial.set_user_attr("setting", number)
                self.numbers[number] = trial.number
                return point
            self.study.tell(trial, state=TrialState.FAIL)
        scratch = optuna.create_study(sampler=optuna.samplers.RandomSampler(draws.getrandbits(32)))
        for _ in range(_DRAWS):
            if is_new(point := self._point(scratch.ask(self.distributions).params)):
                return point
        left = list(filter(is_new, self.space.grid())) if self.space.size <= _MOST_TO_LIST else []
        return draws.choice(left) if left else None

    def _point(self, params: dict[str, Any]) -> Point:
        return sum((_row(d, params[name]) for name, d in self.dimensions.items()), ())


def _state(setting: Row) -> Any:
    unscored = setting["mean"] is None
    return TrialState.FAIL if unscored else _STATES.get(setting["status"], TrialState.FAIL)


def _labels(dimension: Dimension) -> list[str]:
    return [" ".join(str(override.text) for override in row) for row in dimension.rows]


def _distribution(dimension: Dimension) -> Any:
    if not isinstance(dimension, Interval):
        if dimension.ordered or len(set(_labels(dimension))) < dimension.size:
            return IntDistribution(0, len(dimension.rows) - 1)
        return CategoricalDistribution(_labels(dimension))
    if dimension.step is None:
        return FloatDistribution(dimension.low, dimension.high, dimension.log)
    return IntDistribution(dimension.low, dimension.high, dimension.log, dimension.step)


def _row(dimension: Dimension, coordinate: Any) -> Point:
    if isinstance(dimension, Interval):
        return dimension.at(coordinate)
    is_label = isinstance(coordinate, str)
    return dimension.rows[_labels(dimension).index(coordinate) if is_label else coordinate]


def _coordinate(dimension: Dimension, setting: Row) -> Any:
    """The inverse of `_row`. None for a value that the space no longer has."""
    if isinstance(dimension, Interval):
        value = setting["params"].get(dimension.key)
        inside = type(value) in (int, float) and dimension.low <= value <= dimension.high
        off_step = inside and dimension.step and (value - dimension.low) % dimension.step
        return value if inside and not off_step else None
    words = identity(setting["overrides"])
    own = {word for word in words if word.partition("=")[0] in dimension.keys}
    index = next((n for n, row in enumerate(dimension.rows) if identity(row) == own), None)
    by_label = index is not None and isinstance(_distribution(dimension), CategoricalDistribution)
    return _labels(dimension)[index or 0] if by_label else index


def _curves(journal: Path) -> dict[int, dict[str, Any]]:
    """What the pruner knew of each setting at the last sitting."""
    try:
        trials = optuna.load_study(study_name=NAME, storage=storage_at(journal)).trials
    except Exception:
        message = f"{journal} is damaged, so the pruner forgets the earlier trials."
        warnings.warn(message, RunnerWarning, stacklevel=1)
        return {}
    return {
        trial.user_attrs["setting"]: {
            "intermediate_values": trial.intermediate_values,
            "system_attrs": {k: v for k, v in trial.system_attrs.items() if "rung" in k},
        }
        for trial in trials
        if "setting" in trial.user_attrs
    }
