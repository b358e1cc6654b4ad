"""Weights: writing and reading safetensors files, reading other tools' files, keeping the best."""

import hashlib
import json
import math
import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import numpy as np
import torch
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file
from torch import Tensor

from runner.common.files.atomic import replacing
from runner.common.files.json_files import check_format
from runner.common.status import Direction
from runner.common.tensors.deferred import from_reader, value_of
from runner.common.tensors.memory_layout import raw_bytes
from runner.common.types import StateDict
from runner.errors import UserError
from runner.store.bucket import fetch_tensors
from runner.store.damage import WEIGHTS_CHECKSUM, described_by
from runner.store.run_folder import remove
from runner.store.snapshot import Snapshot, Spilled, is_plain_tensor, local_part, odd_entries

Tensors = Mapping[str, Tensor | Spilled]
_MAKE_TENSORS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
FORMAT = 2
"""Format 1 holds only plain tensors. A model that has nothing else is still written in it."""
_EXTRA_STATE = "runner_state"
OF_TASK = "runner_task/"
"""Begins the names of a task's trained parameters, which are kept beside the model's."""
_UNREADABLE = SafetensorError, OSError, EOFError, RuntimeError, ValueError, LookupError, TypeError
_CHECKED_AT_ONCE = 2**22
_NUMPY_FLOATS = {torch.float16: np.float16, torch.float32: np.float32, torch.float64: np.float64}


def write_weights(
    path: Path,
    weights: StateDict,
    step: int,
    durable: bool = False,
    conventions: Mapping[str, float | str] | None = None,
) -> None:
    """Write a safetensors file. Plain tensors keep their names, so any library finds them."""
    # Other libraries read "format" as the framework's name, so the version has its own key.
    metadata = {"format": "pt", "runner_format": "1", "step": str(step)}
    if conventions:
        metadata["runner_task"] = json.dumps(dict(conventions))
    if odd := odd_entries(weights):
        rest = Snapshot.of({_EXTRA_STATE: odd})
        weights = {key: value for key, value in weights.items() if key not in odd} | rest.tensors
        metadata |= {"runner_format": str(FORMAT), _EXTRA_STATE: json.dumps(rest.tree)}
    metadata[WEIGHTS_CHECKSUM] = checksum(described_by(metadata), weights)
    write_tensors(path, weights, metadata, durable)


def read_weights(path: Path, lazily: bool = False) -> StateDict:
    """A state dict from a safetensors file, or from a torch file that holds only data.

    With `lazily`, large tensors are read from the file only when they are used.
    """
    if path.suffix == ".safetensors":
        with _naming_damage(path):
            return _read_safetensors(path, lazily)
    if lazily and zipfile.is_zipfile(path):
        return _deferred(_read_pickle(path, mmap=True), lambda key: _read_pickle(path, True)[key])
    return _read_pickle(path, mmap=False)


def weights_step(path: Path) -> int:
    """The step at which runner saved these weights."""
    with _naming_damage(path):
        return int(read_header(path).get("step", 0))


def weights_conventions(path: Path) -> dict[str, int]:
    """What the task had inferred, such as the class axis, and the model's changed settings."""
    with _naming_damage(path):
        return dict(json.loads(read_header(path).get("runner_task", "{}")))


def weights_of_task(path: Path) -> dict[str, Tensor]:
    with _naming_damage(path), opened(path) as file:
        keys = [key for key in file.keys() if key.startswith(OF_TASK)]  # noqa: SIM118
        return {key.removeprefix(OF_TASK): file.get_tensor(key).clone() for key in keys}


def pruned_like(weights: StateDict, wanted: StateDict) -> StateDict:
    """The same weights, with a mask of `torch.nn.utils.prune` just where `wanted` has one."""
    weights = dict(weights)
    for name in _pruned(weights) & wanted.keys():
        weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
    for name in _pruned(wanted) & weights.keys():
        weights[f"{name}_mask"] = torch.ones_like(weights[name])
        weights[f"{name}_orig"] = weights.pop(name)
    return weights


def _pruned(weights: StateDict) -> set[str]:
    names = {key.removesuffix("_orig") for key in map(str, weights) if key.endswith("_orig")}
    return {name for name in names if f"{name}_mask" in weights and name not in weights}


