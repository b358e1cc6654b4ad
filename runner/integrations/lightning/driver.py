"""Calls a LightningModule's methods, and holds what it may ask about the run."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from runner.common.signatures import signature
from runner.common.tensors.devices import has_streams, pinned, to_device
from runner.common.types import Batch, ModelOutput, StateDict
from runner.distributed.ranks import Ranks
from runner.graph.snapshot import Snapshot
from runner.integrations.lightning import classes, stock
from runner.integrations.lightning.callbacks import Callbacks
from runner.integrations.lightning.logbook import Logbook
from runner.integrations.lightning.logger import Logger
from runner.integrations.lightning.optimizers import ModuleOptimizers
from runner.integrations.lightning.stand_in import TrainerSettings, TrainerStandIn
from runner.integrations.lightning.step import LightningStep

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule

    from runner.engine.trainer import Trainer
    from runner.tasks import Task

TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


class Driver:
    """The state shared by the task, its step, its hook and the module's `self.trainer`."""

    def __init__(
        self,
        task: Task,
        module: LightningModule,
        settings: TrainerSettings,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self.task, self.module, self.settings = task, module, settings
        self.device, self.ranks = device, ranks
        self.own = classes.own_methods(module)
        """The names of the methods that the user has written."""
        self.trainer: Trainer | None = None
        """runner's trainer, or None until training starts."""
        self.step: LightningStep | None = None
        """The training step. Outside training it is None, and backward and updates are skipped."""
        self.stage: str | None = None
        """`train`, `val` or `test`. At other times, what is logged is dropped."""
        self.is_trial = self.is_last_batch = self.should_stop = self.has_ended = False
        self.batch_index = -1
        self.batches_done = 0
        """The training batches that are done in this epoch."""
        self.is_after_step = True
        """After an epoch's last step, runner's count of epochs is one ahead of Lightning's."""
        self.logbook, self.optimizers = Logbook(self), ModuleOptimizers(self)
        self.stand_in, self.logger = TrainerStandIn(self), Logger(self)
        self.callbacks = Callbacks(self)
        self.validated: StateDict = {}
        """The tensors that callbacks swapped in for this step's validation."""
        self.at_best: StateDict = {}
        """What the module and the callbacks saved with the best weights, once those are in use."""
        self.wanted: dict[str, object] = {}
        """The settings that take the place of a ModelCheckpoint."""
        self._arities: dict[str, int] = {}

    def set_up(self, given: Sequence[Callback]) -> None:
        """Let the module finish building itself. Outside training, no stock callback is kept."""
        self._attach_stand_ins()
        every = stock.in_order(given, self.call("configure_callbacks"))
        if self.settings.weights:
            every = [each for each in every if classes.stock_names(each) == {"Callback"}]
        self.callbacks = Callbacks(self, stock.running(every))
        self.wanted = stock.settings_of(every)
        with self.ranks.main_first():
            self.call("prepare_data")
        if not self.settings.loads_weights:
            self.callbacks.call("setup", stage="fit")
        self.call("setup", stage="fit")
        self.call("configure_model")
        self.module.to(self.device)
        self._attach_stand_ins()

    def set_up_again(self, stage: str) -> None:
        """Call `setup` for a later stage, and restore the trained layers in case it builds more."""
        module = self.module
        if self.hears("setup"):
            held = dict(module.named_children()) | dict(module.named_parameters(recurse=False))
            state = module.state_dict().items()
            weights = {k: v.to("cpu", copy=True) for k, v in state if isinstance(v, Tensor)}
            self.emit("setup", stage=stage)
            for name, part in held.items():
                setattr(module, name, part)
            module.to(self.device).load_state_dict(weights, strict=False)
        if self.at_best:  # As with Lightning's ckpt_path="best", this comes after `setup`.
            self.call("on_load_checkpoint", self.checkpoint() | self.at_best["added"])
            self.callbacks.load(self.at_best["of_callbacks"], self.callbacks.tested)

    def _attach_stand_ins(self) -> None:
        for module in filter(classes.is_module, self.module.modules()):
            module.trainer = self.stand_in
            # Not bound methods, so that a copy of the module, which has no trainer, can be made.
            module.log, module.optimizers = partial(_log, module), partial(_optimizers, module)

    @property
    def epoch(self) -> int:
        if (counter := self.task.counter) is None:
            return 0
        if self.has_ended:  # Lightning counts an epoch that was cut short.
            return counter.epoch + (not counter.epoch_ended)
        if self.is_after_step and counter.epoch_ended and self.stage != "test":
            return counter.epoch - 1
        return counter.epoch

    @property
    def global_step(self) -> int:
        if self.trainer is None and self.task.counter is not None:
            return self.task.counter.step
        return self.optimizers.updates

    def call(self, hook: str, *args: object, **named: object) -> ModelOutput:
        return getattr(self.module, hook)(*args, **named) if hook in self.own else None

    def emit(self, hook: str, *args: object, **named: ModelOutput) -> ModelOutput:
        """Call the callbacks' hook, and then the module's."""
        self.callbacks.call(hook, *args, **named)
        return self.call(hook, *args, **named)

    def hears(self, hook: str) -> bool:
        return hook in self.own or bool(self.callbacks.all)

    def tear_down(self, stage: str) -> None:
        if self.trainer is not None and classes.is_datamodule(data := self.stand_in.datamodule):
            data.teardown(stage=stage)
        self.emit("teardown", stage=stage)

    def stop_if_asked(self) -> None:
        if (trainer := self.trainer) is not None:
            epochs, steps = self.settings.min_epochs or 0, self.settings.min_steps or 0
            may_stop = trainer.counter.epoch >= epochs and self.global_step >= steps
            most = self.settings.limits.get("steps")
            if (self.should_stop and may_stop) or (most and self.global_step >= most):
                trainer.stop()

    def checkpoint(self) -> StateDict:
        """The part of a Lightning checkpoint that is there before any hook has added to it."""
        position = {"epoch": self.epoch, "global_step": self.global_step}
        return position | {"state_dict": self.module.state_dict()}

    def call_step(self, name: str, *args: object) -> ModelOutput:
        """Call one of the module's steps with as many of the arguments as it takes."""
        method = getattr(self.module, name)
        if name not in self._arities:
            kinds = [each.kind for each in signature(method).parameters.values()]
            takes_any = inspect.Parameter.VAR_POSITIONAL in kinds
            positional = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
            self._arities[name] = 3 if takes_any else positional
        return method(*args[: self._arities[name]])

    @cached_property
    def _batch_hooks(self) -> dict[str, Callable[..., Batch]]:
        """The batch hooks by name. As in Lightning, a data module's hook wins."""
        datamodule = self.stand_in.datamodule if self.settings.changes_batches else None
        theirs = set() if datamodule is None else classes.own_methods(datamodule)
        if datamodule is not None:
            datamodule.trainer = self.stand_in
        hooks = [hook for hook in classes.BATCH_HOOKS if hook in theirs | self.own]
        return {h: getattr(datamodule if h in theirs else self.module, h) for h in hooks}

    def transferred(self, batch: Batch, loader: int) -> Batch:
        """The batch on the device. Loaders leave it on the host if a hook wants it there."""
        for hook in classes.BATCH_HOOKS:
            device = (self.device,) if hook == "transfer_batch_to_device" else ()
            if device and has_streams(self.device):
                batch = pinned(batch)  # A copy from other memory waits for the device.
            if method := self._batch_hooks.get(hook):
                batch = method(batch, *device, loader)
            elif device:
                batch = to_device(batch, self.device)
        return batch

    @contextmanager
    def keeping(self, chosen: Callable[[nn.Module], bool]) -> Iterator[None]:
        """Restore the chosen submodules' attributes after the block. No weights are copied."""
        before = [(each, attributes_of(each)) for each in self.module.modules() if chosen(each)]
        with Snapshot() as snapshot:
            snapshot.keep(*(held for _, held in before))
            yield
        for module, held in before:
            for name in attributes_of(module).keys() - held.keys():
                del vars(module)[name]
            vars(module).update(held)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A dry run: the block leaves no trace in the module's metrics, logs or schedules."""
        before = self.logbook, self.optimizers, self.step, self.stage, self.is_trial
        self.logbook, self.step, self.is_trial = Logbook(self), None, True
        try:
            with self.keeping(classes.is_module_or_metric):
                yield
        finally:
            self.logbook, self.optimizers, self.step, self.stage, self.is_trial = before

    def try_batch(self, batch: Batch) -> None:
        """Run a training batch, without a backward pass or an update."""
        with self.trial(), torch.enable_grad():
            if not (self.optimizers.plain and self.optimizers.is_automatic):
                self.optimizers = ModuleOptimizers(self)  # The module may step its schedulers.
                self.optimizers.configure()
            self.stage, self.logbook.rows = "train", 1
            self.call_step("training_step", self.transferred(batch, 0), 0)


def attributes_of(module: nn.Module) -> StateDict:
    return {name: value for name, value in vars(module).items() if name not in TORCH_ATTRIBUTES}


def _driver_of(module: LightningModule) -> Driver | None:
    try:
        return getattr(module.trainer, "_driver", None)
    except RuntimeError:  # The module has no trainer.
        return None


def _log(module: LightningModule, /, *args: ModelOutput, **options: ModelOutput) -> None:
    if (driver := _driver_of(module)) is None:
        type(module).log(module, *args, **options)
    else:
        driver.logbook.log(*args, **options)


def _optimizers(module: LightningModule, use_pl_optimizer: bool = True) -> object:
    if (driver := _driver_of(module)) is None:
        return type(module).optimizers(module, use_pl_optimizer)
    found = driver.optimizers.wrapped if use_pl_optimizer else driver.optimizers.plain
    return found[0] if len(found) == 1 else found
