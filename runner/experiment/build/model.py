"""The task and the model. Train, resume, eval, predict and export all build them here."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import nn

from runner.common import rng
from runner.common.devices import choose_device, choose_threads
from runner.common.processes import reuse_freed_memory
from runner.common.types import Batch
from runner.config import Config
from runner.config.instantiate import Builder
from runner.distributed.ranks import Ranks
from runner.engine.counter import Counter
from runner.engine.evaluation import evaluating
from runner.engine.trial import try_batch
from runner.errors import ConfigError, did_you_mean
from runner.experiment.build.data import RunData
from runner.experiment.build.lightning import connect
from runner.graph import untouched
from runner.store.records import Runtime
from runner.store.weights import read_weights
from runner.tasks import Task, batches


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
        task = builder.build("task", config.settings.task)
    if not isinstance(task, Task):
        raise ConfigError(f"task._target_ must give a runner.Task, not {type(task).__name__}.")
    task.counter = counter
    with rng.fork_rng(seed):  # The weights are those after a plain `torch.manual_seed(seed)`.
        model = builder.build("model", config.settings.model, **dict(config.settings.facts))
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise ConfigError(f"model._target_ must give a torch.nn.Module, not {kind}.")
    model = model.to(device)
    with rng.fork_rng(rng.derive_seed(seed, "setup")):
        connect(task, model, config, source if isinstance(source, RunData) else None, device, ranks)
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        if isinstance(source, Path):
            model.load_state_dict(read_weights(source), strict=False)
        else:
            task.prepare(model, device)
            with rng.fork_rng(rng.derive_seed(seed, "lazy")), evaluating(model):
                try_batch(task, model, source.sample)
    frozen = _freeze(model, config.settings.freeze)
    threads = _resolve_threads(config, model, ranks, earlier or {})
    torch.set_num_threads(threads)
    reuse_freed_memory()
    wanted = config.settings.trainer.channels_last
    if wanted == "auto":
        wanted = (earlier or {}).get("channels_last", "auto")
    # Other optimizers may flatten a weight or its gradient with `view`, as LBFGS does.
    nodes = (config.settings.optimizer, *config.settings.optimizers.values())
    targets = {str(node["_target_"]) for node in nodes if node} or {""}
    if wanted == "auto" and any(not t.startswith("torch.optim.") or "LBFGS" in t for t in targets):
        wanted = False
    channels_last = bool(wanted) and not ranks.sharded
    if channels_last:
        probe = source.sample if wanted == "auto" and isinstance(source, RunData) else None
        channels_last = _use_channels_last(model, probe)
    runtime = Runtime(
        device=str(device), threads=threads, processes=ranks.size, channels_last=channels_last
    )
    return Components(task, model, frozen, device, runtime)


def _resolve_threads(config: Config, model: nn.Module, ranks: Ranks, earlier: Runtime) -> int:
    if (threads := config.settings.trainer.threads) != "auto":
        return threads
    if earlier.get("processes") == ranks.size and "threads" in earlier:
        return earlier["threads"]
    rows = -(-config.settings.loader.batch_size // ranks.size)
    threads = choose_threads(model, rows, config.settings.facts.features or 1, ranks.local_size)
    return -int(ranks.all_reduce_max(-threads)[0])  # The lowest, as the run records one number.


def _use_channels_last(model: nn.Module, batch: Batch) -> bool:
    """Given a batch, only if the model can take it: `view` fails on such tensors."""
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return False
    images = [weight for weight in model.parameters() if weight.dim() == 4]
    before = [weight.data for weight in images]
    for weight in images:
        weight.data = weight.data.to(memory_format=torch.channels_last)
    try:
        if batch is not None:
            with untouched(model, batch), torch.no_grad():
                batches.call(model, batches.unpack(batch)[0])
    except Exception:
        for weight, data in zip(images, before, strict=True):
            weight.data = data
        return False
    return True


def matching(patterns: Iterable[str], names: list[str], key: str) -> set[str]:
    """The names that fit a pattern, or lie in a module that does."""
    found: set[str] = set()
    for pattern in patterns:
        hits = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not hits:
            parts = [name.split(".") for name in names]
            known = dict.fromkeys(".".join(p[:depth]) for depth in (1, 2, 99) for p in parts)
            raise ConfigError(
                f"{key} has '{pattern}', which matches no parameter. {did_you_mean(pattern, known)}"
            )
        found |= hits
    return found


def _freeze(model: nn.Module, patterns: list[str]) -> list[nn.Module]:
    """Returns the frozen normalisation layers."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    frozen = matching(patterns, [*weights, *dict(model.named_buffers())], "freeze")
    for name in frozen & weights.keys():
        weights[name].requires_grad_(False)
    if not any(weight.requires_grad for weight in model.parameters()):
        advice = "Take some patterns out of `freeze`." if patterns else "Give it parameters."
        raise ConfigError(f"The model has nothing to train. {advice}")
    return [
        module
        for name, module in model.named_modules()
        if hasattr(module, "track_running_stats")
        and (f"{name}.running_mean" in frozen or {f"{name}.weight", f"{name}.bias"} <= frozen)
    ]
