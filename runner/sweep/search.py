"""Choosing settings and pruning trials with Optuna.

The study lies in a journal file, which trials on any machine can share.
"""

import json
import random
import warnings
from functools import cached_property
from pathlib import Path

import optuna
from optuna import distributions
from optuna.pruners import MedianPruner, SuccessiveHalvingPruner
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from runner.common.files.atomic import writing
from runner.common.status import Direction, Status
from runner.common.types import StateDict
from runner.engine.hook import Hook, Stage
from runner.engine.trainer import Trainer
from runner.errors import warn
from runner.store.run_folder import remove
from runner.store.sweep_records import SettingRecord
from runner.sweep.plan import Plan
from runner.sweep.space import Combination, Dimension, Interval, identity

STUDY_NAME = "sweep"
_SECONDS_TO_BREAK_LOCK = 5
_MAX_DRAWS = 200
_MAX_LISTED = 100_000
_STARTUP_TRIALS = 8
_STATES = {Status.FINISHED: TrialState.COMPLETE, Status.PRUNED: TrialState.PRUNED}


class Search:
    """An Optuna study, in which one trial stands for one setting with all its repeats.

    The study is written anew from `settings` at each resume. Optuna lets neither a failed trial
    run again nor a list of values grow, and a sweep allows both.
    """

    def __init__(
        self, plan: Plan, mode: Direction, settings: list[SettingRecord], journal: Path | None
    ) -> None:
        self.space, self.options = plan.space, plan.options
        self.dimensions = {" + ".join(d.keys): d for d in plan.space.dimensions}
        self.distributions = {name: _distribution(d) for name, d in self.dimensions.items()}
        self.numbers: dict[int, int] = {}
        """For each unfinished setting, the number of its trial in the study."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._earlier = _pruner_history(journal) if journal and journal.exists() else {}
        if journal is not None:
            remove(journal)
            remove(journal.with_name(f"{journal.name}.lock"))
        self.study = optuna.create_study(
            study_name=STUDY_NAME,
            storage=storage_at(journal) if journal else None,
            sampler=optuna.samplers.RandomSampler(0),
            direction="maximize" if mode == "max" else "minimize",
        )
        for setting in settings:
            if setting["status"] != Status.PENDING:
                self.add(setting)

    @property
    def known_in_advance(self) -> int:
        """How many settings can be drawn before any result is in."""
        asked = self.options.trials or _STARTUP_TRIALS
        return min(asked, _STARTUP_TRIALS) if self.options.sampler == "tpe" else asked

    def add(self, setting: SettingRecord) -> int | None:
        """Add a setting to the study once. Returns its study number while it is unfinished."""
        if setting["number"] not in self.numbers:
            params = {name: _param(d, setting) for name, d in self.dimensions.items()}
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

    def tell(self, setting: SettingRecord) -> None:
        if (number := self.numbers.pop(setting["number"], None)) is not None:
            state = _state(setting)
            value = setting["mean"] if state == TrialState.COMPLETE else None
            self.study.tell(number, value, state)

    def ask(self, number: int, known: set[frozenset[str]]) -> Combination | None:
        """A combination that is neither known nor excluded, or None if there is none left."""
        # Seeded by the setting's number, so that a resumed sweep draws what an unbroken one would.
        draws = random.Random(f"{self.options.seed}/{number}")

        def is_new(combination: Combination) -> bool:
            return identity(combination) not in known and not self.space.excludes(combination)

        if self.options.sampler == "tpe":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Older versions call these options experimental.
                self.study.sampler = optuna.samplers.TPESampler(
                    n_startup_trials=_STARTUP_TRIALS,
                    constant_liar=True,  # Keeps trials that run side by side from being alike.
                    seed=draws.getrandbits(32),
                )
                trial = self.study.ask(self.distributions)
            if is_new(combination := self._combination(trial.params)):
                trial.set_user_attr("setting", number)
                self.numbers[number] = trial.number
                return combination
            self.study.tell(trial, state=TrialState.FAIL)
        scratch = optuna.create_study(sampler=optuna.samplers.RandomSampler(draws.getrandbits(32)))
        for _ in range(_MAX_DRAWS):
            if is_new(combination := self._combination(scratch.ask(self.distributions).params)):
                return combination
        left = list(filter(is_new, self.space.grid())) if self.space.size <= _MAX_LISTED else []
        return draws.choice(left) if left else None

    def _combination(self, params: dict[str, str | float]) -> Combination:
        return sum((_row(d, params[name]) for name, d in self.dimensions.items()), ())


class Prune(Hook):
    """Reports each monitored value to the study, and stops training if the pruner says so.

    `number` is the trial's in the study. The pruner counts evaluations, which compare across batch
    sizes, and lets `grace` of them pass.
    """

    stage = Stage.DECIDE

    def __init__(self, journal: Path, number: int, pruner: str, grace: int) -> None:
        self.journal, self.number, self.evaluations = journal, number, 0
        self.pruner = (
            SuccessiveHalvingPruner(min_resource=grace, reduction_factor=3)
            if pruner == "asha"
            else MedianPruner(n_startup_trials=3, n_warmup_steps=grace)
        )

    @cached_property
    def _trial(self) -> optuna.Trial:
        """The Optuna trial, opened at first use, as the hook may move to another process first."""
        storage, sampler = storage_at(self.journal), optuna.samplers.RandomSampler(0)
        study = optuna.load_study(
            study_name=STUDY_NAME, storage=storage, sampler=sampler, pruner=self.pruner
        )
        study_id = storage.get_study_id_from_name(STUDY_NAME)
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, self.number)
        return optuna.Trial(study, trial_id)

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if trainer.monitor.step == trainer.counter.step:
            self.after_recorded_monitor(trainer)

    def after_recorded_monitor(self, trainer: Trainer) -> None:
        self.evaluations += 1
        with warnings.catch_warnings():  # A resume repeats the evaluations since its checkpoint.
            warnings.filterwarnings("ignore", "The reported value is ignored")
            self._trial.report(trainer.monitor.value, self.evaluations)
        if not trainer.ending and self._trial.should_prune():
            trainer.stop(Status.PRUNED)

    def state_dict(self) -> StateDict:
        return {"evaluations": self.evaluations}

    def load_state_dict(self, state: StateDict) -> None:
        self.evaluations = state["evaluations"]


class _Journal(JournalFileBackend):
    """A journal that doesn't flush each line to disk: sweep.json makes up for a lost one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = JournalFileOpenLock(str(path), _SECONDS_TO_BREAK_LOCK)
        super().__init__(str(path), self.lock)

    def append_logs(self, logs: list[dict[str, object]]) -> None:
        lines = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs)
        with writing(self.path):
            self.lock.acquire()
            try:
                with self.path.open("ab") as file:
                    file.write(lines.encode())
            finally:
                self.lock.release()


