"""The task that leaves the steps and the optimizers to a LightningModule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.common.failures import is_out_of_memory
from runner.common.signatures import signature
from runner.common.tensors import rng
from runner.common.types import Batch, ModelOutput, StateDict
from runner.config import Config
from runner.data.splits import Splits
from runner.distributed.ranks import Ranks
from runner.engine.evaluation import evaluating
from runner.engine.gradients import StepParts
from runner.engine.hook import Hook
from runner.errors import ConfigError, did_you_mean, warn
from runner.experiment.assembly.data import RunData
from runner.integrations.lightning.classes import (
    BATCH_HOOKS,
    is_module,
    is_module_or_metric,
    own_classes,
    own_methods,
)
from runner.integrations.lightning.data import datamodule_arguments, may_have, splits_reader
from runner.integrations.lightning.driver import Driver
from runner.integrations.lightning.fit_events import FitEnd, FitEvents
from runner.integrations.lightning.logbook import Logbook, short_name, short_names
from runner.integrations.lightning.predict import PredictStep
from runner.integrations.lightning.stand_in import TrainerSettings, warn_of_trainer_attributes
from runner.integrations.lightning.step import LightningStep
from runner.tasks import BatchResult, Decoder, SplitEvents, Task, batches
from runner.tasks.base import Step
from runner.tasks.decoders import Names

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule

_MODES, _REMOVED = "runner switches the modes itself", "nor does Lightning 2"
_NOT_CALLED = {
    "configure_sharded_model": "use configure_model",
    "log": "runner has its own",
    "optimizers": "runner has its own",
    **dict.fromkeys(("on_validation_model_eval", "on_validation_model_train"), _MODES),
    **dict.fromkeys(("on_test_model_eval", "on_test_model_train"), _MODES),
    "training_epoch_end": "since Lightning 2, use on_train_epoch_end",
    "validation_epoch_end": "since Lightning 2, use on_validation_epoch_end",
    "test_epoch_end": "since Lightning 2, use on_test_epoch_end",
    **dict.fromkeys(("training_step_end", "validation_step_end", "test_step_end"), _REMOVED),
    **dict.fromkeys(("tbptt_split_batch", "on_epoch_start", "on_epoch_end"), _REMOVED),
}


class LightningTask(Task, SplitEvents):
    """Trains a LightningModule with its own steps, optimizers, schedulers and hooks.

    Args:
        loss_name: The logged value that is `val/loss`. By default it is the one named like
            `val_loss`; or else what `validation_step` returns; or else the only one with `loss`
            in its name.
        ignore: Methods of the module that runner doesn't call, and that it may train without.
        min_epochs: A stop that the module or a callback asks for waits until this many are done.
        min_steps: The same in steps.
    """

    _driver: Driver
    _trial_book: Logbook
    predicts_without_state = takes_callbacks = True
    _pass: HeldOutPass | None = None
    splits: Callable[[], Splits]
    wanted_settings: Mapping[str, object] = {}
    gives_outputs = False
    """Whether there are evaluators, for which `forward` is called on each held-out batch too."""

    def __init__(
        self,
        loss_name: str | None = None,
        ignore: Sequence[str] = (),
        min_epochs: int | None = None,
        min_steps: int | None = None,
    ) -> None:
        super().__init__()
        self.loss_name, self.ignore = loss_name, ignore
        self.min_epochs, self.min_steps = min_epochs, min_steps

    @staticmethod
    def moves_batches(config: Config) -> bool:
        return any(may_have(config, group, BATCH_HOOKS[:2]) for group in ("model", "data"))

    def model_arguments(self, config: Config, data: RunData | None) -> dict[str, object]:
        self.splits = splits_reader(config, data)
        return {name: self.splits().made_by for name in datamodule_arguments(config)}

    def attach(
        self,
        model: nn.Module,
        settings: TrainerSettings,
        device: torch.device,
        ranks: Ranks,
        callbacks: Sequence[Callback] = (),
    ) -> Mapping[str, object]:
        """Check the module, and set it up. Returns the settings that its callbacks ask for."""
        _check_module(model, self.ignore)
        settings = replace(settings, min_epochs=self.min_epochs, min_steps=self.min_steps)
        self._driver = Driver(self, model, settings, device, ranks)
        self._driver.own -= {"configure_callbacks"}.intersection(self.ignore)
        self._driver.set_up(callbacks)
        return self._driver.wanted

    def holders(self) -> dict[str, object]:
        """The user's objects whose attributes a resume restores. Lightning's save their own."""
        named = {
            f"callbacks.{n}.{type(e).__name__}": e for n, e in enumerate(self._driver.callbacks.all)
        }
        named["datamodule"] = self._driver.stand_in.datamodule
        return {name: each for name, each in named.items() if own_classes(each)}

    @property
    def weights_to_keep(self) -> Callable[[], StateDict] | None:
        return self._weights if self._driver.callbacks.all else None

    def _weights(self) -> StateDict:
        """The weights that Lightning would save: a callback may put an average in their place."""
        driver, own = self._driver, self._driver.module.state_dict()
        checkpoint = {} if driver.has_ended else driver.callbacks.checkpoint(driver.callbacks.all)
        saved = {**checkpoint.get("state_dict", {}), **driver.validated}
        return {name: saved.get(name, value) for name, value in own.items()}

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        if not hasattr(self, "_driver") or self._driver.module is not model:
            self.attach(model, TrainerSettings(), device, Ranks())

    def own_optimizers(self, model: nn.Module) -> Mapping[str, Optimizer]:
        if self._driver.settings.loads_weights:
            self._driver.callbacks.call("setup", stage="fit")
        self._driver.optimizers.configure()
        return self._driver.optimizers.named

    def own_hooks(self) -> Sequence[Hook]:
        if not self._driver.optimizers.plain:
            raise ConfigError("A LightningModule makes its own optimizers, so give no other.")
        events = FitEvents(self._driver)
        return [events, FitEnd(self._driver, events)]

    def restore_model(self, hooks_state: Callable[[], StateDict]) -> bool:
        driver = self._driver
        loads = {"on_save_checkpoint", "on_load_checkpoint"} <= driver.own
        saved = hooks_state().get("task.fit_events", {}) if loads or driver.callbacks.all else {}
        is_best = driver.settings.weights == "best"
        driver.callbacks.swapping = set(saved.get("swapping", ()) if is_best else ())
        if not (loads and saved):
            return loads
        at_best = saved.get("at_best", {}) if is_best else {}
        is_of_step = self.counter is not None and at_best.get("step") == self.counter.step
        added = (at_best if is_of_step else saved)["added"]
        if has_state := bool(added.keys() - {"epoch", "global_step"}):
            driver.call("on_load_checkpoint", added | {"state_dict": driver.module.state_dict()})
        return has_state and not is_of_step

    def make_step(self, parts: StepParts) -> LightningStep:
        if parts.compile:
            fix = "Have the module call self.net.compile() on its layers."
            raise ConfigError(f"trainer.compile can't be used with task=lightning. {fix}")
        return LightningStep(parts, self._driver)

    def fit_step(self, model: nn.Module, step: Step) -> None:
        """Run a batch as a dry run. Real steps go through `LightningStep`."""
        self._driver.try_batch(step.batches[0])

    def can_evaluate(self, split: str | None = None) -> bool:
        steps = {"val": "validation_step", "test": "test_step"}
        own = self._driver.own
        return any(step in own for name, step in steps.items() if split in (None, name))

    def start_split(self, sets: Sequence[str]) -> None:
        driver = self._driver
        is_before_training = bool(driver.optimizers.plain) and not (
            driver.trainer and driver.trainer.counter.step
        )
        self._pass = HeldOutPass(driver, sets, is_trial=is_before_training)

    def start_evaluation(self, name: str) -> None:
        if self._pass is not None:
            self._pass.start_set(name)

    def evaluate_batch(self, model: nn.Module, batch: Batch) -> BatchResult:
        if self._pass is None:  # The summary, or sizing lazy layers: this is a training batch.
            self._driver.try_batch(batch)
            return BatchResult(torch.zeros(()), count=0)
        batch, loss = self._pass.run_batch(batch)
        result = BatchResult(torch.zeros(()), count=0) if loss is None else BatchResult(loss)
        trainer = self._driver.trainer
        if self.gives_outputs or (trainer is not None and trainer.scores.evaluators):
            inputs, result.target, result.weight = batches.unpack(batch)
            result.output = batches.main_output(batches.call(model, inputs))
        return result

    def trial_batch(self, model: nn.Module, batch: Batch) -> BatchResult:
        """The loss and the step's logged values, unseen by callbacks and logs."""
        driver, before = self._driver, (self._driver.logbook, self._driver.is_trial)
        book = vars(self).setdefault("_trial_book", Logbook(driver))  # Gone when the trial ends.
        driver.logbook, driver.is_trial = book, True
        try:
            with book.passing(*self.pass_rows):
                if self._pass is None:
                    returned = driver.call_step("training_step", batch, driver.batch_index)
                else:
                    returned = self._pass.try_batch(batch)
        except Exception as error:
            if any(book.entries.values()) and is_out_of_memory(error):
                raise ConfigError("memory ran out after the step had logged values") from None
            raise
        finally:
            driver.logbook, driver.is_trial = before
        given = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        hooks = {"on_before_backward", *["on_train_batch_end"] * bool(given.keys() - {"loss"})}
        if self._pass is not None:
            hooks = {f"on_{self._pass.prefix}_batch_{end}" for end in ("start", "end")}
        for owner in (driver.module, *driver.callbacks.all):
            if own := hooks & own_methods(owner):
                raise ConfigError(f"{type(owner).__name__}.{min(own)} is for whole batches")
        if not (isinstance(loss := given.get("loss"), Tensor) and loss.numel() == 1):
            loss = torch.zeros(())
        return BatchResult(loss.reshape(()), values={**book.of_steps})

    def trial_totals(self) -> dict[str, object]:
        return self._trial_book.totals()

    def finish_split(self, metrics: dict[str, float]) -> dict[str, float]:
        finished, self._pass = self._pass, None
        return metrics if finished is None else finished.finish(metrics, self.loss_name)

    def make_decoder(self, classes: Names = None, target_names: Names = None) -> Decoder:
        driver = self._driver
        driver.own -= set(self.ignore)
        own = driver.own | (set(BATCH_HOOKS) if driver.settings.changes_batches else set())
        if driver.own.isdisjoint(("forward", "predict_step")):
            name = type(driver.module).__name__
            raise ConfigError(f"{name} has no forward or predict_step to predict with. Add one.")
        own |= driver.callbacks.choose_for("predict") if driver.settings.weights else set()
        if hooks := {e for e in own if e.startswith(("predict_step", "on_predict_", *BATCH_HOOKS))}:
            return PredictStep(driver, hooks, classes, target_names)
        return super().make_decoder(classes, target_names)


