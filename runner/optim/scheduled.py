"""An optimizer with its schedule and clipping, its closures, and parameters that join it late."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from types import MethodType
from typing import NotRequired, TypedDict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.common import findings
from runner.common.signatures import signature
from runner.common.tensors.memory_layout import laid_out_like
from runner.common.tensors.torch_compat import mark_stepped
from runner.common.types import StateDict
from runner.common.words import first_few
from runner.errors import ConfigError
from runner.optim.fused import fastest
from runner.optim.schedulers import LRSchedule, Scheduler, required_arguments

_MOST_TRIES = 32
"""After this many updates without a call, an optimizer is taken to ignore closures."""
Closure = Callable[[], Tensor]
"""Clears the gradients, computes them again at the present weights, and returns the loss."""
Weights = Mapping[str, Tensor]
DEFAULT = "default"
"""The name of a run's optimizer if it has only one."""
Places = dict[Tensor | None, int | None]
"""The index of the group that each parameter would join, or None if it needs a new group. The key
None stands for any other parameter."""
ShardLike = Callable[[Tensor, Tensor], Tensor]
"""Splits a loaded tensor over the processes as a parameter is split."""
_requires_grad = attrgetter("requires_grad")


class OptimizerState(TypedDict):
    optimizer: StateDict
    scheduler: NotRequired[StateDict]
    added_groups: NotRequired[list[list[str]]]
    """The parameters' names in each group that was added during training."""
    joined: NotRequired[list[list[str]]]
    """The names of the parameters that each of the other groups has gained."""
    wrapped: NotRequired[dict[str, StateDict]]
    """The states of inner optimizers, such as SAM's SGD, which the outer one often leaves out."""


class ScheduledOptimizer:
    """What turns gradients into an update of one set of parameters.

    Args:
        optimizer: A torch optimizer.
        scheduler: The optimizer's learning-rate schedule, if any.
        unit: Whether the scheduler is stepped after each `step` or each `epoch`. A plateau
            scheduler is stepped after each evaluation, whatever this says. By default it is
            `epoch` for the schedulers that torch documents by epoch, and otherwise `step`.
        clip_norm: The largest norm of these parameters' gradients, in place of the trainer's.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        scheduler: Scheduler | None = None,
        unit: str | None = None,
        clip_norm: float | None = None,
    ) -> None:
        inner = _inner_optimizers(optimizer).values()
        if getattr(scheduler, "optimizer", optimizer) not in (optimizer, *inner):
            raise ConfigError(
                "The scheduler belongs to another optimizer. Pass that one as optimizer."
            )
        self.optimizer, self.scheduler = optimizer, scheduler
        self.clip_norm = checked_clip_norm(clip_norm)
        self.schedule = None if scheduler is None else LRSchedule(scheduler, unit)
        self.needs_closure = _needs_closure(optimizer)
        self.closures = ClosureFeeder() if self.needs_closure or _uses_closure(optimizer) else None
        self.initial_groups = len(optimizer.param_groups)
        self.share: set[Tensor] = set()
        """The parameters that the config matches to this optimizer, frozen ones too."""
        self.places: Places = {}
        self.joined: list[list[str]] = [[] for _ in optimizer.param_groups]
        groups = [id(group) for group in optimizer.param_groups]
        self._has_own_groups = all(id(g) in groups for each in inner for g in each.param_groups)
        self.lr: float | None = optimizer.param_groups[0].get("lr")
        """The learning rate of the latest step. None if the optimizer chooses its own."""
        mark_stepped(optimizer)  # The loss scaler may skip the first update; the schedule goes on.

    def parameters(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def can_take(self, weight: Tensor) -> bool:
        """Whether `weight` can join. LBFGS's history has a fixed size, as do scheduled groups."""
        is_fixed = not self._has_own_groups or (self.needs_closure and bool(self.optimizer.state))
        can_add_group = self.scheduler is None and not _inner_optimizers(self.optimizer)
        return not is_fixed and (can_add_group or self._place(weight) is not None)

    def take(self, weights: Weights) -> None:
        """Add these parameters to the optimizer."""
        places = {name: self._place(weight) for name, weight in weights.items()}
        for name, number in places.items():
            if number is not None:
                self.join(number, name, weights[name])
        if ungrouped := [weights[name] for name, number in places.items() if number is None]:
            self.optimizer.add_param_group({"params": ungrouped})

    def join(self, number: int, name: str, weight: Tensor) -> None:
        group = self.optimizer.param_groups[number]
        group["params"].append(weight)
        group.get("param_names", []).append(name)
        self.joined[number].append(name)

    def forget_joined(self) -> None:
        for group, names in zip(self.optimizer.param_groups, self.joined, strict=False):
            if names:
                del group["params"][-len(names) :]
                del group.get("param_names", [])[-len(names) :]
                names.clear()

    def _place(self, weight: Tensor) -> int | None:
        """The group for a new weight. Without a config, one whose weights have as many axes."""
        if self.places:
            return self.places.get(weight, self.places[None])
        groups = self.optimizer.param_groups[: self.initial_groups]
        ranks = [{each.dim() for each in group["params"]} for group in groups]
        alike = (n for dim in (weight.dim(), 1) for n, dims in enumerate(ranks) if dim in dims)
        return next(alike, 0)

    @property
    def follows_evaluations(self) -> bool:
        return self.schedule is not None and "evaluation" in self.schedule.calls

    @property
    def has_modes(self) -> bool:
        """Whether the optimizer has other weights for evaluation, as schedule-free ones do."""
        return all(callable(getattr(self.optimizer, mode, None)) for mode in ("train", "eval"))

    def set_training(self, training: bool) -> None:
        if self.has_modes:
            getattr(self.optimizer, "train" if training else "eval")()

    def state_dict(self) -> OptimizerState:
        state: OptimizerState = {"optimizer": self.optimizer.state_dict()}
        if self.scheduler is not None:
            state["scheduler"] = self.scheduler.state_dict()
        if wrapped := self._wrapped():
            state["wrapped"] = {name: inner.state_dict() for name, inner in wrapped.items()}
        return state

    def load_state_dict(self, state: OptimizerState, shard_like: ShardLike) -> None:
        outer, wrapped = self.optimizer, self._wrapped()
        held = _inner_optimizers(outer).values()
        share_groups = [inner for inner in held if inner.param_groups is outer.param_groups]
        share_state = [inner for inner in held if inner.state is outer.state]
        for name, saved in state.get("wrapped", {}).items():
            _load(wrapped[name], saved, shard_like)
        _load(outer, state["optimizer"], shard_like)
        for inner in share_groups:  # Loading has replaced the objects that they had in common.
            inner.param_groups = outer.param_groups
        for inner in share_state:
            inner.state = outer.state
        if self.scheduler is not None and "scheduler" in state:
            self.scheduler.load_state_dict(state["scheduler"])

    def _wrapped(self) -> dict[str, Optimizer]:
        held = _inner_optimizers(self.optimizer).items()
        return {name: inner for name, inner in held if inner.state is not self.optimizer.state}


