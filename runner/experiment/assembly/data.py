"""From the `data` section to splits and their loaders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from runner.common import findings, plugins
from runner.common.files.addresses import is_address
from runner.common.tensors import rng
from runner.common.types import Batch, Data, Sample
from runner.config import Config
from runner.config.imports import locate
from runner.config.instantiate import Builder
from runner.data import inherited
from runner.data.adapters import adapter_for, is_map_style
from runner.data.preprocessing import collecting_source_files
from runner.data.splits import SPLITS, SplitPlan, Splits
from runner.distributed.ranks import Ranks, with_group_if_needed
from runner.errors import ConfigError, DataError, did_you_mean
from runner.experiment.assembly.facts import count_classes, task_class
from runner.experiment.assembly.warm_start import WarmStart
from runner.experiment.model_files import trained_labels
from runner.experiment.provenance.fingerprint import fingerprint
from runner.loading import Loader, LoadOptions
from runner.loading.by_rank import has_own_rows, loader_for_rank, of_batches
from runner.loading.choose import first_batches
from runner.loading.leak_checks import check_held_out, inputs_if_copied
from runner.loading.samples import read_labels, regrouped, remember_labels
from runner.store.bucket import fetch_input
from runner.store.migrations import loads_test_early, readers_as_in
from runner.tasks import Task
from runner.tasks.inspection import stratifies

SplitRows = dict[str, np.ndarray]
"""The rows of a user's data set that each split was given."""


@dataclass(frozen=True)
class RunData:
    splits: Splits
    rows: SplitRows
    loaders: dict[str, Loader]
    """The loaders by their set's name: `train`, `val`, or `val/noisy` for one of several."""

    def of_split(self, split: str) -> dict[str, Loader]:
        return {name: each for name, each in self.loaders.items() if name.split("/")[0] == split}

    @cached_property
    def sample(self) -> Batch:
        """A training batch, loaded only on demand, as a resume must load no sample twice."""
        return self.loaders["train"].sample()[0]


class BuiltData(NamedTuple):
    """The object that the `data` section builds. A sweep's trials share it and its findings."""

    data: object
    found: list[findings.Finding]
    source_files: Sequence[Path] = ()


def build_data(config: Config) -> BuiltData:
    """Call the `data` section's `_target_`."""
    old, head = WarmStart.of(config), trained_labels(config)
    if len(head) > 1 and getattr(task_class(config), "has_positive_class", False):
        head = head if config.facts.get("outputs") else []  # A new run chooses its positive class.
    with (
        findings.recording() as found,
        collecting_source_files() as files,
        inherited.offering(old.encoding if old else None, head),
        readers_as_in(config.edition, config.settings.data),
    ):
        built = with_group_if_needed(partial(_build_data, config))
        if old:
            old.check_reader(built)
        return BuiltData(built, found, files)


def read_data(
    config: Config, rows: SplitRows | None = None, built: object = None
) -> tuple[Splits, SplitRows]:
    """The splits, and the rows that were cut to make them.

    Stored `rows` are cut again. Otherwise the run is new, and its splits are checked.
    """
    returned, found, files = built if isinstance(built, BuiltData) else build_data(config)
    findings.replay(found)
    returned = regrouped(returned, config.settings.loader.inputs)
    with rng.fork_rng(config.settings.split.seed):
        if isinstance(returned, Splits):
            splits, cut = returned, SplitRows()
            splits.forget()
        elif own := with_group_if_needed(partial(_own_splits, returned, config)):
            splits, cut = own, {}
        else:
            splits, cut = _cut(_as_splits(returned), config, rows)
        if rows is None:
            _check_settings(splits, config)
            if not config.settings.trainer.overfit_batches:
                check_held_out(splits)
        if old := WarmStart.of(config):
            splits = old.adapt(splits, config, is_new=rows is None)
    own_files = splits.preprocessing.source_files() if splits.preprocessing else ()
    splits.source_files = {*files, *own_files}
    return splits, cut


