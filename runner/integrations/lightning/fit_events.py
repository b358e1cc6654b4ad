"""The hook that tells a LightningModule of training's events, records its logs and saves it."""

import copy
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from runner.common.types import StateDict
from runner.engine.hook import Hook, Stage
from runner.engine.hook_set import Evaluate, Log
from runner.engine.trainer import Trainer
from runner.errors import ConfigError, warn
from runner.graph.snapshot import Snapshot
from runner.integrations.lightning.classes import is_datamodule
from runner.integrations.lightning.driver import Driver
from runner.integrations.lightning.logbook import short_name, short_names
from runner.integrations.lightning.stock import monitored
from runner.tasks.base import restore_old_attributes


class FitEvents(Hook):
    stage = Stage.DECIDE  # As in Lightning, an epoch ends after its validation.

    def __init__(self, driver: Driver) -> None:
        self._driver, module = driver, driver.module
        self._evaluating = [each for each in module.modules() if not each.training]
        self._restored: StateDict | None = None
        self._checked_monitor = False
        self.at_best: StateDict = {}
        """What the module and the callbacks saved at the best step, if the test may need it."""

    def on_train_start(self, trainer: Trainer) -> None:
        driver, module = self._driver, self._driver.module
        self._attach_trainer(trainer)
        self._logs = [hook for hook in trainer.hooks.values() if isinstance(hook, Log)]
        for each in self._evaluating:  # Lightning leaves the modes as the module has set them.
            each.training = False
        restored, self._restored = self._restored, None
        driver.optimizers.updates = restored["updates"] if restored else 0
        names = set(module.state_dict())
        with Snapshot() as snapshot:
            if restored and any(map(driver.hears, ("on_fit_start", "on_train_start"))):
                # What these hooks do to the weights and rates is in the checkpoint already.
                groups = [each.param_groups for each in driver.optimizers.plain]
                snapshot.keep(*module.parameters(), *module.buffers(), *groups)
            if restored:
                driver.callbacks.start_resumed(restored.get("of_callbacks", {}) | restored["added"])
            else:
                driver.callbacks.call("on_fit_start")
            driver.call("on_fit_start")
            driver.emit("on_train_start")
        if added := sorted(set(module.state_dict()) - names):
            raise ConfigError(
                f"The module makes '{added[0]}' as training starts, so its weights could not be "
                "loaded again. Make that in __init__ or in setup."
            )
        if restored:
            self._restore(restored)
            driver.logger.clear()  # The run has what the start hooks logged.

    def _attach_trainer(self, trainer: Trainer) -> None:
        driver, counter = self._driver, trainer.counter
        driver.trainer, driver.stage, driver.is_after_step = trainer, "train", False
        driver.ranks, driver.has_ended, driver.should_stop = trainer.ranks, False, False
        if not (driver.settings.epochs or driver.settings.steps):  # Only a config gives these.
            driver.settings = replace(
                driver.settings,
                epochs=counter.total_epochs,
                accumulate=trainer.accumulate,
                clip_norm=trainer.step.parts.clip_norm,
                precision=trainer.precision,
                batches={"train": trainer.train_data.batches},
            )
        if trainer.accumulate > 1 and not driver.optimizers.is_automatic:
            raise ConfigError(
                "trainer.accumulate can't be used with manual optimization, where training_step "
                "decides when to update. Leave it at 1."
            )
        if trainer.step.parts.clip_norm and "configure_gradient_clipping" in driver.own:
            raise ConfigError(
                "trainer.clip_norm can't be used with configure_gradient_clipping. Leave it out, "
                "and give the limit to self.clip_gradients."
            )

    def on_epoch_start(self, trainer: Trainer) -> None:
        self._driver.is_after_step = False
        self._driver.emit("on_train_epoch_start")

    def on_before_update(self, trainer: Trainer, name: str) -> None:
        driver, optimizer = self._driver, self._driver.optimizers.named[name]
        driver.emit("on_before_optimizer_step", optimizer)
        if driver.optimizers.is_automatic:
            driver.call("configure_gradient_clipping", optimizer, None, None)

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        monitor, latest = trainer.monitor, self._driver.logbook.latest
        name = monitor.metric
        if name not in metrics and f"val/{short_name(name, 'val')}" in metrics and name in latest:
            trainer.record({name: metrics[f"val/{short_name(name, 'val')}"]})
        elif not self._checked_monitor and name not in metrics:
            if name == "val/loss":
                warn(
                    "validation_step neither logs nor returns one loss, so there is no val/loss, "
                    "and no best weights. Set task.loss_name, or monitor.metric and monitor.mode. "
                    f"This run has: {', '.join(metrics) or 'no values'}."
                )
            elif name.startswith("val") and not self._driver.hears("on_train_epoch_end"):
                monitor.report_missing(metrics, monitor.strict)
        self._checked_monitor = True
        self.after_recorded_monitor(trainer)

    def after_recorded_monitor(self, trainer: Trainer) -> None:
        is_needed = self._driver.callbacks.tested or "on_load_checkpoint" in self._driver.own
        if is_needed and trainer.monitor.best_step == trainer.counter.step:
            self.at_best = copy.deepcopy(self._saved(True)) | {"step": trainer.counter.step}

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        self._driver.validated = {}  # The best weights have been chosen.

    def on_step_end(self, trainer: Trainer) -> None:
        driver, counter = self._driver, trainer.counter
        if driver.optimizers.schedules:
            driver.optimizers.step_schedulers("step", driver.batches_done, plateau=True)
        is_due = any(log.schedule and log.schedule.is_due(counter) for log in self._logs)
        if is_due or (trainer.ending and self._logs):
            self._record(trainer, driver.logbook.take_steps(), "step")
        driver.logger.send(trainer)
        driver.stop_if_asked()

    def on_epoch_end(self, trainer: Trainer) -> None:
        driver, logbook = self._driver, self._driver.logbook
        values = logbook.reduce("train", {})
        last = driver.callbacks.monitoring
        first = [each for each in driver.callbacks.all if each not in last]
        for call in (partial(driver.callbacks.call, only=first), driver.call):
            call("on_train_epoch_end")
            values = logbook.reduce("train", values)
        driver.callbacks.call("on_train_epoch_end", only=last)
        forked = {name for (name, _), entry in logbook.entries["train"].items() if entry.is_forked}
        named = {f"{n}_epoch" if n in forked else n: value for (n, _), value in values.items()}
        self._record(trainer, named, "epoch")
        if (name := trainer.monitor.metric) in forked and (name, None) in values:
            trainer.record({name: values[name, None]})
        driver.logger.send(trainer)
        if trainer.counter.epoch_ended:
            driver.optimizers.step_schedulers("epoch", trainer.counter.epoch, plateau=True)
            logbook.reset("train")

    def _record(self, trainer: Trainer, values: Mapping[str, float], unit: str) -> None:
        watched = trainer.monitor.metric
        for name, new in short_names(values, "train").items():
            new = f"loss_{unit}" if new == "loss" else new  # train/loss is runner's own mean.
            is_held_out = name.startswith(("val/", "test/"))
            trainer.record({name if is_held_out else f"train/{new}": values[name]})
            if watched != "train/loss" and watched in (name, monitored(name)):
                trainer.record({watched: values[name]})

    def _saved(self, for_test: bool = False) -> StateDict:
        """What the callbacks, and the module, add to a checkpoint."""
        driver, added = self._driver, {}
        callbacks = driver.callbacks.tested if for_test else driver.callbacks.all
        of_callbacks = driver.callbacks.checkpoint(callbacks)
        if "on_save_checkpoint" in driver.own:
            driver.call("on_save_checkpoint", added := driver.checkpoint())
            added.pop("state_dict", None)
        return {"added": added, "of_callbacks": of_callbacks}

    def state_dict(self) -> StateDict:
        driver = self._driver
        own = {"module": _modes_of(driver.module), "logbook": driver.logbook.state_dict()}
        datamodule = driver.stand_in.datamodule
        # Under manual optimization, a module may add up gradients over several steps.
        weights = () if driver.optimizers.is_automatic else driver.module.named_parameters()
        return {
            "updates": driver.optimizers.updates,
            "schedulers": [each.scheduler.state_dict() for each in driver.optimizers.schedules],
            "gradients": {name: weight.grad for name, weight in weights if weight.grad is not None},
            **self._saved(),
            "at_best": self.at_best,
            "swapping": sorted(driver.callbacks.swapping),
            "should_stop": driver.should_stop and not (driver.trainer and driver.trainer.ending),
            "datamodule": datamodule.state_dict() if is_datamodule(datamodule) else {},
            "processes": driver.ranks.gather(own),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._restored = copy.deepcopy(state)

    def _restore(self, state: StateDict) -> None:
        driver, processes = self._driver, state["processes"]
        driver.should_stop, self.at_best = state.get("should_stop", False), state.get("at_best", {})
        driver.callbacks.swapping = set(state.get("swapping", ()))
        for schedule, saved in zip(driver.optimizers.schedules, state["schedulers"], strict=True):
            schedule.scheduler.load_state_dict(saved)
        for name, saved in state["gradients"].items():
            weight: Tensor = driver.module.get_parameter(name)
            weight.grad = saved.to(weight.device)
        if state["datamodule"]:
            driver.stand_in.datamodule.load_state_dict(state["datamodule"])
        driver.call("on_load_checkpoint", driver.checkpoint() | state["added"])
        own = processes[driver.ranks.rank % len(processes)]
        _restore_modes(driver.module, own["module"], driver.device)
        driver.logbook.load_state_dict(own["logbook"])
        if len(processes) != driver.ranks.size and own["logbook"]["entries"]:
            warn("With another number of processes, this epoch's logged means are approximate.")


class FitEnd(Hook):
    """Ends the fit before the test begins, and after the last checkpoint has been taken."""

    stage = Stage.TRAIN

    def __init__(self, driver: Driver, events: FitEvents) -> None:
        self._driver, self._events = driver, events

    def on_train_end(self, trainer: Trainer) -> None:
        driver, counter = self._driver, trainer.counter
        is_asked = driver.should_stop or driver.settings.limits.get("steps")
        is_cut_short = is_asked and not (counter.epoch_ended or counter.finished)
        if is_cut_short and trainer.status.is_done:  # Lightning ends the epoch that it stops in.
            self._events.on_epoch_end(trainer)
        driver.stage, driver.is_after_step, driver.step, driver.has_ended = None, False, None, True
        if trainer.status.is_done:
            driver.emit("on_train_end")
            if driver.callbacks.finish_average(trainer):
                _make_best(trainer)
            driver.emit("on_fit_end")
            driver.tear_down("fit")
            if driver.logger.send(trainer) or is_cut_short:
                trainer.flush()
            if trainer.run and trainer.monitor.best_step is not None:  # The test loads the best.
                driver.at_best = self._events.at_best
                driver.callbacks.resting = driver.callbacks.swapping
        elif not trainer.between_steps and (error := sys.exception()):
            driver.callbacks.call("on_exception", error)


def _make_best(trainer: Trainer) -> None:
    """Validate the present weights, and have them replace the best, whatever their value."""
    (monitor := trainer.monitor).reset()
    for hook in (each for each in trainer.hooks.values() if isinstance(each, Evaluate)):
        hook.on_due(trainer)
    trainer.flush()
    if monitor.best_step is None and monitor.metric in trainer.metrics:
        monitor.update(trainer.metrics[monitor.metric], trainer.counter.step)
        trainer.report("after_recorded_monitor")


def _modes_of(model: nn.Module) -> StateDict:
    return {
        "evaluating": [name for name, module in model.named_modules() if not module.training],
        "frozen": [name for name, each in model.named_parameters() if not each.requires_grad],
    }


def _restore_modes(model: nn.Module, state: StateDict, device: torch.device) -> None:
    for name, saved in state.get("attributes", {}).items():  # Older checkpoints have these two.
        restore_old_attributes(model.get_submodule(name), saved, device)
    for name, saved in state.get("buffers", {}).items():
        owner, _, key = name.rpartition(".")
        setattr(model.get_submodule(owner), key, saved.to(device, copy=True))
    evaluating, frozen = set(state["evaluating"]), set(state["frozen"])
    for name, module in model.named_modules():
        module.training = name not in evaluating
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in frozen)