class LateParameters:
    """Gives the optimizers what they weren't built with: the task's parameters, and thawed ones.

    `of_task` has the task's parameters that can be trained.
    """

    def __init__(
        self, model: nn.Module, of_task: Weights, optimizers: Iterable[ScheduledOptimizer]
    ) -> None:
        self._optimizers, self._of_task = list(optimizers), of_task
        frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
        self._candidates = {**frozen, **of_task}
        self.is_on = True
        """Whether parameters may join. False when resuming a run in which none could."""
        self.waiting: dict[Tensor, str] = {}
        self.refresh()

    def refresh(self) -> None:
        held = {weight for each in self._optimizers for weight in each.parameters()}
        candidates = self._candidates.items() if self.is_on else ()
        self.waiting = {weight: name for name, weight in candidates if weight not in held}

    def admit(self) -> None:
        """Hand over the `waiting` parameters that have become trainable. Call it before a step."""
        if not any(map(_requires_grad, self.waiting)):
            return
        self.refresh()  # The user's code may have added them to an optimizer.
        for optimizer, weights in self.plan().items():
            optimizer.take(weights)
        self.waiting = {w: name for w, name in self.waiting.items() if not w.requires_grad}

    def plan(self) -> dict[ScheduledOptimizer, dict[str, Tensor]]:
        """Choose an optimizer for each trainable parameter that is waiting, and report it."""
        shares: dict[ScheduledOptimizer | None, dict[str, Tensor]] = defaultdict(dict)
        for weight, name in self.waiting.items():
            if weight.requires_grad:
                owners = [each for each in self._optimizers if weight in each.share]
                owners = owners or self._optimizers
                fits = len(owners) == 1 and owners[0].can_take(weight)
                shares[owners[0] if fits else None][name] = weight
        if left := shares.pop(None, None):
            fix = "Have one of `optimizers` match it"
            if len(self._optimizers) == 1:
                fix = "Have one of optimizer.groups match it"
                if not left.keys() & self._of_task.keys():
                    fix = "Leave it trainable at first, and freeze it in a hook's on_train_start"
            findings.fail(
                "untrained_parameter",
                f"No optimizer can take {first_few(left, 1)}, so it would not be trained. {fix}. "
                "If it is meant to stay fixed, keep its requires_grad off.",
            )
        for weights in shares.values():
            fix = " To keep it fixed, add it to `freeze`." if weights.keys() & self._of_task else ""
            findings.decide(f"The optimizer also gets {first_few(weights, 1)}.{fix}")
        return {owner: weights for owner, weights in shares.items() if owner}


