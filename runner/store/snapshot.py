"""Nested state as JSON plus a flat set of tensors, so that loading it never runs code."""

import base64
import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from runner.common.tensors.memory_layout import as_integers
from runner.common.tensors.torch_compat import STATE_DICT_VERSIONS
from runner.common.types import Json, StateDict
from runner.errors import StoreError
from runner.store import odd_values
from runner.store.spill import Spilled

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


class HostState(StateDict):
    """A state dict on the host that nothing will change, so a snapshot needn't copy its tensors."""

    @classmethod
    def of(cls, state: StateDict, copy: Callable[[Tensor], Tensor]) -> "HostState":
        odd = Snapshot.of(odd_entries(state)).state()
        return cls({key: odd[key] if key in odd else copy(state[key]) for key in state})


def odd_entries(state: StateDict) -> StateDict:
    """Those that aren't plain tensors, such as extra state, and sparse or quantized tensors."""
    return {
        key: value
        for key, value in state.items()
        if not (odd_values.is_plain_tensor(value) or is_shard(value) or isinstance(value, Spilled))
    }


def is_shard(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "to_local")


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "to_local", lambda: tensor)()


def host_copy(tensor: Tensor) -> Tensor:
    if is_shard(tensor):  # It stays one; `store.shards` writes it.
        return tensor.detach().to("cpu", copy=True)
    tensor = tensor.detach().as_subclass(Tensor) if type(tensor) is not Tensor else tensor.detach()
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


class SharedCopies:
    """Copies to the host. A tensor that hasn't changed since its last copy gets that one again."""

    def __init__(self) -> None:
        self._copies = WeakValueDictionary[tuple[object, ...], Tensor]()

    def __call__(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.nbytes < _WORTH_SHARING or not tensor.is_floating_point():
            return host_copy(tensor)
        own = _local(tensor)
        place = (own.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        copy = self._copies.get(place)
        if copy is None or not torch.equal(as_integers(_local(copy)), as_integers(own)):
            copy = self._copies[place] = host_copy(tensor)
        return copy


@dataclass
class Snapshot:
    """A copy of some state, safe to write from another thread while training goes on."""

    tree: Json
    tensors: dict[str, Tensor]
    """By their path in the state, such as `model/head.weight`."""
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
            if odd_values.is_plain_tensor(value) or is_shard(value):
                return {"tensor": self._keep(value if is_copy else self.copy(value), path)}
        elif isinstance(value, Spilled):  # It is read only as it is written.
            return {"tensor": self._keep(cast(Tensor, value), path)}
        elif type(value) not in (dict, list, tuple) and (parts := odd_values.take_apart(value)):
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
            encoded: dict[str, Json] = {
                "counter" if isinstance(value, collections.Counter) else "dict": pairs
            }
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
        if (saved := odd_values.to_bytes(value)) is not None:
            return {"saved": self._keep(saved, path)}
        raise StoreError(
            f"A checkpoint can't hold the {type(value).__name__} at {path[1:]}. A state_dict may "
            "have tensors, arrays, numbers and text, in lists, tuples, sets, dicts and "
            "dataclasses, and classes that were given to torch.serialization.add_safe_globals."
        )

    def _decode(self, node: Json) -> object:
        match node:
            case list():
                return self._items(node)
            case {"tensor": str(name)}:
                return self.tensors[name]
            case {"saved": str(name)}:
                return odd_values.from_bytes(self.tensors[name])
            case {"record": str(name), "content": content}:
                return odd_values.put_together(name, self._decode(content))
            case {"sparse": str(name)}:  # Format 1 stored these densely.
                return self.tensors[name].to_sparse()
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
                return collections.deque(self._items(items), maxlen)
            case {"numpy": str() | None as name, "dtype": str(dtype), "shape": shape}:
                raw = b"" if name is None else self.tensors[name].numpy().tobytes()
                array = np.frombuffer(raw, dtype).copy()
                return array[0] if shape is None else array.reshape(cast(list[int], shape))
            case dict():
                [(kind, content)] = node.items()
                return _DECODERS[kind](self._decode(content))
        return node

    def _items(self, nodes: list[Json]) -> list[object]:
        return [self._decode(node) for node in nodes]

    def _mapping(self, pairs: list[Json]) -> dict[object, object]:
        return dict(cast(list[tuple[object, object]], self._items(pairs)))
