"""A trainer's state as a mapping of its parts' states, and back."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

from runner.common import rng
from runner.common.devices import map_tensors

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer

_MOST_VALUES_APART = 2**18


def _parts(trainer: Trainer) -> dict[str, Any]:
    return {
        "counter": trainer.counter,
        "model": trainer.model,
        "task": trainer.task,
        "updater": trainer.updater,
        "monitor": trainer.monitor,
        "data": trainer.train_data,
        "hooks": trainer.hooks,
    }


def capture(trainer: Trainer) -> dict[str, Any]:
    """The state, with live tensors in it. Every process must call this."""
    random = rng.get_state(trainer.device)
    version, words, gauss = random["python"]
    random["python"] = (version, struct.pack(f"<{len(words)}I", *words), gauss)
    own = {
        "random": random,
        "meter": trainer.meter.state_dict(),
        "train_scores": trainer.train_scores.state_dict(),
    }
    parts = {name: part.state_dict() for name, part in _parts(trainer).items()}
    if not trainer.ranks.is_main:  # A task or hook may count its own process's batches.
        own["parts"] = {name: _small_entries(parts[name]) for name in ("task", "hooks")}
    return parts | {
        "metrics": trainer.metrics,
        "stop_status": trainer.stop_status,
        "processes": trainer.ranks.gather(own),
    }


def _small_entries(state: dict[str, Any]) -> dict[str, Any]:
    """Copies of the model, and the like, are the same in every process, and are stored once."""

    def is_small(value: Any) -> bool:
        tensors: list[Any] = []
        map_tensors(value, tensors.append)
        sharded = any(hasattr(tensor, "to_local") for tensor in tensors)
        return not sharded and sum(t.numel() for t in tensors) <= _MOST_VALUES_APART

    shared = ("val_model", "_checkpoint")
    return {key: value for key, value in state.items() if key not in shared and is_small(value)}


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    ranks, processes = trainer.ranks, state["processes"]
    apart = processes[ranks.rank].get("parts", {}) if len(processes) == ranks.size else {}
    for name, part in _parts(trainer).items():
        part.load_state_dict(state[name] | apart[name] if name in apart else state[name])
    trainer.metrics = dict(state["metrics"])
    trainer.stop_status = state["stop_status"]
    if len(processes) != ranks.size:
        trainer.meter.load_merged([process["meter"] for process in processes])
        if ranks.is_main:
            trainer.train_scores.load_merged([process["train_scores"] for process in processes])
        # The old streams don't map onto another number of processes.
        seed = rng.derive_seed(trainer.seed, "train", ranks.rank, trainer.counter.step)
        rng.seed_all(seed, trainer.device)
        return
    own = processes[ranks.rank]
    trainer.meter.load_state_dict(own["meter"])
    trainer.train_scores.load_state_dict(own["train_scores"])
    version, packed, gauss = own["random"]["python"]
    words = struct.unpack(f"<{len(packed) // 4}I", packed)
    rng.set_state(own["random"] | {"python": (version, words, gauss)}, trainer.device)
