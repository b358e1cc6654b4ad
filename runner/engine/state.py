"""A trainer's state as a mapping of its parts' states, and back."""

from __future__ import annotations

import struct
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

import torch
from torch import Tensor, nn

from runner.common.counter import CounterState
from runner.common.status import Status
from runner.common.tensors import rng
from runner.common.tensors.attributes import ChangedAttributes
from runner.common.tensors.devices import map_tensors
from runner.common.trees import Tree
from runner.common.types import StateDict
from runner.engine.meter import MeterState
from runner.engine.monitor import MonitorState
from runner.engine.step import StepState
from runner.errors import ConfigError
from runner.store.migrations import strategy_state, upgraded_checkpoint
from runner.tasks.base import held_by, stateful_parts

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer

CHECKPOINT_HOOK = "_checkpoint"
"""The name of a run's `Checkpoint` hook."""
_MOST_VALUES_PER_PROCESS = 2**18


class Flags(TypedDict):
    training: dict[str, bool]
    requires_grad: dict[str, bool]


class ProcessState(TypedDict):
    """What differs from one process to the next."""

    random: StateDict
    meter: MeterState
    train_scores: StateDict
    held_by_task: StateDict
    strategy: NotRequired[StateDict]
    parts: NotRequired[dict[str, StateDict]]
    """The entries of `task` and `hooks` that this process keeps for itself."""


class OptimizerSettings(TypedDict):
    """Digests of an optimizer's config and its scheduler's, and its initial learning rates."""

    optimizer: str
    scheduler: str
    lrs: list[float]


class TrainerState(TypedDict):
    config: NotRequired[Tree]
    settings: NotRequired[dict[str, OptimizerSettings]]
    """`runner train` adds `config` and `settings`, so that a resume can detect changes."""
    counter: CounterState
    model: StateDict
    flags: Flags
    task: StateDict
    step: StepState
    monitor: MonitorState
    data: StateDict
    hooks: StateDict
    metrics: dict[str, float]
    stop_status: str | None
    processes: list[ProcessState]


class ReadOnce(StateDict):
    """A state that `fit` may empty after restoring it, to free a model's worth of memory."""


def capture(trainer: Trainer) -> TrainerState:
    """The state, with live tensors in it. Every process must call this."""
    random = rng.get_state(trainer.device)
    version, words, gauss = random["python"]
    random["python"] = (version, struct.pack(f"<{len(words)}I", *words), gauss)
    task, hooks = trainer.task.state_dict(), trainer.hooks.state_dict()
    stop = trainer.stopping.status
    own: ProcessState = {
        "random": random,
        "meter": trainer.step.meter.state_dict(),
        "train_scores": trainer.step.scores.state_dict(),
        "strategy": trainer.ranks.state_dict(),
        "held_by_task": trainer.held_by_task.state_dict(saved_elsewhere=task),
    }
    if not trainer.ranks.is_main:  # A task or hook may count its own process's batches.
        own["parts"] = {"task": _small_entries(task), "hooks": _small_entries(hooks)}
    return {
        "counter": trainer.counter.state_dict(),
        "model": trainer.model.state_dict(),
        "flags": trainer.changed_flags.state_dict(),
        "task": task,
        "step": trainer.step.state_dict(),
        "monitor": trainer.monitor.state_dict(),
        "data": trainer.train_data.state_dict(),
        "hooks": hooks,
        "metrics": trainer.metrics,
        "stop_status": None if stop is None else stop.value,
        "processes": trainer.ranks.gather(own),
    }


def upgraded(state: Mapping[str, object]) -> TrainerState:
    """A state of any released format, in the present one."""
    if not (isinstance(state, dict) and "counter" in state):
        raise ConfigError(
            "resume takes a Trainer's state_dict(), or runner.hooks.Checkpoint(folder).latest(). "
            "To continue a run of the command, use runner.resume(folder)."
        )
    return cast(TrainerState, upgraded_checkpoint(state))


def restore(trainer: Trainer, state: TrainerState) -> None:
    """Load an `upgraded` state, all but its flags, which must wait for the start hooks."""
    ranks, step, processes = trainer.ranks, trainer.step, state["processes"]
    own_parts = processes[ranks.rank].get("parts", {}) if len(processes) == ranks.size else {}
    ranks.load_state_dict(strategy_state(processes[0]))
    trainer.counter.load_state_dict(state["counter"])
    trainer.model.load_state_dict(state["model"])
    trainer.held_by_task.load_state_dict(processes[ranks.rank % len(processes)]["held_by_task"])
    trainer.task.load_state_dict(state["task"] | own_parts["task"] if own_parts else state["task"])
    step.load_state_dict(state["step"])
    trainer.monitor.load_state_dict(state["monitor"])
    trainer.train_data.load_state_dict(state["data"])
    trainer.hooks.load_state_dict(state["hooks"] | own_parts.get("hooks", {}))
    trainer.metrics = dict(state["metrics"])
    trainer.stopping.status = None if state["stop_status"] is None else Status(state["stop_status"])
    if len(processes) != ranks.size:
        step.meter.load_merged([process["meter"] for process in processes])
        if ranks.is_main:
            step.scores.load_merged([process["train_scores"] for process in processes])
        # The old random streams don't map onto another number of processes.
        seed = rng.derive_seed(trainer.seed, "train", ranks.rank, trainer.counter.step)
        rng.seed_all(seed, trainer.device)
        return
    own = processes[ranks.rank]
    step.meter.load_state_dict(own["meter"])
    step.scores.load_state_dict(own["train_scores"])
    version, packed, gauss = own["random"]["python"]
    words = struct.unpack(f"<{len(packed) // 4}I", packed)
    rng.set_state(own["random"] | {"python": (version, words, gauss)}, trainer.device)


