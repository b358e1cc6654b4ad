"""scores.json: what `runner eval --save` has stored. Training never writes it."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from runner.common.files.json_files import read_json, write_json
from runner.common.files.locks import taking_turns
from runner.errors import StoreError, UserError
from runner.store.bucket import publishing
from runner.store.damage import read_metadata
from runner.store.records import Direction, Metrics

SCORES_FILE = "scores.json"
_RESERVED = ("val", "test", "train", "lr", "grad_norm")


class SavedScores(TypedDict):
    """One evaluation. Its metrics are named without a split, as in `accuracy`."""

    metrics: Metrics
    directions: dict[str, Direction | None]
    weights: str
    """best or last."""
    step: int
    weights_id: str | None
    data: str
    """What was scored, in words."""
    data_id: str
    """The name of one of the run's own splits, or else a digest of the other data."""


def check_name(name: str, metrics: Iterable[str] = ()) -> None:
    """Refuse a name that would clash with a split, or with one of a run's own `metrics`."""
    if not re.fullmatch(r"\w[\w.-]{0,49}", name):
        raise UserError("--save takes a name of up to 50 letters, digits, _, - and dots.")
    if name.lower() in _RESERVED or any(each.startswith(f"{name}/") for each in metrics):
        raise UserError(f"{name}/ is for training's own metrics. Try --save {name}2.")


def weights_id(folder: Path, which: str) -> str | None:
    """A digest of the file's step and checksum, which changes with the weights. None if absent."""
    if (metadata := read_metadata(folder / "weights" / f"{which}.safetensors")) is None:
        return None
    return hashlib.sha256(json.dumps(metadata, sort_keys=True).encode()).hexdigest()


def read_scores(folder: Path) -> dict[str, SavedScores]:
    """The evaluations by name, including those of weights that have been replaced since."""
    path = f"{folder}/{SCORES_FILE}"
    if not os.access(path, os.F_OK):
        return {}
    found = read_json(path, dict[str, dict[str, SavedScores]]).get("saved")
    if not (isinstance(found, dict) and all(map(_is_whole, found.values()))):
        raise StoreError(f"{path} is damaged: it is not the JSON that runner wrote.")
    return found


def save_scores(folder: Path, name: str, scores: SavedScores) -> None:
    """Add or replace one evaluation, under a lock, so that no concurrent one is lost."""
    with taking_turns(folder), publishing(folder / SCORES_FILE):
        try:
            saved = read_scores(folder)
        except StoreError as error:
            raise StoreError(f"{error} Mend it, or delete it to start afresh.") from None
        write_json(folder / SCORES_FILE, {"saved": saved | {name: scores}})


def _is_whole(scores: object) -> bool:
    match scores:
        case {"metrics": dict(), "directions": dict(), "weights": "best" | "last", **rest}:
            return rest.keys() >= {"step", "weights_id", "data", "data_id"}
    return False
