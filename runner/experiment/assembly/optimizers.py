"""The optimizers, with their parameter groups and their schedulers."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from runner.common import findings
from runner.common.words import first_few
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.imports import locate
from runner.config.instantiate import Builder
from runner.config.settings import Node
from runner.config.value_types import as_list
from runner.engine.state import OptimizerSettings
from runner.errors import ConfigError, StoreError, did_you_mean
from runner.experiment.assembly.model import matching, matching_task_parameters
from runner.optim.fused import Factory, fastest
from runner.optim.scheduled import DEFAULT, Places, ScheduledOptimizer
from runner.optim.schedulers import Scheduler
from runner.store.migrations import released_name, with_targets
from runner.store.snapshot import Snapshot
from runner.tasks import Task

_Weights = dict[str, nn.Parameter]
_Groups = list[tuple[list[nn.Parameter], dict[str, object]]]


class OptimizerSection(NamedTuple):
    """One optimizer's part of the config. `key` and `scheduler_key` are for messages."""

    key: str
    optimizer: Node
    scheduler_key: str
    scheduler: Node | None
    match: object = "*"
    clip_norm: float | None = None


def optimizer_sections(config: Config) -> dict[str, OptimizerSection]:
    """Each optimizer's section by name. One without a scheduler gets the config's `scheduler`."""
    settings = config.settings
    if settings.optimizer is not None:
        only = OptimizerSection("optimizer", settings.optimizer, "scheduler", settings.scheduler)
        return {DEFAULT: only}
    sections = {}
    for name, given in settings.optimizers.items():
        key, node = f"optimizers.{name}", dict(given)
        scheduler_key = f"{key}.scheduler" if "scheduler" in node else "scheduler"
        scheduler = cast(Node | None, node.pop("scheduler", settings.scheduler))
        match, clip_norm = node.pop("match", name), cast(float | None, node.pop("clip_norm", None))
        sections[name] = OptimizerSection(key, node, scheduler_key, scheduler, match, clip_norm)
    return sections


def build_optimizers(
    config: Config, model: nn.Module, task: Task, epochs: float | None
) -> dict[str, ScheduledOptimizer]:
    """The optimizers by name. `epochs` is the budget, as `LRSchedule.choose_unit` takes it."""
    builder, sections, built = Builder(config), optimizer_sections(config), {}
    patterns = [pattern for section in sections.values() for pattern in _patterns(section)]
    named = matching_task_parameters(patterns, task, model)
    named = dict(model.named_parameters(remove_duplicate=False)) | named
    for name, weights in _parameters_by_optimizer(named, sections).items():
        section = sections[name]
        optimizer, places = _build_optimizer(builder, section, model, weights)
        scheduler, unit = None, None
        if section.scheduler is not None:
            node = _with_budget(config, section.scheduler_key, section.scheduler)
            unit = cast(str | None, node.pop("unit", None))
            scheduler = _build_scheduler(builder, section.scheduler_key, node, optimizer)
        rates = {group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups}
        if len(rates) == 1 and section.optimizer.get("layer_decay") not in (None, 1):
            cause = "the model has one layer, or the optimizer or scheduler sets all the rates"
            findings.fail("unused_setting", f"{section.key}.layer_decay has no effect: {cause}.")
        built[name] = ScheduledOptimizer(optimizer, scheduler, unit, section.clip_norm)
        built[name].share, built[name].places = set(weights.values()), places
        if schedule := built[name].schedule:
            steps = config.settings.facts.total_steps
            schedule.choose_unit(epochs, steps, f"{section.scheduler_key}.unit")
        if (saving := config.settings.hooks.checkpoint) and saving.unit != "never":
            try:
                Snapshot.of(built[name].state_dict())
            except StoreError as error:
                raise ConfigError(f"{section.key} could not be resumed. {error}") from None
    return built


