"""Fitting Lightning's modules and data modules to a config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, cast

from torch import nn
from torch.utils.data import DataLoader

from runner.common import findings, plugins
from runner.common.tensors import rng
from runner.common.trees import is_within, lookup
from runner.common.types import Data
from runner.common.words import override
from runner.config import Config
from runner.config.instantiate import Builder
from runner.data.adapters import DataAdapter, TrainerOptions
from runner.data.splits import Splits
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, DataError, warn
from runner.experiment.assembly.data import read_data
from runner.experiment.assembly.training import schedule_of
from runner.experiment.assembly.transforms import ModelContext, ModelTransform
from runner.integrations.lightning import classes, stand_in
from runner.integrations.lightning.classes import BATCH_HOOKS, own_methods
from runner.integrations.lightning.task import NO_COMPILE, LightningTask

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningDataModule


class DataModuleAdapter(DataAdapter):
    def matches(self, data: object) -> bool:
        """Match a data module, or a LightningModule, which may have loaders of its own."""
        return classes.is_datamodule(data) or classes.is_module(data)

    def prepare(self, data: LightningDataModule, trainer: TrainerOptions) -> None:
        if "train_dataloader" not in own_methods(data):
            raise DataError(f"`data` returned {type(data).__name__}, with no train_dataloader.")
        stand_in.warn_of_trainer_attributes(data)
        data.trainer = stand_in.DataTrainerStandIn(_trainer_settings(trainer))
        data.prepare_data()

    def split(self, data: LightningDataModule, trainer: TrainerOptions, seed: int) -> Splits:
        data.trainer = stand_in.DataTrainerStandIn(_trainer_settings(trainer))
        own = own_methods(data)
        found: dict[str, Data] = {}
        for stage, splits in (("fit", ("train", "val")), ("test", ("test",))):
            if wanted := [split for split in splits if f"{split}_dataloader" in own]:
                # The same seed each time, so a `setup` that ignores the stage cuts the same rows.
                with rng.fork_rng(seed):
                    data.setup(stage=stage)
                    found |= {s: _sets(s, getattr(data, f"{s}_dataloader")()) for s in wanted}
        if found["train"] is None:
            raise DataError(f"{type(data).__name__}.train_dataloader returned no data.")
        return Splits(found["train"], found.get("val"), found.get("test"))


def _trainer_settings(trainer: TrainerOptions) -> stand_in.TrainerSettings:
    """The settings that Lightning's objects read from `self.trainer`."""
    return stand_in.TrainerSettings(
        trainer.epochs, trainer.steps, trainer.accumulate, trainer.clip_norm, trainer.precision
    )


def _datamodule_of(splits: Splits) -> object:
    """The data module that made these splits, or None."""
    return splits.made_by if DataModuleAdapter().matches(splits.made_by) else None


def _sets(split: str, loaders: Data) -> Data:
    if type(loaders).__name__ == "CombinedLoader":
        raise DataError(
            f"{split}_dataloader returned a CombinedLoader. Return one DataLoader, or for "
            "held-out data a list or a dict of them."
        )
    if isinstance(loaders, list | tuple) and all(isinstance(e, DataLoader) for e in loaders):
        if len(loaders) < 2:
            return loaders[0] if loaders else None
        loaders = dict(enumerate(loaders))
    if not isinstance(loaders, Mapping):
        return loaders
    if split == "train":
        raise DataError(
            "train_dataloader returned several loaders, but runner trains on one. Join their data "
            "sets, as torch.utils.data.StackDataset does."
        )
    return {str(name): loader for name, loader in loaders.items()}


