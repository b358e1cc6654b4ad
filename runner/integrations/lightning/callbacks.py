"""The callbacks that run: calling them, and what they put in a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from runner.common import findings
from runner.common.tensors.devices import autocast, map_tensors
from runner.common.types import StateDict
from runner.integrations.lightning.classes import own_methods, stock_names
from runner.store.snapshot import host_copy

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from runner.engine.trainer import Trainer
    from runner.integrations.lightning.driver import Driver


class Callbacks:
    def __init__(self, driver: Driver, callbacks: Sequence[Callback] = ()) -> None:
        self._driver, self.all = driver, list(callbacks)
        self.stops = self.of_kind("EarlyStopping")
        self.monitoring = self.of_kind("EarlyStopping", "Checkpoint")
        """The callbacks that end an epoch after the module, so that they see what it logs."""
        self._swa = self.of_kind("StochasticWeightAveraging")
        for callback in self.all:
            vars(callback).update(log=driver.module.log, log_dict=driver.module.log_dict)
        for swa in self._swa:
            # SWA would lengthen Lightning's loop by an epoch. `update_batch_norm` does that work.
            vars(swa)["pl_module_contains_batch_norm"] = lambda _: False
            findings.decide("SWA's average becomes the last weights. Use it with --weights last.")

    def of_kind(self, *kinds: str) -> list[Callback]:
        return [each for each in self.all if not stock_names(each).isdisjoint(kinds)]

    def call(
        self, hook: str, *args: object, only: Sequence[Callback] | None = None, **named: object
    ) -> None:
        driver = self._driver
        for callback in () if driver.is_trial else self.all if only is None else only:
            getattr(callback, hook)(driver.stand_in, driver.module, *args, **named)

    def keep_validated(self) -> None:
        """A user's EMA swaps its average in for validation, so the best weights are those."""
        if any(name.startswith("on_validation_") for e in self.all for name in own_methods(e)):
            self._driver.validated = map_tensors(self._driver.module.state_dict(), host_copy)

    def checkpoint(self) -> StateDict:
        """Lightning's checkpoint without the optimizers, as the callbacks leave it."""
        checkpoint = self._driver.checkpoint()
        if self.all:
            states = {each.state_key: each.state_dict() for each in self.all}
            checkpoint["callbacks"] = {key: state for key, state in states.items() if state}
            self.call("on_save_checkpoint", checkpoint)
        return checkpoint

    def start_resumed(self, saved: StateDict) -> None:
        """As in Lightning, load the state and then start. The caller restores the rates."""
        driver, checkpoint = self._driver, self._driver.checkpoint() | saved
        self.call("on_load_checkpoint", checkpoint)
        for callback in self.all:
            if state := checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        groups = {each: each.param_groups for each in driver.optimizers.plain}
        self.call("on_fit_start")
        for optimizer, restored in groups.items():  # BaseFinetuning puts in its own, older, copy.
            optimizer.param_groups = restored
        # SWA makes its scheduler again as an epoch starts, which a resume may be past.
        for swa in self._swa:
            swa._initialized = False  # A subclass's attributes have been restored already.
        driver.is_after_step = True
        self.call("on_train_epoch_start", only=self._swa)
        driver.is_after_step = False

    def update_batch_norm(self, trainer: Trainer) -> None:
        """After SWA has put its average in place, run an epoch for batch norm's statistics."""
        driver, module = self._driver, self._driver.module
        for swa in self._swa:
            if driver.epoch - 1 == swa.swa_end and type(swa).pl_module_contains_batch_norm(module):
                swa.reset_batch_norm_and_save_state(module)
                batches = trainer.train_data.micro_batches(trainer.counter.epoch)
                with (
                    driver.trial(),
                    torch.enable_grad(),
                    autocast(trainer.precision, driver.device),
                ):
                    driver.stage = "train"
                    for index, (batch, driver.logbook.rows) in enumerate(batches):
                        driver.call_step("training_step", driver.transferred(batch, 0), index)
                swa.reset_momenta()
