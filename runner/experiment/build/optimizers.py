"""The optimizers, with their parameter groups and their schedulers."""

import hashlib
from collections.abc import Callable, Mapping
from typing import cast

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.config.settings import Node
from runner.engine.fused import Factory, fastest
from runner.engine.optimizers import DEFAULT, ScheduledOptimizer, Scheduler
from runner.engine.state import OptimizerSettings
from runner.errors import ConfigError, did_you_mean
from runner.experiment.build.model import matching


def build_optimizers(config: Config, model: nn.Module) -> dict[str, ScheduledOptimizer]:
    builder, settings = Builder(config), config.settings
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = _optimizer(builder, "optimizer", settings.optimizer, model, weights)
    scheduler, unit = None, "step"
    if settings.scheduler is not None:
        node = _sized(config, "scheduler", settings.scheduler)
        unit = str(node.pop("unit", unit))
        scheduler = _scheduler(builder, "scheduler", node, optimizer)
    return {DEFAULT: ScheduledOptimizer(optimizer, scheduler, unit, settings.trainer.clip_norm)}


def _optimizer(
    builder: Builder, key: str, node: Node, model: nn.Module, weights: dict[str, nn.Parameter]
) -> Optimizer:
    node = dict(node)
    groups, target = node.pop("groups", None), builder.target(key, node)
    parameters = _groups(builder, key, groups, target, weights) if groups else [*weights.values()]
    factory, settings = fastest(cast(Factory, target), model, builder.keywords(key, node, target))
    optimizer = builder.call(key, factory, parameters, **settings)
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"{key}._target_ must give a torch optimizer, not {optimizer!r}.")
    return optimizer


def _groups(
    builder: Builder,
    owner: str,
    groups: object,
    target: Callable[..., object],
    weights: dict[str, nn.Parameter],
) -> list[dict[str, object]]:
    """Unmatched parameters come first, as theirs is the logged `lr`. The first match wins."""
    if not isinstance(groups, dict | list):
        raise ConfigError(f"{owner}.groups maps names to groups, as in head: {{match: 'head.*'}}.")
    left, known = dict(weights), [*parameters_of(target)[0], "match"]
    built: list[dict[str, object]] = []
    for name, group in groups.items() if isinstance(groups, dict) else enumerate(groups):
        key = f"{owner}.groups.{name}"
        if not isinstance(group, dict):
            raise ConfigError(f"{key} must be a mapping, as in {{match: 'head.*', lr: 0.01}}.")
        for setting in group.keys() - set(known):
            raise ConfigError(f"There is no key '{key}.{setting}'. {did_you_mean(setting, known)}")
        settings = dict(group)
        matched = _matched(settings.pop("match", name), list(weights), f"{key}.match")
        taken = [left.pop(each) for each in weights if each in matched and each in left]
        if not taken:
            raise ConfigError(f"{key} is empty: earlier groups took all that it matches.")
        built.append({"params": taken, **builder.keywords(key, settings, target)})
    return [{"params": list(left.values())}, *built] if left else built


def _matched(match: object, names: list[str], key: str) -> set[str]:
    patterns = match if isinstance(match, list) else [match]
    if not all(isinstance(each, str | int | float) and each != "" for each in patterns):
        raise ConfigError(f"{key} must be a pattern, or a list of them.")
    return matching(map(str, patterns), names, key)


def _inner(node: Node) -> list[Node]:
    """The schedulers inside a SequentialLR, a ChainedScheduler or the like."""
    listed = node.get("schedulers")
    listed = listed if isinstance(listed, list) else []
    return listed if all(isinstance(each, dict) and "_target_" in each for each in listed) else []


def _sized(config: Config, key: str, node: Node) -> Node:
    """With the budget written in where it is needed, so that a new budget is a new schedule."""
    node, target = dict(node), Builder(config).target(key, node)
    wanted, total = parameters_of(target)[0].get("total_steps"), config.settings.facts.total_steps
    if wanted is not None and total is not None:
        is_one_cycle = target is OneCycleLR and "epochs" not in node and node.get("unit") != "epoch"
        if wanted.default is wanted.empty or is_one_cycle:
            node.setdefault("total_steps", total)
    if inner := _inner(node):
        node["schedulers"] = [
            _sized(config, f"{key}.schedulers.{n}", each) for n, each in enumerate(inner)
        ]
    return node


def _scheduler(builder: Builder, key: str, node: Node, optimizer: Optimizer) -> Scheduler:
    node, facts = node | {"_partial_": False}, dict(builder.config.settings.facts)
    if inner := _inner(node):
        node["schedulers"] = [
            _scheduler(builder, f"{key}.schedulers.{n}", each, optimizer)
            for n, each in enumerate(inner)
        ]
    if "optimizer" in list(parameters_of(builder.target(key, node))[0])[1:]:
        built = builder.build(key, node | {"optimizer": optimizer}, **facts)
    else:
        built = builder.build(key, node, optimizer, **facts)
    if not isinstance(built, Scheduler):
        raise ConfigError(
            f"{key}._target_ must give a scheduler, with step, state_dict and load_state_dict, "
            f"not {type(built).__name__}. Subclass torch.optim.lr_scheduler.LRScheduler."
        )
    return built


def settings_of(
    config: Config, built: Mapping[str, ScheduledOptimizer]
) -> dict[str, OptimizerSettings]:
    """What a checkpoint keeps to tell later whether an optimizer or its schedule was changed."""

    def digest(node: Node | None) -> str:
        return hashlib.sha256(repr(node).encode()).hexdigest()

    scheduler = config.settings.scheduler
    return {
        name: {
            "optimizer": digest(config.settings.optimizer),
            "scheduler": digest(scheduler and _sized(config, "scheduler", scheduler)),
            "lrs": [float(group["lr"]) for group in each.optimizer.param_groups],
        }
        for name, each in built.items()
    }
