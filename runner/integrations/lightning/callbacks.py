"""The callbacks that run: calling them, and what they put in a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from runner.common import findings
from runner.common.tensors.devices import autocast, map_tensors
from runner.common.types import StateDict
from runner.errors import warn
from runner.integrations.lightning.classes import own_methods, stock_names
from runner.store.snapshot import host_copy

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from runner.engine.trainer import Trainer
    from runner.integrations.lightning.driver import Driver

_OF_TRAINING = ("on_train_", "on_fit_", "on_before_", "on_after_", "state_dict", "on_save_")
"""A callback with one of these methods may depend on what training has done."""


class Callbacks:
    def __init__(self, driver: Driver, callbacks: Sequence[Callback] = ()) -> None:
        self._driver, self.all = driver, list(callbacks)
        self.stops = self.of_kind("EarlyStopping")
        self.monitoring = self.of_kind("EarlyStopping", "Checkpoint")
        """The callbacks that end an epoch after the module, so that they see what it logs."""
        self._swa = self.of_kind("StochasticWeightAveraging")
        self.swapping: set[str] = set()
        """The `state_key` of each that changes the weights for validation, as an EMA does."""
        self.resting: set[str] = set()
        """The same of those that aren't called."""
        for callback in self.all:
            vars(callback).update(log=driver.module.log, log_dict=driver.module.log_dict)
        for swa in self._swa:
            # SWA would lengthen Lightning's loop by an epoch. `finish_average` does that work.
            vars(swa)["pl_module_contains_batch_norm"] = lambda _: False
            findings.decide("SWA's average will be validated, and be the best and last weights.")

    def of_kind(self, *kinds: str) -> list[Callback]:
        return [each for each in self.all if not stock_names(each).isdisjoint(kinds)]

    def call(
        self, hook: str, *args: object, only: Sequence[Callback] | None = None, **named: object
    ) -> None:
        driver = self._driver
        for callback in () if driver.is_trial else self.all if only is None else only:
            if not (self.resting and callback.state_key in self.resting):
                getattr(callback, hook)(driver.stand_in, driver.module, *args, **named)

    def start_scoring(self, hook: str) -> None:
        """Call a start hook. The tensors that it swaps in for validation go in the best weights."""
        driver = self._driver
        is_watched = driver.trainer is not None and driver.stage == "val" and not driver.is_trial
        for callback in self.all:
            own = driver.module.state_dict() if is_watched and hook in own_methods(callback) else {}
            before = map_tensors(own, host_copy)
            self.call(hook, only=[callback])
            for name, value in driver.module.state_dict().items() if before else ():
                if isinstance(value, Tensor) and not before.get(name, value).equal(value.cpu()):
                    driver.validated[name] = host_copy(value)
                    self.swapping.add(callback.state_key)

    def choose_for(self, stage: str) -> set[str]:
        """Outside training, keep those that may change what `stage` gives. Returns their hooks."""
        self.resting, called = set(self.swapping), set()
        for each in (each for each in self.all if each.state_key not in self.swapping):
            name, own = type(each).__name__, own_methods(each)
            hooks = {hook for hook in own if hook.startswith(f"on_{stage}_")}
            changes = [hook for hook in hooks if hook.endswith("_start") or stage == "predict"]
            if changes and not any(hook.startswith(_OF_TRAINING) for hook in own):
                called |= hooks
                continue
            self.resting.add(each.state_key)
            if changes:
                findings.fail(
                    "lightning_callback",
                    f"{name}.{min(changes)} may change the results, but lacks its state from "
                    "training. If it swaps in an average for validation, use the best weights.",
                )
            elif hooks:
                warn(f"{name} is called only in training and its test, so it logs nothing here.")
        return called

    def checkpoint(self, chosen: Sequence[Callback]) -> StateDict:
        """What these callbacks save. It has a `state_dict` only if they have changed that."""
        saved, states = self._driver.checkpoint(), {e.state_key: e.state_dict() for e in chosen}
        saved["callbacks"] = {key: state for key, state in states.items() if state}
        own = dict(saved["state_dict"])
        self.call("on_save_checkpoint", saved, only=chosen)
        if list(map(id, saved["state_dict"].values())) == list(map(id, own.values())):
            del saved["state_dict"]
        return saved

    def load(self, saved: StateDict, only: Sequence[Callback]) -> None:
        checkpoint: StateDict = {**self._driver.checkpoint(), "callbacks": {}, **saved}
        self.call("on_load_checkpoint", checkpoint, only=only)
        for callback in only:
            if state := checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)

    @property
    def tested(self) -> list[Callback]:
        """Those whose state at the best step the test needs."""
        own = (each for each in self.all if each.state_key not in self.swapping)
        return [e for e in own if any(name.startswith("on_test_") for name in own_methods(e))]

    def start_resumed(self, saved: StateDict) -> None:
        """As in Lightning, load the state and then start. The caller restores the rates."""
        driver = self._driver
        self.load(saved, self.all)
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

    def finish_average(self, trainer: Trainer) -> bool:
        """If SWA has put its average in place, run an epoch for batch norm, and return True."""
        driver, module = self._driver, self._driver.module
        for swa in self._swa:
            if driver.epoch - 1 == swa.swa_end and type(swa).pl_module_contains_batch_norm(module):
                swa.reset_batch_norm_and_save_state(module)
                batches = trainer.train_data.micro_batches(trainer.counter.epoch)
                precision = autocast(trainer.precision, driver.device)
                with driver.trial(), torch.enable_grad(), precision:
                    driver.stage = "train"
                    for index, (batch, driver.logbook.rows) in enumerate(batches):
                        driver.call_step("training_step", driver.transferred(batch, 0), index)
                swa.reset_momenta()
        return any(swa.n_averaged and swa.swa_end in (driver.epoch - 1, inf) for swa in self._swa)
