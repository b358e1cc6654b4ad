"""Keeping a Hugging Face model's config and tokenizer in the run, so that it needs no hub."""

from __future__ import annotations

import copy
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.common.files import writing
from runner.config import Config
from runner.errors import ConfigError
from runner.store.run_folder import RunFolder

if TYPE_CHECKING:
    from runner.experiment.build.parts import Setup

_TARGET = "runner.models.hf.load_classifier"


def pretrained_folder(folder: RunFolder) -> Path:
    return folder.path / "pretrained"


def keep_pretrained(setup: Setup, folder: RunFolder) -> None:
    config, place = setup.config, pretrained_folder(folder)
    is_hf, source = config["model._target_"] == _TARGET, _read_by_data(config)
    if not (is_hf or source):
        return
    from runner.integrations.hf.processors import save_processor

    images = len(config["facts.input_shape"] or ()) == 3
    with writing(place):
        if is_hf:
            settings: Any = copy.deepcopy(setup.model.config)
            settings.update(_labels(setup))
            settings.save_pretrained(place)
        if source:
            save_processor(source, place, images)
        else:
            # The user's own data may read ${model.name}, which will lead here from now on.
            with suppress(ConfigError, OSError):
                save_processor(config["model.name"], place, images)


def _read_by_data(config: Config) -> str | None:
    return config["data.pretrained"] if config["data._target_"].startswith("runner.") else None


def _labels(setup: Setup) -> dict[str, object]:
    """For those who load the weights with transformers."""
    kinds = {"classification": "single_label_classification", "regression": "regression"}
    kinds["multilabel"] = "multi_label_classification"
    found: dict[str, object] = {"architectures": [type(setup.model).__name__]}
    if len(classes := setup.splits.classes or ()) == setup.config["model.outputs"]:
        found["id2label"] = dict(enumerate(classes))
        found["label2id"] = {label: number for number, label in enumerate(classes)}
    if setup.config["model.outputs"] > 1 or setup.config["facts.task"] != "classification":
        found["problem_type"] = kinds.get(setup.config["facts.task"])
    return found


def from_run_folder(config: Config, folder: RunFolder) -> Config:
    """For a model that is about to get the run's own weights."""
    place, changes = pretrained_folder(folder), dict[str, object]()
    if not place.is_dir():
        return config
    if config["model._target_"] == _TARGET:
        changes |= {"model.pretrained": False}
        if not config["model.trust_remote_code"]:  # The code stays where it came from.
            changes |= {"model.name": str(place)}
    if _read_by_data(config):
        changes["data.pretrained"] = str(place)
    return config.changed(changes)
