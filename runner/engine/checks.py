"""Arguments of a Trainer that would fail obscurely, or train nothing without a word."""

import warnings
from collections.abc import Collection, Iterable, Mapping

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from runner.common.types import Data
from runner.distributed.ranks import Ranks
from runner.engine.counter import Counter
from runner.engine.hook import Hook
from runner.engine.optimizers import ScheduledOptimizer
from runner.errors import ConfigError, RunnerWarning, did_you_mean
from runner.loading.base import Batching, Loader
from runner.loading.blank import BlankLoader
from runner.tasks import Task

_OTHER_NAMES = dict.fromkeys(("training_step", "train_step", "train_batch"), "fit_batch")
_OTHER_NAMES |= dict.fromkeys(("validation_step", "eval_step", "eval_batch"), "evaluate_batch")
"""What other trainers call a task's methods."""


def check_arguments(model: object, task: object, optimizer: object, accumulate: object) -> None:
    if type(accumulate) is not int or accumulate < 1:
        raise ConfigError(f"accumulate must be at least 1, not {accumulate!r}.")
    is_named = isinstance(optimizer, Mapping) and all(
        isinstance(each, Optimizer | ScheduledOptimizer) for each in optimizer.values()
    )
    for name, given, kind, example in (
        ("model", model, nn.Module, "Net()"),
        ("task", task, Task, "runner.tasks.Regression(loss=nn.L1Loss())"),
        ("optimizer", optimizer, Optimizer, "torch.optim.SGD(model.parameters(), lr=0.1)"),
    ):
        may_be_left_out = given is None and name != "model"
        if not (isinstance(given, kind) or may_be_left_out or (is_named and given is optimizer)):
            raise ConfigError(
                f"{name} must be an instance of {kind.__name__}, such as {example}, not {given!r}."
            )
    for theirs, ours in _OTHER_NAMES.items():
        if hasattr(task, theirs) and all(
            getattr(type(task), method) is getattr(Task, method)
            for method in ("fit_batch", "fit_step", ours)
        ):
            raise ConfigError(
                f"{type(task).__name__}.{theirs} would never be called. "
                f"Name it {ours}(self, model, batch)."
            )


class Coverage:
    """Checks that the optimizers hold the parameters that the user expects to be trained."""

    def __init__(
        self, model: nn.Module, task: Task, optimizers: Iterable[ScheduledOptimizer]
    ) -> None:
        self._optimizers = list(optimizers)
        held = [id(weight) for each in self._optimizers for weight in set(each.parameters())]
        if len(held) > len(set(held)) and not task.has_fit_step():
            raise ConfigError("Two optimizers hold the same parameter, and would both update it.")
        trained, in_model = self._trained(), set(map(id, model.parameters()))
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
        if idle := [name for key, name in in_task.items() if key not in trained]:
            warnings.warn(
                f"task.{idle[0]} is a parameter of the task, and the optimizer doesn't train it. "
                "To learn it, keep it in the model; if it is fixed, call requires_grad_(False) on "
                "it.",
                RunnerWarning,
                stacklevel=3,
            )
        self._left_out = {
            name: weight
            for name, weight in model.named_parameters()
            if not weight.requires_grad and id(weight) not in trained
        }

    def _trained(self) -> set[int]:
        return {id(weight) for optimizer in self._optimizers for weight in optimizer.parameters()}

    def warn_of_thawed(self) -> None:
        """Once, if a frozen parameter that no optimizer holds has since been thawed."""
        if thawed := [name for name, weight in self._left_out.items() if weight.requires_grad]:
            trained = self._trained()
            if idle := [name for name in thawed if id(self._left_out[name]) not in trained]:
                warnings.warn(
                    f"{idle[0]} was frozen when the optimizer was built, so thawing doesn't train "
                    "it. Leave it trainable at first, and freeze it in the hook's on_train_start.",
                    RunnerWarning,
                    stacklevel=1,
                )
            self._left_out = {}


def check_closure(
    optimizer: ScheduledOptimizer, precision: str, ranks: Ranks, shares_loss: bool
) -> None:
    """For an optimizer that evaluates the loss again in the middle of an update."""
    for applies, problem in (
        (precision == "fp16", "with trainer.precision=fp16, which scales it. Use bf16"),
        (ranks.sharded, "with trainer.strategy=fsdp. Use ddp"),
        (shares_loss, "on a loss that other optimizers share. Give the task a fit_step"),
    ):
        if applies:
            name = type(optimizer.optimizer).__name__
            raise ConfigError(f"{name} evaluates the loss itself, which it can't do {problem}.")


def check_epochs_exist(
    train: Loader,
    epochs: int | None,
    optimizers: Iterable[ScheduledOptimizer],
    hooks: Mapping[str, Hook],
) -> None:
    if not isinstance(train, BlankLoader):
        return
    problem = "Without data there are no epochs"
    if epochs is not None:
        raise ConfigError(f"{problem}. Give the budget as trainer.steps.")
    if any(each.schedule and [*each.schedule.calls] == ["epoch"] for each in optimizers):
        raise ConfigError(f"{problem}, so the scheduler would never step. Set scheduler.unit=step.")
    for name, hook in hooks.items():
        if hook.schedule and hook.schedule.unit == "epoch" and not hook.due_at_end:
            raise ConfigError(f"{problem}, so the hook '{name}' is never due. Set its unit=step.")


def warn_of_unplanned_length(
    optimizers: Iterable[ScheduledOptimizer], planned: int, counter: Counter
) -> None:
    if any(each.schedule and "step" in each.schedule.calls for each in optimizers):
        warnings.warn(
            f"Epoch {counter.epoch} had {counter.steps_per_epoch} steps, so the run won't take the "
            f"{planned} that were planned, and a schedule sized for those ends early or late. "
            "Give the budget as trainer.steps, or step the scheduler by epoch.",
            RunnerWarning,
            stacklevel=1,
        )


def check_loading(names: Collection[str]) -> None:
    for name in names:
        if name not in Batching.__annotations__:
            advice = did_you_mean(name, (*Batching.__annotations__, "epochs", "steps"))
            raise ConfigError(f"There is no argument '{name}'. {advice}")


def check_loading_applies(names: Collection[str], train: Data, val: Data) -> None:
    if names and isinstance(train, DataLoader) and isinstance(val, DataLoader | None):
        raise ConfigError(
            f"{', '.join(names)} would have no effect on a DataLoader. "
            "Set it there, or pass the Dataset."
        )
