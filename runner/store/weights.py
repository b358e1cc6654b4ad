"""Tensors in safetensors files."""

import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from runner.errors import UserError
from runner.store.files import replacing


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as partial:
        path.parent.mkdir(exist_ok=True)
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            raise
        # The library writes through a private temporary file; colleagues must be able to read it.
        partial.chmod(path.parent.stat().st_mode & 0o666)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safe_open(path, "pt") as file:
        # Cloned, as they map the file, which pruning may delete, and aren't aligned as torch's are.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return tensors, file.metadata() or {}


def write_weights(path: Path, weights: dict[str, Tensor], step: int) -> None:
    # Other libraries read "format" as the framework's name, so the version has its own key.
    write_tensors(path, weights, {"format": "pt", "runner_format": "1", "step": str(step)})


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict from a safetensors file, or from a torch file that holds only tensors."""
    content: Any
    try:
        if path.suffix == ".safetensors":
            return read_tensors(path)[0]
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds more than tensors, and loading it could run code. "
            "Save model.state_dict() to a file of its own."
        ) from None
    except (SafetensorError, OSError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise UserError(f"{path} can't be read as weights: {str(error)[:200]}") from None
    for key in ("state_dict", "model", "model_state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping):
        raise UserError(f"{path} holds a {type(content).__name__}, not a state dict.")
    return dict(content)


def weights_step(path: Path) -> int:
    """The step at which runner saved these weights."""
    with safe_open(path, "pt") as file:
        return int((file.metadata() or {}).get("step", 0))