class HeldOutPass:
    """One pass of `validation_step` or `test_step` over a split's sets.

    `sets` are their names: `val` alone, say, or `val/0` and `val/1`.
    """

    def __init__(self, driver: Driver, sets: Sequence[str], is_trial: bool) -> None:
        self._driver, self._task, self._sets = driver, cast(LightningTask, driver.task), list(sets)
        self._split = self._sets[0].partition("/")[0]
        self.prefix = "test" if self._split == "test" else "validation"
        self._stage = "test" if self._split == "test" else "val"
        self._step, self._returned_loss = f"{self.prefix}_step", set[int]()
        self._loader = 0
        self._check_step()
        if driver.settings.weights:
            driver.callbacks.choose_for(self.prefix)
        self._cleanup = ExitStack()
        if is_trial:
            self._cleanup.enter_context(driver.trial())
        self._cleanup.callback(setattr, driver, "stage", driver.stage)
        driver.stage, driver.logbook.entries[self._stage] = self._stage, {}
        with self._between_batches():
            if self._stage == "test":
                driver.set_up_again("test")
            else:
                getattr(driver.module, "on_validation_model_zero_grad", lambda: None)()
            for hook in (f"on_{self.prefix}_start", f"on_{self.prefix}_epoch_start"):
                driver.callbacks.start_scoring(hook)
                driver.call(hook)

    def _check_step(self) -> None:
        module = self._driver.module
        if self._step not in self._driver.own:
            raise ConfigError(f"{type(module).__name__} has no {self._step}.")
        try:
            if len(self._sets) > 1:
                signature(getattr(module, self._step)).bind(None, 0, 0)
        except TypeError:
            raise ConfigError(
                f"There are several {self._split} sets, so {self._step} must take dataloader_idx."
            ) from None

    @contextmanager
    def _between_batches(self) -> Iterator[None]:
        """Fork the generators, so that a hook that draws samples doesn't change training's."""
        seed = rng.derive_seed(self._driver.global_step, "hooks")
        with rng.fork_rng(seed, self._driver.device), evaluating(self._driver.module):
            yield

    def start_set(self, name: str) -> None:
        self._loader = self._sets.index(name)

    @property
    def _position(self) -> tuple[int, ...]:
        index = self._task.held_out_index
        return (index, self._loader) if len(self._sets) > 1 else (index,)

    def try_batch(self, batch: Batch) -> ModelOutput:
        batch = self._driver.transferred(batch, self._loader)
        return self._driver.call_step(self._step, batch, *self._position)

    def run_batch(self, batch: Batch) -> tuple[Batch, Tensor | None]:
        """Run a batch. Returns the batch as the module's step got it, and that step's loss."""
        driver, several = self._driver, len(self._sets) > 1
        driver.logbook.loader = self._loader if several else None
        position, rows = self._position, self._task.pass_rows
        is_cast = torch.is_autocast_enabled(kind := driver.device.type)  # For the step alone.
        kept = nullcontext() if rows[0] else driver.keeping(is_module_or_metric)
        with kept, driver.logbook.passing(*rows), torch.autocast(kind, enabled=False):
            batch = driver.transferred(batch, self._loader)
            driver.emit(f"on_{self.prefix}_batch_start", batch, *position)
            with torch.autocast(kind, enabled=is_cast):
                returned = driver.call_step(self._step, batch, *position)
            driver.emit(f"on_{self.prefix}_batch_end", returned, batch, *position)
        driver.logbook.rows = driver.logbook.loader = None
        if isinstance(returned, Mapping):
            named = (v for k, v in returned.items() if short_name(str(k), self._stage) == "loss")
            returned = next(named, None)
        is_loss = isinstance(returned, Tensor) and returned.dim() == 0
        self._returned_loss |= {self._loader} if is_loss else set()
        return batch, returned if is_loss else None

    def finish(self, measured: dict[str, float], loss_name: str | None) -> dict[str, float]:
        """Add the logged values to what runner `measured`, and decide which is the loss."""
        driver, logbook = self._driver, self._driver.logbook
        with self._cleanup, self._between_batches():
            logged = logbook.reduce(self._stage, {})
            for call in (driver.callbacks.call, driver.call):
                call(f"on_{self.prefix}_epoch_end")
                logged = logbook.reduce(self._stage, logged)
            driver.emit(f"on_{self.prefix}_end")
            logbook.reset(self._stage)
            if self._stage == "test":
                driver.tear_down("test")
        if driver.trainer is None:
            driver.logger.clear()
        else:
            driver.logger.send(driver.trainer)
        returned = sorted(set[int]().union(*driver.ranks.gather(self._returned_loss)))
        names = short_names((name for name, _ in logged), self._stage)
        loss = self._loss_among(list(names), loss_name, bool(returned))
        kept = [f"{self._sets[number]}/loss" for number in returned if loss is None]
        values = {k: v for k, v in measured.items() if k in kept or not k.endswith("/loss")}
        values = {f"{self._split}/loss": values[kept[0]]} | values if kept else values
        own: dict[str, float] = {}
        for (name, loader), value in logged.items():
            prefixes = [self._split] if not loader else []
            prefixes += [] if loader is None else [self._sets[loader]]
            for each in {names[name]} | ({"loss"} if name == loss else set()):
                if each != "loss" or name == loss:
                    own |= {f"{prefix}/{each}": value for prefix in prefixes}
        for name in own.keys() & values.keys():
            warn(f"Both the module and an evaluator give {name}. The module's is kept.")
        return values | dict(sorted(own.items(), key=lambda item: not item[0].endswith("/loss")))

    def _loss_among(self, names: list[str], asked: str | None, returned: bool) -> str | None:
        wanted = short_name(asked, "val") if asked else "loss"
        if found := [name for name in names if short_name(name, self._stage) == wanted]:
            return found[0]
        if asked and self._stage == "val":
            raise ConfigError(
                f"task.loss_name is '{asked}', which {self._step} doesn't log. "
                f"{did_you_mean(asked, names)}"
            )
        alike = [name for name in names if "loss" in name.lower()]
        return alike[0] if len(alike) == 1 and not returned else None


