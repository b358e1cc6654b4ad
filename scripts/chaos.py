"""Kill real `runner train` processes at random moments, and compare with an unbroken run.

    python scripts/chaos.py --kills 200

The model has dropout and batch norm, the data draws from all three global generators, and the run
uses accumulation, a schedule, EMA, early stopping and a test split. Exits 1 on any difference.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

PROJECT = """
import random

import numpy as np
import torch
from torch import nn


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(250, 12)
        self.targets = (self.x[:, :3] + torch.randn(250, 3)).argmax(1)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(12) + float(np.random.normal()) + random.random()
        return self.x[index] + 0.1 * noise, self.targets[index]


def net():
    first = [nn.Linear(12, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*first, nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3))
"""
SETTINGS = [
    *("model._target_=chaotic.net", "data._target_=chaotic.Noisy", "split.test=0.1"),
    *("loader.batch_size=8", "trainer.accumulate=3", "trainer.threads=1"),
    *("scheduler=cosine", "task.ema=0.9", "task.evaluate_training=true"),
    *("hooks.log.every=3", "hooks.evaluate={every:5,unit:step}", "hooks.early_stop.patience=1000"),
    *("hooks.checkpoint={every:7,unit:step}", "allow=[augmented_held_out]"),
]
# The chance of each way to die. kill -9 is the hardest on the files, so it is the commonest.
WAYS = {"kill": 5, "kill while saving": 3, "kill while starting": 1, "SIGTERM": 1, "SIGINT": 1}


class Bench:
    def __init__(self, folder: Path, epochs: int, seed: int, device: str = "cpu") -> None:
        self.folder = folder
        self.random = random.Random(seed)
        self.settings = [*SETTINGS, f"trainer.epochs={epochs}", f"trainer.device={device}"]
        self.tally: Counter[str] = Counter()
        (folder / "chaotic.py").write_text(PROJECT)

    def start(self, run: str, workers: int) -> subprocess.Popen[str]:
        """Either way of going on: the same command again, or `runner resume`."""
        words = ["train", f"run.dir={run}", f"loader.workers={workers}", *self.settings]
        if (self.folder / run / "run.json").exists() and self.random.random() < 0.5:
            words = ["resume", run]
        return subprocess.Popen(
            [sys.executable, "-m", "runner", *words],
            cwd=self.folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def kill(self, process: subprocess.Popen[str], run: Path) -> None:
        way = self.random.choices(list(WAYS), list(WAYS.values()))[0]
        if way == "kill while starting":
            time.sleep(self.random.uniform(0, 3))
        else:
            rows = run / "metrics.jsonl"
            for _ in range(self.random.randint(1, 12)):  # By progress, whatever the machine's pace.
                before = _changed_at(rows)
                _wait(process, lambda before=before: _changed_at(rows) != before)
            time.sleep(self.random.uniform(0, 0.03))
        if way == "kill while saving":
            _wait(process, lambda: _is_saving(run))
        if process.poll() is not None:
            return
        if way.startswith("SIG"):
            os.killpg(process.pid, getattr(signal, way))  # As a terminal or a scheduler does.
        else:
            process.kill()
        if process.wait(60) != 0:
            self.tally[way] += 1
            self.tally["left a half-written file"] += _is_saving(run)

    @property
    def kills(self) -> int:
        return sum(self.tally[way] for way in WAYS)

    def complete(self, run: str, workers: int, until_kills: int) -> None:
        while True:
            process = self.start(run, workers)
            if self.kills < until_kills:
                self.kill(process, self.folder / run)
            # The pipe closes only when the loader's workers are gone too.
            errors = process.communicate(timeout=600)[1]
            if process.returncode == 0:
                return
            if process.returncode not in (-9, -15, -2, 130, 143) or "damaged" in errors:
                sys.exit(f"{run} exited with {process.returncode}:\n{errors}")

    def outcome(self, run: str) -> dict[str, object]:
        from safetensors.numpy import load_file

        folder = self.folder / run
        result = json.loads((folder / "result.json").read_text())
        found: dict[str, object] = {"result.json": result | {"dir": None, "seconds": None}}
        found["metrics.jsonl"] = (folder / "metrics.jsonl").read_bytes()
        for which in ("last", "best"):
            weights = load_file(folder / "weights" / f"{which}.safetensors")
            found[f"{which} weights"] = {name: value.tobytes() for name, value in weights.items()}
        return found


def _changed_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _is_saving(run: Path) -> bool:
    return any(run.glob("*/.*"))


def _wait(process: subprocess.Popen[str], condition: Callable[[], bool]) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.001)


def compare(bench: Any, expected: dict[str, object], kills: int) -> NoReturn:
    """Complete runs until there have been `kills`, and exit with 1 if any differs."""
    runs = different = 0
    while bench.kills < kills:
        runs += 1
        bench.complete(f"run{runs}", workers=2 * (runs % 2), until_kills=kills)
        found = bench.outcome(f"run{runs}")
        wrong = [name for name in expected if found[name] != expected[name]]
        different += bool(wrong)
        verdict = f"DIFFERS in {', '.join(wrong)}" if wrong else "identical"
        print(f"run {runs}: {verdict}; {bench.kills} kills so far", flush=True)
    print(", ".join(f"{way}: {count}" for way, count in bench.tally.most_common()))
    print(f"{bench.kills} kills in {runs} runs, {different} differ from the unbroken run")
    sys.exit(1 if different else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=40, help="the length of each run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.epochs, options.seed, options.device)
        bench.complete("unbroken", workers=0, until_kills=0)
        compare(bench, bench.outcome("unbroken"), options.kills)


if __name__ == "__main__":
    main()
