"""A data module's loaders as runner's splits, in training and for a run that is reopened."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING

from torch.utils.data import DataLoader

from runner.common import plugins
from runner.common.tensors import rng
from runner.common.tensors.digests import short_digest
from runner.common.types import Batch, Data
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.data.adapters import DataAdapter, TrainerOptions
from runner.data.splits import Splits
from runner.errors import DataError
from runner.experiment.assembly.data import RunData, read_data
from runner.experiment.provenance.fingerprint import content_digests, fingerprint
from runner.integrations.lightning import classes, stand_in
from runner.integrations.lightning.classes import from_lightning, own_methods

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule
    from lightning.pytorch.utilities import CombinedLoader


class DataModuleAdapter(DataAdapter):
    def matches(self, data: object) -> bool:
        """A LightningModule matches too, as it may have loaders of its own."""
        return classes.makes_loaders(data) or isinstance(data, Combined)

    def prepare(self, data: LightningDataModule, trainer: TrainerOptions) -> None:
        if "train_dataloader" not in own_methods(data):
            raise DataError(f"`data` returned {type(data).__name__}, with no train_dataloader.")
        stand_in.warn_of_trainer_attributes(data)
        data.trainer = stand_in.DataTrainerStandIn(stand_in.TrainerSettings.of(trainer))
        data.prepare_data()

    def split(self, data: LightningDataModule, trainer: TrainerOptions, seed: int) -> Splits:
        own = own_methods(data)

        def load(stage: str, *splits: str) -> dict[str, Data]:
            before = data.trainer
            data.trainer = stand_in.DataTrainerStandIn(stand_in.TrainerSettings.of(trainer))
            # The same seed each time, so a `setup` that ignores the stage cuts the same rows.
            with rng.fork_rng(seed):
                data.setup(stage=stage)
                found = {s: _sets(s, data) for s in splits if f"{s}_dataloader" in own}
            data.trainer = before
            return found

        splits = Splits(**load("fit", "train", "val"))
        if splits.train is None:
            raise DataError(f"{type(data).__name__}.train_dataloader returned no data.")
        if "test_dataloader" in own:
            splits.load_test = lambda: load("test", "test")["test"]
        return splits

    def fingerprint(self, data: Combined) -> str | None:
        sets = (getattr(each, "dataset", each) for each in data.combined_loaders)
        parts = Splits(None, {str(number): each for number, each in enumerate(sets)})
        return short_digest([fingerprint(parts), content_digests(parts)], objects=True)


class Combined:
    """The batches of a CombinedLoader, which itself gives each with its index."""

    batch_size = None  # Having this attribute marks an iterable as one of batches.

    def __init__(self, loader: CombinedLoader) -> None:
        self._loader, self.combined_loaders = loader, loader.flattened

    def __iter__(self) -> Iterator[Batch]:
        return (batch for batch, _, _ in copy.copy(self._loader))

    def __len__(self) -> int:
        sized = self.with_loaders([range(len(each)) for each in self.combined_loaders])
        return len(iter(sized._loader))  # It has none until it is read.

    def with_loaders(self, loaders: list[Data]) -> Combined:
        other = copy.copy(self._loader)
        other.flattened = loaders
        return Combined(other)


def _sets(split: str, module: LightningDataModule) -> Data:
    """As in Lightning, several loaders are read together in training, and otherwise in turn."""
    loaders = getattr(module, f"{split}_dataloader")()
    if isinstance(loaders, list | tuple | Mapping) and not loaders:
        return None
    if isinstance(loaders, Mapping) or _holds_loaders(loaders):
        mode = "max_size_cycle" if split == "train" else "sequential"
        loaders = from_lightning(module, "utilities.CombinedLoader")(loaders, mode)
    if "CombinedLoader" not in classes.stock_names(loaders):
        return loaders
    if loaders._mode != "sequential":
        return Combined(loaders)
    if split == "train":
        raise DataError("As in Lightning, a sequential CombinedLoader can't be trained on.")
    flat, given = loaders.flattened, loaders.iterables
    is_named = isinstance(given, Mapping) and len(given) == len(flat)
    names = map(str, given if is_named else range(len(flat)))
    return dict(zip(names, flat, strict=True)) if is_named or flat[1:] else flat[0]


def _holds_loaders(value: object) -> bool:
    """Whether this is a collection of loaders, and not a list of batches."""
    if isinstance(value, list | tuple):
        return any(isinstance(each, DataLoader) or _holds_loaders(each) for each in value)
    return isinstance(value, Mapping) and _holds_loaders(list(value.values()))


def splits_reader(config: Config, data: RunData | None) -> Callable[[], Splits]:
    """Gives the run's splits. Outside training that reads the data, so call it only on demand."""
    return cache(lambda: data.splits if data else read_data(config, {})[0])


def may_have(config: Config, group: str, hooks: Iterable[str]) -> bool:
    """Whether the `model` or `data` has one of these hooks. A user's function may return any."""
    node = getattr(config.settings, group)
    if inspect.isclass(target := Builder(config).target(group, node)):
        return not own_methods(target).isdisjoint(hooks)
    return node["_target_"] not in plugins.option_targets()


def datamodule_arguments(config: Config) -> list[str]:
    """The arguments of the model that the config leaves out, and that are for its data module."""
    node = config.settings.model
    return [
        name
        for name, parameter in parameters_of(Builder(config).target("model", node))[0].items()
        if name not in node and parameter.default is parameter.empty
        if "datamodule" in f"{name} {parameter.annotation}".lower().replace("_", "")
    ]
