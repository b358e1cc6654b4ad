"""From the `data` section to splits, loaders and facts."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from runner.common import rng
from runner.config import Config
from runner.config.instantiate import Builder, locate
from runner.data.splits import SPLITS, SplitPlan, Splits
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, DataError, RunnerWarning, did_you_mean
from runner.experiment.fingerprint import fingerprint
from runner.loading import Loader, LoadOptions, make_loader
from runner.loading.choose import as_arrays
from runner.loading.streamed import left_as_found
from runner.tasks import batches

SplitRows = dict[str, np.ndarray]
_MOST_LABELS_READ = 10_000


def read_data(config: Config, rows: SplitRows | None = None) -> tuple[Splits, SplitRows]:
    """The splits, and the rows that were dealt to make them. `rows` repeats an earlier deal."""
    # Not `seed`: repeating a run with other seeds must not change the data that it is judged on.
    with rng.fork_rng(config["split.seed"]):
        returned = config.prepared
        if returned is None:
            returned = Builder(config).build("data", config["data"])
        if isinstance(returned, Splits):
            return returned, {}
        splits = _as_splits(returned)
        splits.digest_as_built = fingerprint(splits)
        whole = splits.train
        splits.classes = _class_names(whole)
        rows = _deal(splits, config) if rows is None else rows
    for name, chosen in rows.items():
        if len(chosen) and chosen[-1] >= len(whole):
            raise DataError(f"The data has changed: it now has only {len(whole)} rows.")
        setattr(splits, name, _Part(whole, chosen.tolist()))
    return splits, rows


class _Part(Subset[Any]):
    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


def _as_splits(returned: Any) -> Splits:
    if isinstance(returned, Mapping):
        named = {"val" if key == "validation" else key: data for key, data in returned.items()}
        for key in named.keys() - set(SPLITS):
            raise DataError(f"`data` returned a split '{key}'. {did_you_mean(str(key), SPLITS)}")
        if named.get("train") is None:
            raise DataError("`data` returned a mapping without 'train'.")
        for name, data in named.items():
            if isinstance(data, tuple) and data and isinstance(data[0], Tensor | np.ndarray):
                raise DataError(f"`data` returned '{name}' as a tuple. Use TensorDataset(x, y).")
        return Splits(**named)
    if isinstance(returned, list) and returned and isinstance(returned[0], Dataset | DataLoader):
        raise DataError("`data` returned a list of data sets. Name them: {'train': a, 'val': b}.")
    if hasattr(returned, "train_dataloader"):
        raise DataError(
            f"`data` returned {type(returned).__name__}, a data module. Name a function that sets "
            "it up and returns its data sets: {'train': ..., 'val': ...}."
        )
    if isinstance(returned, tuple) or not (hasattr(returned, "__iter__") or _indexed(returned)):
        raise DataError(
            f"`data` must return a Dataset, or a mapping with train, val and test, but returned "
            f"{type(returned).__name__}. For two tensors, return TensorDataset(x, y)."
        )
    return Splits(returned)


def _indexed(data: Any) -> bool:
    refused = IterableDataset | DataLoader | Tensor | np.ndarray
    return (
        hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, refused)
    )


def _class_names(dataset: Any) -> list[str] | None:
    classes = getattr(dataset, "classes", None)
    return [str(name) for name in classes] if isinstance(classes, list | tuple) else None


def _deal(splits: Splits, config: Config) -> SplitRows:
    plan = SplitPlan(**config["split"])
    has = {"has_val": splits.val is not None, "has_test": splits.test is not None}
    if not (
        plan.folds > 1 or (plan.val and splits.val is None) or (plan.test and splits.test is None)
    ):
        return {}
    if not _indexed(splits.train):
        warnings.warn(
            "This data can't be indexed, so no split can be cut from it. Return a mapping with "
            "train and val, or set split.val=0.",
            RunnerWarning,
            stacklevel=1,
        )
        return {}
    rows = len(splits.train)
    if not rows:
        raise DataError("The train data is empty.")
    labels = _labels(splits.train) if config["facts.task"] == "classification" else None
    if labels is not None and not any(has.values()):  # Another split may have more classes.
        splits.outputs = max(2, int(labels.max()) + 1)
    stratified = labels is not None and labels.shape == (rows,)
    return plan.split(rows, labels if stratified else None, **has)


def _labels(dataset: Any) -> np.ndarray | None:
    """The labels, or None if they aren't whole numbers. A large data set is only sampled."""
    labels: np.ndarray | None
    try:
        if (arrays := as_arrays(dataset)) is not None:
            field = batches.target_of(arrays.pack(range(len(arrays.fields))))
            labels = arrays.column(field, torch.arange(len(arrays))).to_dense().numpy()
        elif (labels := _declared_labels(dataset)) is None:
            with left_as_found(dataset):
                each = [np.asarray(batches.target_of(s)).reshape(-1) for s in _spread(dataset)]
            labels = np.concatenate(each)
    except DataError:
        return None  # Batches that only the user's own task can read.
    if labels.dtype.kind not in "biuf" or not labels.size or (labels % 1 != 0).any():
        return None
    return labels.reshape(-1) if labels.size == len(labels) else labels


