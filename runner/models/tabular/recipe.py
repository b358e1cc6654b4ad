"""The settings of `model=tabular` that depend on a table's size: the fact `tabular`."""

from typing import TypedDict

from torch import Tensor

from runner.models.tabular.inputs import distinct_values

_MOST_NUMBERS = 128
"""More than this are pixels, spectra or the like, where no single value means much."""
_SMALL = 5_000
_WIDE = 100
_WORK = 1.4e11
"""Multiply-accumulates in all the forward passes. Training then takes a CPU about 30 seconds."""


class Recipe(TypedDict):
    numbers: int
    embedding: int
    members: int
    dropout: float
    input_dropout: float
    l2: float
    batch_size: int
    steps: int
    gentle_steps: int
    warmup: float
    evaluate_every: int


def recipe_for(sample: Tensor, rows: int, is_regression: bool) -> Recipe:
    """For `rows` training rows, of which `sample` has some, shaped (N, features)."""
    features, numbers = sample.shape[1], int((distinct_values(sample) > 0).sum())
    numbers = numbers if numbers <= _MOST_NUMBERS else 0
    embedding = max(2, min(6, 150 // max(1, numbers)))
    # A small table is short of rows, and gains from averaging; a large one is short of steps.
    members, share = (5, 160) if rows < _SMALL else (3, 320)
    batches = -(-rows // (members * share))
    batch_size = -(-rows // batches)  # Equal ones, as a last batch of a few rows is a bad step.
    work_a_row = 128 * (features + numbers * embedding) + 1500 * numbers + 40_000
    steps = min(_WORK / (work_a_row * members * share), 1000 if is_regression else 600)
    steps = steps if rows < _SMALL else _WORK / (work_a_row * members * share)
    steps = max(steps, 400, min(8 * batches, 20_000))
    evaluate_every = max(10, round(steps / 600) * 10)
    steps = round(steps / evaluate_every) * evaluate_every
    gentle_steps = min(steps // 3, 200)
    # A class says less than a number does, so it takes more to keep from memorising it.
    is_prone = not is_regression or features > _WIDE
    return Recipe(
        numbers=numbers,
        embedding=embedding,
        members=members,
        dropout=0.2 if is_prone else 0.08,
        input_dropout=0.1 if is_prone else 0.0,
        l2=float(f"{(0.05 if is_regression else 0.5) / (rows * members):.2g}"),
        batch_size=batch_size,
        steps=steps,
        gentle_steps=gentle_steps,
        warmup=round(gentle_steps / steps, 3),
        evaluate_every=evaluate_every,
    )
