"""Tensors in safetensors files."""

import hashlib
import json
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file
from torch import Tensor

from runner.common.files import check_format, replacing
from runner.common.types import StateDict
from runner.errors import UserError
from runner.store.lightning_checkpoint import read_lightning_weights
from runner.store.odd_values import is_plain_tensor
from runner.store.snapshot import Snapshot, odd_entries
from runner.store.tensor_files import WEIGHTS_CHECKSUM, described_by, utf8_name

FORMAT = 2
"""Format 1 holds only plain tensors. A model that has nothing else is still written in it."""
_ODD = "runner_state"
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


def checksum(tree: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(raw_bytes(tensor).data)
    return digest.hexdigest()


def is_finite(tensor: Tensor) -> bool:
    """True also for what isn't a plain tensor of floats."""
    if hasattr(tensor, "to_local"):  # Each process checks its own shard.
        tensor = tensor.to_local()
    if not (is_plain_tensor(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
        return True
    kind = _NUMPY_FLOATS.get(tensor.dtype)
    if kind and tensor.is_cpu and tensor.is_contiguous():
        # NumPy, as torch would start a second pool of threads beside the one that trains.
        return bool(np.isfinite(raw_bytes(tensor).view(kind)).all())
    return bool((tensor if tensor.is_complex() else tensor.float()).isfinite().all())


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
    with utf8_name(path) as name, safe_open(name, "pt") as file:
        # Cloned, as they map the file, which pruning may delete, and aren't aligned as torch's are.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        return tensors, file.metadata() or {}


def read_header(path: Path) -> dict[str, str]:
    with utf8_name(path) as name, safe_open(name, "pt") as file:
        return file.metadata() or {}


def write_weights(
    path: Path,
    weights: StateDict,
    step: int,
    durable: bool = False,
    conventions: Mapping[str, int] | None = None,
) -> None:
    """Plain tensors go under their own names, where any library finds them."""
    # Other libraries read "format" as the framework's name, so the version has its own key.
    metadata = {"format": "pt", "runner_format": "1", "step": str(step)}
    if conventions:
        metadata["runner_task"] = json.dumps(dict(conventions))
    if odd := odd_entries(weights):
        rest = Snapshot.of({_ODD: odd})
        weights = {key: value for key, value in weights.items() if key not in odd} | rest.tensors
        metadata |= {"runner_format": str(FORMAT), _ODD: json.dumps(rest.tree)}
    metadata[WEIGHTS_CHECKSUM] = checksum(described_by(metadata), weights)
    write_tensors(path, weights, metadata, durable)


def _read_safetensors(path: Path) -> StateDict:
    tensors, metadata = read_tensors(path)
    check_format(metadata.get("runner_format", "1"), path, FORMAT)
    if WEIGHTS_CHECKSUM in metadata and (
        metadata[WEIGHTS_CHECKSUM] != checksum(described_by(metadata), tensors)
    ):
        raise UserError(f"{path} is damaged: its checksum doesn't match.")
    if _ODD not in metadata:
        return tensors
    plain = {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{_ODD}/")}
    odd: StateDict = Snapshot(json.loads(metadata[_ODD]), tensors).state()[_ODD]
    return plain | odd


def read_weights(path: Path) -> StateDict:
    """A state dict from a safetensors file, or from a torch file that holds only data."""
    content: object
    try:
        if path.suffix == ".safetensors":
            with _naming_damage(path):
                return _read_safetensors(path)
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
    return content if isinstance(content, dict) else dict(content)


def weights_step(path: Path) -> int:
    """The step at which runner saved these weights."""
    with _naming_damage(path):
        return int(read_header(path).get("step", 0))


def weights_conventions(path: Path) -> dict[str, int]:
    """What the task had settled by then, such as the axis of the classes."""
    with _naming_damage(path):
        return dict(json.loads(read_header(path).get("runner_task", "{}")))


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} can't be read as weights: {str(error)[:200]}") from None
