"""The task and the model. Train, resume, eval, predict and export all build them here."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import nn

from runner.common import plugins
from runner.common.counter import Counter
from runner.common.processes.settings import reuse_freed_memory
from runner.common.tensors import rng
from runner.common.tensors.devices import choose_device, choose_threads, set_tf32
from runner.common.tensors.torch_compat import versioned
from runner.config import Config
from runner.config.instantiate import Builder
from runner.distributed.ranks import Ranks
from runner.engine.evaluation import evaluating
from runner.engine.modes import check_switched, start_training
from runner.engine.passes import in_halves
from runner.engine.trial import try_batch
from runner.errors import ConfigError, did_you_mean
from runner.experiment.assembly.channels_last import ChannelsLast
from runner.experiment.assembly.classes import task_with_weights
from runner.experiment.assembly.data import RunData
from runner.experiment.assembly.frozen_base import ByReference
from runner.experiment.assembly.transforms import (
    CANNOT_PACK,
    EarlierRun,
    ModelContext,
    ModelTransform,
)
from runner.experiment.diagnosis import explaining
from runner.store.records import RunRecord, Runtime
from runner.store.weights import read_weights
from runner.tasks import Task
from runner.tasks.base import held_by
from runner.tasks.inspection import task_parameters


@dataclass(frozen=True)
class Components:
    """A task and its model, ready to be given weights."""

    task: Task
    model: nn.Module
    frozen: list[nn.Module]
    """The frozen normalisation layers, which must stay in evaluation mode."""
    device: torch.device
    runtime: Runtime
    """What run.json stores of the automatic choices, with each transform's state."""
    transform_notes: list[str]
    """What the transforms have done, in a few words each."""
    trainable: list[str]
    """The parameters that would train without `freeze`."""


def build_components(
    config: Config,
    device: torch.device,
    counter: Counter,
    ranks: Ranks,
    source: RunData | Path,
    earlier: EarlierRun | None,
) -> Components:
    """Build the task and model. Lazy modules are sized from `source`: data, or a weights file."""
    task = _build_task(config, counter)
    data = source if isinstance(source, RunData) else None
    offered: dict[str, object] = getattr(task, "model_arguments", lambda *_: {})(config, data)
    model = ranks.build(partial(_build_model, config, device, config.facts | offered))
    weights = None if isinstance(source, RunData) else source
    context = ModelContext(config, task, model, data, device, ranks, weights)
    transforms = _transforms(config)
    for transform in transforms:
        with rng.fork_rng(rng.derive_seed(config.settings.seed, "setup")):
            transform.set_up(context)
    _size_lazy_modules(context, source)

    switched = start_training(model)  # Before freezing, as frozen layers keep their dropout on.
    trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
    frozen = _freeze(model, task, config.settings.freeze)
    check_switched(switched, frozen)

    threads = _choose_threads(context, earlier)
    torch.set_num_threads(threads)
    if not ranks.sharded:
        reuse_freed_memory()
    runtime = Runtime(device=str(device), threads=threads, processes=ranks.size)
    states, notes = _apply(transforms, context, earlier)
    return Components(
        task, model, frozen, device, cast(Runtime, {**runtime, **states}), notes, trainable
    )


def set_up_device(config: Config, ranks: Ranks) -> torch.device:
    """Apply the settings that hold for the whole process, and that reading data may depend on."""
    device = choose_device(config.settings.trainer.device, ranks.local_rank)
    if (threads := config.settings.trainer.threads) != "auto":
        torch.set_num_threads(threads)
    if device.type not in ("cpu", "mps"):
        set_tf32(config.settings.trainer.tf32)
    return device


def matching(patterns: Iterable[str], names: list[str], key: str) -> set[str]:
    """The names that match a pattern, or lie in a module that does. `key` is for the error."""
    found: set[str] = set()
    for pattern in patterns:
        hits = {name for name in names if _matches(name, pattern)}
        if not hits:
            parts = [name.split(".") for name in names]
            known = dict.fromkeys(".".join(p[:depth]) for depth in (1, 2, 99) for p in parts)
            raise ConfigError(
                f"{key} has '{pattern}', which matches no parameter. {did_you_mean(pattern, known)}"
            )
        found |= hits
    return found


def matching_task_parameters(
    patterns: Iterable[str], task: Task, model: nn.Module
) -> dict[str, nn.Parameter]:
    """The task's parameters that match a pattern which begins with `task`."""
    own = [each for each in patterns if each.partition(".")[0] == "task"]
    weights = task_parameters(task, model).items() if own else ()
    return {name: weight for name, weight in weights if any(_matches(name, each) for each in own)}