class HeldState:
    """What a task or a module holds that its `state_dict` leaves out, so that a resume is exact.

    That is its changed attributes and generators, the objects with a state dict, and the parameters
    that are in no module.

    Args:
        owner: The task or module, as it is before training.
        device: Where tensors go that weren't on the CPU when they were saved.
        ignored: Attributes that are never saved.
        replaced: Attributes that are saved even if they don't change.
    """

    def __init__(
        self,
        owner: object,
        device: torch.device,
        ignored: Container[str] = (),
        replaced: Container[str] = (),
    ) -> None:
        self._owner, self._device, self._ignored = owner, device, ignored
        self._attributes = ChangedAttributes(owner, lambda name, _: name not in ignored, replaced)

    def _parameters(self) -> dict[str, nn.Parameter]:
        held = held_by(self._owner, self._ignored).items()
        return {name: value for name, value in held if isinstance(value, nn.Parameter)}

    def state_dict(self, saved_elsewhere: Container[str] = ()) -> StateDict:
        state, parts = self._attributes.state_dict(), stateful_parts(self._owner, self._ignored)
        changed = {
            name: map_tensors(value, Tensor.detach)
            for name, value in state["attributes"].items()
            if name not in saved_elsewhere
        }
        return {
            "parts": {
                n: part.state_dict() for n, part in parts.items() if n not in saved_elsewhere
            },
            "attributes": changed,
            "generators": state["generators"],
            "on_device": [n for n, v in changed.items() if not all(t.is_cpu for t in _tensors(v))],
            "parameters": {name: each.detach() for name, each in self._parameters().items()},
        }

    def load_state_dict(self, state: StateDict) -> None:
        for name, part in stateful_parts(self._owner, self._ignored).items():
            if name in state["parts"]:
                part.load_state_dict(state["parts"][name])
        attributes = {}
        for name, value in state["attributes"].items():
            if name in state["on_device"]:
                value = map_tensors(value, lambda tensor: tensor.to(self._device))
            present = getattr(self._owner, name, None)
            if isinstance(present, Tensor) and isinstance(value, Tensor) and _alike(present, value):
                present.detach().copy_(value)  # Something else may refer to this very tensor.
            else:
                attributes[name] = value
        self._attributes.load_state_dict(state | {"attributes": attributes})
        for name, values in state.get("parameters", {}).items():
            self._parameters()[name].detach().copy_(values)


class ChangedFlags:
    """The modes and `requires_grad` flags that hooks have changed, which no state dict holds."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial = self._present()

    def _present(self) -> Flags:
        weights = self._model.named_parameters()
        return {
            "training": {name: module.training for name, module in self._model.named_modules()},
            "requires_grad": {name: weight.requires_grad for name, weight in weights},
        }

    def state_dict(self) -> Flags:
        now, then = self._present(), self._initial
        # After training, the whole model may have been put into evaluation mode.
        modes = now["training"].items() - then["training"].items() if self._model.training else ()
        thawed = now["requires_grad"].items() - then["requires_grad"].items()
        return {"training": dict(sorted(modes)), "requires_grad": dict(sorted(thawed))}

    def load_state_dict(self, state: Flags) -> None:
        for name, module in self._model.named_modules():
            module.training = state["training"].get(name, module.training)
        for name, weight in self._model.named_parameters():
            weight.requires_grad = state["requires_grad"].get(name, weight.requires_grad)


def _small_entries(state: StateDict) -> StateDict:
    """The entries to store for each process. Large ones, like model copies, are stored once."""

    def is_small(value: object) -> bool:
        tensors = _tensors(value)
        sharded = any(hasattr(tensor, "to_local") for tensor in tensors)
        return not sharded and sum(t.numel() for t in tensors) <= _MOST_VALUES_PER_PROCESS

    shared = ("val_model", CHECKPOINT_HOOK)
    return {key: value for key, value in state.items() if key not in shared and is_small(value)}


def _tensors(value: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(value, tensors.append)
    return tensors


def _alike(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
