"""`experiment=shakespeare` against a plain loop with nanoGPT's CPU settings, as whole processes.

    python scripts/bench_shakespeare.py TEXT_FILE [--repeats 3] [--threads 1]

Both hold out the last tenth of the characters, and are scored once, after training, on all of it
in consecutive windows of 64. Repeat N uses seed N, and runner starts with an empty cache each time.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import RUNNER, measure

PUBLISHED_LOSS = 1.88
PEER = Path(__file__).resolve().with_name("benchmarks") / "plain_gpt.py"


class Outcome(NamedTuple):
    loss: float
    seconds: float
    cpu_seconds: float
    peak_mib: float

    def row(self, name: str) -> str:
        return "| {} | {:.3f} | {:.1f} | {:.1f} | {:.0f} |".format(name, *self)


def contenders(text: Path, seed: int) -> dict[str, list[object]]:
    ours = ["experiment=shakespeare", f"data.path='{text}'", "trainer.device=cpu", f"seed={seed}"]
    return {
        "runner": [RUNNER, "train", "--json", *ours],
        "nanoGPT's settings": [sys.executable, PEER, text, f"--seed={seed}"],
    }


def train(words: list[object], threads: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        environment = {"OMP_NUM_THREADS": str(threads), "RUNNER_CACHE": f"{folder}/cache"}
        done = measure(words, Path(folder), environment)
    loss = json.loads(done.output)["metrics"]["val/loss"]
    return Outcome(loss, done.seconds, done.cpu_seconds, done.peak_bytes / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="such as the Tiny Shakespeare file of char-rnn")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    text = options.text.resolve(strict=True)
    print("| | Validation loss | Seconds | CPU seconds | Peak memory, MiB |\n|---|---|---|---|---|")
    found: dict[str, list[Outcome]] = {}
    for seed in range(options.repeats):
        for name, words in contenders(text, seed).items():
            found.setdefault(name, []).append(outcome := train(words, options.threads))
            print(outcome.row(f"{name}, seed {seed}"), flush=True)
    ours, theirs = medians = [
        Outcome(*map(statistics.median, zip(*runs, strict=True))) for runs in found.values()
    ]
    for name, median in zip(found, medians, strict=True):
        print(median.row(f"{name}, median"))
    reached = sum(run.loss <= PUBLISHED_LOSS for run in found["runner"])
    print(
        f"\nrunner reached {PUBLISHED_LOSS} in {reached} of {options.repeats} runs, and was "
        f"{theirs.seconds / ours.seconds:.1f} times faster "
        f"({theirs.cpu_seconds / ours.cpu_seconds:.1f} in CPU time)."
    )


if __name__ == "__main__":
    main()