class Connect(ModelTransform[None]):
    """Sets the module up for `task=lightning`. Under another task, says what goes unused."""

    def set_up(self, context: ModelContext) -> None:
        config, task, model, data = context.config, context.task, context.model, context.data
        datamodule = data and _datamodule_of(data.splits)
        if not isinstance(task, LightningTask):
            _check_other_task(model, datamodule, config, is_training=data is not None)
            return
        _refuse_settings(config, context.ranks)
        settings = _trainer_settings(config.settings.trainer)
        if data is None:
            target = Builder(config).target("data", config.settings.data)
            has_hooks = isinstance(target, type) and not own_methods(target).isdisjoint(BATCH_HOOKS)
            # The user's own function may return a data module. An installed reader doesn't.
            is_reader = config.settings.data["_target_"] in plugins.option_targets()
            is_unknown = not isinstance(target, type) and not is_reader
            read = cache(lambda: _datamodule_of(read_data(config, {})[0]))
            settings = replace(settings, datamodule=read, changes_batches=has_hooks or is_unknown)
        else:
            batches = {name: loader.batches for name, loader in data.loaders.items()}
            settings = replace(settings, sets=data.splits.sets(), batches=batches)
            settings = replace(settings, datamodule=lambda: datamodule, changes_batches=True)
        task.gives_outputs = any(config.settings.evaluators.values())
        callbacks = None if data is None else _callbacks(config)
        wanted = task.attach(
            model, _with_hooks(settings, config), context.device, context.ranks, callbacks
        )
        if data is None:
            return
        _check_wanted(wanted, config)
        name = type(model).__name__
        if not any(word.startswith("task=") for word in config.overrides):
            findings.decide(f"{name} is a LightningModule, so it trains with task=lightning.")
        if "train_dataloader" in own_methods(model) and datamodule is None:
            unused = f"{name}.train_dataloader isn't used: the data is {config.label('data')}."
            if _is_set(config, "data"):
                findings.decide(unused)
            else:
                setting = f"data._target_={config.settings.model['_target_']}"
                fix = f"To use it, set {setting}, with the model's arguments."
                findings.fail("unused_dataloader", f"{unused} {fix}")
        if data.of_split("val") and not task.can_evaluate("val"):
            warn(f"{name} has no validation_step, so nothing is validated.")


def _callbacks(config: Config) -> list[Callback]:
    nodes = {name: node for name, node in config.settings.callbacks.items() if node}
    return list(cast("dict[str, Callback]", Builder(config).build("callbacks", nodes)).values())


def _with_hooks(settings: stand_in.TrainerSettings, config: Config) -> stand_in.TrainerSettings:
    hooks, loggers = config.settings.hooks, filter(None, config.settings.loggers.values())
    return replace(
        settings,
        evaluation=schedule_of(hooks.evaluate) if hooks.evaluate else settings.evaluation,
        log=schedule_of(hooks.log) if hooks.log else settings.log,
        has_wandb=any("wandb" in str(node["_target_"]).lower() for node in loggers),
        loads_weights=config.settings.init_from is not None,
    )


def _check_wanted(wanted: Mapping[str, object], config: Config) -> None:
    lacking = {
        k: v for k, v in wanted.items() if lookup(config.tree, k) != v and not _is_set(config, k)
    }
    if lacking:
        words = " ".join(override(key, value) for key, value in lacking.items())
        findings.fail("lightning_callback", f"For what ModelCheckpoint asks, add: {words}")


def _refuse_settings(config: Config, ranks: Ranks) -> None:
    settings = config.settings
    for key in ("optimizer", "optimizers", "scheduler"):
        if getattr(settings, key):
            raise ConfigError(
                f"`{key}` is set, but under task=lightning the module's configure_optimizers makes "
                "them. Leave it out, and set the module's own arguments, such as model.lr."
            )
    if settings.trainer.compile:
        raise ConfigError(NO_COMPILE)
    if ranks.sharded:
        raise ConfigError("task=lightning can't be used with trainer.strategy=fsdp. Use ddp.")


def _is_set(config: Config, group: str) -> bool:
    """Whether the user has set anything in `group`, on the command line or in a file."""
    typed = (word.lstrip("+~").partition("=")[0] for word in config.overrides)
    return any(is_within(key, group) for key in (*typed, *config.origins))


def _check_other_task(
    model: nn.Module, datamodule: object, config: Config, is_training: bool
) -> None:
    if is_training and classes.trains_itself(model):
        unused = f"Of {type(model).__name__}, a LightningModule, only the forward is used"
        # A class would have got task=lightning, had the user not chosen another.
        is_class = isinstance(Builder(config).target("model", config.settings.model), type)
        if is_class or _is_set(config, "task"):
            findings.decide(f"{unused}, as the task is {config.label('task')}.")
        else:
            findings.fail(
                "lightning_task", f"{unused}. For its steps and optimizers, add task=lightning."
            )
    if datamodule is not None and (hooks := own_methods(datamodule).intersection(BATCH_HOOKS)):
        raise ConfigError(
            f"{type(datamodule).__name__}.{min(hooks)} is called only under task=lightning. "
            "Do that work in the data set, its collate_fn or the model."
        )
