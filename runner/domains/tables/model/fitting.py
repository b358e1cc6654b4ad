"""Showing training rows to what depends on them: the fact `tabular`, and that model."""

from collections.abc import Sized

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from runner.common.trees import lookup
from runner.config import Config
from runner.data.splits import Splits
from runner.domains.tables.model import Tabular
from runner.domains.tables.model.recipe import recipe_for
from runner.errors import ConfigError, DataError, warn
from runner.experiment.assembly.facts import task_class
from runner.experiment.assembly.warm_start import WarmStart
from runner.hooks.row_sample import sample_rows

_MOST_ROWS = 50_000


def with_tabular_fact(config: Config, splits: Splits) -> Config:
    """It is found before the other facts, as the loaders depend on it."""
    if config.settings.facts.tabular is not None or not config.reads("facts.tabular"):
        return config
    train = splits.train.dataset if isinstance(splits.train, DataLoader) else splits.train
    inputs = _inputs(splits)
    rows = len(train) if isinstance(train, Sized) else len(inputs)
    if splits.val is None and config.follows("trainer.steps", ["facts.tabular"]):
        warn(
            "Without validation data, model=tabular can't keep its best step, and overfits a noisy "
            "table. Set trainer.steps to the best step of a run that had some."
        )
    settings = config.settings  # What waits for this fact is None.
    chosen = (settings.loader.batch_size, settings.trainer.steps, settings.trainer.epochs)
    recipe = recipe_for(inputs, rows, task_class(config).targets, *chosen)
    is_in_steps = lookup(config.tree, "hooks.evaluate.unit") == "step"
    if not (is_in_steps and config.follows("hooks.evaluate.every", ["facts.tabular"])):
        recipe.update({"evaluate_every": 1, "evaluate_from": None})  # The schedule is the user's.
    if (old := WarmStart.of(config)) and isinstance(theirs := old.fact("tabular"), dict):
        added = inputs.shape[1] - int(str(old.fact("features")))
        if added >= 0:  # The network must have the old one's shape, and read any new features.
            shape = {name: theirs[name] for name in ("numbers", "embedding", "members", "plain")}
            recipe |= {**shape, "varying": theirs["varying"] + added}  # type: ignore[typeddict-item]
    return config.with_facts(tabular=recipe)


def fit_inputs(model: nn.Module, splits: Splits) -> None:
    if isinstance(model, Tabular):
        model.fit_inputs(_inputs(splits))


def widen_inputs(model: nn.Module, splits: Splits) -> None:
    if isinstance(model, Tabular):
        model.widen_inputs(_inputs(splits))


def _inputs(splits: Splits) -> Tensor:
    sample = sample_rows(splits.train, _MOST_ROWS)
    if sample is None:
        raise ConfigError(
            "model=tabular needs samples of (features, target), with the features in one tensor, "
            "as data=table gives them. Choose other data, or another model."
        )
    if not torch.stack(sample.inputs.aminmax()).isfinite().all():
        raise DataError("The training features have NaN or infinity. Replace or drop those values.")
    return sample.inputs
