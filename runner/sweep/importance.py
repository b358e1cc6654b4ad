"""How much each key matters: its main effect on the settings' ranks.

Ranks, so that one setting that blew up doesn't decide. Optuna's fANOVA would add the import of
scikit-learn to every sweep, and its PED-ANOVA sees only the best tenth, which is one setting here.
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

FEWEST_SETTINGS = 8


def importance(
    params: Sequence[Mapping[str, Any]], values: Sequence[float]
) -> dict[str, float] | None:
    """Shares that sum to 1, largest first. None if there is too little to tell from."""
    keys = list(dict.fromkeys(key for row in params for key in row))
    if len(values) < FEWEST_SETTINGS or len(keys) < 2:
        return None
    ranks = _ranks(values)
    middle = fmean(ranks)
    groups = {key: _grouped([row.get(key) for row in params], ranks) for key in keys}
    squares = {k: sum(len(g) * (fmean(g) - middle) ** 2 for g in groups[k]) for k in keys}
    # A key with more values explains more by chance: one unit of noise for each value.
    unexplained = sum((rank - middle) ** 2 for rank in ranks) - sum(squares.values())
    freedom = len(ranks) - 1 - sum(len(each) - 1 for each in groups.values())
    noise = max(0.0, unexplained) / max(1, freedom)
    effects = {key: max(0.0, squares[key] - (len(groups[key]) - 1) * noise) for key in keys}
    if not (total := sum(effects.values())):
        return None
    return {key: effects[key] / total for key in sorted(keys, key=lambda key: -effects[key])}


def _ranks(values: Sequence[float]) -> list[float]:
    order = sorted(values)
    return [(bisect_left(order, value) + bisect_right(order, value)) / 2 for value in values]


def _grouped(column: list[Any], ranks: list[float]) -> list[list[float]]:
    """The ranks by the key's value, or by ranges of it if few values come twice."""
    count = len(ranks)
    labels: list[Any] = [json.dumps(value) for value in column]
    if len(set(labels)) > count / 2 and all(type(value) in (int, float) for value in column):
        labels = [int(rank * round(count**0.4) / count) for rank in _ranks(column)]
    groups: dict[Any, list[float]] = {}
    for label, rank in zip(labels, ranks, strict=True):
        groups.setdefault(label, []).append(rank)
    return list(groups.values())
