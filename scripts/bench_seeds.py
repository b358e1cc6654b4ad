"""How often `sweep.seeds=auto` errs, and how many runs it saves, on simulated values.

    python scripts/bench_seeds.py [errors] [savings] [--sweeps 1000]

The decisions are runner's own. The fixed design is `sweep.seeds=N` with the leaderboard's test.
"""

import argparse
from collections.abc import Callable

import numpy as np

from runner.results.race import decide, sample_of
from runner.results.uncertainty import Verdict, difference

Shape = tuple[int, int]
"""Settings and seeds."""
NOISES: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    "normal": lambda draws, shape: draws.normal(size=shape),
    "spreads from 1 to 10": lambda draws, shape: (
        draws.normal(size=shape) * np.geomspace(1, 10, shape[0])[:, None]
    ),
    "correlated, 0.9": lambda draws, shape: draws.normal(size=shape) + draws.normal(0, 3, shape[1]),
    "errors in 50 rows": lambda draws, shape: draws.binomial(50, 0.03, shape) / 50,
    "two values": lambda draws, shape: draws.integers(2, size=shape).astype(float),
    "identical": lambda draws, shape: np.full(shape, 0.25),
}
GAPS = {
    "2 settings, 2 sd apart": [0, 2],
    "2 settings, 1 sd apart": [0, 1],
    "8 settings, 2 sd between each": [0, 2, 4, 6, 8, 10, 12, 14],
    "12 settings, 1 at 2 sd and 10 at 10 sd": [0, 2] + [10] * 10,
}


def error_rate(noise: str, settings: int, most: int, sweeps: int) -> float:
    """The share of sweeps of equal settings in which any is dropped."""
    draws, errors = np.random.default_rng(0), 0
    for _ in range(sweeps):
        losses = dict(enumerate(NOISES[noise](draws, (settings, most)).tolist()))
        errors += len(decide(losses, most, 0)[0]["settings"]) < settings
    return errors / sweeps


def race(losses: np.ndarray) -> tuple[bool, int]:
    """Whether the first setting leads clearly, and the runs that it took."""
    seen: dict[int, list[float]] = {number: [] for number in range(len(losses))}
    while (verdict := decide(seen, losses.shape[1], 0)[0])["outcome"] == "open":
        for number in verdict["settings"]:
            seen[number] = losses[number, : verdict["seeds"]].tolist()
    return verdict["settings"] == [0], sum(map(len, seen.values()))


def leads_clearly(losses: np.ndarray) -> bool:
    best, *others = map(sample_of, losses.tolist())
    found = (difference(other, best, len(losses)) for other in others)
    return all(each.verdict is Verdict.CLEAR and each.mean > 0 for each in found)


def savings(gaps: list[int], most: int, sweeps: int) -> tuple[float, float, int]:
    """The race's power and mean runs, and the fewest runs of a fixed design with that power."""
    worlds = np.random.default_rng(0).normal(np.c_[gaps], size=(sweeps, len(gaps), 2 * most))
    power, runs = np.mean([race(losses[:, :most]) for losses in worlds], axis=0)
    for seeds in range(3, 2 * most):
        if np.mean([leads_clearly(losses[:, :seeds]) for losses in worlds]) >= power:
            break
    return power, runs, seeds * len(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["errors", "savings"])
    parser.add_argument("--sweeps", type=int, default=1000)
    given = parser.parse_args()
    for noise in NOISES if "errors" in given.parts else ():
        for settings, most in ((2, 10), (2, 30), (8, 10)):
            rate = error_rate(noise, settings, most, given.sweeps)
            print(f"{noise}, {settings} settings, max_seeds={most}: {rate:.1%}", flush=True)
    for name, gaps in GAPS.items() if "savings" in given.parts else ():
        power, runs, fixed = savings(gaps, 20, given.sweeps // 5)
        print(f"{name}: power {power:.0%}, {runs:.1f} runs against {fixed}", flush=True)


if __name__ == "__main__":
    main()
