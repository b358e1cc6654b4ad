"""Holds runner against a plain loop, and its own resume, eval and predict, on drawn cases.

    python scripts/differential.py 0 1000

The numbers are the first seed and the one after the last. The test suite runs the first few.
"""

import argparse
import sys
import tempfile
import warnings
from contextlib import chdir
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from runner.errors import RunnerWarning
from tests.differential.check import check
from tests.differential.drawn import draw


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    seeds, failures = range(options.first, options.end), 0
    warnings.simplefilter("ignore", RunnerWarning)
    if options.device != "cpu":  # Or rounding would differ between runs, and between layouts.
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.allow_tf32 = False
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            try:
                check(seed, folder, options.device)
            except Exception as error:
                failures += 1
                reason = " ".join(str(error).split())[:400]
                print(f"{seed}: {draw(seed)}\n    {type(error).__name__}: {reason}", flush=True)
    print(f"{failures} of {len(seeds)} cases failed.")
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
