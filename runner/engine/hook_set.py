"""A trainer's hooks, in the order of their stages, and the two that it has by default."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, get_args

import torch
from torch import Tensor, nn

from runner.common.signatures import signature
from runner.common.types import StateDict
from runner.engine.hook import Event, Hook, Schedule, Stage
from runner.errors import ConfigError, closest
from runner.optim.scheduled import DEFAULT

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer

Listener = Callable[..., None]
EVENTS: tuple[Event, ...] = get_args(Event)


class HookSet(dict[str, Hook]):
    """The hooks given, with `evaluate` and `log` added unless those names are taken or None."""

    def __init__(
        self, hooks: Iterable[Hook] | Mapping[str, Hook | None], of_task: Iterable[object] = ()
    ) -> None:
        hooks = [hooks] if isinstance(hooks, Hook) else hooks
        named: dict[str, object]
        named = {**hooks} if isinstance(hooks, Mapping) else _by_class_name(hooks)
        named |= {f"task.{name}": hook for name, hook in _by_class_name(of_task).items()}
        for name, default in (("evaluate", Evaluate), ("log", Log)):
            if not any(isinstance(hook, default) for hook in named.values()):
                named.setdefault(name, default())
        present = [(name, _checked(name, hook)) for name, hook in named.items() if hook is not None]
        super().__init__(sorted(present, key=lambda item: item[1].stage))
        self.listeners: dict[Event, list[Listener]] = {
            event: [getattr(hook, event) for hook in self.values() if hook.handles(event)]
            for event in EVENTS
        }
        self._after_step: dict[bool, list[tuple[Hook, bool, bool]]] = {False: [], True: []}
        for hook in self.values():
            wants = hook.handles("on_step_end"), hook.handles("on_epoch_end")
            if any(wants) or hook.handles("on_due"):
                self._after_step[hook.stage == Stage.CHECKPOINT].append((hook, *wants))
        self._last_due: dict[int, int] = {}

    def emit(self, event: Event, *arguments: object) -> None:
        for listener in self.listeners[event]:
            listener(*arguments)

    def emitter(self, event: Event, trainer: Trainer) -> Listener | None:
        """A function that emits the event, or None if no hook listens."""
        return partial(self.emit, event, trainer) if self.listeners[event] else None

    def after_step(self, trainer: Trainer, checkpoint_stage: bool) -> None:
        """Run the hooks before the checkpoint stage, or those in it."""
        counter = trainer.counter
        finished = counter.finished
        for hook, wants_step, wants_epoch in self._after_step[checkpoint_stage]:
            if wants_step:
                hook.on_step_end(trainer)
            # A budget that ends mid-epoch closes the epoch, though it doesn't complete it.
            if wants_epoch and (finished or counter.epoch_ended):
                hook.on_epoch_end(trainer)
            if hook.schedule is not None and hook.schedule.is_due(counter):
                self._last_due[id(hook)] = counter.step
                hook.on_due(trainer)
            elif (finished or trainer.stopping.status) and hook.due_at_end:
                self._run_at_end(hook, trainer)

    def catch_up(self, trainer: Trainer) -> None:
        """After a hook has stopped training, run the earlier hooks that are `due_at_end`."""
        for hook in self.values():
            if hook.due_at_end and hook.stage is not Stage.CHECKPOINT:
                self._run_at_end(hook, trainer)

    def _run_at_end(self, hook: Hook, trainer: Trainer) -> None:
        switched_off = hook.schedule is not None and hook.schedule.unit == "never"
        if not switched_off and self._last_due.get(id(hook)) != trainer.counter.step:
            self._last_due[id(hook)] = trainer.counter.step
            hook.on_due(trainer)

    def start(self, trainer: Trainer) -> None:
        self._last_due.clear()
        self.emit("on_train_start", trainer)

    def state_dict(self) -> StateDict:
        return {name: state for name, hook in self.items() if (state := hook.state_dict())}

    def load_state_dict(self, state: StateDict) -> None:
        for name in self.keys() & state.keys():
            self[name].load_state_dict(state[name])


class Evaluate(Hook):
    """Scores the validation data.

    Args:
        schedule: By default, after every epoch. With `start=0`, also before the first step.
        batches: Score only this many batches of each validation set.
    """

    schedule = Schedule(1, "epoch")
    stage = Stage.EVALUATE
    due_at_end = True
    shares_steps = True
    batches: int | None = None

    def __init__(self, schedule: Schedule | None = None, batches: int | None = None) -> None:
        super().__init__(schedule)
        self.batches = batches

    def on_due(self, trainer: Trainer) -> None:
        trainer.validate(self.batches)

    def before_dry_run(self) -> None:
        self.batches = 1


class Log(Hook):
    """Records the mean training loss since its last record, and the learning rates.

    Args:
        schedule: By default, every 50 steps.
        grad_norm: Also record the norm of the latest gradient, before clipping.
    """

    schedule = Schedule(50, "step")
    due_at_end = True
    shares_steps = True
    _norms: dict[str, Tensor] | None = None

    def __init__(self, schedule: Schedule | None = None, grad_norm: bool = False) -> None:
        super().__init__(schedule)
        self._norms = {} if grad_norm else None

    def handles(self, event: Event) -> bool:
        is_idle = self._norms is None and type(self).on_before_update is Log.on_before_update
        return super().handles(event) and not (event == "on_before_update" and is_idle)

    def on_before_update(self, trainer: Trainer, name: str) -> None:
        if self._norms is not None:
            grads = [param.grad for param in trainer.step.optimizers[name].parameters()]
            norm = nn.utils.get_total_norm([grad.to_dense() for grad in grads if grad is not None])
            self._norms[name] = trainer.ranks.full_tensor(norm).float()

    def on_due(self, trainer: Trainer) -> None:
        trainer.record(trainer.step.take_metrics())
        if self._norms:
            whole = torch.stack([norm.cpu() for norm in self._norms.values()]).norm()
            parts = {f"grad_norm/{name}": n for name, n in self._norms.items() if name != DEFAULT}
            trainer.record({"grad_norm": whole} | parts)

    def state_dict(self) -> StateDict:
        return dict(self._norms or {})

    def load_state_dict(self, state: StateDict) -> None:
        if self._norms is not None:
            self._norms = dict(state)


def _by_class_name(hooks: Iterable[object]) -> dict[str, object]:
    named: dict[str, object] = {}
    for hook in hooks:
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(hook).__name__).lower()
        named[f"{name}_{len(named)}" if name in named else name] = hook
    return named


def _checked(name: str, hook: object) -> Hook:
    if not isinstance(hook, Hook):
        raise ConfigError(f"The hook '{name}' must be an instance of runner.Hook, not {hook!r}.")
    for method in dir(hook):
        if method.startswith("on_") and method not in EVENTS and callable(getattr(hook, method)):
            raise ConfigError(
                f"The hook '{name}' has a method {method}, but there is no such event, so it would "
                f"never be called. Did you mean '{closest(method, EVENTS, cutoff=0)}'?"
            )
    for event in filter(hook.handles, EVENTS):
        names = list(signature(getattr(Hook, event)).parameters)
        if not _accepts(getattr(hook, event), len(names) - 1):
            raise ConfigError(
                f"The hook '{name}' has other arguments than runner gives. "
                f"Write it as: def {event}({', '.join(names)})"
            )
    if hook.handles("on_due") and hook.schedule is None and not hook.due_at_end:
        raise ConfigError(
            f"The hook '{name}' has on_due but no schedule. Give it `every` and `unit` in the "
            "config, or a runner.Schedule."
        )
    if hook.schedule is not None and not hook.handles("on_due"):
        raise ConfigError(
            f"The hook '{name}' has a schedule but no on_due(self, trainer) method to call on it."
        )
    return hook


def _accepts(method: Callable[..., object], count: int) -> bool:
    if hasattr(method, "__wrapped__"):  # A decorator may add arguments of its own.
        return True
    try:
        signature(method).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A function written in C has no signature.
        pass
    return True