def _spread(dataset: Any) -> Iterator[Any]:
    if not _indexed(dataset):
        return islice(dataset, _MOST_LABELS_READ)
    rows = np.linspace(0, len(dataset) - 1, min(len(dataset), _MOST_LABELS_READ))
    return (dataset[int(row)] for row in rows.round())


def _declared_labels(dataset: Any) -> np.ndarray | None:
    if isinstance(dataset, Subset):
        whole = _declared_labels(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    declared = getattr(dataset, "targets", None)
    if not (isinstance(declared, list | np.ndarray | Tensor) and _indexed(dataset)):
        return None
    as_served = getattr(dataset, "target_transform", None) is None and len(declared) == len(dataset)
    try:
        labels = np.asarray(declared)
    except ValueError:  # Of uneven lengths.
        return None
    return labels if as_served and labels.dtype.kind in "biuf" else None


def make_loaders(
    splits: Splits, config: Config, device: torch.device, ranks: Ranks
) -> dict[str, Loader]:
    settings = dict(config["loader"])
    held_out_size = settings.pop("eval_batch_size") or settings["batch_size"]
    collate = settings["collate"]
    if isinstance(collate, str):
        settings["collate"] = locate(collate, "loader.collate")
    else:
        settings["collate"] = Builder(config).build("loader.collate", collate)
    if collate is not None and not callable(settings["collate"]):
        raise ConfigError("loader.collate must name a function, such as my_module.collate.")
    training = LoadOptions(seed=config["seed"], device=device, ranks=ranks, **settings)
    held_out = replace(training, batch_size=held_out_size, shuffle=False, drop_last=False)
    return {
        name: make_loader(
            data, training if name == "train" else replace(held_out, split=name), of_samples=True
        )
        for name, data in splits.items()
    }


def find_facts(splits: Splits, batch: Any, config: Config, needs_outputs: bool) -> dict[str, Any]:
    facts = {name: getattr(splits, name) for name in ("outputs", "target_mean", "target_std")}
    try:
        inputs, target, weight = batches.unpack(batch)
    except DataError:
        inputs, target, weight = batch, None, None
    if config["facts.task"] != "other" and _looks_like_row_numbers(weight):
        warnings.warn(
            "A sample's third part is its weight in the loss, but these look like row numbers. "
            "If they are, leave them out; if they are weights, return them as floats.",
            RunnerWarning,
            stacklevel=1,
        )
    if needs_outputs and not (facts["outputs"] or splits.classes) and batches.is_text(target):
        raise batches.unfit_target(target)
    if (first := batches.first_tensor(inputs)) is not None:
        facts |= {"input_shape": list(first.shape[1:]), "features": math.prod(first.shape[1:])}
    if facts["outputs"] is None and isinstance(target, Tensor):
        if config["facts.task"] in ("regression", "multilabel"):
            facts["outputs"] = math.prod(target.shape[1:])
        elif splits.classes:
            facts["outputs"] = len(splits.classes)
        elif needs_outputs:
            facts["outputs"] = _count_classes(splits, target)
    return facts


def _looks_like_row_numbers(weight: Tensor | None) -> bool:
    if weight is None or weight.is_floating_point() or len(weight) < 8:
        return False
    return bool((weight[1:] > weight[:-1]).all())


def _count_classes(splits: Splits, target: Tensor) -> int:
    if target.dim() == 2 and target.shape[1] > 1 and target.is_floating_point():
        return target.shape[1]
    with rng.fork_rng(0):
        found = [
            _labels(data.dataset if isinstance(data, DataLoader) else data)
            for data in splits.values()
        ]
    if any(labels is None for labels in found):
        raise DataError(
            "The targets aren't class ids, so the number of classes is unknown. "
            "To predict numbers, use task=regression."
        )
    return max(2, *(int(labels.max()) + 1 for labels in found if labels is not None))
