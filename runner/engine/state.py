"""A trainer's state as a mapping of its parts' states, and back."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

from runner.engine import streams

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer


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
    random = streams.capture(trainer.device)
    version, words, gauss = random["python"]
    random["python"] = (version, struct.pack(f"<{len(words)}I", *words), gauss)
    own = {
        "random": random,
        "meter": trainer.meter.state_dict(),
        "train_scores": trainer.train_scores.state_dict(),
    }
    return {name: part.state_dict() for name, part in _parts(trainer).items()} | {
        "metrics": trainer.metrics,
        "stop_status": trainer.stop_status,
        "processes": trainer.ranks.gather(own),
    }


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    for name, part in _parts(trainer).items():
        part.load_state_dict(state[name])
    trainer.metrics = dict(state["metrics"])
    trainer.stop_status = state["stop_status"]
    ranks, processes = trainer.ranks, state["processes"]
    if len(processes) != ranks.size:
        # The old streams and part-counted scores don't map onto another number of processes.
        trainer.meter.load_state_dict(processes[0]["meter"])
        seed = streams.derive(trainer.seed, "train", ranks.rank, trainer.counter.step)
        streams.seed_all(seed, trainer.device)
        return
    own = processes[ranks.rank]
    trainer.meter.load_state_dict(own["meter"])
    trainer.train_scores.load_state_dict(own["train_scores"])
    version, packed, gauss = own["random"]["python"]
    words = struct.unpack(f"<{len(packed) // 4}I", packed)
    streams.restore(own["random"] | {"python": (version, words, gauss)}, trainer.device)
