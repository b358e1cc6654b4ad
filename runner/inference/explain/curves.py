"""Calibration, and precision and recall by threshold."""

import numpy as np

from runner.inference.explain.outcomes import Outcomes, ratio
from runner.store.explanation import Bin, Scores, Threshold

BINS = 10
_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def calibration(found: Outcomes, are_probabilities: bool) -> tuple[list[Bin], Scores]:
    """Probabilities fall in bins of equal width, and numbers in bins of equal count."""
    counted = found[found.weight > 0]
    edges = np.arange(BINS + 1) / BINS
    edges = edges if are_probabilities else np.quantile(counted.predicted, edges)
    places = np.searchsorted(edges[1:-1], counted.predicted)
    bins, gap = [], 0.0
    for place in np.unique(places):
        part = counted[places == place]
        predicted, observed = part.mean(part.predicted) or 0.0, part.mean(part.true) or 0.0
        low, high = edges[place : place + 2].tolist()
        bins.append(Bin(low=low, high=high, rows=len(part), predicted=predicted, observed=observed))
        gap += part.weight.sum() * abs(predicted - observed)
    return bins, {"calibration_error": ratio(gap, counted.weight.sum())}


def thresholds(found: Outcomes, all_have_one: bool) -> tuple[list[Threshold], float | None]:
    """A row for each usual threshold and for that of the best F1, and which that is.

    With `all_have_one`, every row has a class to be found, and only the likeliest is offered.
    """
    counted = found[found.weight > 0]
    order = np.argsort(-counted.predicted, kind="stable")
    falling, weights = counted.predicted[order], counted.weight[order]
    flagged = np.append(0, weights.cumsum())
    hits = np.append(0, (weights * counted.true[order]).cumsum())
    wanted = flagged[-1] if all_have_one else hits[-1]

    def at(threshold: float) -> Threshold:
        count = np.searchsorted(-falling, -threshold, side="right")
        return {
            "threshold": threshold,
            "precision": ratio(hits[count], flagged[count]),
            "recall": ratio(hits[count], wanted),
            "f1": ratio(2 * hits[count], flagged[count] + wanted),
            "flagged": float(flagged[count] / flagged[-1]),
        }

    best = None
    if wanted and not all_have_one:
        counts = np.flatnonzero(np.diff(falling, append=-1)) + 1  # Ties stay together.
        count = counts[np.argmax(hits[counts] / (flagged[counts] + wanted))]
        best = _roundest(falling[count] if count < len(falling) else 0.0, falling[count - 1])
    return [at(each) for each in sorted({*_THRESHOLDS, *filter(None, [best])})], best


def _roundest(low: float, high: float) -> float:
    """A number between them with few digits, so that it decides the same when it is typed in."""
    middle = float(low + high) / 2
    shortened = (float(f"{middle:.{digits}g}") for digits in range(1, 17))
    return next((each for each in shortened if low < each < high), middle)
