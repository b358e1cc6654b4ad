"""Which data `runner eval` scores: one of the run's own splits, or something else as a whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.data import Dataset

from runner.common import findings
from runner.common.types import Data, Sample
from runner.common.words import argument, first_few
from runner.config.instantiate import locate
from runner.data.adapters import adapter_for, is_map_style
from runner.data.splits import Splits
from runner.data.targets import Targets
from runner.errors import ConfigError, DataError, UserError, warn
from runner.experiment.assembly.data import read_data
from runner.experiment.assembly.training import check_arguments
from runner.experiment.provenance import sameness
from runner.inference.inputs import as_arrays, stored_preprocessing
from runner.inference.load import Trained
from runner.inference.reopen import Reopened
from runner.tasks.batches import TARGET_KEYS, target_of
from runner.tasks.inspection import has_class_ids

_FILE_KEYS = {"path": None, "val_path": "val", "test_path": "test"}
_SAME_SETTINGS = ("target", "weight")
"""Naming these again, as one must after `data=table`, is no change."""


@dataclass
class EvalData:
    split: str
    data: Data
    title: str
    is_own: bool = False
    """Whether the run was scored on these very rows."""


def choose_data(opened: Reopened, trained: Trained, split: str | None) -> EvalData:
    data, options = trained.config.settings.data, opened.data_options
    if not (options or {"data", "data._target_"}.intersection(opened.overridden)):
        return _own_split(trained, split, opened.command)
    same_reader = data["_target_"] == opened.run.config.settings.data["_target_"]
    may_be_own = same_reader and not options.keys() & {"val_path", "test_path"}
    if split and may_be_own and (moved := _if_only_moved(trained, split)):
        return moved
    files = [key for key in _FILE_KEYS if options.get(key)]
    if not files and not same_reader and data.get("path"):
        files = ["path"]
    has_preprocessing = same_reader and trained.inputs["kind"] is not None
    if files and (has_preprocessing if same_reader else _fits_an_encoding(str(data["_target_"]))):
        return _other_file(opened, trained, split, files)
    if has_preprocessing and "path" in data and options:
        raise ConfigError(
            f"data.{next(iter(options))} was fixed in training, so it would have no effect on the "
            "run's own splits. To score another file, give data.path=FILE."
        )
    return _other_data_set(trained, split)


def _fits_an_encoding(reader: str) -> bool:
    """Whether it returns `Splits`. Such a reader would encode a file anew, not as the run did."""
    returned = getattr(locate(reader, "data._target_"), "__annotations__", {}).get("return")
    return returned in (Splits, Splits.__name__)


def _own_split(trained: Trained, split: str | None, command: str) -> EvalData:
    shown = trained.run.folder.shown
    recorded = {name.partition("/")[0] for name in trained.run.record["data"]["rows"]}
    has = [name for name in ("val", "test") if name in recorded]
    example = "data.path=FILE" if trained.inputs["kind"] else "data.KEY=VALUE"
    other = f"runner {command} {argument(shown)} {example}"
    if not has or split not in (None, *has):
        use = f"Use --split {has[0]}, or score" if has else "Score"
        raise ConfigError(
            f"{shown} has no {split or 'val or test'} split. {use} other data with: {other}"
        )
    split = split or has[0]
    try:
        splits = sameness.read_again(trained.run, trained.config)
    except DataError as error:
        raise DataError(
            f"{error}\nThe run's {split} split is made from its data. If that has moved, say "
            f"where it is: {other} --split {split}"
        ) from None
    if not _is_unchanged(trained, splits):
        raise DataError(
            f"The data has changed since {shown} was trained, so its {split} split can't be made "
            f"again. Put the data back, or score all of it as it is now, by naming it: {other}"
        )
    if split not in splits:  # With trainer.overfit_batches, it validated on training rows.
        raise ConfigError(f"{shown} has no {split} split. Score other data with: {other}")
    return EvalData(split, splits[split], f"the {split} split", is_own=True)


def _is_unchanged(trained: Trained, splits: Splits) -> bool:
    if "processes" in trained.run.record["data"]:
        warn("The run's data sharded itself, so one process can't check that it is unchanged.")
        return True
    return sameness.is_same_data(trained.run, trained.config, splits)


def _if_only_moved(trained: Trained, split: str) -> EvalData | None:
    """The run's own split, if what the overrides name is the run's own data in another place."""
    if "processes" in trained.run.record["data"]:
        return None
    try:
        splits = sameness.read_again(trained.run, trained.config)
    except UserError:
        return None
    if not (split in splits and _is_unchanged(trained, splits) and _same_encoding(trained, splits)):
        return None
    return EvalData(split, splits[split], f"the {split} split", is_own=True)


def _same_encoding(trained: Trained, splits: Splits) -> bool:
    if not splits.preprocessing:
        return True
    return _includes(splits.preprocessing.describe(), trained.inputs["settings"])


def _includes(described: object, stored: object) -> bool:
    """Whether all that was stored is still said. This version may describe more."""
    if isinstance(described, dict) and isinstance(stored, dict):
        return all(
            _includes(described.get(k), v)
            for k, v in stored.items()
            if k not in ("format", "classes")
        )
    if isinstance(described, list) and isinstance(stored, list):
        return len(described) == len(stored) and all(map(_includes, described, stored))
    return described == stored


def _other_file(opened: Reopened, trained: Trained, split: str | None, keys: list[str]) -> EvalData:
    named = [key for key in keys if _FILE_KEYS[key] in (split or "val", split or "test")]
    key = (named or keys)[0]
    if split and _FILE_KEYS[key] not in (None, split):
        raise ConfigError(f"data.{key} would have no effect with --split {split}.")
    # After `data=...`, data.path must be given whether it is wanted or not.
    if unused := [other for other in keys if other != key and "data" not in opened.overridden]:
        raise ConfigError(f"data.{unused[0]} would have no effect: one file is scored at a time.")
    stored = opened.run.config.settings.data
    options = {
        name: value
        for name, value in opened.data_options.items()
        if name not in _FILE_KEYS and not (name in _SAME_SETTINGS and value == stored.get(name))
    }
    path = Path(str(opened.config.settings.data[key])).expanduser()
    preprocessing = stored_preprocessing(trained) or as_arrays(trained, "Scoring a file")
    data = preprocessing.with_options(**options).labelled(path)
    return EvalData(split or _FILE_KEYS[key] or "val", data, f"all of {path}")


def _other_data_set(trained: Trained, split: str | None) -> EvalData:
    config = trained.config
    check_arguments(config, ("data",))
    splits, label = read_data(config, {})[0], config.label("data")
    has = [name for name in ("val", "test") if name in splits]
    if has and split not in (None, *has):
        raise ConfigError(f"This data has no {split} split. Use --split {has[0]}.")
    split = split or (has[0] if has else "val")
    with findings.gathering():
        data = _with_run_classes(splits[split] if has else splits.train, splits.classes, trained)
        if not _same_encoding(trained, splits):
            findings.fail(
                "other_preprocessing",
                f"{label} is scaled or encoded in its own way, not as the run's training data was. "
                "Score a file with data.path=FILE, which is read as in training.",
            )
    return EvalData(split, data, f"the {split} split of {label}" if has else f"all of {label}")


def _with_run_classes(data: Data, theirs: list[str] | None, trained: Trained) -> Data:
    """The data with its classes numbered as the run's, by name."""
    ours = trained.inputs["classes"]
    is_by_column = trained.inputs["task"] == Targets.LABELS
    if not (theirs and ours) or theirs == (ours if is_by_column else ours[: len(theirs)]):
        return data
    if isinstance(data, Mapping):
        return {name: _with_run_classes(each, theirs, trained) for name, each in data.items()}
    odd = [name for name in theirs if ours.count(name) != 1]
    odd += [name for name in ours if is_by_column and theirs.count(name) != 1]
    if odd:
        problem = f"can't be matched with the run's by name: {first_few(odd)}"
    elif not (is_by_column or has_class_ids(trained.task)) or not is_map_style(data):
        problem = "are in another order than the run's, and can't be renumbered here"
    else:
        findings.decide("The data numbers its classes otherwise, so they are matched by name.")
        if trained.config.settings.loader.collate is None:
            data = adapter_for(data).as_tensors(data)
        order = [theirs.index(n) for n in ours] if is_by_column else [ours.index(n) for n in theirs]
        return _Renumbered(data, torch.tensor(order), is_by_column)
    findings.fail(
        "other_classes",
        f"The data's classes {problem}. Give it the run's classes, in this order: "
        f"{first_few(ours, 20)}.",
    )
    return data


@dataclass(eq=False)
class _Renumbered(Dataset[Sample]):
    data: Data
    order: torch.Tensor
    """The run's id for each of the data's, or the data's column for each of the run's labels."""
    is_by_column: bool

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Sample:
        sample = self.data[index]
        old = target_of(sample)
        target = torch.as_tensor(old)
        if self.is_by_column:
            new = target[..., self.order]
        elif target.is_floating_point() and target.shape == self.order.shape:
            raise DataError("The data's classes are in another order, and its targets are no ids.")
        else:  # An id outside the classes marks what is ignored.
            known = (target >= 0) & (target < len(self.order))
            new = torch.where(known, self.order[target.long() * known].to(target.dtype), target)
        # In its own form, which a collate function may rely on.
        like = new.tolist() if isinstance(old, int | float | list) else new
        if isinstance(sample, Mapping):
            return {**sample, next(key for key in TARGET_KEYS if key in sample): like}
        return (sample[0], like, *sample[2:])
