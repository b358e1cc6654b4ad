"""The optimizer with its parameter groups, and the scheduler."""

import hashlib
import warnings
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from runner.config import Config
from runner.config.rules import UnwantedError, texts
from runner.engine.optimizers import fastest
from runner.engine.updater import Updater
from runner.errors import ConfigError, did_you_mean
from runner.experiment.arguments import parameters_of
from runner.experiment.model import matching
from runner.experiment.objects import Builder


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
    node = dict(config["scheduler"])
    unit = node.pop("unit", "step")
    return Builder(config).build("scheduler", node, optimizer, **config["facts"]), unit


def settings_of(config: Config, optimizer: Optimizer) -> dict[str, Any]:
    """What a checkpoint keeps to tell later whether the optimizer or its schedule was changed."""
    digests = {
        part: hashlib.sha256(repr(config[part]).encode()).hexdigest()
        for part in ("optimizer", "scheduler")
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
    if (
        isinstance(updater.scheduler, ReduceLROnPlateau)
        and old["scheduler"] == settings["scheduler"]
    ):
        for group, saved_group, old_lr in zip(groups, saved_groups, old["lrs"], strict=True):
            group["lr"] *= saved_group["lr"] / old_lr if old_lr else 1  # Keep its reductions.
    else:
        saved.pop("scheduler", None)
        with warnings.catch_warnings(action="ignore"):
            for _ in range(state["counter"].get(updater.scheduler_unit, 0)):
                updater.scheduler.step()
    saved["optimizer"]["param_groups"] = updater.optimizer.state_dict()["param_groups"]
