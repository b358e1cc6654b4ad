"""The optimizers, with their parameter groups and their schedulers."""

import hashlib
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from runner.common.words import first_few
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder, locate
from runner.config.settings import Node
from runner.engine.fused import Factory, fastest
from runner.engine.lr_schedule import Scheduler
from runner.engine.optimizers import DEFAULT, ScheduledOptimizer
from runner.engine.state import OptimizerSettings
from runner.errors import ConfigError, RunnerWarning, StoreError, did_you_mean, warn
from runner.experiment.build.model import matching
from runner.store.snapshot import Snapshot


class OptimizerSection(NamedTuple):
    """What the config says of one optimizer."""

    key: str
    optimizer: Node
    scheduler_key: str
    scheduler: Node | None
    match: object = "*"
    clip_norm: float | None = None


def optimizer_sections(config: Config) -> dict[str, OptimizerSection]:
    """A named optimizer without a scheduler of its own gets one like the config's `scheduler`."""
    settings = config.settings
    if settings.optimizer is not None:
        return {
            DEFAULT: OptimizerSection(
                "optimizer", settings.optimizer, "scheduler", settings.scheduler
            )
        }
    sections = {}
    for name, given in settings.optimizers.items():
        key, node = f"optimizers.{name}", dict(given)
        scheduler_key = f"{key}.scheduler" if "scheduler" in node else "scheduler"
        scheduler = cast(Node | None, node.pop("scheduler", settings.scheduler))
        match, clip_norm = node.pop("match", name), cast(float | None, node.pop("clip_norm", None))
        sections[name] = OptimizerSection(key, node, scheduler_key, scheduler, match, clip_norm)
    return sections


def build_optimizers(config: Config, model: nn.Module) -> dict[str, ScheduledOptimizer]:
    builder, sections, built = Builder(config), optimizer_sections(config), {}
    for name, weights in _share_out(model, sections).items():
        section = sections[name]
        optimizer = _optimizer(builder, section.key, section.optimizer, model, weights)
        scheduler, unit = None, "step"
        if section.scheduler is not None:
            node = _sized(config, section.scheduler_key, section.scheduler)
            unit = str(node.pop("unit", unit))
            scheduler = _scheduler(builder, section.scheduler_key, node, optimizer)
        built[name] = ScheduledOptimizer(optimizer, scheduler, unit, section.clip_norm)
        if (saving := config.settings.hooks.checkpoint) and saving.unit != "never":
            _require_storable(section.key, built[name])
    return built


def _share_out(
    model: nn.Module, sections: Mapping[str, OptimizerSection]
) -> dict[str, dict[str, nn.Parameter]]:
    """Each optimizer's trainable parameters, by their names."""
    every = dict(model.named_parameters(remove_duplicate=False))
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    owners: dict[nn.Parameter, str] = {}
    shares = {}
    for name, section in sections.items():
        matched = {
            every[each] for each in _matched(section.match, [*every], f"{section.key}.match")
        }
        shares[name] = {key: weight for key, weight in trainable.items() if weight in matched}
        if not shares[name]:
            raise ConfigError(f"{section.key} has nothing to train: all that it matches is frozen.")
        for key, weight in shares[name].items():
            if owners.setdefault(weight, section.key) != section.key:
                raise ConfigError(
                    f"Both {owners[weight]} and {section.key} match '{key}', but a parameter can "
                    "have only one optimizer. Narrow one's `match`."
                )
    if sections and (idle := [key for key, weight in trainable.items() if weight not in owners]):
        named = first_few((f"'{key}'" for key in idle), 1)
        warn(f"No optimizer matches {named}. If that is meant, add it to `freeze`.")
    return shares


def _require_storable(key: str, optimizer: ScheduledOptimizer) -> None:
    try:
        Snapshot.of(optimizer.state_dict())
    except StoreError as error:
        raise ConfigError(f"{key} could not be resumed. {error}") from None


def _optimizer(
    builder: Builder, key: str, node: Node, model: nn.Module, weights: dict[str, nn.Parameter]
) -> Optimizer:
    node = dict(node)
    groups, target = node.pop("groups", None), builder.target(key, node)
    parameters = _groups(builder, key, groups, target, weights) if groups else [*weights.values()]
    factory, settings = fastest(cast(Factory, target), model, builder.keywords(key, node, target))
    for name, value in settings.items():  # As for SAM's base_optimizer, which has no annotation.
        if isinstance(value, str) and value.startswith("torch.optim."):
            settings[name] = locate(value, f"{key}.{name}")
    if (wanted := parameters_of(target)[0].get("model")) and wanted.default is wanted.empty:
        settings.setdefault("model", model)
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

    return {
        name: {
            "optimizer": digest(each.optimizer),
            "scheduler": digest(
                each.scheduler and _sized(config, each.scheduler_key, each.scheduler)
            ),
            "lrs": [float(group.get("lr") or 0) for group in built[name].optimizer.param_groups],
        }
        for name, each in optimizer_sections(config).items()
    }


def warn_of_inherited_rate(config: Config) -> None:
    """A new `optimizer._target_` keeps the built-in optimizer's `lr`, which may not suit it."""
    node = config.settings.optimizer or {}
    typed = {word.lstrip("+").partition("=")[0] for word in config.overrides}
    given = typed | config.origins.keys()
    if "optimizer._target_" not in given or "optimizer.lr" in given or "lr" not in node:
        return
    own = parameters_of(Builder(config).target("optimizer", node))[0].get("lr")
    if own and own.default is not own.empty and own.default != node["lr"]:
        default = "null" if own.default is None else own.default
        message = (
            f"optimizer.lr is {node['lr']}, from the built-in optimizer, but the default of "
            f"{node['_target_']} is {default}. Set optimizer.lr to the one that you want."
        )
        warnings.warn(message, RunnerWarning, stacklevel=1)
