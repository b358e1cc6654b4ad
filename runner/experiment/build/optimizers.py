"""The optimizer with its parameter groups, and the scheduler."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.config.rules import UnwantedError, texts
from runner.engine.fused import fastest
from runner.engine.optimizers import DEFAULT, ScheduledOptimizer
from runner.engine.state import OptimizerSettings
from runner.errors import ConfigError, did_you_mean
from runner.experiment.build.model import matching


def build_optimizers(config: Config, model: nn.Module) -> dict[str, ScheduledOptimizer]:
    optimizer = _optimizer(config, model)
    scheduler, unit = build_scheduler(config, optimizer)
    return {DEFAULT: ScheduledOptimizer(optimizer, scheduler, unit, config["trainer.clip_norm"])}


def _optimizer(config: Config, model: nn.Module) -> Optimizer:
    builder, node = Builder(config), dict(config["optimizer"])
    groups = node.pop("groups", None) or {}
    target = builder.target("optimizer", node)
    parameters = _parameter_groups(groups, model, target, builder)
    factory, settings = fastest(target, model, builder.keywords("optimizer", node, target))
    optimizer = builder.call("optimizer", factory, parameters, **settings)
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"optimizer._target_ must give a torch optimizer, not {optimizer!r}.")
    return optimizer


def _parameter_groups(groups: Any, model: nn.Module, target: Any, builder: Builder) -> Any:
    """Unmatched parameters come first, as theirs is the logged `lr`. The first match wins."""
    left = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not groups:
        return list(left.values())
    if not isinstance(groups, dict | list):
        raise ConfigError("optimizer.groups maps names to groups, as in head: {match: 'head.*'}.")
    names, known, built = list(left), [*parameters_of(target)[0], "match"], []
    for name, group in groups.items() if isinstance(groups, dict) else enumerate(groups):
        key = f"optimizer.groups.{name}"
        if not isinstance(group, dict):
            raise ConfigError(f"{key} must be a mapping, as in {{match: 'head.*', lr: 0.01}}.")
        for setting in group.keys() - set(known):
            raise ConfigError(f"There is no key '{key}.{setting}'. {did_you_mean(setting, known)}")
        settings = dict(group)
        try:
            patterns = texts(settings.pop("match", name))
        except UnwantedError:
            raise ConfigError(f"{key}.match must be a pattern, or a list of them.") from None
        matched = matching(patterns, names, f"{key}.match")
        taken = [left.pop(each) for each in names if each in matched and each in left]
        if not taken:
            raise ConfigError(f"{key} is empty: earlier groups took all that it matches.")
        built.append({"params": taken, **builder.keywords(key, settings, target)})
    return [{"params": list(left.values())}, *built] if left else built


def build_scheduler(config: Config, optimizer: Optimizer) -> tuple[Any, str]:
    """The scheduler, and the unit by which it is stepped."""
    if config["scheduler"] is None:
        return None, "step"
    node = _sized(config, "scheduler", config["scheduler"])
    unit = node.pop("unit", "step")
    return _scheduler(Builder(config), "scheduler", node, optimizer), unit


def _inner(node: dict[str, Any]) -> list[dict[str, Any]]:
    """The schedulers inside a SequentialLR, a ChainedScheduler or the like."""
    listed = node.get("schedulers")
    listed = listed if isinstance(listed, list) else []
    return listed if all(isinstance(each, dict) and "_target_" in each for each in listed) else []


def _sized(config: Config, key: str, node: Any) -> Any:
    """With the budget written in where it is needed, so that a new budget is a new schedule."""
    if node is None:
        return None
    node, target = dict(node), Builder(config).target(key, node)
    wanted = parameters_of(target)[0].get("total_steps")
    if wanted is not None and config["facts.total_steps"] is not None:
        is_one_cycle = target is OneCycleLR and "epochs" not in node and node.get("unit") != "epoch"
        if wanted.default is wanted.empty or is_one_cycle:
            node.setdefault("total_steps", config["facts.total_steps"])
    if inner := _inner(node):
        node["schedulers"] = [
            _sized(config, f"{key}.schedulers.{n}", each) for n, each in enumerate(inner)
        ]
    return node


def _scheduler(builder: Builder, key: str, node: dict[str, Any], optimizer: Optimizer) -> Any:
    node = node | {"_partial_": False}
    if inner := _inner(node):
        node["schedulers"] = [
            _scheduler(builder, f"{key}.schedulers.{n}", each, optimizer)
            for n, each in enumerate(inner)
        ]
    if "optimizer" in list(parameters_of(builder.target(key, node))[0])[1:]:
        built = builder.build(key, node | {"optimizer": optimizer}, **builder.config["facts"])
    else:
        built = builder.build(key, node, optimizer, **builder.config["facts"])
    if not all(hasattr(built, method) for method in ("step", "state_dict", "load_state_dict")):
        raise ConfigError(
            f"{key}._target_ must give a scheduler, with step, state_dict and load_state_dict, "
            f"not {type(built).__name__}. Subclass torch.optim.lr_scheduler.LRScheduler."
        )
    return built


def settings_of(
    config: Config, built: Mapping[str, ScheduledOptimizer]
) -> dict[str, OptimizerSettings]:
    """What a checkpoint keeps to tell later whether an optimizer or its schedule was changed."""

    def digest(node: object) -> str:
        return hashlib.sha256(repr(node).encode()).hexdigest()

    return {
        name: {
            "optimizer": digest(config["optimizer"]),
            "scheduler": digest(_sized(config, "scheduler", config["scheduler"])),
            "lrs": [float(group["lr"]) for group in each.optimizer.param_groups],
        }
        for name, each in built.items()
    }
