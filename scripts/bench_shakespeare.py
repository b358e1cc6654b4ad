"""`experiment=shakespeare` against a plain loop with nanoGPT's CPU settings, as whole processes.

    python scripts/bench_shakespeare.py TEXT_FILE [--repeats 3] [--threads 1]

Both hold out the last tenth of the characters, and are scored once, after training, on all of it
in consecutive windows of 64. Repeat N uses seed N, and runner starts with an empty cache each time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PUBLISHED_LOSS = 1.88
PEER = Path(__file__).with_name("benchmarks") / "plain_gpt.py"


def measure(command: list[str], threads: int) -> dict[str, float]:
    """The command must print a JSON object with `metrics`."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "RUNNER_CACHE": folder}
        printed, log = Path(folder, "out.json"), Path(folder, "log.txt")
        with printed.open("w") as out, log.open("w") as err:
            start = time.perf_counter()
            run = subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=err)
            _, status, usage = os.wait4(run.pid, 0)
            wall = time.perf_counter() - start
        if status:
            sys.exit(log.read_text())
        loss = json.loads(printed.read_text())["metrics"]["val/loss"]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**20
    return {"loss": loss, "wall": wall, "cpu": usage.ru_utime + usage.ru_stime, "peak": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="such as the Tiny Shakespeare file of char-rnn")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    text = arguments.text.resolve(strict=True)
    train = [sys.executable, "-m", "runner", "train", "--json", "experiment=shakespeare"]
    commands = {
        "runner": [*train, f"data.path='{text}'", "trainer.device=cpu"],
        "nanoGPT's settings": [sys.executable, str(PEER.resolve()), str(text)],
    }
    results: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for seed in range(arguments.repeats):
        for name, command in commands.items():
            flag = "seed" if name == "runner" else "--seed"
            results[name].append(found := measure([*command, f"{flag}={seed}"], arguments.threads))
            print(f"{name}, seed {seed}: {found['loss']:.3f} in {found['wall']:.1f} s", flush=True)
    print(
        "\n| | Validation loss | Seconds | CPU seconds | Peak memory, MiB |\n|---|---|---|---|---|"
    )
    medians = {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in results.items()
    }
    for name, each in medians.items():
        print("| {} | {loss:.3f} | {wall:.1f} | {cpu:.1f} | {peak:.0f} |".format(name, **each))
    ours, theirs = medians.values()
    reached = sum(run["loss"] <= PUBLISHED_LOSS for run in results["runner"])
    print(
        f"\nrunner reached {PUBLISHED_LOSS} in {reached} of {arguments.repeats} runs, and was "
        f"{theirs['wall'] / ours['wall']:.1f} times faster ({theirs['cpu'] / ours['cpu']:.1f} in "
        "CPU time)."
    )


if __name__ == "__main__":
    main()