def make_loaders(
    splits: Splits, config: Config, device: torch.device, ranks: Ranks, shards: int | None = None
) -> dict[str, Loader]:
    """A loader for each set. `shards` is a resumed run's number of training-stream shards."""
    settings = config.settings.loader
    if isinstance(settings.collate, str):
        collate = locate(settings.collate, "loader.collate")
    else:
        collate = Builder(config).build("loader.collate", settings.collate)
    if not (collate is None or callable(collate)):
        raise ConfigError("loader.collate must name a function, such as my_module.collate.")
    training = LoadOptions(
        settings.batch_size,
        settings.shuffle,
        settings.drop_last,
        0 if settings.workers == "auto" else settings.workers,
        collate,
        config.settings.seed,
        device=device,
        ranks=ranks,
        may_change=config.settings.hooks.has_own or splits.made_by is not None,
        shard=settings.shard,
        per_process=config.settings.trainer.batch_per_process,
        seeding=settings.seeding,
    )
    if device.type != "cpu" and settings.workers == "auto":
        # A task's own hooks, such as Lightning's, may change the data between steps.
        training = replace(training, adds_workers=task_class(config).own_hooks is Task.own_hooks)
    if device.type != "cpu" and getattr(task_class(config), "moves_batches", lambda _: False)(
        config
    ):
        training = replace(training, device=torch.device("cpu"), model_device=device)
    held_out = replace(training, batch_size=settings.eval_batch_size or settings.batch_size)
    loaders = {}
    for name, data in splits.sets().items():
        options = training if name == "train" else held_out.for_split(name.partition("/")[0])
        cut = shards if name == "train" else None
        make = partial(loader_for_rank, data, options, of_samples=True, shards=cut)
        loaders[name] = with_group_if_needed(make)
        if has_own_rows(loaders[name]) and isinstance(data, _Part):
            raise DataError(
                "The data differs between the processes, so no split can be cut from it. If it "
                "shards itself, return a mapping with train and val, or set split.val=0."
            )
    if (count := config.settings.trainer.overfit_batches) and "train" in loaders:
        loaders = {name: each for name, each in loaders.items() if not name.startswith("val")}
        kept, rows = first_batches(splits.train, training, count)
        own = has_own_rows(loaders["train"])
        for split in ("train", "val"):
            loaders[split] = of_batches(kept, rows, training.for_split(split), own)
    return loaders


def limited(loaders: dict[str, Loader], config: Config) -> dict[str, Loader]:
    """The loaders as `trainer.limit_..._batches` cut them: to a count, a share, or nothing."""
    kept = dict(loaders)
    for name, loader in loaders.items():
        key = f"limit_{name.partition('/')[0]}_batches"
        if (limit := getattr(config.settings.trainer, key)) == 0:
            del kept[name]
        elif limit is not None:
            if not (count := int(limit if limit >= 1 else limit * (loader.batches or 0))):
                raise ConfigError(
                    f"trainer.{key}={limit} leaves no batch. Give a count of 1 or more."
                )
            loader.limit_to(count)
    return kept


def _build_data(config: Config) -> object:
    # Not `seed`: repeating a run with other seeds must not change the data that it is judged on.
    with rng.fork_rng(config.settings.split.seed):
        built = Builder(config).build("data", _with_local_copies(config.settings.data))
        adapter_for(built).prepare(built, config.settings.trainer)
        return built


def _with_local_copies(node: object, is_ours: bool = False) -> object:
    """Fetch the addresses that an installed reader is given. A user's reader gets them as typed."""
    if isinstance(node, dict):
        is_ours = node["_target_"] in plugins.option_targets() if "_target_" in node else is_ours
        return {key: _with_local_copies(value, is_ours) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_local_copies(value, is_ours) for value in node]
    return (
        str(fetch_input(node)) if is_ours and isinstance(node, str) and is_address(node) else node
    )


def _cut(splits: Splits, config: Config, rows: SplitRows | None) -> tuple[Splits, SplitRows]:
    """Cut the splits that a user's data lacks from its training set."""
    splits.digest_as_built = fingerprint(splits)
    if config.settings.loader.collate is None and is_map_style(splits.train):
        # Convert first: the adapter would not recognise the parts that are cut from the data.
        splits.train = adapter_for(splits.train).as_tensors(splits.train)
    whole = splits.train
    splits.classes = adapter_for(whole).class_names(whole)
    has_read_labels = rows is None and stratifies(task_class(config))
    rows = _choose_rows(splits, config) if rows is None else rows
    for name, chosen in rows.items():
        if len(chosen) and chosen[-1] >= len(whole):
            raise DataError(f"The data has changed: it now has only {len(whole)} rows.")
        setattr(splits, name, part := _Part(whole, chosen.tolist()))
        if has_read_labels:
            remember_labels(part, splits)
    splits.vouched = list(rows)
    return splits, rows


def _check_settings(splits: Splits, config: Config) -> None:
    """Report settings that would have no effect."""
    split, settings = config.settings.split, config.settings.loader
    if split.folds > 1 and not split.val:
        findings.fail(
            "unused_setting",
            f"split.val=0 has no effect with split.folds={split.folds}: a fold is held out. To "
            "train on all the rows, set split.folds=1 split.fold=0 too.",
        )
    elif split.folds > 1 and _is_val_set(config):
        findings.decide(f"Fold {split.fold} is held out in place of split.val={split.val:g}.")
    if splits.made_by is not None and isinstance(splits.train, DataLoader):
        usual = LoadOptions()
        for name in ("batch_size", "shuffle", "drop_last", "workers", "collate"):
            known = ("auto", getattr(usual, name), getattr(splits.train, name, None))
            if getattr(settings, name) not in known:
                findings.fail(
                    "unused_setting",
                    f"loader.{name} has no effect, as the data module makes its own loaders. Set "
                    "its arguments in its place, such as data.batch_size.",
                )


