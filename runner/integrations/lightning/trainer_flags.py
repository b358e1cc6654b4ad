"""Hooks for those arguments of Lightning's Trainer that runner has no setting for."""

import os
from dataclasses import dataclass

import torch
from torch import nn

from runner.common.counter import Counter
from runner.engine.hook import Hook, Schedule
from runner.engine.trainer import Trainer
from runner.errors import ConfigError
from runner.hooks import Evaluate


@dataclass(eq=False)
class TrainerFlags(Hook):
    """Sets torch's switches, and holds `max_steps`, at which the module's driver stops."""

    deterministic: bool | str = False
    detect_anomaly: bool = False
    sync_batchnorm: bool = False
    max_steps: int | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        norms = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
        layers = trainer.model.modules() if self.sync_batchnorm and trainer.ranks.size > 1 else ()
        if any(isinstance(each, norms) for each in layers):
            raise ConfigError("runner can't sync batch norm. Set trainer.sync_batchnorm=false.")
        torch.set_anomaly_enabled(self.detect_anomaly)
        if self.deterministic:  # As in Lightning, this lasts as long as the process.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic == "warn")

    def on_train_end(self, trainer: Trainer) -> None:
        torch.set_anomaly_enabled(False)


@dataclass(frozen=True)
class _WithinEpochs(Schedule):
    interval: float = 1
    epochs: int | None = 1
    accumulate: int = 1

    def is_due(self, counter: Counter) -> bool:
        length, batches = (counter.steps_per_epoch or 0) * self.accumulate, self.interval
        if batches < 1 and not length:
            raise ConfigError("The data has no length, so give val_check_interval in batches.")
        batches = batches if batches >= 1 else max(1, int(length * batches))
        done = counter.step_in_epoch * self.accumulate or length
        done = done if self.epochs else counter.step * self.accumulate
        epoch = counter.epoch if counter.epoch_ended else counter.next_epoch
        return done % batches < self.accumulate and epoch % (self.epochs or 1) == 0


def evaluate_within_epochs(interval: float, epochs: int | None, accumulate: int) -> Evaluate:
    """Evaluates after each `interval` batches, or that share, of every `epochs`-th epoch.

    If `epochs` is None, the batches are counted across epochs.
    """
    return Evaluate(_WithinEpochs(1, "step", None, interval, epochs, accumulate))
