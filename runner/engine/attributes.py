"""What training changes in a model outside its state dict, such as a temperature or class means.

The model's answers may depend on these attributes, so they are stored with each set of weights.
"""

import base64
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import islice
from typing import cast

import numpy as np
import safetensors.torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.tensors.devices import map_tensors
from runner.common.tensors.digests import checksum_of
from runner.common.tensors.rebuild import set_attribute
from runner.common.tensors.walk import REGISTERS, Kind, Node, Walk
from runner.common.trees import ABSENT, is_within
from runner.common.types import StateDict
from runner.common.words import first_few
from runner.store.snapshot import Snapshot, is_plain_tensor

ROOT = "model"
_SCALARS = (bool, int, float, str, type(None))
_CONTAINERS = (list, tuple, deque, dict, defaultdict, OrderedDict)
_MOST_PARTS, _SMALL = 1000, 2**20
"""A container with more parts or bytes is taken for a log, such as an epoch's outputs."""
_MOST_BYTES = 2**24
"""What the header of a weights file may hold."""


class ModelAttributes:
    """Notes a model's numbers, texts, arrays and small containers of those, by their paths."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._walk = model, Walk()
        nodes = self._walk.visit({ROOT: model}).values()
        self._holders = {node.path: node for node in nodes if _is_holder(node)}
        present = self._present()
        self._digests = {path: _digest(value) for path, value in present.items()}
        self._initial = {
            path: _copy(value) if self._digests[path] and _size(value) <= _SMALL else value
            for path, value in present.items()
        }
        self._by_products: set[str] = set()

    def _present(self) -> dict[str, object]:
        found: dict[str, object] = {}
        for path, node in self._holders.items():
            if isinstance(node.value, dict):  # New keys are stored with the dict as a whole.
                keys = (key for key in node.items[: len(node.items) // 2] if isinstance(key, str))
                found |= {f"{path}.{key}": node.value[key] for key in keys if key in node.value}
            else:
                self._walk.fill(node)
                own, node.attributes = node.attributes.items(), {}
                found |= {f"{path}.{k}": v for k, v in own if not k.startswith(REGISTERS)}
        return {path: value for path, value in found.items() if not path.endswith(".training")}

    @contextmanager
    def watching_evaluation(self) -> Iterator[None]:
        """Note what evaluation itself replaces or extends, such as an attention map or a cache."""
        before = {path: (value, _length(value)) for path, value in self._present().items()}
        yield
        for path, value in self._present().items():
            old, length = before.get(path, (ABSENT, 0))
            is_setting = isinstance(self._initial.get(path), int | float | str)
            if not is_setting and (old is not value or length != _length(value)):
                self._by_products.add(path)

    def changed(self) -> StateDict:
        """Copies of the attributes that training has changed."""
        found, incomplete = {}, set()
        for path, value in self._present().items():
            digest = None if path in self._by_products else _digest(value)
            if digest and digest != self._digests.get(path):
                found[path] = value
            elif not digest and isinstance(value, Tensor) and value is not self._initial.get(path):
                incomplete.add(self._place(path)[0])
        # Beside a tensor that is left out, an integer may be the length of that cache.
        return {
            path: _copy(value)
            for path, value in sorted(found.items())
            if not (isinstance(value, int | str) and self._place(path)[0] in incomplete)
        }

    def set(self, values: Mapping[str, object]) -> None:
        present, weight = self._present(), next(self._model.parameters(), None)
        for path, value in values.items():
            like = old if isinstance(old := present.get(path), Tensor) else weight
            if isinstance(old, Tensor) and isinstance(value, float):
                value = old.new_tensor(value)
            elif like is not None and type(value) in (Tensor, *_CONTAINERS):
                value = map_tensors(value, lambda each, to=like.device: each.to(to, copy=True))  # type: ignore[misc]
            self._put(path, value)

    @contextmanager
    def as_they_were(self, changed: Mapping[str, object]) -> Iterator[None]:
        now = self._present()
        then = {path: self._initial[path] for path in self.changed() if path in self._initial}
        self.set(then := then | {**changed})
        try:
            yield
        finally:
            for path in then:
                self._put(path, now.get(path))

    def _place(self, path: str) -> tuple[str, str]:
        """The path of the holder, which is empty if there is none, and the key."""
        holder = path.rpartition(".")[0]
        while holder and holder not in self._holders:
            holder = holder.rpartition(".")[0]
        return holder, path[len(holder) + 1 :]

    def _put(self, path: str, value: object) -> None:
        holder, key = self._place(path)
        if (node := self._holders.get(holder)) and isinstance(node.value, dict):
            node.value[key] = value
        elif node:
            set_attribute(node.value, key, value)


def packed(changed: Mapping[str, object]) -> StateDict:
    """The attributes as JSON for a header, so that the weights file keeps the model's own keys."""
    plain = {path: value for path, value in changed.items() if type(value) in _SCALARS}
    rest = {path: value for path, value in changed.items() if path not in plain}
    too_large = []
    while sum(map(_size, rest.values())) > _MOST_BYTES:
        too_large.append(max(rest, key=lambda path: _size(rest[path])))
        del rest[too_large[-1]]
    if not (rest or too_large):
        return plain
    snapshot = Snapshot.of(rest)
    tensors = base64.b64encode(safetensors.torch.save(snapshot.tensors)).decode()
    return plain | {ROOT: {"tree": snapshot.tree, "tensors": tensors, "too_large": too_large}}