def _build_task(config: Config, counter: Counter) -> Task:
    with rng.fork_rng(rng.derive_seed(config.settings.seed, "task")):
        task = Builder(config).build("task", task_with_weights(config))
    if not isinstance(task, Task):
        raise ConfigError(f"task._target_ must give a runner.Task, not {type(task).__name__}.")
    task.counter = counter.watched()  # A sweep asks whether the task has read the budget.
    if fill_defaults := getattr(task, "fill_defaults", None):
        fill_defaults(config)
    if transform := config.settings.facts.target_transform:
        if not hasattr(task, "log_scale"):
            raise ConfigError("data.target_transform needs task=regression, or a subclass of it.")
        task.log_scale = transform
    return task


def _build_model(config: Config, device: torch.device, offered: Mapping[str, object]) -> nn.Module:
    """Build the model, with the initial weights that a plain `torch.manual_seed(seed)` gives."""
    with ExitStack() as contexts:
        for transform in _transforms(config):
            contexts.enter_context(transform.while_building())
        with rng.fork_rng(config.settings.seed, device):
            model = Builder(config).build("model", config.settings.model, **offered)
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise ConfigError(f"model._target_ must give a torch.nn.Module, not {kind}.")
    return model.to(device)


def _size_lazy_modules(context: ModelContext, source: RunData | Path) -> None:
    task, model, device = context.task, context.model, context.device
    if not any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        return
    if isinstance(source, Path):
        model.load_state_dict(versioned(read_weights(source), model.state_dict()), strict=False)
        return
    task.prepare(model, device)
    seed = rng.derive_seed(context.config.settings.seed, "lazy")
    with rng.fork_rng(seed, device), evaluating(model), explaining(source):
        next(in_halves(lambda part: try_batch(task, model, part), source.sample))


def _choose_threads(context: ModelContext, earlier: EarlierRun | None) -> int:
    settings, ranks = context.config.settings, context.ranks
    if (threads := settings.trainer.threads) != "auto":
        return threads
    record = earlier.record if earlier else {}
    if record.get("processes", 1) == ranks.size and isinstance(kept := record.get("threads"), int):
        return kept
    rows = -(-settings.loader.batch_size // ranks.size)
    threads = choose_threads(context.model, rows, settings.facts.features or 1, ranks.local_size)
    return -int(ranks.all_reduce_max(-threads)[0])  # The lowest, as the run records one number.


def _transforms(config: Config) -> list[ModelTransform[object]]:
    """The active transforms. More may activate once the model has imported its libraries."""
    kinds = [ChannelsLast, *plugins.active("model_transforms"), ByReference]
    if config.settings.trainer.recompute:
        from runner.experiment.assembly.recompute import Recompute

        kinds.append(Recompute)
    return [cast(type[ModelTransform[object]], kind)() for kind in kinds]


def _apply(
    transforms: list[ModelTransform[object]], context: ModelContext, earlier: EarlierRun | None
) -> tuple[dict[str, object], list[str]]:
    """Returns the transforms' states by their keys, and their notes for the header."""
    states, notes = dict[str, object](), list[str]()
    for transform in transforms:
        with rng.fork_rng(rng.derive_seed(context.config.settings.seed, "transform")):
            state = transform.apply(context, earlier.state_of(transform) if earlier else None)
        if state is None:
            continue
        if transform.key is None or transform.key in {*states, *RunRecord.__annotations__}:
            raise ConfigError(
                f"{type(transform).__name__}.apply returns state, so its class needs a `key` that "
                f"run.json doesn't have yet, not {transform.key!r}."
            )
        states[transform.key] = state
        if note := transform.describe(state):
            notes.append(note)
    if context.config.settings.loader.pack is True and context.data and "packing" not in states:
        raise ConfigError(CANNOT_PACK)  # No transform has packed the batches.
    return states, notes


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _freeze(model: nn.Module, task: Task, patterns: list[str]) -> list[nn.Module]:
    """Apply the config's `freeze`. Returns the frozen normalisation layers."""
    weights = matching_task_parameters(patterns, task, model)
    weights |= model.named_parameters(remove_duplicate=False)
    frozen = matching(patterns, [*weights, *dict(model.named_buffers())], "freeze")
    for name in frozen & weights.keys():
        weights[name].requires_grad_(False)
    for name, part in held_by(task).items():
        if isinstance(part, nn.Module) and f"task.{name}" in patterns:
            part.eval()  # A frozen teacher keeps its statistics, and has no dropout.
    if not any(weight.requires_grad for weight in model.parameters()):
        advice = "Take some patterns out of `freeze`." if patterns else "Give it parameters."
        raise ConfigError(f"The model has nothing to train. {advice}")
    return [
        module
        for name, module in model.named_modules()
        if hasattr(module, "track_running_stats")
        and (f"{name}.running_mean" in frozen or {f"{name}.weight", f"{name}.bias"} <= frozen)
    ]
