"""Stopping a trial that is behind the others."""

import warnings
from functools import cached_property
from pathlib import Path

import optuna
from optuna.pruners import MedianPruner, SuccessiveHalvingPruner

from runner.common.status import Status
from runner.common.types import StateDict
from runner.engine.hook import Hook, Stage
from runner.engine.trainer import Trainer
from runner.sweep.study import NAME, storage_at


class Prune(Hook):
    """Reports each monitored value to the study, and stops training if the pruner says so.

    Args:
        journal: The study's file.
        number: The trial's number in the study.
        pruner: `asha` or `median`. Its steps are evaluations, which compare across batch sizes.
        grace: How many evaluations come before a trial can be pruned.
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
        """Opened at first use, as the hook may first be sent to another process."""
        storage, sampler = storage_at(self.journal), optuna.samplers.RandomSampler(0)
        study = optuna.load_study(
            study_name=NAME, storage=storage, sampler=sampler, pruner=self.pruner
        )
        study_id = storage.get_study_id_from_name(NAME)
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