def _check_module(module: LightningModule, ignore: Collection[str]) -> None:
    """Before training, name what the module has that runner would not honour."""
    name, own = type(module).__name__, own_methods(module)
    if not is_module(module):
        raise ConfigError(
            f"task=lightning needs a LightningModule, but the model is {name}. "
            "Name yours with model._target_, or choose another task."
        )
    if missing := [each for each in ("training_step", "configure_optimizers") if each not in own]:
        raise ConfigError(f"{name} has no {' and no '.join(missing)}.")
    in_class = own_methods(type(module))
    if uncalled := [hook for hook in _NOT_CALLED if hook in in_class and hook not in ignore]:
        listed = "".join(f"\n  {hook}: {_NOT_CALLED[hook]}" for hook in uncalled)
        raise ConfigError(
            f"{name} has methods that runner doesn't call:{listed}\n"
            f"To train without them: 'task.ignore=[{','.join([*ignore, *uncalled])}]'"
        )
    for step in own & {"training_step", "validation_step", "test_step"}:
        arguments = signature(getattr(module, step)).parameters
        if unknown := arguments.keys() & {"dataloader_iter", "optimizer_idx", "hiddens"}:
            raise ConfigError(
                f"{name}.{step} takes {min(unknown)}, but runner gives it only a batch and its "
                "index."
            )
    warn_of_trainer_attributes(module)