class Ranking:
    """The `count` best values with their steps. A count of 1 keeps none: see best.safetensors."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self._count = folder, count if count > 1 else 0
        self.entries: list[tuple[float, int]] = []
        self._in_checkpoint: list[tuple[float, int]] = []

    def add(self, value: float, step: int, direction: Direction) -> bool:
        """Returns whether the value is among the best. Of equal values, the earlier wins."""
        if math.isfinite(value):
            sign = -1 if direction == "max" else 1
            ranked = sorted({*self.entries, (value, step)}, key=lambda e: (sign * e[0], e[1]))
            self.entries = ranked[: self._count]
        return (value, step) in self.entries

    def load(self, entries: list[tuple[float, int]]) -> None:
        self.entries = entries[: self._count]

    def checkpointed(self) -> None:
        self._in_checkpoint = self.entries

    def needed(self) -> set[int]:
        """The steps that are ranked now, or would be after a resume from the last checkpoint."""
        return {step for _, step in (*self.entries, *self._in_checkpoint)}

    def remove_others(self, steps: set[int]) -> None:
        for path in self._folder.glob("best-*.safetensors") if self._count else ():
            if (step := path.stem.removeprefix("best-")).isdigit() and int(step) not in steps:
                remove(path)


def checksum(tree: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        for chunk in _chunks(tensor):
            digest.update(chunk)
    return digest.hexdigest()


def is_finite(tensor: Tensor) -> bool:
    """Whether the tensor has no NaN or infinity. Only plain float tensors are checked."""
    tensor = local_part(tensor)  # Each process checks its own shard.
    if not (is_plain_tensor(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
        return True
    kind = _NUMPY_FLOATS.get(tensor.dtype)
    if kind and tensor.is_cpu and tensor.is_contiguous():
        # Use NumPy, as torch would start a second pool of threads beside the one that trains.
        values = raw_bytes(tensor).view(kind)
        starts = range(0, len(values), _CHECKED_AT_ONCE)
        return all(np.isfinite(values[at : at + _CHECKED_AT_ONCE]).all() for at in starts)
    parts = tensor.reshape(-1).split(_CHECKED_AT_ONCE)
    return all((part if part.is_complex() else part.float()).isfinite().all() for part in parts)


def write_tensors(
    path: Path, tensors: Tensors, metadata: dict[str, str], durable: bool = True
) -> None:
    specs = {
        name: TensorSpec(
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=tensor.shape,
            data_ptr=0 if isinstance(tensor, Spilled) else raw_bytes(tensor).ctypes.data,
            data_len=tensor.nbytes,
        )
        for name, tensor in tensors.items()
    }
    with replacing(path, durable) as unfinished:
        path.parent.mkdir(exist_ok=True)
        try:
            if any(isinstance(tensor, Spilled) for tensor in tensors.values()):
                _stream(unfinished, tensors, specs, metadata)
            else:
                serialize_file(specs, unfinished, metadata)
        except SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            raise
        # The library writes through a private temporary file; colleagues must be able to read it.
        unfinished.chmod(path.parent.stat().st_mode & 0o666)


def read_tensors(path: Path, lazily: bool = False) -> tuple[dict[str, Tensor], dict[str, str]]:
    with opened(path, "mmap" if lazily else "pread") as file:
        keys, header = file.keys(), file.metadata() or {}
        if lazily:
            mapped = {key: file.get_tensor(key) for key in keys}
            return _deferred(mapped, partial(_read_tensor, path)), header
        # A mapped file would count as a second copy. Cloning aligns the tensors as torch does.
        return {key: file.get_tensor(key).clone() for key in keys}, header


@contextmanager
def opened(path: Path, backend: str = "mmap") -> Iterator[safe_open]:
    """As `safe_open`, which by itself accepts only a name in UTF-8."""
    fetch_tensors(path)
    with ExitStack() as stack:
        if os.fsencode(path) != str(path).encode(errors="replace"):
            path = Path(f"/proc/self/fd/{stack.enter_context(path.open('rb')).fileno()}")
        yield stack.enter_context(safe_open(path, "pt", backend=backend))


def read_header(path: Path) -> dict[str, str]:
    with opened(path) as file:
        return file.metadata() or {}


def _chunks(tensor: Tensor | Spilled) -> Iterable[bytes | memoryview]:
    return tensor.chunks() if isinstance(tensor, Spilled) else [raw_bytes(value_of(tensor)).data]


def _stream(
    path: Path, tensors: Tensors, specs: dict[str, TensorSpec], metadata: dict[str, str]
) -> None:
    """Write the file piece by piece: safetensors writes only what is in memory all at once."""
    header: dict[str, object] = {"__metadata__": metadata}
    widest_first, end = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize), 0
    for name in widest_first:  # That order keeps each tensor aligned.
        start, end, spec = end, end + tensors[name].nbytes, specs[name]
        header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in widest_first:
            file.writelines(_chunks(tensors[name]))


def _read_tensor(path: Path, key: str) -> Tensor:
    with opened(path, "pread") as file:
        return cast(Tensor, file.get_tensor(key))


def _deferred(mapped: StateDict, read: Callable[[str], Tensor]) -> StateDict:
    """Tensors that are read from the file at each use, as mapped pages count as memory."""

    def copied(key: str) -> Tensor:
        return read(key).detach().clone(memory_format=torch.contiguous_format)

    plain = {key: value for key, value in mapped.items() if is_plain_tensor(value)}
    mapped.update({key: from_reader(partial(copied, key), value) for key, value in plain.items()})
    return mapped


def _read_safetensors(path: Path, lazily: bool) -> StateDict:
    tensors, metadata = read_tensors(path, lazily)
    check_format(metadata.get("runner_format", "1"), path, FORMAT)
    expected = metadata.get(WEIGHTS_CHECKSUM)
    if expected is not None and expected != checksum(described_by(metadata), tensors):
        raise UserError(f"{path} is damaged: its checksum doesn't match.")
    tensors = {name: each for name, each in tensors.items() if not name.startswith(OF_TASK)}
    if _EXTRA_STATE not in metadata:
        return tensors
    plain = {
        name: tensor for name, tensor in tensors.items() if not name.startswith(f"{_EXTRA_STATE}/")
    }
    parts = {name: value_of(tensor) for name, tensor in tensors.items() if name not in plain}
    odd: StateDict = Snapshot(json.loads(metadata[_EXTRA_STATE]), parts).state()[_EXTRA_STATE]
    return plain | odd


def _read_pickle(path: Path, mmap: bool) -> StateDict:
    try:
        with _naming_damage(path):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        if (content := _read_lightning(path)) is None:
            raise UserError(
                f"{path} holds more than tensors, and loading it could run code. "
                "Save model.state_dict() to a file of its own."
            ) from None
    for key in ("state_dict", "model", "model_state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping):
        raise UserError(f"{path} holds a {type(content).__name__}, not a state dict.")
    return content if isinstance(content, dict) else dict(content)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except _UNREADABLE as error:
        raise UserError(f"{path} can't be read as weights: {str(error)[:200]}") from None


class _Placeholder:
    """Takes whatever a pickle does to an object, and keeps none of it."""

    def _ignore(self, *_: object, **__: object) -> None: ...

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in _MAKE_TENSORS:
            return partial(super().find_class(module, name))  # A pickle can alter what it gets.
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type("Placeholder", (_Placeholder,), {})


def _read_lightning(path: Path) -> dict[str, Tensor] | None:
    """The weights in a Lightning checkpoint, or None. No code that its pickle names is run.

    `torch.load(weights_only=True)` refuses the whole file for one partial or config among the
    hyperparameters. Here each such object is read as an empty placeholder, and nothing is imported.
    """
    if not zipfile.is_zipfile(path):  # torch's older format would not go through our class.
        return None
    reader = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    try:
        content = torch.load(path, "cpu", pickle_module=reader, weights_only=False)
        if "pytorch-lightning_version" not in content:
            return None
        return {k: v for k, v in content["state_dict"].items() if isinstance(v, Tensor)}
    except Exception:  # A damaged pickle can fail in any way.
        return None
