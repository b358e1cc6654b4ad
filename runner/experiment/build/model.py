"""The model, made ready to train: initial weights, frozen parts and memory layout."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.common import rng
from runner.config import Config
from runner.config.instantiate import Builder
from runner.engine.evaluation import evaluating
from runner.errors import ConfigError, UserError, did_you_mean
from runner.graph import untouched
from runner.results.find import find_folder
from runner.store.run_folder import RunFolder
from runner.store.weights import read_weights
from runner.tasks import Task, batches


def build_task(config: Config) -> Task:
    with rng.fork_rng(rng.derive_seed(config["seed"], "task")):
        task = Builder(config).build("task", config["task"])
    if not isinstance(task, Task):
        raise ConfigError(f"task._target_ must give a runner.Task, not {type(task).__name__}.")
    return task


def build_model(config: Config) -> nn.Module:
    """Its initial weights are those of `torch.manual_seed(seed)` and then the constructor."""
    with rng.fork_rng(config["seed"]):
        model = Builder(config).build("model", config["model"], **config["facts"])
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model._target_ must give a torch.nn.Module, not {type(model).__name__}."
        )
    return model


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def initialise_lazy(model: nn.Module, task: Task, batch: Any, seed: int) -> None:
    with rng.fork_rng(rng.derive_seed(seed, "lazy")), evaluating(model):
        task.evaluate_batch(model, batch)


def use_channels_last(model: nn.Module, batch: Any = None) -> bool:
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


def freeze(model: nn.Module, patterns: list[str]) -> list[nn.Module]:
    """Returns the frozen normalisation layers, which must stay in evaluation mode."""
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
        if isinstance(module, nn.modules.batchnorm._NormBase)
        and (f"{name}.running_mean" in frozen or {f"{name}.weight", f"{name}.bias"} <= frozen)
    ]


def initial_weights(source: str) -> Path:
    """A weights file, or a run's best weights, or else its last."""
    if Path(source).expanduser().is_file():
        return Path(source).expanduser()
    try:
        run = RunFolder(find_folder(source))
    except UserError as error:
        raise ConfigError(f"init_from must be a run or a weights file. {error}") from None
    for which in ("best", "last"):
        if run.weights(which).is_file():
            return run.weights(which)
    raise ConfigError(f"init_from is the run {source}, which has saved no weights.")


def load_weights(model: nn.Module, path: Path, strict: bool = True, advice: str = "") -> list[str]:
    """Returns what didn't fit. With `strict`, anything that doesn't is an error."""
    weights = read_weights(path)
    wanted = {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}
    misfits = {key: "is not in the file" for key in wanted if key not in weights}
    for key, value in weights.items():
        if key not in wanted:
            misfits[key] = "is not in the model"
        elif not nn.parameter.is_lazy(wanted[key]) and value.shape != wanted[key].shape:
            misfits[key] = f"is {tuple(value.shape)} there and {tuple(wanted[key].shape)} here"
    fitting = {key: value for key, value in weights.items() if key not in misfits}
    problems = [f"{key} {problem}" for key, problem in misfits.items()]
    if (problems and strict) or not fitting:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ConfigError(
            f"The weights in {path} don't fit the model: {'; '.join(problems[:3])}{more}.\n{advice}"
        )
    model.load_state_dict(fitting, strict=False)
    return problems
