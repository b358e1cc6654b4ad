"""How a Hugging Face model wants its inputs: its tokenizer, or its image size and scaling.

A source is a folder, or a name on the hub with an optional @revision.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast

from runner.data.preprocessing import KeptFiles
from runner.errors import ConfigError, import_extra
from runner.integrations.hf.hub import base_of, file_of, holder_of, loading_from, resolve_source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

IMAGE_SETTINGS = "preprocessor_config.json"
_RESAMPLES = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # Pillow's numbers.
_LONGEST_DEFAULT = 512

keeps_processor = KeptFiles(
    lambda folder, arguments: {"pretrained": str(folder)} if arguments.get("pretrained") else {}
)
"""Decorates a reader whose `pretrained` argument is a source."""

_Size = int | list[int] | dict[str, int]


class ImageSettings(TypedDict, total=False):
    """A model's image settings, under the argument names of `data=images`."""

    size: list[int]
    channels: int
    resize: str
    crop_fraction: float
    resample: str
    mean: float | list[float]
    std: float | list[float]


class _Settings(TypedDict, total=False):
    """The keys that are read from config.json and preprocessor_config.json."""

    max_position_embeddings: int
    n_positions: int
    vocab_size: int
    pad_token_id: int | None
    architectures: list[str] | None
    num_channels: int
    size: _Size
    crop_size: _Size
    crop_pct: float
    do_center_crop: bool
    do_normalize: bool
    resample: int
    image_mean: float | list[float]
    image_std: float | list[float]


def load_tokenizer(source: str) -> PreTrainedTokenizerFast:
    transformers = import_extra("transformers", "hf")
    with loading_from(source, "tokenizer"):
        name, pin = resolve_source(holder_of(source, "tokenizer_config.json"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **pin)
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    is_empty = len(tokenizer) <= len(tokenizer.all_special_ids)
    if is_empty or not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(f"{source} has no tokenizer that the `tokenizers` library can run.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def classifiers_pad(source: str) -> int | None:
    """The pad id with which the model was trained to classify texts, if it was."""
    stored = _settings(source)
    is_trained = "SequenceClassification" in str(stored.get("architectures"))
    return stored.get("pad_token_id") if is_trained else None


def longest_input(source: str, tokenizer: PreTrainedTokenizerFast) -> tuple[int, int | None]:
    """How many tokens to keep by default, and the most that the model can take."""
    positions = _settings(source)
    limits = positions.get("max_position_embeddings"), positions.get("n_positions")
    known = [n for n in (tokenizer.model_max_length, *limits) if n and 0 < n < 10**7]
    return min([_LONGEST_DEFAULT, *known]), min(known, default=None)


def token_limits(source: str, changes: Mapping[str, object]) -> tuple[int | None, int | None]:
    """How many ids and positions a model has, once `changes` are made to its config.json."""
    stored = {**_settings(source), **changes}
    keys = sorted(("max_position_embeddings", "n_positions"), key=lambda key: key not in changes)
    found = stored.get("vocab_size"), next(filter(None, map(stored.get, keys)), None)
    ids, most = (n if isinstance(n, int) and n > 0 else None for n in found)
    return ids, most


def image_settings(source: str) -> ImageSettings:
    """The settings from the model's files, as transformers' processors need torchvision."""
    stored, channels = _settings(source, IMAGE_SETTINGS), _settings(source).get("num_channels", 3)
    size, fraction, resize = stored.get("size", 224), 1.0, "stretch"
    shorter = size.get("shortest_edge") if isinstance(size, dict) else size
    if stored.get("crop_size") and stored.get("do_center_crop", True):
        whole, size = shorter if isinstance(shorter, int) else _sides(size)[0], stored["crop_size"]
        resize, fraction = "crop", min(1.0, _sides(size)[0] / whole)
    elif stored.get("crop_pct") and isinstance(shorter, int):
        if shorter < 384:  # Models for larger images were trained on stretched ones.
            resize, fraction = "crop", stored["crop_pct"]
    elif isinstance(size, dict) and shorter:
        resize = "crop"
    scaled = stored.get("do_normalize", True)
    return {
        "size": _sides(size),
        "channels": channels,
        "resize": resize,
        "crop_fraction": fraction,
        "resample": _RESAMPLES[stored.get("resample", 2)],
        "mean": stored.get("image_mean", 0.5) if scaled else 0.0,
        "std": stored.get("image_std", 0.5) if scaled else 1.0,
    }


def _sides(size: _Size) -> list[int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or [size["height"], size["width"]]
    return [size, size] if isinstance(size, int) else list(size)


def save_tokenizer(source: str, folder: Path, pad: int | None = None) -> None:
    """Make `folder` a source of the same tokenizer, perhaps with another pad id."""
    tokenizer = load_tokenizer(source)
    if pad is not None and tokenizer.pad_token_id not in (None, pad):
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
    tokenizer.save_pretrained(folder)
    _copy(source, "config.json", folder)


def copy_tokenizer(folder: str, model_file: Path) -> str:
    """Put a saved tokenizer beside an exported model, and return its file's name."""
    name = f"{model_file.name}.tokenizer.json"
    shutil.copyfile(Path(folder, "tokenizer.json"), model_file.with_name(name))
    return name


def save_image_settings(source: str, folder: Path) -> None:
    """Make `folder` a source of the same image settings."""
    _copy(source, IMAGE_SETTINGS, folder)
    _copy(source, "config.json", folder)


def has_processor(folder: Path) -> bool:
    return any((folder / file).exists() for file in (IMAGE_SETTINGS, "tokenizer.json"))


def config_source(source: str) -> str:
    """Where the model's config.json is. An adapter has it in `config/`, or else its base has."""
    file = base_of(source) and file_of(source, "config/config.json")
    return str(file.parent) if file else holder_of(source, "config.json")


def _copy(source: str, file: str, folder: Path) -> None:
    if not (folder / file).exists():
        shutil.copyfile(_file(source, file), folder / file)


def _settings(source: str, file: str = "config.json") -> _Settings:
    """A file's settings. Those of a text model inside a larger one count as its own."""
    with loading_from(source, "config" if file == "config.json" else f"image settings ({file})"):
        stored = json.loads(_file(source, file).read_bytes())
        return cast("_Settings", stored | (stored.get("text_config") or {}))


def _file(source: str, file: str) -> Path:
    holder = config_source(source) if file == "config.json" else holder_of(source, file)
    if not (found := file_of(holder, file)):
        raise FileNotFoundError(f"{file} was not found.")
    return found
