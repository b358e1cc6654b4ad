"""The data adapter that makes a LightningDataModule's loaders into splits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch.utils.data import DataLoader

from runner.common.tensors import rng
from runner.common.types import Data
from runner.data.adapters import DataAdapter, TrainerOptions
from runner.data.splits import Splits
from runner.errors import DataError
from runner.integrations.lightning.classes import is_datamodule, is_module, own_methods
from runner.integrations.lightning.stand_in import (
    DataTrainerStandIn,
    TrainerSettings,
    warn_of_trainer_attributes,
)

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule


class DataModuleAdapter(DataAdapter):
    def matches(self, data: object) -> bool:
        """A LightningModule may have loaders of its own, and then serves as a data module too."""
        return is_datamodule(data) or is_module(data)

    def prepare(self, data: LightningDataModule, trainer: TrainerOptions) -> None:
        if "train_dataloader" not in own_methods(data):
            raise DataError(f"`data` returned {type(data).__name__}, with no train_dataloader.")
        warn_of_trainer_attributes(data)
        data.trainer = DataTrainerStandIn(trainer_settings(trainer))
        data.prepare_data()

    def split(self, data: LightningDataModule, trainer: TrainerOptions, seed: int) -> Splits:
        data.trainer = DataTrainerStandIn(trainer_settings(trainer))
        own = own_methods(data)
        found: dict[str, Data] = {}
        for stage, splits in (("fit", ("train", "val")), ("test", ("test",))):
            if wanted := [split for split in splits if f"{split}_dataloader" in own]:
                # The same seed each time, so a `setup` that ignores the stage cuts the same rows.
                with rng.fork_rng(seed):
                    data.setup(stage=stage)
                    found |= {s: _sets(s, getattr(data, f"{s}_dataloader")()) for s in wanted}
        if found["train"] is None:
            raise DataError(f"{type(data).__name__}.train_dataloader returned no data.")
        return Splits(found["train"], found.get("val"), found.get("test"))


def trainer_settings(trainer: TrainerOptions) -> TrainerSettings:
    """The settings that Lightning's objects read from `self.trainer`."""
    return TrainerSettings(
        trainer.epochs, trainer.steps, trainer.accumulate, trainer.clip_norm, trainer.precision
    )


def datamodule_of(splits: Splits) -> object:
    """The data module that made these splits, or None."""
    return splits.made_by if DataModuleAdapter().matches(splits.made_by) else None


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
