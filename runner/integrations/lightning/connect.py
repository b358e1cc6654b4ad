"""Fitting Lightning's modules and data modules to a config."""

from dataclasses import replace
from functools import cache

from torch import nn

from runner.common import findings, plugins
from runner.common.trees import is_within
from runner.config import Config
from runner.config.instantiate import Builder
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, warn
from runner.experiment.assembly.data import read_data
from runner.experiment.assembly.transforms import ModelContext, ModelTransform
from runner.integrations.lightning.classes import BATCH_HOOKS, own_methods, trains_itself
from runner.integrations.lightning.datamodule import datamodule_of, trainer_settings
from runner.integrations.lightning.task import NO_COMPILE, LightningTask


class Connect(ModelTransform[None]):
    """Sets the module up for `task=lightning`. Under another task, says what goes unused."""

    def set_up(self, context: ModelContext) -> None:
        _connect(context)


def _connect(context: ModelContext) -> None:
    config, task, model, data = context.config, context.task, context.model, context.data
    datamodule = data and datamodule_of(data.splits)
    if not isinstance(task, LightningTask):
        _check_other_task(model, datamodule, config, is_training=data is not None)
        return
    _refuse_settings(config, context.ranks)
    settings = trainer_settings(config.settings.trainer)
    if data is None:
        target = Builder(config).target("data", config.settings.data)
        has_hooks = isinstance(target, type) and not own_methods(target).isdisjoint(BATCH_HOOKS)
        # The user's own function may return a data module. An installed reader doesn't.
        is_reader = config.settings.data["_target_"] in plugins.option_targets()
        is_unknown = not isinstance(target, type) and not is_reader
        read = cache(lambda: datamodule_of(read_data(config, {})[0]))
        settings = replace(settings, datamodule=read, changes_batches=has_hooks or is_unknown)
    else:
        batches = {name: loader.batches for name, loader in data.loaders.items()}
        settings = replace(settings, sets=data.splits.sets(), batches=batches, changes_batches=True)
        settings = replace(settings, datamodule=lambda: datamodule)
    task.gives_outputs = any(config.settings.evaluators.values())
    task.attach(model, settings, context.device, context.ranks)
    name, own = type(model).__name__, own_methods(model)
    if data is None:
        return
    if not any(word.startswith("task=") for word in config.overrides):
        findings.decide(f"{name} is a LightningModule, so it trains with task=lightning.")
    if "train_dataloader" in own and datamodule is None:
        unused = f"{name}.train_dataloader isn't used: the data is {config.label('data')}."
        if _is_set(config, "data"):
            findings.decide(unused)
        else:
            findings.fail(
                "unused_dataloader",
                f"{unused} To use it, set data._target_={config.settings.model['_target_']}, with "
                "the model's arguments.",
            )
    if data.of_split("val") and not task.can_evaluate("val"):
        warn(f"{name} has no validation_step, so nothing is validated.")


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
    """Whether the user has said anything of it, on the command line or in a file."""
    typed = (word.lstrip("+~").partition("=")[0] for word in config.overrides)
    return any(is_within(key, group) for key in (*typed, *config.origins))


def _check_other_task(
    model: nn.Module, datamodule: object, config: Config, is_training: bool
) -> None:
    if is_training and trains_itself(model):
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
