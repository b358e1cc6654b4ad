"""Fitting Lightning's modules and data modules to a config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from torch import nn

from runner.common import findings, plugins
from runner.common.files.yaml_files import read_yaml
from runner.common.trees import is_within, lookup
from runner.common.words import override
from runner.config import Config
from runner.config.instantiate import Builder
from runner.data.splits import SPLITS
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, warn
from runner.experiment.assembly.training import schedule_of
from runner.experiment.assembly.transforms import ModelContext, ModelTransform
from runner.integrations.lightning import classes
from runner.integrations.lightning.classes import BATCH_HOOKS, own_methods
from runner.integrations.lightning.data import may_have
from runner.integrations.lightning.stand_in import TrainerSettings
from runner.integrations.lightning.task import LightningTask

if TYPE_CHECKING:
    from lightning.pytorch import Callback


class Connect(ModelTransform[None]):
    """Sets the module up for `task=lightning`. Under another task, says what goes unused."""

    def set_up(self, context: ModelContext) -> None:
        config, task, model, data = context.config, context.task, context.model, context.data
        made_by = data and data.splits.made_by
        datamodule = made_by if classes.makes_loaders(made_by) else None
        if not isinstance(task, LightningTask):
            _check_other_task(model, datamodule, config, is_training=data is not None)
            return
        _refuse_settings(config, ranks := context.ranks)
        task.gives_outputs = any(config.settings.evaluators.values())
        callbacks = _callbacks(config, with_stock=data is not None)
        wanted = task.attach(model, _settings(task, context), context.device, ranks, callbacks)
        if data is None:
            return
        task.wanted_settings = _unless_chosen(wanted, config)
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


def _callbacks(config: Config, with_stock: bool) -> list[Callback]:
    unwanted = () if with_stock else ("lightning", "pytorch_lightning")
    given = config.settings.callbacks.items()
    nodes = {k: v for k, v in given if v and not is_within(str(v["_target_"]), *unwanted)}
    return list(cast("dict[str, Callback]", Builder(config).build("callbacks", nodes)).values())


def _settings(task: LightningTask, context: ModelContext) -> TrainerSettings:
    config, data = context.config, context.data
    settings = TrainerSettings.of(config.settings.trainer)
    hooks, loggers = config.settings.hooks, filter(None, config.settings.loggers.values())
    limits = {split: getattr(config.settings.trainer, f"limit_{split}_batches") for split in SPLITS}
    due = schedule_of(hooks.evaluate) if hooks.evaluate else settings.evaluation
    interval = due.every * settings.accumulate if due.unit == "step" else 1.0
    return replace(
        settings,
        splits=task.splits,
        changes_batches=data is not None or may_have(config, "data", BATCH_HOOKS),
        batches={name: each.batches for name, each in data.loaders.items()} if data else {},
        limits=limits | {"steps": cast(int, lookup(hooks.nodes, "lightning.max_steps", None))},
        evaluation=due,
        val_interval=cast(float, lookup(config.tree, "hooks.evaluate.interval", interval)),
        log=schedule_of(hooks.log) if hooks.log else settings.log,
        folder=config.folder,
        has_wandb=any("wandb" in str(node["_target_"]).lower() for node in loggers),
        loads_weights=config.settings.init_from is not None and not context.weights,
        weights=context.weights.stem if context.weights else None,
    )


def _unless_chosen(wanted: Mapping[str, object], config: Config) -> dict[str, object]:
    """A ModelCheckpoint's settings for the sections that are at their defaults, as on a resume."""
    usual, found = read_yaml(plugins.CORE_CONF / "config.yaml") if wanted else {}, {}
    for key, value in wanted.items():
        section = key.rpartition(".")[0]
        if lookup(config.tree, section) == lookup(usual, section):
            found[key] = value
            if key == "monitor.metric" and value != "val/loss" and _is_set(config, key):
                findings.fail(
                    "lightning_callback",
                    f"A ModelCheckpoint monitors {value}. To overrule it, add monitor.mode=min.",
                )
    if found:
        words = " ".join(override(key, value) for key, value in found.items())
        findings.decide(f"The ModelCheckpoint sets {words}.")
    return found


def _refuse_settings(config: Config, ranks: Ranks) -> None:
    settings = config.settings
    for key in ("optimizer", "optimizers", "scheduler"):
        if getattr(settings, key):
            raise ConfigError(
                f"`{key}` is set, but under task=lightning the module's configure_optimizers makes "
                "them. Leave it out, and set the module's own arguments, such as model.lr."
            )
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
