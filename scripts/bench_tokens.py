"""The time and memory of a short `data=tokens` run, as its files grow.

    python scripts/bench_tokens.py [--repeats 3]

The files are sparse: they take no room, and reading them waits for no disk. Each run is a whole
process that trains the default GPT for 5 steps, validates on one batch and saves a checkpoint.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
from benchmarks.processes import RUNNER, measure

SIZES = [(10**6, 1), (10**9, 1), (10**12, 1), (10**12, 1000)]
"""Tokens in all, and shards."""
TRAIN = [
    *(RUNNER, "train", "data=tokens", "data.path=shards", "data.dtype=uint16"),
    *("data.vocabulary=512", "data.context=64", "trainer.steps=5", "hooks.evaluate.batches=1"),
    "trainer.device=cpu",
]


def write_shards(folder: Path, tokens: int, shards: int) -> None:
    folder.mkdir()
    for number in range(shards):
        path = folder / f"{number}.bin"
        np.random.default_rng(number).integers(0, 512, 2048, np.uint16).tofile(path)
        os.truncate(path, 2 * tokens // shards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print("| Tokens | Files | Seconds | CPU seconds | Peak memory, MiB |\n|---|---|---|---|---|")
    for tokens, shards in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_shards(Path(folder, "shards"), tokens, shards)
            runs = [measure(TRAIN, Path(folder), {"OMP_NUM_THREADS": "1"}) for _ in range(repeats)]
        wall, cpu, peak = (statistics.median(run[n] for run in runs) for n in range(3))
        print(
            f"| {tokens:,} | {shards:,} | {wall:.1f} | {cpu:.1f} | {peak / 2**20:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
