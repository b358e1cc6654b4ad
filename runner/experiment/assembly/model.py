"""The task and the model. Train, resume, eval, predict and export all build them here."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
from torch import nn

from runner.common.counter import Counter
from runner.common.processes.settings import reuse_freed_memory
from runner.common.tensors import rng
from runner.common.tensors.devices import choose_device, choose_threads
from runner.common.tensors.torch_compat import versioned
from runner.config import Config
from runner.config.instantiate import Builder
from runner.distributed.ranks import Ranks
from runner.engine.evaluation import evaluating
from runner.engine.modes import check_switched, start_training
from runner.engine.trial import try_batch
from runner.errors import ConfigError, did_you_mean
from runner.experiment.assembly import channels_last, classes
from runner.experiment.assembly.data import RunData
from runner.experiment.assembly.recompute import recompute
from runner.integrations.hf import packing_choice
from runner.integrations.hf.lora import leave_out_own_bases
from runner.integrations.lightning.connect import connect
from runner.store.records import RunRecord, Runtime
from runner.store.weights import read_weights
from runner.tasks import Task
from runner.tasks.base import held_by
from runner.tasks.inspection import task_parameters


@dataclass(frozen=True)
class Components:
    task: Task
    model: nn.Module
    frozen: list[nn.Module]
    """The frozen normalisation layers, which must stay in evaluation mode."""
    device: torch.device
    runtime: Runtime


def set_up_device(config: Config, ranks: Ranks) -> torch.device:
    """Apply the settings that hold for the whole process, and that reading data may depend on."""
    device = choose_device(config.settings.trainer.device, ranks.local_rank)
    if (threads := config.settings.trainer.threads) != "auto":
        torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high" if config.settings.trainer.tf32 else "highest")
        torch.backends.cudnn.allow_tf32 = config.settings.trainer.tf32
    return device


def build_components(
    config: Config,
    device: torch.device,
    counter: Counter,
    ranks: Ranks,
    source: RunData | Path,
    earlier: Runtime | None,
) -> Components:
    """Lazy modules take their sizes from `source`: the training data, or a weights file.

    The `auto` settings affect the last bits, so those of an `earlier` runtime are repeated.
    """
    builder, seed = Builder(config), config.settings.seed
    with rng.fork_rng(rng.derive_seed(seed, "task")):
        task = builder.build("task", classes.task_with_weights(config))
    if not isinstance(task, Task):
        raise ConfigError(f"task._target_ must give a runner.Task, not {type(task).__name__}.")
    task.counter = counter
    if transform := config.settings.facts.target_transform:
        if not hasattr(task, "log_scale"):
            raise ConfigError("data.target_transform needs task=regression, or a subclass of it.")
        task.log_scale = transform
    model = ranks.build(partial(_build_model, config, device))
    with rng.fork_rng(rng.derive_seed(seed, "setup")):
        connect(task, model, config, source if isinstance(source, RunData) else None, device, ranks)
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        if isinstance(source, Path):
            model.load_state_dict(versioned(read_weights(source), model.state_dict()), strict=False)
        else:
            task.prepare(model, device)
            with rng.fork_rng(rng.derive_seed(seed, "lazy"), device), evaluating(model):
                try_batch(task, model, source.sample)
    switched = start_training(model)  # Before `freeze`, whose layers keep their dropout on.
    frozen = _freeze(model, task, config.settings.freeze)
    check_switched(switched, frozen)
    threads = _resolve_threads(config, model, ranks, earlier or {})
    torch.set_num_threads(threads)
    if not ranks.sharded:
        reuse_freed_memory()
    wanted = config.settings.trainer.channels_last
    if wanted == "auto":
        wanted = (earlier or {}).get("channels_last", "auto")
    if wanted == "auto" and isinstance(source, RunData) and not ranks.sharded:
        converted = channels_last.convert_if_harmless(model, task, source.sample, config, device)
    else:
        converted = bool(wanted) and not ranks.sharded and channels_last.convert(model)
    runtime = Runtime(
        device=str(device), threads=threads, processes=ranks.size, channels_last=converted
    )
    if packing_choice.is_wanted(config, task):
        if isinstance(source, RunData) and "packing" not in (earlier or {}):
            ways = packing_choice.choose(model, task, source, config, device, ranks)
        else:
            ways = packing_choice.repeat(model, (earlier or {}).get("packing", {}), ranks.sharded)
        runtime["packing"] = ways
    if isinstance(source, RunData):
        recompute(model, config.settings.trainer.recompute, device)
    return Components(task, model, frozen, device, runtime)


def components_for_weights(
    config: Config, counter: Counter, weights: Path, record: RunRecord
) -> Components:
    """A stored run's task and model, for eval, predict and export. The caller loads `weights`."""
    # Also after training in several processes, one process's threads give the nearest values.
    earlier = Runtime(processes=1, threads=record.get("threads", 1))
    earlier["channels_last"] = record.get("channels_last", False)
    earlier["packing"] = record.get("packing", {})
    device = set_up_device(config, Ranks())
    return build_components(config, device, counter, Ranks(), weights, earlier)


def _build_model(config: Config, device: torch.device) -> nn.Module:
    """The weights are those after a plain `torch.manual_seed(seed)`."""
    settings = config.settings
    with rng.fork_rng(settings.seed, device):
        model = Builder(config).build("model", settings.model, **config.facts)
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise ConfigError(f"model._target_ must give a torch.nn.Module, not {kind}.")
    leave_out_own_bases(model)
    return model.to(device)


def _resolve_threads(config: Config, model: nn.Module, ranks: Ranks, earlier: Runtime) -> int:
    if (threads := config.settings.trainer.threads) != "auto":
        return threads
    if earlier.get("processes") == ranks.size and "threads" in earlier:
        return earlier["threads"]
    rows = -(-config.settings.loader.batch_size // ranks.size)
    threads = choose_threads(model, rows, config.settings.facts.features or 1, ranks.local_size)
    return -int(ranks.all_reduce_max(-threads)[0])  # The lowest, as the run records one number.


def matching(patterns: Iterable[str], names: list[str], key: str) -> set[str]:
    """The names that fit a pattern, or lie in a module that does."""
    found: set[str] = set()
    for pattern in patterns:
        hits = {name for name in names if _fits(name, pattern)}
        if not hits:
            parts = [name.split(".") for name in names]
            known = dict.fromkeys(".".join(p[:depth]) for depth in (1, 2, 99) for p in parts)
            raise ConfigError(
                f"{key} has '{pattern}', which matches no parameter. {did_you_mean(pattern, known)}"
            )
        found |= hits
    return found


def named_of_task(patterns: Iterable[str], task: Task, model: nn.Module) -> dict[str, nn.Parameter]:
    """The task's parameters that fit a pattern which begins with `task`."""
    own = [each for each in patterns if each.partition(".")[0] == "task"]
    weights = task_parameters(task, model).items() if own else ()
    return {name: weight for name, weight in weights if any(_fits(name, each) for each in own)}


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _freeze(model: nn.Module, task: Task, patterns: list[str]) -> list[nn.Module]:
    """Returns the frozen normalisation layers."""
    weights = named_of_task(patterns, task, model)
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
