"""`sweep.seeds=auto`: which settings are clearly behind, and when the rest have had enough seeds.

Round n sees only each setting's first n values. So the decision is the same in whatever order the
trials ended, and however often the sweep was resumed.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from runner.results.uncertainty import FIRST_LOOK, Repeat, Sample, Split, Verdict, difference
from runner.store.sweep_records import Entrant, SweepVerdict


def decide(
    losses: Mapping[int, Sequence[float]], most: int, margin: float
) -> tuple[SweepVerdict, dict[int, Entrant]]:
    """The verdict, and how each setting stands. `losses` has each one's values, seed by seed.

    An `open` verdict asks for its `settings` to be brought to its number of `seeds`.
    """
    entrants = {number: Entrant(role="rival", p=None) for number in losses}
    verdict = SweepVerdict(outcome="undecided", settings=list(losses), seeds=0, margin=margin)
    for seeds in range(FIRST_LOOK, most + 1):
        verdict["seeds"], left = seeds, verdict["settings"]
        if any(len(losses[number]) < seeds for number in left):
            return verdict | {"outcome": "open"}, entrants
        if len(left) < 2:
            return verdict | {"outcome": "unopposed"}, entrants
        leader, *rivals = sorted(left, key=lambda number: sum(losses[number][:seeds]))
        samples = {number: sample_of(losses[number][:seeds]) for number in left}
        entrants[leader], verdict["settings"] = Entrant(role="leader", p=None), [leader]
        for number in rivals:
            found = difference(samples[number], samples[leader], len(losses), is_sequential=True)
            is_behind = found.verdict is Verdict.CLEAR
            entrants[number] = Entrant(role="dropped" if is_behind else "rival", p=found.p_adjusted)
            if not is_behind:
                verdict["settings"].append(number)
        if len(verdict["settings"]) == 1:
            return verdict | {"outcome": "leads"}, entrants
        # A tie needs every pair to pass, so it needs no correction for their number.
        pairs = combinations(verdict["settings"], 2)
        if all(_is_within(margin, samples[one], samples[other]) for one, other in pairs):
            return verdict | {"outcome": "tie"}, entrants
    return verdict, entrants


def sample_of(values: Sequence[float]) -> Sample:
    return {Repeat(str(seed), Split()): np.asarray(value) for seed, value in enumerate(values)}


def _is_within(margin: float, one: Sample, other: Sample) -> bool:
    interval = difference(one, other, is_sequential=True).interval
    return interval is not None and max(map(abs, interval)) <= margin
