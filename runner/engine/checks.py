"""Refusing a Trainer's arguments that would fail obscurely, or silently train nothing."""

import inspect
from collections.abc import Iterable, Mapping
from types import CodeType

from torch import nn
from torch.optim import Optimizer

from runner import tasks
from runner.common import findings
from runner.common.counter import Counter
from runner.engine.hook import Hook
from runner.errors import ConfigError, closest
from runner.loading.base import Loader
from runner.optim.scheduled import ScheduledOptimizer
from runner.tasks import Task
from runner.tasks.inspection import has_fit_step, overrides, task_parameters

Optimizers = Iterable[ScheduledOptimizer]
_SCHEDULE_SLACK = 0.2
_OTHER_NAMES = dict.fromkeys(("training_step", "train_step", "train_batch"), "fit_batch")
_OTHER_NAMES |= dict.fromkeys(("validation_step", "eval_step", "eval_batch"), "evaluate_batch")
"""What other trainers call a task's methods."""
_CALLED = (
    *("fit_batch", "fit_step", "evaluate_batch", "start_evaluation", "finish_evaluation"),
    *("own_optimizers", "own_hooks", "default_loss", "make_decoder", "after_step", "prepare"),
    *("process", "compare", "predict", "start_split", "finish_split"),
)


def check_arguments(
    model: object, task: object, optimizer: object, accumulate: object, micro_batch: object
) -> None:
    if type(accumulate) is not int or accumulate < 1:
        raise ConfigError(f"accumulate must be at least 1, not {accumulate!r}.")
    if micro_batch != "auto" and (type(micro_batch) is not int or micro_batch < 1):
        raise ConfigError(f"micro_batch must be auto or at least 1, not {micro_batch!r}.")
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
        methods = ("fit_batch", "fit_step", ours)
        if isinstance(task, Task) and hasattr(task, theirs) and not overrides(task, *methods):
            raise ConfigError(
                f"{type(task).__name__}.{theirs} would never be called. "
                f"Name it {ours}(self, model, batch)."
            )


def check_spelling(task: Task) -> None:
    """Report a method that nothing calls, and whose name is close to one of `Task`'s.

    The classes that `runner.tasks` offers, built in or installed, are not searched.
    """
    kind = type(task)
    catalogued = [each for each in kind.__mro__ if getattr(tasks, each.__name__, None) is each]
    own = [each for each in kind.__mro__ if not any(each in known.__mro__ for known in catalogued)]
    members = {name: member for each in own for name, member in vars(each).items()}
    methods = {name: inspect.unwrap(m) for name, m in members.items() if inspect.isfunction(m)}
    used = {name for method in methods.values() for name in _names_in(method.__code__)}
    inherited = [name for name in _CALLED if name not in members]
    for name in sorted(methods.keys() - used):
        meant = _OTHER_NAMES.get(name) or closest(name, inherited, 0.85)
        if meant in inherited and not name.startswith("_") and not hasattr(Task, name):
            findings.fail(
                "misspelt_method",
                f"runner never calls {kind.__name__}.{name}. Did you mean '{meant}'?",
            )


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def check_coverage(model: nn.Module, task: Task, optimizers: Optimizers) -> None:
    held = [weight for each in optimizers for weight in set(each.parameters())]
    if len(held) > len(set(held)) and not has_fit_step(task):
        raise ConfigError("Two optimizers hold the same parameter, and would both update it.")
    if set(held).isdisjoint([*model.parameters(), *task_parameters(task, model).values()]):
        raise ConfigError(
            "The optimizer holds none of this model's parameters, so it would train nothing. "
            "Build it from model.parameters()."
        )


def epochs_in(train: Loader, epochs: int | None, budget: Counter) -> float | None:
    """The budget in epochs: 0 without data, and None if the data doesn't tell."""
    if train.is_blank:
        return 0
    if epochs is None and budget.total_steps and budget.steps_per_epoch:
        return budget.total_steps / budget.steps_per_epoch
    return epochs


def check_no_epochs(epochs: int | None, optimizers: Optimizers, hooks: dict[str, Hook]) -> None:
    problem = "Without data there are no epochs"
    if epochs is not None:
        raise ConfigError(f"{problem}. Give the budget as trainer.steps.")
    if any(each.schedule and [*each.schedule.calls] == ["epoch"] for each in optimizers):
        raise ConfigError(f"{problem}, so the scheduler would never step. Set scheduler.unit=step.")
    for name, hook in hooks.items():
        if hook.schedule and hook.schedule.unit == "epoch" and not hook.due_at_end:
            raise ConfigError(f"{problem}, so the hook '{name}' is never due. Set its unit=step.")


def check_planned_length(optimizers: Optimizers, planned: int, counter: Counter) -> None:
    """Report a schedule that no longer fits, as the loader's length has changed."""
    is_far_off = abs((counter.total_steps or planned) - planned) > _SCHEDULE_SLACK * planned
    if is_far_off and any(each.schedule and each.schedule.lasts(planned) for each in optimizers):
        findings.fail(
            "schedule_length",
            f"Epoch {counter.epoch} had {counter.steps_per_epoch} steps, so the run won't take the "
            f"{planned} that were planned, and a schedule sized for those ends early or late. "
            "Give the budget as trainer.steps, or set scheduler.unit=epoch.",
        )
