"""A long run, and a large checkpoint. Run as `endurance.py long|checkpoint`."""

import statistics
import sys
import time
from itertools import pairwise

import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner
from runner.config import compose
from runner.display.output import Output
from runner.experiment import lifecycle
from runner.hooks import Checkpoint


def long_run(steps: int = 100_000) -> None:
    readings = []

    class Gauge(runner.Hook):
        def on_due(self, trainer: runner.Trainer) -> None:
            readings.append((time.perf_counter(), psutil.Process().memory_info().rss / 2**20))

    every = steps // 100
    hooks = {"gauge": Gauge(runner.Schedule(every, "step"))}
    result = lifecycle.train(compose([f"trainer.steps={steps}"]), Output(quiet=True), hooks)
    assert result.status == "finished", result.error
    print("| Steps | µs a step | Memory, MiB |\n|---|---|---|")
    for first in (0, 45, 89):
        part = readings[first : first + 11]
        each = statistics.median(b[0] - a[0] for a, b in pairwise(part))
        span = f"{(first + 1) * every:,} to {(first + 11) * every:,}"
        print(f"| {span} | {1e6 * each / every:.0f} | {part[-1][1]:.0f} |")


def large_checkpoint() -> None:
    stalls, copies = [], []

    class Timed(Checkpoint):
        def on_due(self, trainer: runner.Trainer) -> None:
            self._writer.wait()  # As when checkpoints are further apart than a write takes.
            moments = [t for state in trainer.optimizer.state.values() for t in state.values()]
            began = time.perf_counter()
            kept = [tensor.detach().clone() for tensor in (*model.parameters(), *moments)]
            copies.append(time.perf_counter() - began)
            del kept
            began = time.perf_counter()
            super().on_due(trainer)
            stalls.append(time.perf_counter() - began)

    model = nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(25)))
    data = TensorDataset(torch.randn(8, 2000), torch.zeros(8, dtype=torch.int64))
    saver = Timed("large", keep=1)
    runner.Trainer(model, hooks=[saver], device="cpu").fit(data, epochs=5)
    stall, copy = statistics.median(stalls), statistics.median(copies)
    print(f"100M parameters and AdamW: training waits {stall:.2f} s; a copy takes {copy:.2f} s")


if __name__ == "__main__":
    {"long": long_run, "checkpoint": large_checkpoint}[sys.argv[1]]()