def _is_val_set(config: Config) -> bool:
    """Whether the user has set `split.val`."""
    is_typed = any(word.lstrip("+").startswith("split.val=") for word in config.overrides)
    return is_typed or config.settings.split.val != SplitPlan.val


def _own_splits(built: object, config: Config) -> Splits | None:
    """The splits of an object that makes its own, such as a data module. None for any other."""
    split = config.settings.split
    splits = adapter_for(built).split(built, config.settings.trainer, split.seed)
    if splits is None:
        return None
    splits.made_by = built
    if loads_test_early(config.edition):
        splits.with_test()
    if split.folds > 1 or (split.test and splits.test is None and not splits.load_test):
        key = "split.folds" if split.folds > 1 else "split.test"
        raise ConfigError(f"{key} can't cut {type(built).__name__}, which makes its own splits.")
    sets = {name: getattr(each, "dataset", each) for name, each in splits.sets().items()}
    held_out = {name.replace("/", " "): each for name, each in sets.items() if name != "train"}
    splits.digest_as_built = fingerprint(Splits(sets["train"], held_out or None))
    splits.classes = splits.classes or adapter_for(sets["train"]).class_names(sets["train"])
    return splits


class _Part(Subset[Sample]):
    """The rows that runner has cut from a user's data set for one split."""

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


def _as_splits(returned: Data) -> Splits:
    if isinstance(returned, Mapping):
        named = {"val" if key == "validation" else key: data for key, data in returned.items()}
        if unknown := [str(key) for key in named if key not in SPLITS]:
            hint = did_you_mean(unknown[0], SPLITS)
            raise DataError(f"`data` returned a split '{unknown[0]}'. {hint}")
        if named.get("train") is None:
            raise DataError("`data` returned a mapping without 'train'.")
        for name, data in named.items():
            if isinstance(data, tuple) and data and isinstance(data[0], Tensor | np.ndarray):
                raise DataError(f"`data` returned '{name}' as a tuple. Use TensorDataset(x, y).")
        return Splits(**named)
    first = next(iter(returned), None) if isinstance(returned, list | tuple) else None
    if isinstance(first, Dataset | DataLoader):
        raise DataError("`data` returned its data sets unnamed. Name them: {'train': a, 'val': b}.")
    if hasattr(returned, "train_dataloader"):
        raise DataError(
            f"`data` returned {type(returned).__name__}, a data module. Name a function that sets "
            "it up and returns its data sets: {'train': ..., 'val': ...}."
        )
    if isinstance(returned, tuple) or not (hasattr(returned, "__iter__") or is_map_style(returned)):
        if isinstance(returned, Dataset):
            raise DataError(f"{type(returned).__name__} needs a __len__ method.")
        raise DataError(
            f"`data` must return a Dataset, or a mapping with train, val and test, but returned "
            f"{type(returned).__name__}. For two tensors, return TensorDataset(x, y)."
        )
    return Splits(returned)


def _choose_rows(splits: Splits, config: Config) -> SplitRows:
    plan = SplitPlan(**dict(config.settings.split))
    has = {"has_val": splits.val is not None, "has_test": splits.test is not None}
    needs_cut = plan.folds > 1 or (plan.test and splits.test is None)
    if not (needs_cut or (plan.val and splits.val is None)):
        return {}
    if not is_map_style(splits.train):
        cause = "This data can't be indexed, so no split can be cut from it."
        fix = "Return a mapping with train and val, or set split.val=0 split.test=0 split.folds=1."
        if needs_cut or _is_val_set(config):
            findings.fail("uncut_stream", f"{cause} {fix}")
        else:
            findings.decide(f"{cause} To validate, return a mapping with train and val.")
        return {}
    rows = len(splits.train)
    if not rows:
        raise DataError("The train data is empty.")
    labels = read_labels(splits.train, splits) if stratifies(task_class(config)) else None
    # A collate function may change the labels, and another set may have more classes.
    if labels is not None and config.settings.loader.collate is None and not any(has.values()):
        splits.outputs = count_classes([labels], config)
    stratified = labels is not None and labels.shape == (rows,)
    inputs = inputs_if_copied(splits.train) if plan.copies == "together" else []
    return plan.split(rows, labels if stratified else None, **has, inputs=inputs)
