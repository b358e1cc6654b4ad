"""The run's `pretrained/` folder, with the files that its model and data would download again."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.files.atomic import writing
from runner.common.trees import escaped
from runner.config import Config
from runner.config.instantiate import locate
from runner.config.settings import Node
from runner.data.pretrained import KeptFiles
from runner.store.run_folder import RunFolder

if TYPE_CHECKING:
    from torch import nn

    from runner.data.splits import Splits


def pretrained_folder(folder: RunFolder) -> Path:
    return folder.path / "pretrained"


def keep_pretrained(config: Config, splits: Splits, model: nn.Module, folder: RunFolder) -> None:
    """Let the preprocessing and the model's factory save their files, as a run starts."""
    place, settings = pretrained_folder(folder), config.settings
    with writing(place):
        place.mkdir(exist_ok=True)
        if splits.preprocessing is not None:
            splits.preprocessing.save(place)
        if (kept := _kept_files(settings.model)) and kept.save_model:
            classes = splits.classes or []
            kept.save_model(place, model, settings.model, classes, str(settings.facts.task))
        if not any(place.iterdir()):
            place.rmdir()


def from_run_folder(config: Config, folder: RunFolder) -> Config:
    """The config that reads the kept files, for a model about to get the run's own weights."""
    place, changes = pretrained_folder(folder), dict[str, object]()
    if not place.is_dir():
        return config
    for section in ("model", "data", "task"):
        node = getattr(config.settings, section)
        if kept := _kept_files(node):
            arguments = kept.arguments(place, node)
            changes |= {f"{section}.{name}": escaped(value) for name, value in arguments.items()}
    return config.changed(changes)


def _kept_files(node: Node) -> KeptFiles | None:
    try:
        target = locate(node["_target_"], "_target_")
    except Exception:  # Building it reports the error, and predict never builds the data.
        return None
    return getattr(target, "kept_files", None)
