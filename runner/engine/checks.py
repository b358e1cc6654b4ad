"""Arguments of a Trainer that would fail obscurely, or train nothing without a word."""

import warnings
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from runner.errors import ConfigError, RunnerWarning, did_you_mean
from runner.tasks import Task

_LOADING = ("batch_size", "shuffle", "drop_last", "workers", "collate")
_HABITS = dict.fromkeys(("training_step", "train_step", "train_batch"), "fit_batch")
_HABITS |= dict.fromkeys(("validation_step", "eval_step", "eval_batch"), "evaluate_batch")


def check_kinds(model: Any, task: Any, optimizer: Any, clip_norm: float | None) -> None:
    for name, given, kind, example in (
        ("model", model, nn.Module, "Net()"),
        ("task", task, Task, "runner.tasks.Regression(loss=nn.L1Loss())"),
        ("optimizer", optimizer, Optimizer, "torch.optim.SGD(model.parameters(), lr=0.1)"),
    ):
        if not isinstance(given, kind) and (given is not None or name == "model"):
            raise ConfigError(
                f"{name} must be an instance of {kind.__name__}, such as {example}, not {given!r}."
            )
    for habit, method in _HABITS.items():
        if (
            hasattr(task, habit)
            and type(task).fit_batch is Task.fit_batch
            and (getattr(type(task), method) is getattr(Task, method))
        ):
            raise ConfigError(
                f"{type(task).__name__}.{habit} would never be called. "
                f"Name it {method}(self, model, batch)."
            )
    if clip_norm is not None and not clip_norm > 0:
        raise ConfigError(f"clip_norm must be above 0, or None for no clipping, not {clip_norm}.")


def check_wiring(model: nn.Module, task: Task, optimizer: Optimizer, scheduler: Any) -> None:
    trained = _held_by(optimizer)
    in_model = set(map(id, model.parameters()))
    in_task = {
        id(weight): name
        for key, part in vars(task).items()
        if isinstance(part, nn.Module)
        for name, weight in part.named_parameters(key)
        if weight.requires_grad and id(weight) not in in_model
    }
    if not trained & (in_model | in_task.keys()):
        raise ConfigError(
            "The optimizer holds none of this model's parameters, so it would train nothing. "
            "Build it from model.parameters()."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ConfigError("The scheduler belongs to another optimizer. Pass that one as optimizer.")
    if idle := [name for key, name in in_task.items() if key not in trained]:
        warnings.warn(
            f"task.{idle[0]} is a parameter of the task, and the optimizer doesn't train it. To "
            "learn it, keep it in the model; if it is fixed, call requires_grad_(False) on it.",
            RunnerWarning,
            stacklevel=3,
        )


def frozen_outside(model: nn.Module, optimizer: Optimizer) -> dict[str, nn.Parameter]:
    held = _held_by(optimizer)
    weights = model.named_parameters()
    return {name: w for name, w in weights if not w.requires_grad and id(w) not in held}


def check_thawed(frozen: dict[str, nn.Parameter], optimizer: Optimizer) -> None:
    """Warn once if any of `frozen_outside` has been thawed in vain."""
    if thawed := [name for name, weight in frozen.items() if weight.requires_grad]:
        held = _held_by(optimizer)
        if idle := [name for name in thawed if id(frozen[name]) not in held]:
            warnings.warn(
                f"{idle[0]} was frozen when the optimizer was built, so thawing doesn't train it. "
                "Leave it trainable at first, and freeze it in the hook's on_train_start.",
                RunnerWarning,
                stacklevel=1,
            )
        frozen.clear()


def _held_by(optimizer: Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


def check_loading(names: Collection[str]) -> None:
    for name in names:
        if name not in _LOADING:
            advice = did_you_mean(name, (*_LOADING, "epochs", "steps"))
            raise ConfigError(f"There is no argument '{name}'. {advice}")


def check_loading_applies(names: Collection[str], train: Any, val: Any) -> None:
    if names and isinstance(train, DataLoader) and isinstance(val, DataLoader | None):
        raise ConfigError(
            f"{', '.join(names)} would have no effect on a DataLoader. "
            "Set it there, or pass the Dataset."
        )


def check_resume(state: Any) -> None:
    if not (isinstance(state, dict) and "counter" in state):
        raise ConfigError(
            "resume takes a Trainer's state_dict(), or runner.hooks.Checkpoint(folder).latest(). "
            "To continue a run of the command, use runner.resume(folder)."
        )
