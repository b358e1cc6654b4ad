"""The settings of `model=tabular` that depend on a table's size: the fact `tabular`."""

from collections.abc import Sized
from typing import TypedDict

from torch import Tensor
from torch.utils.data import DataLoader

from runner.common.trees import lookup
from runner.config import Config
from runner.data.splits import Splits
from runner.data.targets import Targets
from runner.domains.tables.model import distinct_values, training_features
from runner.errors import ConfigError, warn
from runner.experiment.assembly.facts import task_class
from runner.experiment.assembly.warm_start import WarmStart

_MOST_NUMBERS = 128
"""More numbers than this are pixels, spectra or the like, and get no embeddings."""
_SMALL = 5_000
"""The rows below which a table counts as small."""
_WIDTH = 96
_WORK = 1.3e11
"""Multiply-accumulates in all the forward passes. Training then takes a CPU about half a minute."""
_UPDATE_IN_ROWS = 100
"""The cost of an optimizer step for one member, in forward passes of a row."""


class Recipe(TypedDict):
    varying: int
    numbers: int
    embedding: int
    members: int
    dropout: float
    number_dropout: float
    flag_dropout: float
    plain: float
    softmax: bool
    l2: float
    batch_size: int
    steps: int
    gentle_steps: int
    warmup: float
    evaluate_every: int
    evaluate_from: int | None


def tabular_fact(splits: Splits, config: Config) -> Recipe:
    """The value of `facts.tabular`."""
    if (sample := training_features(splits)) is None:
        raise ConfigError(
            "model=tabular needs samples of (features, target), with the features in one tensor, "
            "as data=table gives them. Choose other data, or another model."
        )
    if splits.val is None and config.follows("trainer.steps", ["facts.tabular"]):
        warn(
            "Without validation data, model=tabular can't keep its best step, and overfits a noisy "
            "table. Set trainer.steps to the best step of a run that had some."
        )
    train = splits.train.dataset if isinstance(splits.train, DataLoader) else splits.train
    rows = len(train) if isinstance(train, Sized) else len(sample)
    settings = config.settings  # A setting that waits for this fact is None.
    chosen = (settings.loader.batch_size, settings.trainer.steps, settings.trainer.epochs)
    recipe = recipe_for(sample, rows, task_class(config).targets, *chosen)
    is_in_steps = lookup(config.tree, "hooks.evaluate.unit") == "step"
    if not (is_in_steps and config.follows("hooks.evaluate.every", ["facts.tabular"])):
        recipe.update({"evaluate_every": 1, "evaluate_from": None})  # The schedule is the user's.
    if (old := WarmStart.of(config)) and isinstance(old_recipe := old.fact("tabular"), dict):
        added = sample.shape[1] - int(str(old.fact("features")))
        if added >= 0:  # The network must have the old one's shape, and read any new features.
            shape = {key: old_recipe[key] for key in ("numbers", "embedding", "members", "plain")}
            recipe |= {**shape, "varying": old_recipe["varying"] + added}  # type: ignore[typeddict-item]
    return recipe


def recipe_for(
    sample: Tensor,
    rows: int,
    targets: str,
    batch_size: int | None = None,
    steps: int | None = None,
    epochs: int | None = None,
) -> Recipe:
    """The settings for `rows` training rows, of which `sample` has some, shaped (N, features).

    The other settings adapt to any `batch_size`, `steps` or `epochs` that the user has chosen.
    """
    is_regression = targets == Targets.NUMBERS
    varying = max(1, int((sample != sample[0]).any(0).sum()))
    numbers = int((distinct_values(sample) > 0).sum())
    numbers = numbers if numbers <= _MOST_NUMBERS else 0
    embedding = max(2, min(6, 150 // max(1, numbers)))
    # A small table is short of rows, and gains from averaging; a large one is short of steps.
    members, share = (8, 144) if rows < _SMALL else (4, 256)
    if batch_size is None:
        batches = -(-rows // (members * share))
        if epochs:  # A few epochs of batches that large would be too few steps.
            batches = max(batches, min(-(-600 // epochs), rows // 32))
        batch_size = -(-rows // batches)  # Equal batches: a short last one is a noisy step.
    batches = -(-rows // batch_size)
    work_per_row = _WIDTH * (varying + numbers * embedding) + 1500 * numbers + 22_000
    affordable = _WORK / (work_per_row * members * (share + _UPDATE_IN_ROWS))
    steps = steps or (epochs or 0) * batches or _steps(rows, batches, is_regression, affordable)
    gentle_steps = min(steps // 8, 100) if is_regression else min(steps // 3, 160)
    every = max(1, steps // 50)
    # A class carries less information than a number, so a classifier overfits sooner.
    overfits = not is_regression
    is_wide = varying > 100
    return Recipe(
        varying=varying,
        numbers=numbers,
        embedding=embedding,
        members=members,
        dropout=0.15 if overfits else 0.1 if is_wide else 0.03,
        # Among few numbers, none can stand in for one that is dropped.
        number_dropout=0.1 if overfits or numbers > 24 else 0.0,
        flag_dropout=0.2 if is_wide else 0.1 if overfits else 0.0,
        plain=0.0 if is_regression else 0.25,
        softmax=targets == Targets.CLASS,
        l2=float(f"{(0.05 if is_regression else 0.5) / (rows * members):.2g}"),
        batch_size=batch_size,
        steps=steps,
        gentle_steps=gentle_steps,
        warmup=round(gentle_steps / steps, 3),
        evaluate_every=every,
        # Earlier, a classifier is underfitted, and only a small split's noise could make it best.
        evaluate_from=None if is_regression else max(1, gentle_steps // 2 // every) * every,
    )


def _steps(rows: int, batches: int, is_regression: bool, affordable: float) -> int:
    if rows < _SMALL:
        steps = min(700 if is_regression else 500, 0.6 * affordable)
    elif is_regression:
        steps = min(400 * batches, affordable)
    else:  # Classes are learnt sooner, and their baselines take longer.
        steps = min(100 * batches, 0.7 * affordable)
    return round(max(steps, 400, min(8 * batches, 20_000)) / 50) * 50