def unpacked(stored: StateDict) -> StateDict:
    if ROOT not in stored:
        return stored
    if too_large := stored[ROOT]["too_large"]:
        findings.fail(
            "model_state",
            f"Training changed {first_few(too_large)}, which is too large to be kept beside the "
            "weights. If the model's answers depend on it, make it a buffer, and train again.",
        )
    tensors = safetensors.torch.load(base64.b64decode(stored[ROOT]["tensors"]))
    plain = {path: value for path, value in stored.items() if path != ROOT}
    return plain | Snapshot(stored[ROOT]["tree"], tensors).state()


def _is_holder(node: Node) -> bool:
    is_metric = any(is_within(str(e.__module__), "torchmetrics") for e in type(node.value).__mro__)
    has_keys = isinstance(node.value, dict) or hasattr(node.value, "__dict__")
    return node.kind is Kind.MUTABLE and has_keys and not (node.is_data or is_metric)


def _parts(value: object, depth: int = 4) -> Iterator[object]:
    """The value, or a container's length and all that it holds."""
    if type(value) in _CONTAINERS and depth:
        yield _length(value)
        for part in value.items() if isinstance(value, dict) else cast(list[object], value):
            yield from _parts(part, depth - 1)
    else:
        yield value


def _digest(value: object) -> str | None:
    """None for a value that isn't stored: an object, an activation or a log."""
    parts = list(islice(_parts(value), _MOST_PARTS + 1))
    if len(parts) > _MOST_PARTS or (parts[1:] and _size(value) > _SMALL):
        return None
    for place, part in enumerate(parts):
        is_tensor = type(part) is Tensor and is_plain_tensor(part) and part.is_leaf
        if is_tensor or (type(part) is np.ndarray and part.dtype.kind in "biufc"):
            parts[place] = checksum_of(cast(Tensor, part), may_sample=True)
        elif not (type(part) in _SCALARS or isinstance(part, np.number)):
            return None
    return repr(parts)


def _size(value: object) -> int:
    parts = (each for each in _parts(value) if isinstance(each, np.ndarray | Tensor))
    return sum(
        each.nbytes for each in parts if not isinstance(each, Tensor) or is_plain_tensor(each)
    )


def _length(value: object) -> int:
    return len(cast(Sized, value)) if type(value) in _CONTAINERS else 0


def _copy(value: object) -> object:
    return value if type(value) in _SCALARS else Snapshot.of({ROOT: value}).state()[ROOT]
