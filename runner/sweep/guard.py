"""Keeping each trial comparable with the others, as it starts and ends."""

from contextlib import suppress

from runner.common.secrets import Secrets
from runner.config import Config
from runner.errors import DataError, RunnerError
from runner.experiment.provenance import trust
from runner.experiment.saved import SavedRun
from runner.store.run_folder import RunFolder
from runner.store.sweep_records import TrialRecord
from runner.sweep.basis import BasisKeeper
from runner.sweep.launchers.base import Launcher
from runner.sweep.same_data import Witnesses
from runner.sweep.state import SweepState


def _distrust(trial: TrialRecord) -> str | None:
    with suppress(RunnerError):  # The trial reports a damaged folder itself.
        return SavedRun.read(RunFolder(trial["dir"])).distrust
    return None


class Guard:
    def __init__(self, state: SweepState, basis: BasisKeeper, secrets: Secrets) -> None:
        self.state, self.basis, self.secrets = state, basis, secrets
        self.witnesses = Witnesses(state.plan)
        bases = enumerate(state.record["bases"])
        self._since = max((number for number, each in bases if each["restarts"]), default=0)
        """The first basis with the present data and environment."""
        begun = [trial for trial in state.trials if not self._is_outdated(trial)]
        self.witnesses.hear(begun)
        for trial in begun:
            self._note_other_data(trial)

    def check_data(self, launcher: Launcher) -> None:
        """Raises if the data that earlier trials read now reads otherwise."""
        if (number := launcher.first_outdated(self.witnesses.latest())) is not None:
            raise self.basis.changed_data(f"it is not what trial {number} read")

    def before(self, trial: TrialRecord, config: Config, launcher: Launcher) -> None:
        """Raises if the trial would read files that have changed."""
        self.basis.check_files(config, with_data=not launcher.has_data_for(config))
        is_run = RunFolder(trial["dir"]).is_run
        if is_run and self._is_outdated(trial):
            self.state.start_over(trial)
        elif is_run:
            if why := _distrust(trial):
                raise trust.refusal(why, ["whatever the trial's folder names"])
            trial.setdefault("bases", [0])
        # One that failed before its first checkpoint keeps nothing of that attempt.
        earlier = (
            trial.get("bases", []) if any(RunFolder(trial["dir"]).checkpoints.glob("[!.]*")) else []
        )
        trial["bases"] = sorted({*earlier, self.basis.number})

    def after(self, trial: TrialRecord) -> DataError | None:
        """The error, if it read other data than the others. It then starts over at a resume."""
        with trust.granted():  # It may have run on a machine with another cache.
            _distrust(trial)
        other = self.witnesses.contradicted_by(trial)
        if other is None or self.basis.current["any_data"]:
            self._note_other_data(trial)
            return None
        kept = self.state.start_over(trial).relative_to(self.state.folder.path)
        return self.basis.changed_data(
            f"this trial, now in {kept}, read other data than trial {other}"
        )

    def _is_outdated(self, trial: TrialRecord) -> bool:
        return max(trial.get("bases", [0])) < self._since

    def _note_other_data(self, trial: TrialRecord) -> None:
        if (other := self.witnesses.contradicted_by(trial)) is not None:
            trial["caveat"] = f"read other data than trial {other}."
