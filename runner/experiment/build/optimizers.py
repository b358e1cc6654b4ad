"""The optimizer with its parameter groups, and the scheduler."""

import hashlib
import warnings
from typing import Any

from torch import nn
from torch.optim import Optimizer, RMSprop
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.config.rules import UnwantedError, texts
from runner.engine.optimizers import fastest
from runner.engine.step import Updater
from runner.errors import ConfigError, did_you_mean
from runner.experiment.build.model import matching


def build_optimizer(config: Config, model: nn.Module) -> Optimizer:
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


def settings_of(config: Config, optimizer: Optimizer) -> dict[str, Any]:
    """What a checkpoint keeps to tell later whether the optimizer or its schedule was changed."""
    scheduler = _sized(config, "scheduler", config["scheduler"])
    digests = {
        part: hashlib.sha256(repr(node).encode()).hexdigest()
        for part, node in (("optimizer", config["optimizer"]), ("scheduler", scheduler))
    }
    return digests | {"lrs": [float(group["lr"]) for group in optimizer.param_groups]}


def apply_new_settings(updater: Updater, state: dict[str, Any], settings: dict[str, Any]) -> None:
    """Rewrite a checkpoint's state, which would otherwise put the old settings back.

    The moments stay. The schedule is replayed, as if it had been the new one from the start.
    """
    saved, old = state["updater"], state["settings"]
    groups, saved_groups = updater.optimizer.param_groups, saved["optimizer"]["param_groups"]
    if [len(group["params"]) for group in groups] != [len(g["params"]) for g in saved_groups]:
        raise ConfigError("The model's trainable parameters are not those of the checkpoint.")
    if old == settings:
        return
    _refuse_new_moments(updater.optimizer, saved_groups)
    earlier = saved.get("scheduler", {})
    if isinstance(updater.scheduler, ReduceLROnPlateau) and "num_bad_epochs" in earlier:
        progress = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
        saved["scheduler"] = {name: earlier[name] for name in progress}
        for group, saved_group, old_lr in zip(groups, saved_groups, old["lrs"], strict=True):
            group["lr"] *= saved_group["lr"] / old_lr if old_lr else 1  # Keep its reductions.
    else:
        saved.pop("scheduler", None)
        with warnings.catch_warnings(action="ignore"):
            for _ in range(state["counter"].get(updater.scheduler_unit, 0)):
                updater.scheduler.step()
    saved["optimizer"]["param_groups"] = updater.optimizer.state_dict()["param_groups"]


def _refuse_new_moments(optimizer: Optimizer, saved_groups: list[dict[str, Any]]) -> None:
    """torch makes these settings' running averages at the first step, or never."""
    names = ["amsgrad", *(["centered", "momentum"] if isinstance(optimizer, RMSprop) else [])]
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        for name in (name for name in names if group.get(name) and not saved.get(name)):
            raise ConfigError(
                f"optimizer.{name} can't be switched on in the middle of a run, as the checkpoint "
                "has no state for it. Start a new run from these weights with init_from."
            )
