"""Peak memory of whole processes, beyond a tiny model's, as a multiple of the weights.

    python scripts/bench_memory.py [--gigabytes 1.2]

The labels are noise, so the best weights stay behind the last ones, and both must be kept.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from benchmarks.processes import RUNNER, measure

WIDTH = 4096
OPTIMIZERS = {
    "SGD": (["optimizer=sgd", "optimizer.momentum=0"], 3),
    "AdamW": (["optimizer=adamw"], 7),
}
"""With the least that they can take: weights, gradients, state, and one copy of what is saved."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1.2)
    layers = round(parser.parse_args().gigabytes * 1e9 / (4 * WIDTH**2))
    print("| Optimizer | Least | Training | Resumed |\n|---|---|---|---|")
    for name, (words, least) in OPTIMIZERS.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder, random = Path(temporary), np.random.default_rng(0)
            np.savez(folder / "noise.npz", x=random.normal(size=(40, 16)), y=np.arange(40) % 4)
            train = [RUNNER, "train", "data=arrays", "data.path=noise.npz", "trainer.epochs=3"]
            train += [*words, "split.test=0.2", "loader.batch_size=16", "hooks.checkpoint.keep=1"]
            empty = measure(train, folder).peak_bytes
            hidden = f"model.hidden={[WIDTH] * (layers + 1)}"
            first = measure([*train, hidden, "run.dir=large"], folder).peak_bytes
            again = measure([RUNNER, "resume", "large", "trainer.epochs=5"], folder).peak_bytes
            weights = (folder / "large/weights/last.safetensors").stat().st_size
        ratios = " | ".join(f"{(peak - empty) / weights:.2f}" for peak in (first, again))
        print(f"| {name} | {least} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
