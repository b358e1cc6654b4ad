"""A trainer's state as a mapping of its parts' states, and back."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

from torch import Tensor

from runner.common.status import Status
from runner.common.tensors import rng
from runner.common.tensors.devices import map_tensors
from runner.common.types import StateDict
from runner.errors import ConfigError
from runner.optim.scheduled import DEFAULT
from runner.store.migrations import strategy_state

if TYPE_CHECKING:
    from runner.common.counter import CounterState
    from runner.common.trees import Tree
    from runner.engine.meter import MeterState
    from runner.engine.modes import Flags
    from runner.engine.monitor import MonitorState
    from runner.engine.step import StepState
    from runner.engine.task_state import HeldState
    from runner.engine.trainer import Trainer

CHECKPOINT_HOOK = "_checkpoint"
"""The name of a run's `Checkpoint` hook."""
_MOST_VALUES_APART = 2**18


class ProcessState(TypedDict):
    """What differs from one process to the next."""

    random: StateDict
    meter: MeterState
    train_scores: StateDict
    held_by_task: NotRequired[HeldState]
    strategy: NotRequired[StateDict]
    parts: NotRequired[dict[str, StateDict]]
    """Those entries of `task` and `hooks` that this process keeps for itself."""


class OptimizerSettings(TypedDict):
    """Digests of an optimizer's config and its scheduler's, and its initial learning rates."""

    optimizer: str
    scheduler: str
    lrs: list[float]


class RunState(TypedDict, total=False):
    """What a run of the command adds, to tell later whether its settings were changed."""

    config: Tree
    settings: dict[str, OptimizerSettings]


class TrainerState(RunState):
    counter: CounterState
    model: StateDict
    flags: NotRequired[Flags]
    task: StateDict
    step: StepState
    monitor: MonitorState
    data: StateDict
    hooks: StateDict
    metrics: dict[str, float]
    stop_status: str | None
    processes: list[ProcessState]


class ReadOnce(StateDict):
    """A state that `fit` may empty once it has restored it, as it is as large as the model."""


def capture(trainer: Trainer) -> TrainerState:
    """The state, with live tensors in it. Every process must call this."""
    random = rng.get_state(trainer.device)
    version, words, gauss = random["python"]
    random["python"] = (version, struct.pack(f"<{len(words)}I", *words), gauss)
    own: ProcessState = {
        "random": random,
        "meter": trainer.step.meter.state_dict(),
        "train_scores": trainer.step.scores.state_dict(),
        "strategy": trainer.ranks.state_dict(),
    }
    task, hooks, stop = (
        trainer.task.state_dict(),
        trainer.hooks.state_dict(),
        trainer.stopping.status,
    )
    own["held_by_task"] = trainer.held_by_task.state_dict(task)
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


def _small_entries(state: StateDict) -> StateDict:
    """Copies of the model, and the like, are the same in every process, and are stored once."""

    def is_small(value: object) -> bool:
        tensors: list[Tensor] = []
        map_tensors(value, tensors.append)
        sharded = any(hasattr(tensor, "to_local") for tensor in tensors)
        return not sharded and sum(t.numel() for t in tensors) <= _MOST_VALUES_APART

    shared = ("val_model", CHECKPOINT_HOOK)
    return {key: value for key, value in state.items() if key not in shared and is_small(value)}


def upgraded(state: Mapping[str, object]) -> TrainerState:
    """A state of any released format, in the present one."""
    if not (isinstance(state, dict) and "counter" in state):
        raise ConfigError(
            "resume takes a Trainer's state_dict(), or runner.hooks.Checkpoint(folder).latest(). "
            "To continue a run of the command, use runner.resume(folder)."
        )
    new: StateDict = dict(state)
    if only := dict(new.pop("updater", {})):  # Format 1 had one optimizer, without a name.
        scaler = {"scaler": only.pop("scaler")} if "scaler" in only else {}
        new["step"] = {"optimizers": {DEFAULT: only}} | scaler
        if "settings" in new:
            new["settings"] = {DEFAULT: new["settings"]}
    return cast(TrainerState, new)


def restore(trainer: Trainer, state: TrainerState) -> None:
    state, ranks, step = upgraded(state), trainer.ranks, trainer.step
    processes = state["processes"]
    apart = processes[ranks.rank].get("parts", {}) if len(processes) == ranks.size else {}
    ranks.load_state_dict(strategy_state(processes[0]))
    trainer.counter.load_state_dict(state["counter"])
    trainer.model.load_state_dict(state["model"])
    if held := processes[ranks.rank % len(processes)].get("held_by_task"):
        trainer.held_by_task.load_state_dict(held)
    trainer.task.load_state_dict(state["task"] | apart["task"] if apart else state["task"])
    step.load_state_dict(state["step"])
    trainer.monitor.load_state_dict(state["monitor"])
    trainer.train_data.load_state_dict(state["data"])
    trainer.hooks.load_state_dict(state["hooks"] | apart.get("hooks", {}))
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
