"""A LightningDataModule's loaders as splits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch.utils.data import DataLoader

from runner.common.tensors import rng
from runner.common.types import Data
from runner.data.splits import Splits
from runner.errors import DataError
from runner.integrations.lightning.checks import warn_of_trainer_attributes
from runner.integrations.lightning.classes import is_datamodule, is_module, own_methods
from runner.integrations.lightning.stand_in import DataTrainerStandIn, Surroundings

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule


@dataclass(eq=False)
class ModuleSplits(Splits):
    datamodule: object = None


def has_loaders(built: object) -> bool:
    """A LightningModule may have loaders of its own, and then serves as a data module too."""
    return is_datamodule(built) or is_module(built)


def prepare(datamodule: LightningDataModule, around: Surroundings) -> None:
    if "train_dataloader" not in own_methods(datamodule):
        raise DataError(f"`data` returned {type(datamodule).__name__}, with no train_dataloader.")
    warn_of_trainer_attributes(datamodule)
    datamodule.trainer = DataTrainerStandIn(around)
    datamodule.prepare_data()


def read_splits(datamodule: LightningDataModule, around: Surroundings, seed: int) -> ModuleSplits:
    datamodule.trainer = DataTrainerStandIn(around)
    own = own_methods(datamodule)
    found: dict[str, Data] = {}
    for stage, splits in (("fit", ("train", "val")), ("test", ("test",))):
        if wanted := [split for split in splits if f"{split}_dataloader" in own]:
            with rng.fork_rng(seed):  # A `setup` that ignores the stage cuts the same rows twice.
                datamodule.setup(stage=stage)
                found |= {s: _sets(s, getattr(datamodule, f"{s}_dataloader")()) for s in wanted}
    if found["train"] is None:
        raise DataError(f"{type(datamodule).__name__}.train_dataloader returned no data.")
    return ModuleSplits(found["train"], found.get("val"), found.get("test"), datamodule=datamodule)


def _sets(split: str, loaders: Data) -> Data:
    if type(loaders).__name__ == "CombinedLoader":
        raise DataError(
            f"{split}_dataloader returned a CombinedLoader. Return one DataLoader, or for "
            "held-out data a list or a dict of them."
        )
    if isinstance(loaders, list | tuple) and all(isinstance(e, DataLoader) for e in loaders):
        if len(loaders) < 2:
            return loaders[0] if loaders else None
        loaders = dict(enumerate(loaders))
    if not isinstance(loaders, Mapping):
        return loaders
    if split == "train":
        raise DataError(
            "train_dataloader returned several loaders, but runner trains on one. Join their data "
            "sets, as torch.utils.data.StackDataset does."
        )
    return {str(name): loader for name, loader in loaders.items()}