class ClosureFeeder:
    """Makes the closure for each update, whose gradients have been computed already.

    Some optimizers expect that (SAM), and others begin by calling the closure (LBFGS). The latter
    get the known loss, so that the model runs as often as in a plain loop. Which kind it is shows
    at its first call, by whether the weights have moved since.
    """

    def __init__(self) -> None:
        self._calls_first: bool | None = None
        self._tries = 0

    def closure(self, params: list[Tensor], loss: Tensor, recompute: Closure) -> Closure:
        self._tries += 1
        is_unknown = self._calls_first is None and self._tries <= _MOST_TRIES
        reusable = is_unknown or bool(self._calls_first)
        before = [param.detach().clone() for param in params] if is_unknown else []
        grads = [None if p.grad is None else p.grad.clone() for p in params] if is_unknown else []

        def closure() -> Tensor:
            nonlocal reusable
            if reusable and is_unknown:
                reusable = self._calls_first = all(map(torch.equal, params, before)) and all(
                    map(_same, (param.grad for param in params), grads)
                )
            if reusable:
                reusable = False
                return loss
            with torch.enable_grad():
                return recompute()

        return closure


def named_optimizers(
    model: nn.Module,
    given: Optimizer | Mapping[str, Optimizer | ScheduledOptimizer] | None,
    scheduler: Scheduler | None,
    unit: str | None,
) -> dict[str, ScheduledOptimizer]:
    """The optimizers by name, from any of the forms that `Trainer` takes."""
    if isinstance(given, Mapping):
        if scheduler is not None:
            raise ConfigError(
                "With several optimizers, give each its own scheduler: "
                "runner.ScheduledOptimizer(optimizer, scheduler)."
            )
        return {
            name: ScheduledOptimizer(each) if isinstance(each, Optimizer) else each
            for name, each in given.items()
        }
    if given is None:
        factory, settings = fastest(torch.optim.AdamW, model, {})
        given = factory(model.parameters(), **settings)
    return {DEFAULT: ScheduledOptimizer(given, scheduler, unit)}


def checked_clip_norm(clip_norm: float | None) -> float | None:
    if clip_norm is not None and not clip_norm > 0:
        raise ConfigError(f"clip_norm must be above 0, or None for no clipping, not {clip_norm}.")
    return clip_norm


def _inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    return {
        f"{name}.{number}": part
        for name, value in vars(optimizer).items()
        for number, part in enumerate(value if isinstance(value, list | tuple) else [value])
        if isinstance(part, Optimizer)
    }


def _load(optimizer: Optimizer, state: StateDict, shard_like: ShardLike) -> None:
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        if "fused" in group:  # This depends on the device and strategy, which may have changed.
            saved["fused"] = group["fused"]
    optimizer.load_state_dict(state)
    _undo_casts(optimizer, state)
    for param, moments in optimizer.state.items():
        if not isinstance(param, Tensor):
            continue
        for name, value in moments.items():
            if type(value) is Tensor and value.shape == param.shape:
                moments[name] = laid_out_like(shard_like(value, param), param)


def _undo_casts(optimizer: Optimizer, state: StateDict) -> None:
    """Restore the saved dtypes, as torch casts all loaded state to its parameter's."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    numbers = (number for group in state["param_groups"] for number in group["params"])
    for param, number in zip(params, numbers, strict=False):
        loaded = optimizer.state.get(param, {})
        for name, saved in state.get("state", {}).get(number, {}).items():
            now = loaded.get(name)
            is_cast = type(now) is type(saved) is Tensor and now.dtype != saved.dtype
            if is_cast and name != "step" and now.shape == saved.shape:
                loaded[name] = saved.to(now.device, copy=True)


def _step_of(optimizer: Optimizer) -> Callable[..., object]:
    """The class's `step`. A scheduler wraps the instance's, which hides its signature."""
    return MethodType(type(optimizer).step, optimizer)


def _needs_closure(optimizer: Optimizer) -> bool:
    """Whether `step` requires a closure. Raises if runner can't call `step` at all."""
    name, wanted = type(optimizer).__name__, required_arguments(_step_of(optimizer))
    if inspect.unwrap(type(optimizer).step) is inspect.unwrap(Optimizer.step):
        raise ConfigError(f"{name} has no step method. Give it one that takes a closure.")
    if wanted not in ([], ["closure"]):
        raise ConfigError(
            f"{name}.step needs {', '.join(wanted)}, but runner can only give it a closure."
        )
    return bool(wanted)


def _uses_closure(optimizer: Optimizer) -> bool:
    """Whether to offer `step` a closure. Apart from LBFGS, torch's optimizers need none."""
    steppers = [kind for kind in type(optimizer).__mro__ if "step" in vars(kind)]
    is_torch = all(kind.__module__.startswith("torch.") for kind in steppers)
    takes_one = "closure" in signature(_step_of(optimizer)).parameters
    skips = is_torch or getattr(optimizer, "skips_closure", False)
    return takes_one and not skips


def _same(grad: Tensor | None, earlier: Tensor | None) -> bool:
    if grad is None or earlier is None:
        return grad is earlier
    return torch.equal(grad.to_dense().nan_to_num(), earlier.to_dense().nan_to_num())
