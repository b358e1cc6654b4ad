"""How long `runner ls` takes for 1,000 runs, and `show` and `report` for a million metric rows.

The runs are copies of one real run, each with its own id, seed, learning rate and layer size.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "runner"]


def copy_runs(original: Path, runs: Path, count: int) -> None:
    config = (original / "config.yaml").read_text()
    record = json.loads((original / "run.json").read_text())
    result = json.loads((original / "result.json").read_text())
    draw = random.Random(0)
    for number in range(count):
        identifier = f"{draw.getrandbits(32):08x}"
        folder = runs / f"20250101-000000-mlp-digits-{identifier}"
        folder.mkdir(parents=True)
        text = config.replace("seed: 0", f"seed: {number}", 1)
        text = text.replace("lr: 0.001", f"lr: {draw.uniform(1e-3, 1e-1):.6f}")
        text = text.replace("hidden: [64]", f"hidden: [{draw.randrange(16, 512)}]")
        result["best"]["value"] = draw.random()
        (folder / "config.yaml").write_text(text)
        (folder / "run.json").write_text(json.dumps(record | {"id": identifier}, indent=2))
        (folder / "result.json").write_text(json.dumps(result, indent=2))
        (folder / ".runner.lock").touch()


def lengthen(run: Path, rows: int) -> None:
    draw = random.Random(0)
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, rows + 1):
            loss = 2 / step**0.3 + draw.random() / 20
            row = {"step": step, "epoch": step // 1000, "train/loss": loss, "lr": 1e-3 / step**0.5}
            if step % 1000 == 0:
                row |= {"val/loss": loss * 1.1, "val/accuracy": 1 - loss / 2}
            file.write(json.dumps(row) + "\n")


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(words: list[str], repeats: int) -> None:
    walls, cpus = [], []
    for _ in range(repeats):
        began, used = time.perf_counter(), cpu_seconds()
        subprocess.run([*COMMAND, *words], check=True, stdout=subprocess.DEVNULL)
        walls.append(time.perf_counter() - began)
        cpus.append(cpu_seconds() - used)
    wall, cpu = statistics.median(walls), statistics.median(cpus)
    print(f"{' '.join(words):32} {wall:5.2f} s wall {cpu:5.2f} s CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["RUNNER_CACHE"] = str(Path(folder, "cache"))
        train = [*COMMAND, "train", "run.dir=long", "trainer.epochs=1"]
        subprocess.run(train, check=True, stdout=subprocess.DEVNULL)
        copy_runs(Path("long"), Path("runs"), options.runs)
        lengthen(Path("long"), options.rows)
        print(f"{options.runs:,} runs, {options.rows:,} rows; medians of {options.repeats}")
        for line in ("--help", "ls", "ls --json --sort best", "show long", "report long"):
            measure(line.split(), options.repeats)
        os.chdir("..")


if __name__ == "__main__":
    main()
