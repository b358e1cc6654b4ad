"""A trainer's state as a mapping of its parts' states, and back."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

from torch import nn

from runner.common.counter import CounterState
from runner.common.status import Status
from runner.common.tensors import rng
from runner.common.tensors.devices import tensors_in
from runner.common.trees import Tree
from runner.common.types import StateDict
from runner.engine.meter import MeterState
from runner.engine.monitor import MonitorState
from runner.engine.step import StepState
from runner.errors import ConfigError
from runner.store.migrations import strategy_state, upgraded_checkpoint
from runner.tasks.base import restore_old_attributes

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
    held: StateDict
    """What `HeldState` saves. Of its arrays, only those that differ from `held_arrays`."""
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
    held_arrays: StateDict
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
    model, stop = trainer.model.state_dict(), trainer.stopping.status
    held, arrays = trainer.held.state_dict({"model": model, "task": task, "hooks": hooks})
    own: ProcessState = {
        "random": random,
        "meter": trainer.step.meter.state_dict(),
        "train_scores": trainer.step.scores.state_dict(),
        "strategy": trainer.ranks.state_dict(),
        "held": held,
    }
    if not trainer.ranks.is_main:  # A task or hook may count its own process's batches.
        own["parts"] = {"task": _small_entries(task), "hooks": _small_entries(hooks)}
    return {
        "counter": trainer.counter.state_dict(),
        "model": model,
        "flags": trainer.changed_flags.state_dict(),
        "task": task,
        "step": trainer.step.state_dict(),
        "monitor": trainer.monitor.state_dict(),
        "data": trainer.train_data.state_dict(),
        "hooks": hooks,
        "held_arrays": arrays,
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
    restore_held(trainer, state, is_last=False)  # First, as a buffer may have changed its shape.
    trainer.model.load_state_dict(state["model"])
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


def restore_held(trainer: Trainer, state: TrainerState, is_last: bool) -> None:
    own = cast(StateDict, state["processes"][trainer.ranks.rank % len(state["processes"])])
    if "held" in own:
        trainer.held.load_state_dict(own["held"], cast(StateDict, state), is_last)
    elif not is_last:
        restore_old_attributes(trainer.task, own["held_by_task"], trainer.device)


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
        tensors = tensors_in(value)
        sharded = any(hasattr(tensor, "to_local") for tensor in tensors)
        return not sharded and sum(t.numel() for t in tensors) <= _MOST_VALUES_PER_PROCESS

    shared = ("val_model", CHECKPOINT_HOOK)
    return {key: value for key, value in state.items() if key not in shared and is_small(value)}
