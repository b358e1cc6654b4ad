"""Permutation importance: how much the loss grows when a column is shuffled among the rows."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from runner.common.tensors import rng
from runner.data.array_data import ArrayData
from runner.data.preprocessing import Preprocessing
from runner.inference.explain.outcomes import Judge
from runner.store.explanation import Importance, Importances
from runner.tasks import batches

MOST_ROWS, _MOST_REPEATS, _MOST_UNNAMED = 10_000, 20, 200
_BATCH_ROWS, _Z_95 = 512, 1.96


def feature_groups(data: ArrayData, preprocessing: Preprocessing | None) -> dict[str, slice]:
    """Each column's features. Empty unless a row is one vector."""
    inputs = batches.unpack(data.take(torch.arange(1)))[0]
    if not (isinstance(inputs, torch.Tensor) and inputs.dim() == 2) or inputs.is_sparse:
        return {}
    if preprocessing and (columns := preprocessing.input_columns):
        return {column.name: column.features for column in columns}
    count = inputs.shape[1] if inputs.shape[1] <= _MOST_UNNAMED else 0
    return {f"x[{place}]": slice(place, place + 1) for place in range(count)}


def importances(
    judge: Judge,
    data: ArrayData,
    groups: Mapping[str, slice],
    repeats: int | None,
    show: Callable[[float], None],
) -> Importances | None:
    """`show` is told the share that is done. None if no row counts."""
    shuffler = rng.generator(judge.trained.config.settings.seed, "explain")
    rows = torch.randperm(len(data), generator=shuffler)[:MOST_ROWS].sort().values
    repeats = repeats or min(_MOST_REPEATS, -(-MOST_ROWS // len(rows)))
    orders = [rows[torch.randperm(len(rows), generator=shuffler)] for _ in range(repeats)]
    parts = []
    for first in range(0, len(rows), _BATCH_ROWS):
        some = slice(first, first + _BATCH_ROWS)
        inputs, target, weight = batches.unpack(data.take(rows[some]))
        labels = (target,) if weight is None else (target, weight)
        plain = judge.outcomes((inputs.clone(), *labels), as_trained=True)
        growth = np.zeros((len(plain), len(groups)))
        for repeat, order in enumerate(orders):
            others = batches.unpack(data.take(order[some]))[0]
            for place, features in enumerate(groups.values()):
                mixed = inputs.clone()
                mixed[:, features] = others[:, features]
                loss = judge.outcomes((mixed, *labels), as_trained=True).loss
                growth[:, place] += ((loss - plain.loss) * plain.weight).sum(1) / repeats
            show((first + len(plain) * (repeat + 1) / repeats) / len(rows))
        parts.append((plain.weight.sum(1), (plain.loss * plain.weight).sum(1), growth))
    weights, losses, growth = map(np.concatenate, zip(*parts, strict=True))
    if not (total := weights.sum()):
        return None
    base, means = losses.sum() / total, growth.sum(0) / total
    margins = _Z_95 * np.linalg.norm(growth - np.outer(weights, means), axis=0) / total

    def increase(grown: float) -> float:
        return float(judge.in_metric(base + grown) - judge.in_metric(base))

    columns = [
        Importance(
            column=name,
            increase=increase(mean),
            low=increase(mean - margin),
            high=increase(mean + margin),
        )
        for name, mean, margin in zip(groups, means, margins, strict=True)
    ]
    columns.sort(key=lambda column: -column["increase"])
    return {"metric": judge.metric, "rows": len(rows), "repeats": repeats, "columns": columns}