def storage_at(path: Path) -> JournalStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return JournalStorage(_Journal(path))


def _state(setting: SettingRecord) -> TrialState:
    unscored = setting["mean"] is None
    return TrialState.FAIL if unscored else _STATES.get(setting["status"], TrialState.FAIL)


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


def _param(dimension: Dimension, setting: SettingRecord) -> str | float | None:
    """The inverse of `_row`. None for a value that the space no longer has."""
    if isinstance(dimension, Interval):
        value = setting["params"].get(dimension.key)
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        off_step = dimension.step and (value - dimension.low) % dimension.step
        return value if dimension.low <= value <= dimension.high and not off_step else None
    words = identity(setting["overrides"])
    own = {word for word in words if word.partition("=")[0] in dimension.keys}
    index = next((n for n, row in enumerate(dimension.rows) if identity(row) == own), None)
    by_label = isinstance(_distribution(dimension), distributions.CategoricalDistribution)
    return _labels(dimension)[index] if by_label and index is not None else index


def _pruner_history(journal: Path) -> dict[int, dict[str, object]]:
    """What the pruner knew of each setting before this resume, as `create_trial` takes it."""
    try:
        trials = optuna.load_study(study_name=STUDY_NAME, storage=storage_at(journal)).trials
    except Exception:
        warn(f"{journal} is damaged, so the pruner forgets the earlier trials.")
        return {}
    return {
        trial.user_attrs["setting"]: {
            "intermediate_values": trial.intermediate_values,
            "system_attrs": {k: v for k, v in trial.system_attrs.items() if "rung" in k},
        }
        for trial in trials
        if "setting" in trial.user_attrs
    }
