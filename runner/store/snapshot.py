"""Nested state as JSON plus a flat set of tensors, so that loading it never runs code."""

import base64
import collections
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.errors import StoreError

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_PLAIN = (type(None), bool, int, float, str)


class HostTensors(dict[str, Any]):
    """Tensors that nothing will change any more, so a snapshot needn't copy them."""


def host_copy(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


@dataclass
class Snapshot:
    """A copy of some state, safe to write from another thread while training goes on."""

    tree: Any
    tensors: dict[str, Tensor]
    """By their path in the state, such as `model/head.weight`."""
    shards: dict[str, Any] | None = None
    """The index of the tensors that have been taken out, and written as shards."""

    @classmethod
    def of(cls, state: Any) -> "Snapshot":
        snapshot = cls(None, {})
        snapshot.tree = snapshot._encode(state, "", settled=False)
        return snapshot

    def state(self) -> Any:
        return self._decode(self.tree)

    def _keep(self, tensor: Tensor, path: str) -> str:
        name = path[1:]
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return name

    def _encode(self, value: Any, path: str, settled: bool) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            if value.is_sparse:
                return {"sparse": self._keep(host_copy(value.to_dense()), path)}
            if hasattr(value, "to_local"):  # A shard stays one; `store.shards` writes it.
                return {"tensor": self._keep(value.detach().to("cpu", copy=True), path)}
            return {"tensor": self._keep(value if settled else host_copy(value), path)}
        if isinstance(value, dict):
            settled = isinstance(value, HostTensors)
            pairs = [  # Most of a state is plain, and a call for each value would double the cost.
                [
                    key if type(key) in _PLAIN else self._encode(key, path, settled),
                    item if type(item) in _PLAIN else self._encode(item, f"{path}/{key}", settled),
                ]
                for key, item in value.items()
            ]
            encoded = {"counter" if isinstance(value, collections.Counter) else "dict": pairs}
            if versions := getattr(value, "_metadata", None):  # Modules load by these.
                encoded["versions"] = self._encode(versions, path, settled)
            return encoded
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            items = [self._encode(item, f"{path}/{i}", settled) for i, item in enumerate(value)]
            if isinstance(value, collections.deque):
                return {"deque": items, "maxlen": value.maxlen}
            kind = next((name for name, t in _COLLECTIONS.items() if isinstance(value, t)), None)
            return {kind: items} if kind else items
        return self._encode_other(value, path)

    def _encode_other(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.size and not value.dtype.hasobject:
            raw = torch.frombuffer(bytearray(value.tobytes()), dtype=torch.uint8)
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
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
        raise StoreError(
            f"A checkpoint can't hold the {type(value).__name__} at {path[1:]}. A state_dict may "
            "have tensors, arrays, numbers and text, in lists, tuples, sets and dicts."
        )

    def _decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        kind, content = next(iter(node.items()))
        match kind:
            case "tensor":
                return self.tensors[content]
            case "sparse":
                return self.tensors[content].to_sparse()
            case "dict" | "counter":
                pairs = {self._decode(key): self._decode(item) for key, item in content}
                if "versions" in node:
                    pairs = collections.OrderedDict(pairs)
                    pairs._metadata = self._decode(node["versions"])  # type: ignore[attr-defined]
                return collections.Counter(pairs) if kind == "counter" else pairs
            case "deque":
                return collections.deque(self._decode(content), node["maxlen"])
            case "numpy":
                raw = b"" if content is None else self.tensors[content].numpy().tobytes()
                array = np.frombuffer(raw, node["dtype"]).copy()
                return array[0] if node["shape"] is None else array.reshape(node["shape"])
            case "bytes":
                return base64.b64decode(content)
            case "path":
                return Path(content)
            case "dtype":
                return getattr(torch, content)
            case "device":
                return torch.device(content)
        return _COLLECTIONS[kind](self._decode(content))
