"""What a LightningModule finds as `self.trainer`, and its callbacks get as `trainer`."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch import distributed as dist
from torch.optim import Optimizer

from runner.common.files.atomic import replacing
from runner.common.types import Data, ModelOutput
from runner.data.adapters import TrainerOptions, length_of
from runner.data.splits import SPLITS, Splits
from runner.engine.hook import Schedule
from runner.engine.hook_set import Evaluate, Log
from runner.errors import ConfigError, warn
from runner.integrations.lightning.classes import from_lightning, makes_loaders, own_classes

if TYPE_CHECKING:
    from runner.integrations.lightning.driver import Driver

_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


@dataclass(frozen=True)
class TrainerSettings:
    """What the config and the data say, which a module may ask before there is a trainer."""

    epochs: int | None = None
    steps: int | None = None
    accumulate: int = 1
    clip_norm: float | None = None
    precision: str = "fp32"
    batch_per_process: bool = False
    limits: Mapping[str, float | None] = field(default_factory=dict)
    """The `limit_..._batches` by split, and under `steps` a limit beside a budget in epochs."""
    min_epochs: int | None = None
    min_steps: int | None = None
    evaluation: Schedule = Evaluate.schedule
    val_interval: float = 1.0
    log: Schedule = Log.schedule
    folder: Path | None = None
    has_wandb: bool = False
    loads_weights: bool = False
    """Whether `init_from` will replace the weights, which a callback's `setup` may copy."""
    weights: str | None = None
    """Outside training, `best` or `last`."""
    splits: Callable[[], Splits] = lambda: Splits(None)
    """Outside training this reads the data, so call it only on demand."""
    changes_batches: bool = False
    """Whether the data module may have hooks for batches."""
    batches: Mapping[str, int | None] = field(default_factory=dict)
    """The number of batches in each set."""

    @classmethod
    def of(cls, given: TrainerOptions) -> TrainerSettings:
        names = ("epochs", "steps", "accumulate", "clip_norm", "precision", "batch_per_process")
        return cls(**{name: getattr(given, name) for name in names})


def _reads(path: str) -> property:
    return property(attrgetter(path))


def _always(value: object) -> property:
    return property(lambda _: value)


def _limit(split: str) -> property:
    def read(self: DataTrainerStandIn) -> float:
        limit = self._settings.limits.get(split)
        return 1.0 if limit is None else limit if limit % 1 else int(limit)

    return property(read)


def _in_stage(stage: str) -> property:
    return property(lambda self: self._driver.stage == stage)


class DataTrainerStandIn:
    """A data module's `self.trainer` while it sets up.

    It sees one process and gives whole batches, unless `trainer.batch_per_process` is set.
    """

    __slots__ = ("_settings",)  # Without a __dict__, a snapshot of the model doesn't lead in here.

    def __init__(self, settings: TrainerSettings) -> None:
        self._settings = settings

    _sees_all = property(lambda self: self._settings.batch_per_process and dist.is_initialized())
    world_size = num_devices = property(lambda self: dist.get_world_size() if self._sees_all else 1)
    global_rank = local_rank = property(lambda self: dist.get_rank() if self._sees_all else 0)
    is_global_zero = property(lambda self: self.global_rank == 0)
    num_nodes, node_rank, current_epoch, global_step = map(_always, (1, 0, 0, 0))
    fast_dev_run = barebones = _always(False)
    training = validating = testing = predicting = sanity_checking = evaluating = _always(False)
    progress_bar_callback = checkpoint_callback = early_stopping_callback = _always(None)
    ckpt_path = gradient_clip_algorithm = _always(None)
    callbacks = checkpoint_callbacks = _always(())
    min_epochs, min_steps = _reads("_settings.min_epochs"), _reads("_settings.min_steps")
    limit_train_batches, limit_val_batches, limit_test_batches = map(_limit, SPLITS)
    max_epochs = property(lambda self: self._settings.epochs or -1)
    max_steps = property(lambda self: self._settings.steps or -1)
    accumulate_grad_batches = _reads("_settings.accumulate")
    gradient_clip_val = _reads("_settings.clip_norm")
    precision = property(lambda self: _PRECISIONS[self._settings.precision])

    def __getattr__(self, name: str) -> object:
        raise AttributeError(f"Under runner, self.trainer has no '{name}' here.")


