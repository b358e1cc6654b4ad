"""Copies of nested state, as JSON plus a flat set of tensors, so that loading one never runs code.

Large tensors can be spilled to a temporary file, so that a model's best weights take no memory.
"""

from __future__ import annotations

import argparse
import base64
import collections
import dataclasses
import enum
import io
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Self, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.tensors.memory_layout import as_integers, raw_bytes
from runner.common.tensors.rebuild import imported
from runner.common.tensors.torch_compat import STATE_DICT_VERSIONS
from runner.common.types import Json, StateDict
from runner.errors import StoreError
from runner.store.migrations import upgraded_tensor

LARGE = 2**26
"""Bytes of weights from which a second copy in memory is worth avoiding."""
_CHUNK = 2**23
_SAFETENSORS_DTYPES = {
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.complex64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_DECODERS: dict[str, Callable[..., object]] = {
    **_COLLECTIONS,
    "bytes": base64.b64decode,
    "path": Path,
    "size": torch.Size,
    "dtype": partial(getattr, torch),
    "device": torch.device,
}
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
_PLAIN = (type(None), bool, int, float, str)
_WORTH_SHARING = 2**20


def host_copy(tensor: Tensor) -> Tensor:
    if is_shard(tensor):  # A shard stays sharded, for `checkpoints.write_shards`.
        return tensor.detach().to("cpu", copy=True)
    tensor = tensor.detach().as_subclass(Tensor) if type(tensor) is not Tensor else tensor.detach()
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


@dataclass
class Snapshot:
    """A copy of some state, safe to write from another thread while training goes on."""

    tree: Json
    tensors: dict[str, Tensor]
    """The tensors by their path in the state, such as `model/head.weight`."""
    shard_index: str = ""
    """The JSON that describes the tensors which have been taken out, and written as shards."""
    copy: Callable[[Tensor], Tensor] = field(default=host_copy, compare=False)

    @classmethod
    def of(cls, state: object, copy: Callable[[Tensor], Tensor] = host_copy) -> Self:
        snapshot = cls(None, {}, copy=copy)
        snapshot.tree = snapshot._encode(state, "", is_copy=False)
        return snapshot

    def state(self) -> StateDict:
        return cast(StateDict, self._decode(self.tree))

    def _keep(self, tensor: Tensor, path: str) -> str:
        name = path[1:]
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return name

    def _encode(self, value: object, path: str, is_copy: bool) -> Json:
        if isinstance(value, _PLAIN) and type(value) in _PLAIN:  # A NumPy float is a float too.
            return value
        if isinstance(value, Tensor):
            if is_plain_tensor(value) or is_shard(value):
                return {"tensor": self._keep(value if is_copy else self.copy(value), path)}
        elif isinstance(value, Spilled):  # A spilled tensor is read only as it is written.
            return {"tensor": self._keep(cast(Tensor, value), path)}
        elif type(value) not in (dict, list, tuple) and (parts := serialize_record(value)):
            return {"record": parts[0], "content": self._encode(parts[1], path, False)}
        if isinstance(value, dict):
            is_copy = isinstance(value, HostState)
            # Most of a state is plain, and a call for each value would double the cost.
            pairs: Json = [
                [
                    key if type(key) in _PLAIN else self._encode(key, path, is_copy),
                    item if type(item) in _PLAIN else self._encode(item, f"{path}/{key}", is_copy),
                ]
                for key, item in value.items()
            ]
            is_counter = isinstance(value, collections.Counter)
            encoded: dict[str, Json] = {"counter" if is_counter else "dict": pairs}
            if isinstance(value, collections.defaultdict):
                if (factory := value.default_factory) in _FACTORIES.values():
                    encoded["factory"] = getattr(factory, "__name__", None)
            elif isinstance(value, collections.OrderedDict):
                encoded["ordered"] = True
            if versions := getattr(value, STATE_DICT_VERSIONS, None):
                encoded["versions"] = self._encode(versions, path, is_copy)
            return encoded
        if isinstance(value, torch.Size):
            return {"size": list(value)}
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            items = [self._encode(item, f"{path}/{i}", is_copy) for i, item in enumerate(value)]
            if isinstance(value, collections.deque):
                return {"deque": items, "maxlen": value.maxlen}
            kind = next((name for name, t in _COLLECTIONS.items() if isinstance(value, t)), None)
            return {kind: items} if kind else items
        return self._encode_other(value, path)

    def _encode_other(self, value: object, path: str) -> Json:
        if isinstance(value, np.ndarray | np.generic) and value.size and not value.dtype.hasobject:
            raw = torch.frombuffer(bytearray(value.tobytes()), dtype=torch.uint8)
            shape: Json = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": self._keep(raw, path), "dtype": value.dtype.str, "shape": shape}
        if isinstance(value, np.ndarray) and not value.size:
            return {"numpy": None, "dtype": value.dtype.str, "shape": list(value.shape)}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, Path):
            return {"path": str(value)}
        if isinstance(value, torch.dtype | torch.device):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        if isinstance(value, _PLAIN):
            return value
        if (saved := _save_safely(value)) is not None:
            return {"saved": self._keep(saved, path)}
        raise StoreError(
            f"A checkpoint can't hold the {type(value).__name__} at {path[1:]}. A state_dict may "
            "have tensors, arrays, numbers and text, in lists, tuples, sets, dicts and "
            "dataclasses, and classes that were given to torch.serialization.add_safe_globals."
        )

    def _decode(self, node: Json) -> object:
        match node:
            case list():
                return [self._decode(item) for item in node]
            case {"tensor": str(name)}:
                return self.tensors[name]
            case {"saved": str(name)}:
                return _load_safely(self.tensors[name])
            case {"record": str(name), "content": content}:
                return _deserialize_record(name, self._decode(content))
            case {"dict": list(pairs), "versions": versions}:
                state = collections.OrderedDict(self._mapping(pairs))
                setattr(state, STATE_DICT_VERSIONS, self._decode(versions))
                return state
            case {"dict": list(pairs), "ordered": True}:
                return collections.OrderedDict(self._mapping(pairs))
            case {"dict": list(pairs), "factory": str(name)}:
                return collections.defaultdict(_FACTORIES[name], self._mapping(pairs))
            case {"dict": list(pairs)}:
                return self._mapping(pairs)
            case {"counter": list(pairs)}:
                return collections.Counter(self._mapping(pairs))
            case {"deque": list(items), "maxlen": int() | None as maxlen}:
                return collections.deque(map(self._decode, items), maxlen)
            case {"numpy": str() | None as name, "dtype": str(dtype), "shape": shape}:
                raw = b"" if name is None else self.tensors[name].numpy().tobytes()
                array = np.frombuffer(raw, dtype).copy()
                return array[0] if shape is None else array.reshape(cast(list[int], shape))
            case dict() if (old := upgraded_tensor(node, self.tensors)) is not None:
                return old
            case dict():
                [(kind, content)] = node.items()
                return _DECODERS[kind](self._decode(content))
        return node

    def _mapping(self, pairs: list[Json]) -> dict[object, object]:
        return dict(cast(list[tuple[object, object]], self._decode(pairs)))