def settings_of(
    config: Config, built: Mapping[str, ScheduledOptimizer]
) -> dict[str, OptimizerSettings]:
    """What a checkpoint keeps to tell later whether an optimizer or its schedule was changed."""

    def digest(node: Node | None) -> str:
        return hashlib.sha256(repr(with_targets(node, released_name)).encode()).hexdigest()

    def scheduler(section: OptimizerSection, optimizer: ScheduledOptimizer) -> Node | None:
        """The node with the unit that is in effect, whether or not the user has spelt it out."""
        if not (section.scheduler and optimizer.schedule):
            return None
        node = _with_budget(config, section.scheduler_key, section.scheduler) | {"unit": "epoch"}
        if optimizer.schedule.unit == "step":
            del node["unit"]
        return node

    return {
        name: {
            "optimizer": digest(each.optimizer),
            "scheduler": digest(scheduler(each, built[name])),
            "lrs": [float(group.get("lr") or 0) for group in built[name].optimizer.param_groups],
        }
        for name, each in optimizer_sections(config).items()
    }


def _patterns(section: OptimizerSection) -> list[str]:
    """The optimizer's `match` patterns, and those of its groups."""
    groups = section.optimizer.get("groups")
    named = groups if isinstance(groups, dict) else dict(enumerate(as_list(groups or [])))
    matches = [each.get("match", key) for key, each in named.items() if isinstance(each, dict)]
    return [str(pattern) for match in (section.match, *matches) for pattern in as_list(match)]


def _parameters_by_optimizer(
    named: _Weights, sections: Mapping[str, OptimizerSection]
) -> dict[str, _Weights]:
    """Each optimizer's parameters by name. Frozen ones are included, as a hook may thaw them."""
    names = {weight: name for name, weight in reversed(named.items())}
    distinct = {name: weight for name, weight in named.items() if names[weight] == name}
    owners: dict[nn.Parameter, str] = {}
    shares = {}
    for name, section in sections.items():
        matched = {named[each] for each in _matched(section.match, [*named], section.key)}
        shares[name] = {key: weight for key, weight in distinct.items() if weight in matched}
        if not any(weight.requires_grad for weight in matched):
            raise ConfigError(f"{section.key} has nothing to train: all that it matches is frozen.")
        for key, weight in shares[name].items():
            if weight.requires_grad and owners.setdefault(weight, section.key) != section.key:
                raise ConfigError(
                    f"Both {owners[weight]} and {section.key} match '{key}', but a parameter can "
                    "have only one optimizer. Narrow one's `match`."
                )
    idle = [f"'{key}'" for key, w in distinct.items() if w.requires_grad and w not in owners]
    if sections and idle:
        findings.fail(
            "untrained_parameter",
            f"No optimizer matches {first_few(idle, 1)}. Add it to one's `match`, or to `freeze`.",
        )
    return shares


def _build_optimizer(
    builder: Builder, section: OptimizerSection, model: nn.Module, weights: _Weights
) -> tuple[Optimizer, Places]:
    """The optimizer, and the group that each frozen parameter would join once it is thawed."""
    key, node = section.key, dict(section.optimizer)
    groups, target = node.pop("groups", None), cast(Factory, builder.target(key, node))
    decay = cast(float | None, node.pop("layer_decay", None))
    factory, settings = fastest(target, model, builder.keywords(key, node, target))
    # Weights that `unfreeze_at` will thaw are held from the start, and skipped without a gradient.
    thaws = builder.config.settings.unfreeze_at is not None
    held = {w for w in weights.values() if w.requires_grad or (thaws and w.is_floating_point())}
    parameters: Sequence[object] = [each for each in weights.values() if each in held]
    places: Places = {}
    if groups or decay:
        built, places = _groups(builder, key, groups or {}, target, weights, thaws)
        if decay:
            built = _by_layer(built, weights, model, decay, settings.get("lr"), key)
        places |= {weight: number for number, (taken, _) in enumerate(built) for weight in taken}
        parameters = [{"params": [w for w in taken if w in held], **own} for taken, own in built]
    for name, value in settings.items():  # A class named in text, like SAM's base_optimizer.
        if isinstance(value, str) and value.startswith("torch.optim."):
            settings[name] = locate(value, f"{key}.{name}")
    if (wanted := parameters_of(target)[0].get("model")) and wanted.default is wanted.empty:
        settings.setdefault("model", model)
    optimizer = builder.call(key, factory, parameters, **settings)
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"{key}._target_ must give a torch optimizer, not {optimizer!r}.")
    if len(optimizer.param_groups) != len(parameters):  # The optimizer has regrouped, like Muon.
        places = {None: None} if places else {}
    return optimizer, places


