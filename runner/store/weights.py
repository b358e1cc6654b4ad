"""Tensors in safetensors files."""

import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file
from torch import Tensor

from runner.common.files import replacing
from runner.errors import UserError
from runner.store.lightning_checkpoint import read_lightning_weights

_NUMPY_FLOATS = {torch.float16: np.float16, torch.float32: np.float32, torch.float64: np.float64}


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """The memory of a contiguous CPU tensor, valid while the tensor lives.

    No torch operation is used: from the writer's thread, each would stall training to swap the GIL.
    """
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("Only a contiguous tensor on the CPU can be stored.")
    shape = (tensor.nbytes,)
    layout = {"data": (tensor.data_ptr(), True), "shape": shape, "typestr": "|u1", "version": 3}
    view = SimpleNamespace(__array_interface__=layout, owner=tensor)
    return np.asarray(view) if tensor.nbytes else np.empty(0, np.uint8)


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or torch.nn.parameter.is_lazy(tensor):
        return True
    if hasattr(tensor, "to_local"):  # Each process checks its own shard.
        tensor = tensor.to_local()
    kind = _NUMPY_FLOATS.get(tensor.dtype)
    if kind and tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous():
        # NumPy, as torch would start a second pool of threads beside the one that trains.
        return bool(np.isfinite(raw_bytes(tensor).view(kind)).all())
    return bool(tensor.to_dense().float().isfinite().all())


def write_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str], durable: bool = True
) -> None:
    specs = {
        name: TensorSpec(
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=tensor.shape,
            data_ptr=raw_bytes(tensor).ctypes.data,
            data_len=tensor.nbytes,
        )
        for name, tensor in tensors.items()
    }
    with replacing(path, durable) as partial:
        path.parent.mkdir(exist_ok=True)
        try:
            serialize_file(specs, partial, metadata)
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


def write_weights(path: Path, weights: dict[str, Tensor], step: int, durable: bool = False) -> None:
    # Other libraries read "format" as the framework's name, so the version has its own key.
    metadata = {"format": "pt", "runner_format": "1", "step": str(step)}
    write_tensors(path, weights, metadata, durable)


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict from a safetensors file, or from a torch file that holds only tensors."""
    content: object
    try:
        if path.suffix == ".safetensors":
            return read_tensors(path)[0]
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        if (content := read_lightning_weights(path)) is None:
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
