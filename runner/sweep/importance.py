"""How much each key matters: its main effect on the settings' ranks.

Ranks keep one diverged setting from dominating. Optuna's fANOVA would add the import of
scikit-learn to every sweep, and its PED-ANOVA sees only the best tenth, which is one setting here.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from statistics import fmean

FEWEST_SETTINGS = 8
_ROUNDS = 8


def importance(
    params: Sequence[Mapping[str, object]], values: Sequence[float]
) -> dict[str, float] | None:
    """Each key's share of 1, largest first. None with too few settings or keys, or no effect."""
    keys = list(dict.fromkeys(key for row in params for key in row))
    if len(values) < FEWEST_SETTINGS or len(keys) < 2:
        return None
    groups = {key: _grouped([row.get(key) for row in params]) for key in keys}
    ranks = _ranks(values)
    middle = fmean(ranks)
    residuals = [rank - middle for rank in ranks]
    fitted = {key: [0.0] * len(groups[key]) for key in keys}
    # Backfitting, because outside a full grid keys are correlated by chance.
    for key in keys * _ROUNDS:
        for index, rows in enumerate(groups[key]):
            shift = fmean([residuals[row] for row in rows])
            fitted[key][index] += shift
            for row in rows:
                residuals[row] -= shift
    # A key with more values explains more by chance: one unit of noise for each value.
    freedom = len(ranks) - 1 - sum(len(each) - 1 for each in groups.values())
    noise = sum(value**2 for value in residuals) / max(1, freedom)
    effects = {}
    for key in keys:
        pairs = zip(groups[key], fitted[key], strict=True)
        explained = sum(len(rows) * effect**2 for rows, effect in pairs)
        effects[key] = max(0.0, explained - (len(groups[key]) - 1) * noise)
    if not (total := sum(effects.values())):
        return None
    return {key: effects[key] / total for key in sorted(keys, key=lambda key: -effects[key])}


def _ranks(values: Sequence[float]) -> list[float]:
    order = sorted(values)
    return [(bisect_left(order, value) + bisect_right(order, value)) / 2 for value in values]


def _grouped(column: list[object]) -> list[list[int]]:
    """The rows by the key's value, or by ranges of it if few values come twice."""
    count = len(column)
    labels: Sequence[object] = [repr(value) for value in column]
    numbers = [v for v in column if isinstance(v, int | float) and not isinstance(v, bool)]
    if len(set(labels)) > count / 2 and len(numbers) == count:
        labels = [int(rank * round(count**0.4) / count) for rank in _ranks(numbers)]
    groups: dict[object, list[int]] = {}
    for row, label in enumerate(labels):
        groups.setdefault(label, []).append(row)
    return list(groups.values())
