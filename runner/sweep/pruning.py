"""Stopping a trial that is behind the others."""

import warnings
from pathlib import Path
from typing import Any

import optuna

from runner.engine.hook import Hook, Stage
from runner.engine.trainer import Trainer
from runner.sweep.study import NAME, make_pruner, storage_at


class Prune(Hook):
    """Reports each evaluation to the study, and stops if the pruner says so."""

    stage = Stage.DECIDE

    def __init__(self, journal: Path, number: int, pruner: str, grace: int) -> None:
        self.journal, self.number, self.pruner, self.grace = journal, number, pruner, grace
        self.evaluations = 0

    def on_train_start(self, trainer: Trainer) -> None:
        storage = storage_at(self.journal)
        pruner = make_pruner(self.pruner, self.grace)
        sampler = optuna.samplers.RandomSampler(0)
        study = optuna.load_study(study_name=NAME, storage=storage, sampler=sampler, pruner=pruner)
        study_id = storage.get_study_id_from_name(NAME)
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, self.number)
        self._trial = optuna.trial.Trial(study, trial_id)

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self.evaluations += 1
        with warnings.catch_warnings():  # A resume repeats those since its checkpoint.
            warnings.filterwarnings("ignore", "The reported value is ignored")
            self._trial.report(trainer.monitor.value, self.evaluations)
        if not trainer.ending and self._trial.should_prune():
            trainer.stop("pruned")

    def state_dict(self) -> dict[str, Any]:
        return {"evaluations": self.evaluations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluations = state["evaluations"]