class TrainerStandIn(DataTrainerStandIn):
    """A LightningModule's `self.trainer`."""

    __slots__ = ("_driver",)

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    _settings = _reads("_driver.settings")
    model = lightning_module = _reads("_driver.module")
    world_size = _reads("_driver.ranks.size")
    num_devices = _reads("_driver.ranks.local_size")
    num_nodes = property(lambda self: self.world_size // self.num_devices)
    global_rank = _reads("_driver.ranks.rank")
    local_rank = _reads("_driver.ranks.local_rank")
    node_rank = property(lambda self: self.global_rank // self.num_devices)
    is_global_zero = _reads("_driver.ranks.is_main")
    current_epoch = _reads("_driver.epoch")
    global_step = _reads("_driver.global_step")
    training, validating, testing = _in_stage("train"), _in_stage("val"), _in_stage("test")
    evaluating = property(lambda self: self.validating or self.testing)
    sanity_checking = _reads("_driver.is_trial")
    predicting = _in_stage("predict")
    callbacks = _reads("_driver.callbacks.all")
    early_stopping_callback = property(lambda self: next(iter(self._driver.callbacks.stops), None))
    fit_loop = _logger_connector = property(lambda self: _Loop(self._driver))
    log_every_n_steps = property(lambda self: _every(self._settings.log, "step") or 50)
    check_val_every_n_epoch = property(lambda self: _every(self._settings.evaluation, "epoch"))
    val_check_interval = _reads("_settings.val_interval")
    is_last_batch = _reads("_driver.is_last_batch")
    optimizers = _reads("_driver.optimizers.plain")
    lr_scheduler_configs = _reads("_driver.optimizers.schedules")
    callback_metrics = logged_metrics = progress_bar_metrics = _reads("_driver.logbook.latest")
    strategy = precision_plugin = property(lambda self: _Strategy(self._driver))
    logger = _reads("_driver.logger")
    loggers = property(lambda self: [self.logger])
    log_dir = default_root_dir = _reads("logger.log_dir")
    train_dataloader = property(lambda self: self._splits.train)
    val_dataloaders = property(lambda self: self._loaders("val"))
    test_dataloaders = property(lambda self: self._loaders("test"))
    num_training_batches = property(lambda self: self._settings.batches.get("train") or math.inf)
    num_val_batches = property(lambda self: self._batches("val"))
    num_test_batches = property(lambda self: self._batches("test"))
    max_epochs = property(lambda self: self._with_budget("max_epochs").epochs or -1)
    max_steps = property(
        lambda self: self._with_budget("max_steps").steps or self._most_steps or -1
    )
    _most_steps = property(lambda self: self._settings.limits.get("steps"))

    @property
    def _splits(self) -> Splits:
        splits = self._settings.splits()
        return splits.with_test() if self.testing else splits

    @property
    def datamodule(self) -> ModelOutput:
        return made_by if makes_loaders(made_by := self._splits.made_by) else None

    @property
    def state(self) -> SimpleNamespace:
        stage = {"val": "validate"}.get(str(self._driver.stage), self._driver.stage)
        task = stage if stage and (stage == "test" or not self._driver.trainer) else "fit"
        stage = "sanity_check" if self.validating and self.sanity_checking else stage
        enums = partial(from_lightning, self._driver.module)
        return SimpleNamespace(
            fn=enums("trainer.states.TrainerFn")("fit" if task == "train" else task),
            stage=stage and enums("trainer.states.RunningStage")(stage),
        )

    def print(self, *args: object, **options: ModelOutput) -> None:
        if self.is_global_zero:
            print(*args, **options)

    def save_checkpoint(self, filepath: str | Path, *_: object, **__: object) -> None:
        """Write a file for `load_from_checkpoint` and `init_from`. It has no optimizers."""
        module, callbacks = self._driver.module, self._driver.callbacks
        checkpoint = self._driver.checkpoint() | callbacks.checkpoint(callbacks.all)
        checkpoint["pytorch-lightning_version"] = from_lightning(module, "__version__")
        checkpoint["hyper_parameters"] = dict(module.hparams)
        self._driver.call("on_save_checkpoint", checkpoint)
        if self.is_global_zero and not (self._settings.weights or self.sanity_checking):
            Path(filepath).parent.mkdir(parents=True, exist_ok=True)
            with replacing(Path(filepath)) as temporary:
                torch.save(checkpoint, temporary)

    def _loaders(self, split: str) -> Data:
        found = list(_of_split(self._splits.sets(), split).values())
        return found[0] if len(found) == 1 else found or None

    def _batches(self, split: str) -> list[int | None]:
        sets, known = _of_split(self._splits.sets(), split), self._settings.batches
        return [known.get(name) or length_of(data) for name, data in sets.items()]

    @property
    def estimated_stepping_batches(self) -> int:
        self._with_budget("estimated_stepping_batches")
        counter = self._driver.task.counter
        if counter is None or counter.total_steps is None:
            raise ConfigError(
                "self.trainer.estimated_stepping_batches is unknown, as the data has no length. "
                "Give the budget as trainer.steps."
            )
        return min(counter.total_steps, self._most_steps or counter.total_steps)

    def _with_budget(self, name: str) -> TrainerSettings:
        if not (self._settings.epochs or self._settings.steps):
            raise ConfigError(
                f"self.trainer.{name} is unknown before Trainer.fit. Train this module with "
                "runner.train or the command, which know the budget from the start."
            )
        return self._settings

    @property
    def should_stop(self) -> bool:
        trainer = self._driver.trainer
        has_stopped = trainer is not None and trainer.stopping.status is not None
        return self._driver.should_stop or has_stopped

    @should_stop.setter
    def should_stop(self, stop: bool) -> None:
        if not self._driver.is_trial:
            self._driver.should_stop = bool(stop)
            self._driver.stop_if_asked()


def _every(schedule: Schedule, unit: str) -> int | None:
    return int(schedule.every) if schedule.unit == unit else None


def _of_split(by_set: Mapping[str, Data], split: str) -> dict[str, Data]:
    return {name: data for name, data in by_set.items() if name.partition("/")[0] == split}


class _Strategy:
    """What the module's `manual_backward`, `clip_gradients` and `all_gather` call."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self.root_device = driver, driver.device

    def backward(self, loss: Tensor, _: None, *args: object, **options: object) -> None:
        if (step := self._driver.step) is not None:
            step.manual_backward(loss, *args, **options)

    def clip_gradients(self, optimizer: Optimizer, limit: float, algorithm: str) -> None:
        if (step := self._driver.step) is not None and limit > 0:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            step.gradients.clip(params, limit, by_value=algorithm == "value")

    def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Tensor:
        ranks = self._driver.ranks
        if ranks.size == 1:
            return tensor
        if sync_grads:
            raise ConfigError("all_gather(sync_grads=True) needs trainer.devices=1 under runner.")
        parts = ranks.gather(tensor.detach().cpu())
        if len({part.shape for part in parts}) > 1:
            raise ConfigError(
                "all_gather got tensors of different shapes: the processes' shares of a batch may "
                "differ in size. Gather sums, or use a torchmetrics object."
            )
        return torch.stack(parts).to(tensor.device)

    def barrier(self, name: str | None = None) -> None:
        self._driver.ranks.barrier()

    def broadcast(self, value: object, src: int = 0) -> object:
        return self._driver.ranks.gather(value)[src]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self._driver.ranks.gather(bool(decision))
        return min(votes) if all else max(votes)

    def reduce(self, tensor: Tensor, group: object = None, reduce_op: object = "mean") -> Tensor:
        ranks = self._driver.ranks
        if ranks.size == 1 or not isinstance(tensor, Tensor):
            return tensor
        name = str(reduce_op or "sum").lower().rpartition(".")[2].replace("avg", "mean")
        reduction = {"mean": torch.mean, "sum": torch.sum, "max": torch.amax, "min": torch.amin}
        return reduction[name](self.all_gather(tensor), 0)  # type: ignore[operator]


class _Loop:
    """The counts that callbacks, LearningRateMonitor among them, read from Lightning's loops."""

    def __init__(self, driver: Driver) -> None:
        self.epoch_loop, trainer, counter = self, driver.stand_in, driver.task.counter
        self.max_epochs, self.max_batches = trainer.max_epochs, trainer.num_training_batches
        self.batch_idx, self.global_step = driver.batch_index, driver.global_step
        self._batches_that_stepped = counter.step if counter else 0
        self.should_update_logs = (self._batches_that_stepped + 1) % trainer.log_every_n_steps == 0


def warn_of_trainer_attributes(holder: object) -> None:
    """Warn if the holder's code reads an attribute that is missing. That line may never run."""
    read: set[str] = set()
    for kind in own_classes(holder):
        for method in filter(inspect.isfunction, vars(kind).values()):
            with suppress(OSError):
                found = re.findall(r"self\.trainer\.(\w+)", inspect.getsource(method))
                read |= set(found) & set(inspect.unwrap(method).__code__.co_names)
    if lacking := sorted(name for name in read if not hasattr(TrainerStandIn, name)):
        warn(
            f"{type(holder).__name__} uses self.trainer.{', .'.join(lacking)}, which runner lacks. "
            "The run will fail if it gets there."
        )