def _groups(
    builder: Builder, owner: str, groups: object, target: Factory, weights: _Weights, thaws: bool
) -> tuple[_Groups, Places]:
    """The parameter groups. Unmatched parameters come first, since that group's `lr` is logged."""
    if not isinstance(groups, dict | list):
        raise ConfigError(f"{owner}.groups maps names to groups, as in head: {{match: 'head.*'}}.")
    left, known = dict(weights), [*parameters_of(target)[0], "match"]
    built: _Groups = []
    for name, group in groups.items() if isinstance(groups, dict) else enumerate(groups):
        key = f"{owner}.groups.{name}"
        if not isinstance(group, dict):
            raise ConfigError(f"{key} must be a mapping, as in {{match: 'head.*', lr: 0.01}}.")
        if unknown := [setting for setting in group if setting not in known]:
            setting = unknown[0]
            raise ConfigError(f"There is no key '{key}.{setting}'. {did_you_mean(setting, known)}")
        settings = dict(group)
        matched = _matched(settings.pop("match", name), list(weights), key)
        taken = [left.pop(each) for each in weights if each in matched and each in left]
        if not taken:
            raise ConfigError(f"{key} is empty: earlier groups took all that it matches.")
        built.append((taken, builder.keywords(key, settings, target)))
    places: Places = {None: None}
    if any(weight.requires_grad or thaws for weight in left.values()):
        built.insert(0, (list(left.values()), {}))
        places[None] = 0
    return built, places


def _by_layer(
    groups: _Groups, weights: _Weights, model: nn.Module, decay: float, lr: object, key: str
) -> _Groups:
    """Each group as one for each of the model's `layer_ids`, from the head down."""
    ids, cut = cast(Mapping[str, int], model.layer_ids), _Groups()
    top = max(ids.values())
    depths = {weight: top - ids.get(name, top) for name, weight in weights.items()}
    for taken, own in groups:
        if not isinstance(rate := own.get("lr", lr), int | float) or decay > 1:
            raise ConfigError(f"{key}.layer_decay must be at most 1, and needs {key}.lr.")
        for depth in sorted({depths[weight] for weight in taken}):
            layer = [weight for weight in taken if depths[weight] == depth]
            cut.append((layer, own | {"lr": rate * decay**depth}))
    findings.decide(f"Over {top + 1} layers, the rate falls to {decay**top:.3g} times the head's.")
    return cut


def _matched(match: object, names: list[str], owner: str) -> set[str]:
    if not all(isinstance(each, str | int | float) and each != "" for each in as_list(match)):
        raise ConfigError(f"{owner}.match must be a pattern, or a list of them.")
    return matching(map(str, as_list(match)), names, f"{owner}.match")


def _inner_schedulers(key: str, node: Node) -> list[tuple[str, Node]]:
    """The key and node of each scheduler inside a SequentialLR, a ChainedScheduler or the like."""
    listed = node.get("schedulers")
    listed = listed if isinstance(listed, list) else []
    are_nodes = all(isinstance(each, dict) and "_target_" in each for each in listed)
    return [(f"{key}.schedulers.{n}", each) for n, each in enumerate(listed)] if are_nodes else []


def _with_budget(config: Config, key: str, node: Node) -> Node:
    """A scheduler's node with `total_steps` filled in, so that a new budget is a new schedule."""
    node, target = dict(node), Builder(config).target(key, node)
    wanted, total = parameters_of(target)[0].get("total_steps"), config.settings.facts.total_steps
    if wanted is not None and total is not None:
        is_one_cycle = target is OneCycleLR and "epochs" not in node and node.get("unit") != "epoch"
        if wanted.default is wanted.empty or is_one_cycle:
            node.setdefault("total_steps", total)
    if inner := _inner_schedulers(key, node):
        node["schedulers"] = [_with_budget(config, *each) for each in inner]
    return node


def _build_scheduler(builder: Builder, key: str, node: Node, optimizer: Optimizer) -> Scheduler:
    node, facts = node | {"_partial_": False}, builder.config.facts
    if inner := _inner_schedulers(key, node):
        node["schedulers"] = [_build_scheduler(builder, *each, optimizer) for each in inner]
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
