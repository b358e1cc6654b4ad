"""Keeping each trial comparable with the others, as it starts and ends."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from runner.common.secrets import Secrets
from runner.config import Config
from runner.errors import DataError, RunnerError, StoreError
from runner.experiment.provenance import trust
from runner.experiment.provenance.drift import DataReading
from runner.experiment.saved import SavedRun
from runner.store.run_folder import RunFolder
from runner.store.sweep_records import TrialRecord
from runner.sweep.basis import BasisKeeper
from runner.sweep.launchers.base import Launcher
from runner.sweep.plan import Plan
from runner.sweep.state import SweepState

_MOST_REBUILT = 8


class Guard:
    def __init__(self, state: SweepState, basis: BasisKeeper, secrets: Secrets) -> None:
        self.state, self.basis, self.secrets = state, basis, secrets
        self.readings = DataReadings(state.plan)
        bases = enumerate(state.record["bases"])
        self._first_valid_basis = max(
            (number for number, each in bases if each["restarts"]), default=0
        )
        """The first basis with the present data and environment."""
        begun = [trial for trial in state.trials if not self._is_outdated(trial)]
        self.readings.record_fingerprints(begun)
        for trial in begun:
            self._note_other_data(trial)

    def check_data(self, launcher: Launcher) -> None:
        """Raises if the data that earlier trials read now reads otherwise."""
        if (number := launcher.first_with_changed_data(self.readings.latest())) is not None:
            raise self.basis.changed_data(f"it is not what trial {number} read")

    def before_trial(self, trial: TrialRecord, config: Config, launcher: Launcher) -> None:
        """Raises if the trial would read files that have changed."""
        self.basis.check_files(config, with_data=not launcher.has_data_for(config))
        is_run = RunFolder(trial["dir"]).is_run
        if is_run and self._is_outdated(trial):
            self.state.start_over(trial)
        elif is_run:
            if why := _distrust_reason(trial):
                raise trust.refusal(why, ["whatever the trial's folder names"])
            trial.setdefault("bases", [0])
        # A trial that failed before its first checkpoint keeps nothing of that attempt.
        earlier = (
            trial.get("bases", []) if any(RunFolder(trial["dir"]).checkpoints.glob("[!.]*")) else []
        )
        trial["bases"] = sorted({*earlier, self.basis.number})

    def after_trial(self, trial: TrialRecord) -> DataError | None:
        """The error, if the trial read other data than the others. A resume then starts it over."""
        with trust.granted():  # The trial may have run on a machine with another cache.
            _distrust_reason(trial)
        other = self.readings.conflicting_trial(trial)
        if other is None or self.basis.current["any_data"]:
            self._note_other_data(trial)
            return None
        kept = self.state.start_over(trial).relative_to(self.state.folder.path)
        return self.basis.changed_data(
            f"this trial, now in {kept}, read other data than trial {other}"
        )

    def _is_outdated(self, trial: TrialRecord) -> bool:
        return max(trial.get("bases", [0])) < self._first_valid_basis

    def _note_other_data(self, trial: TrialRecord) -> None:
        if (other := self.readings.conflicting_trial(trial)) is not None:
            trial["caveat"] = f"read other data than trial {other}."


class DataReadings:
    """Tells whether trials that name the same data have read the same."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._first: dict[str, DataReading] = {}
        self._weights: dict[str, tuple[int, str]] = {}
        """For each value of `init_from`, the first trial and the digest of what it read."""
        self._conflicts: dict[int, int | None] = {}

    def latest(self) -> list[DataReading]:
        return list(self._first.values())[-_MOST_REBUILT:]

    def record_fingerprints(self, trials: Iterable[TrialRecord]) -> None:
        """Note what these trials have read, if they have got that far. Give the earliest first."""
        for trial in (trial for trial in trials if trial["number"] not in self._conflicts):
            with suppress(StoreError, KeyError, TypeError, AttributeError):
                number, record = trial["number"], RunFolder(trial["dir"]).read_record()
                data = record["data"]
                config = self._plan.compose(self._plan.parse(trial["overrides"]))
                first = self._first.get(source := _source(config)) or DataReading(
                    number, config.changed({}), data
                )
                other = None if first.agrees_with(data) else first.number
                self._first[source] = first
                if weights := record.get("initial_weights"):
                    named = str(config.settings.init_from)
                    earlier, digest = self._weights.setdefault(named, (number, weights["digest"]))
                    other = other if digest == weights["digest"] else earlier
                self._conflicts[number] = other

    def conflicting_trial(self, trial: TrialRecord) -> int | None:
        """The trial, if any, that read other data or initial weights under the same config."""
        return self._conflicts.get(trial["number"])


def _distrust_reason(trial: TrialRecord) -> str | None:
    with suppress(RunnerError):  # The trial reports a damaged folder itself.
        return SavedRun.read(RunFolder(trial["dir"])).distrust
    return None


def _source(config: Config) -> str:
    """All of the config that a fingerprint may depend on."""
    shown, values = config.shown, config.values
    named = (values if not config.in_folder else shown)["data"]
    loader, trainer = config.settings.loader, config.settings.trainer
    return repr(
        [named, values["split"], shown["task"], loader.inputs, trainer.threads, trainer.devices]
    )
