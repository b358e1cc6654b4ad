"""The run's `pretrained/` folder, with the files that its model and data would else download."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.files import writing
from runner.common.kept_files import KeptFiles
from runner.config import Config
from runner.config.instantiate import locate
from runner.store.run_folder import RunFolder

if TYPE_CHECKING:
    from torch import nn

    from runner.data.splits import Splits


def pretrained_folder(folder: RunFolder) -> Path:
    return folder.path / "pretrained"


def keep_pretrained(config: Config, splits: Splits, model: nn.Module, folder: RunFolder) -> None:
    """Let the preprocessing and the model's factory save their files, as a run starts."""
    place = pretrained_folder(folder)
    with writing(place):
        place.mkdir(exist_ok=True)
        if splits.preprocessing is not None:
            splits.preprocessing.save(place)
        if (kept := _kept_files(config, "model")) and kept.save_model:
            classes = splits.classes or []
            kept.save_model(place, model, config["model"], classes, config["facts.task"])
        if not any(place.iterdir()):
            place.rmdir()


def from_run_folder(config: Config, folder: RunFolder) -> Config:
    """The config that reads the kept files, for a model about to get the run's own weights."""
    place, changes = pretrained_folder(folder), dict[str, object]()
    if not place.is_dir():
        return config
    for section in ("model", "data"):
        if kept := _kept_files(config, section):
            arguments = kept.arguments(place, config[section])
            changes |= {f"{section}.{name}": value for name, value in arguments.items()}
    return config.changed(changes)


def _kept_files(config: Config, section: str) -> KeptFiles | None:
    try:
        target = locate(config[section]["_target_"], f"{section}._target_")
    except Exception:  # Building it reports the error, and predict never builds the data.
        return None
    return getattr(target, "kept_files", None)
