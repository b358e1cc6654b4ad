"""A sweep of the digits MLP, beside Hydra's multirun with Lightning. Both are whole processes.

    python scripts/bench_sweep.py [--trials 32] [--repeats 1]

Each trial trains for 20 epochs, and validates and saves a checkpoint after every one. Both sides
run with their defaults, so Hydra's trials follow one another, each with all the cores.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BASELINE = Path(__file__).resolve().parent / "benchmarks" / "hydra_lightning.py"


def timed(command: list[str], trials: int, saved: str) -> float:
    """Seconds, in an empty folder. `saved` matches a file that each trial must leave."""
    threads = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    environment = {name: value for name, value in os.environ.items() if name not in threads}
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        found = len({path.parent for path in Path(folder).rglob(saved)})
    if done.returncode or found != trials:
        sys.exit(f"{command} left {found} of {trials} results:\n{done.stderr[-3000:]}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    trials = options.trials
    rates = ",".join(f"{1e-4 * 100 ** (n / trials):.6g}" for n in range(trials))
    sides = {
        "runner": ([str(Path(sys.executable).with_name("runner")), "sweep"], "last.safetensors"),
        "Hydra + Lightning": ([sys.executable, str(BASELINE), "--multirun"], "*.ckpt"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(options.repeats):  # In turns, so that a noisy machine hurts both alike.
        for name, (command, saved) in sides.items():
            seconds[name].append(timed([*command, f"optimizer.lr={rates}"], trials, saved))
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    print(f"| {trials} trials, {os.cpu_count()} cores | Seconds | Time / runner's |\n|---|---|---|")
    for name, median in medians.items():
        print(f"| {name} | {median:.1f} | {median / medians['runner']:.1f} |")


if __name__ == "__main__":
    main()