class HostState(StateDict):
    """A state dict on the host that nothing will change, so a snapshot needn't copy its tensors."""

    @classmethod
    def of(cls, state: StateDict, copy: Callable[[Tensor], Tensor]) -> HostState:
        odd = Snapshot.of(odd_entries(state)).state()
        return cls({key: odd[key] if key in odd else copy(state[key]) for key in state})


class SharedCopies:
    """Copies to the host. A tensor that hasn't changed since its last copy reuses that copy."""

    def __init__(self) -> None:
        self._copies = WeakValueDictionary[tuple[object, ...], Tensor]()

    def __call__(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.nbytes < _WORTH_SHARING or not tensor.is_floating_point():
            return host_copy(tensor)
        own = local_part(tensor)
        place = (own.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        copy = self._copies.get(place)
        if copy is None or not torch.equal(as_integers(local_part(copy)), as_integers(own)):
            copy = self._copies[place] = host_copy(tensor)
        return copy


def is_plain_tensor(value: object) -> bool:
    """Whether the value is a tensor that safetensors can hold: just a shape, a dtype and bytes."""
    return (
        isinstance(value, Tensor)
        and value.dtype in _SAFETENSORS_DTYPES
        and value.layout == torch.strided
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (value.is_nested or value.is_meta or nn.parameter.is_lazy(value))
    )


def is_shard(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "to_local")


def odd_entries(state: StateDict) -> StateDict:
    """The entries that aren't plain tensors: extra state, and sparse or quantized tensors."""
    return {
        key: value
        for key, value in state.items()
        if not (is_plain_tensor(value) or is_shard(value) or isinstance(value, Spilled))
    }


def serialize_record(record: object) -> tuple[str, object] | None:
    """The class's name and the content of a dataclass, a named tuple, an enum or a namespace."""
    kind = type(record)
    if not _is_record(kind) or imported_class(kind.__module__, kind.__qualname__) is not kind:
        return None
    name = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(record, enum.Enum):
        return name, record.value
    if isinstance(record, tuple):
        return name, list(record)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    keys = getattr(record, "__dict__", [field.name for field in fields])
    return name, {key: getattr(record, key) for key in keys}


def imported_class(module: str, name: str) -> type | None:
    """The class, if its module is imported: a stored name never causes an import."""
    return found if isinstance(found := imported(f"{module}:{name}"), type) else None


class SpillFile:
    """An unnamed temporary file. It vanishes with its last tensor, or if the process is killed."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()

    @cached_property
    def _file(self) -> io.BufferedRandom:
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, _close, file.close)
        return file

    def add(self, tensor: Tensor) -> Tensor | Spilled:
        """Spill a tensor. One that is empty, or doesn't fit on the disk, stays in host memory."""
        on_host = tensor.detach().cpu()
        with suppress(OSError), self._lock:
            if tensor.numel():
                offset = self._file.seek(0, io.SEEK_END)
                self._file.write(raw_bytes(on_host.contiguous()).data)
                self._file.flush()
                return Spilled(self, offset, tensor.nbytes, tensor.dtype, tensor.shape)
        return on_host

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


@dataclass(frozen=True)
class Spilled:
    """Stands in for a tensor whose bytes are in a spill file."""

    file: SpillFile
    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: torch.Size

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.nbytes, _CHUNK):
            yield self.file.read(self.offset + start, min(_CHUNK, self.nbytes - start))

    def load(self) -> Tensor:
        tensor = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        for number, chunk in enumerate(self.chunks()):
            tensor.numpy().data[number * _CHUNK : number * _CHUNK + len(chunk)] = chunk
        return tensor.view(self.dtype).view(self.shape)

    def __deepcopy__(self, _: object) -> Tensor:
        return self.load()


def is_large(state: StateDict) -> bool:
    tensors = (each for each in state.values() if is_plain_tensor(each) or is_shard(each))
    return sum(each.nbytes for each in tensors) >= LARGE


def spill(state: StateDict, folder: Path) -> None:
    """Move a flat state's tensors to a file, in place. With no room for them, they stay."""
    file = SpillFile(folder)
    for key, value in state.items():
        if is_plain_tensor(value):
            state[key] = file.add(value)


def loaded(state: StateDict) -> StateDict:
    return {key: each.load() if isinstance(each, Spilled) else each for key, each in state.items()}


def _close(close: Callable[[], None]) -> None:
    with suppress(OSError):  # On a full disk, closing tries the failed write again.
        close()


def _save_safely(value: object) -> Tensor | None:
    """The bytes that `torch.save` writes, or None if reading that back could run code."""
    with suppress(pickle.PicklingError, TypeError, AttributeError, pickle.UnpicklingError):
        torch.save(value, file := io.BytesIO())
        if None not in _tensor_classes(file):
            return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
    return None


def _load_safely(stored: Tensor) -> object:
    file = io.BytesIO(stored.numpy().tobytes())
    with torch.serialization.safe_globals(list(filter(None, _tensor_classes(file)))):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise StoreError(f"A stored value can't be read safely. {error}") from None


def _tensor_classes(file: io.BytesIO) -> list[type | None]:
    """For each name in the file that torch doesn't trust: its subclass of Tensor, or else None."""
    file.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    file.seek(0)
    found = (imported_class(*name.rsplit(".", 1)) for name in names)
    return [kind if kind and issubclass(kind, Tensor) else None for kind in found]


def _is_record(kind: type) -> bool:
    return (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, enum.Enum | SimpleNamespace | argparse.Namespace)
        or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )


def _deserialize_record(name: str, content: object) -> object:
    """The inverse of `serialize_record`. It calls no constructor but an enum's."""
    kind = imported_class(*name.split(":"))
    if kind is None or not _is_record(kind):
        raise StoreError(
            f"The stored state holds a {name.replace(':', '.')}, and no such class has been "
            "imported. Put the class back, or name its module in `imports`."
        )
    if issubclass(kind, enum.Enum):
        return kind(content)
    if issubclass(kind, tuple) and isinstance(content, list):
        return tuple.__new__(kind, content)
    record: object = kind.__new__(kind)
    for key, value in content.items() if isinstance(content, dict) else ():
        object.__setattr__(record, key, value)  # The class may be frozen.
    return record


def local_part(tensor: Tensor) -> Tensor:
    """This process's part of a sharded tensor, and all of any other."""
    return getattr(tensor, "to_local", lambda: tensor)()
