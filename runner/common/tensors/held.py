"""Saving what has changed in objects, however nested, as plain values and tensors.

Objects are named by their paths before training, which are the same in every process. A saved
state lists the changes to those objects, and describes each object that was made since. `(name,)`
refers to an object, so that shared references and cycles survive.
"""

import dis
import logging
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from functools import cached_property, partial
from inspect import isclass, isroutine
from io import IOBase
from numbers import Number
from operator import is_
from pathlib import Path
from types import FunctionType
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.tensors import walk
from runner.common.tensors.digests import checksum_of
from runner.common.tensors.memory_layout import is_dense, is_strided
from runner.common.tensors.rebuild import LOCKS, Held, Rebuilding, imported, inner_codes, name_of
from runner.common.tensors.rng import generator_state
from runner.common.tensors.tables import Frame, RowList, table_of
from runner.common.tensors.walk import CONTAINERS, REGISTERS, VALUES, Kind, Node, Walk
from runner.common.trees import ABSENT
from runner.common.types import StateDict

SETTINGS = (str, type(Path()), int)
"""The types in which start hooks note the run's folder or budget, which a resume may change."""
_PARAMETRIZED = "_modules.parametrizations"


class Keeper:
    """Notes objects as they are, and later saves how they differ.

    Args:
        walk: Decides what is looked into.
        device: Where tensors go that weren't on the CPU when they were saved.
    """

    def __init__(self, walk: Walk, device: torch.device | None = None) -> None:
        self.walk, self._device = walk, device
        self.roots: dict[str, object] = {}
        self.names: dict[int, str] = {}
        self.initial: dict[int, Node] = {}
        self.checksums: dict[int, object] = {}
        self.tables: dict[int, RowList | Frame] = {}
        self.started: dict[int, Node] = {}
        """Each object as the start hooks left it. Those that they made, they make again."""
        self.moved: dict[str, set[str]] = {}
        """The attributes of each object that training had changed before it was resumed."""
        self._named: dict[str, object] = {}
        self._rebuilt: dict[str, object] = {}

    def add(self, roots: Mapping[str, object]) -> None:
        self.roots |= roots
        for key, node in self.walk.visit(roots, besides=self.names).items():
            if node.kind is not Kind.CONSUMED:
                self.initial[key] = self._name(node, "")
            if node.kind is Kind.ARRAY and key not in self.walk.closed:
                self.checksums[key] = checksum_of(cast(Tensor, node.value), node.is_data)
            elif table := table_of(node, self.walk):
                self.tables[key] = table

    def mark_start(self) -> None:
        """Call this after the code that runs again on a resume, and before the last `load`."""
        self.names = {key: self.names[key] for key in self.initial}
        self._named = {self.names[key]: node.value for key, node in self.initial.items()}
        rebuilt, nodes = set(map(id, self._rebuilt.values())), self.walk.visit(self.roots)
        self.started = {key: node for key, node in nodes.items() if key not in rebuilt}
        for key, node in self.started.items():
            if key not in self.names and node.kind is not Kind.CONSUMED:
                self._name(node, "@start")

    def _name(self, node: Node, suffix: str) -> Node:
        name = self.names[id(node.value)] = _unique(node.path + suffix, self._named)
        self._named[name] = node.value
        return node

    def save(self, whole: bool = False) -> Held:
        """The changes. With `whole`, also all that is unchanged."""
        return _Saving(self, whole).held

    def load(self, held: Held, is_last: bool = True, anew: tuple[type, ...] = ()) -> None:
        """Apply a saved state, in place wherever an object exists already.

        `is_last` is false if `mark_start` and another `load` will follow. An attribute whose type
        is in `anew` is left as it is, if training never changed it after the start.
        """
        Rebuilding(held, self._named, self._rebuilt, self._device, anew).run()
        for name, record in held["objects"].items():
            self.moved[name] = {*record.get("attributes", ())} - {*record.get("as_started", ())}
        if is_last:
            self._rebuilt = {}


class _Saving:
    def __init__(self, keeper: Keeper, whole: bool) -> None:
        self.held = Held(objects={}, arrays={}, unsaved=[])
        self._keeper, self._whole, self._nodes = keeper, whole, keeper.walk.visit(keeper.roots)
        self._names: dict[int, str] = {}
        """The objects that are described in full, as they didn't exist before training."""
        self._pending: deque[Node] = deque()
        self._holders: dict[int, list[Node]] = defaultdict(list)
        self._lacking: list[Node] = []
        for key, node in list(self._nodes.items()):
            if key in keeper.names and key not in keeper.walk.closed:
                self._save_known(node, keeper.initial.get(key))
        while self._pending:
            node = self._pending.popleft()
            record = {"class": name_of(type(node.value))} | self._describe(node)
            self.held["objects"][self._names[id(node.value)]] = record
        for key, node in self._nodes.items():
            if node.kind is Kind.CONSUMED and key not in self._names:  # Its holder is immutable.
                self._refuse(node)
        self._mark_lacking()

    def _save_known(self, node: Node, initial: Node | None) -> None:
        key, value, keeper = id(node.value), node.value, self._keeper
        name, record = keeper.names[key], {}
        if initial is None:
            self._refer(value, node, "")
        elif node.kind is Kind.RANDOM:  # Its first state may be another in a new process.
            record = {"state": generator_state(value)}
        elif node.kind is Kind.ARRAY:
            is_wanted = self._whole or getattr(value, "requires_grad", False)
            checksum = partial(checksum_of, cast(Tensor, value), initial.is_data)
            if is_wanted or checksum() != keeper.checksums[key]:
                record = self._array(value, name)
        elif node.kind in (Kind.MUTABLE, Kind.CODE):
            record = self._parts(node, None if self._whole else initial)
        elif node.kind is Kind.SEALED and isinstance(value, Iterator):
            self._refuse(node)
        if table := keeper.tables.get(key):
            if isinstance(table, Frame) and table.has_other_rows(node):
                node.is_excused &= not node.is_data
                self._refuse(node, "has its rows added, dropped or moved in place")
            elif edits := list(table.edits(node)):
                record["edits"] = edits
        if record:
            self.held["objects"][name] = record

    def _parts(self, node: Node, initial: Node | None) -> StateDict:
        """The attributes and items that differ from `initial`, or from how training started."""
        started = self._keeper.started.get(id(node.value), initial)
        old, at_start = (each.attributes if each else {} for each in (initial, started))
        now, kind_of = node.attributes, self._keeper.walk.kind_of
        as_started = [k for k in now if self._is_same(at_start.get(k, ABSENT), now[k], k)]
        same = {k for k in as_started if self._is_same(old.get(k, ABSENT), now[k], k)}
        same |= {k for k in now if now[k] is None and kind_of(at_start.get(k)) is Kind.SERVICE}
        moved = self._keeper.moved.get(self._keeper.names.get(id(node.value), ""), ())
        settings = {k for k in now.keys() - same if type(now[k]) in SETTINGS and k not in moved}
        present = {*now, *getattr(node.value, "__dict__", ())}  # A cache may have grown too large.
        gone = ((k, v) for k, v in (old | at_start).items() if k not in present)
        record: StateDict = {
            "attributes": {k: self._refer(v, node, k) for k, v in now.items() if k not in same},
            "as_started": [k for k in as_started if k in settings],
            "deleted": [key for key, value in gone if kind_of(value) is not Kind.SERVICE],
        }
        record = {key: part for key, part in record.items() if part}
        for key in now.keys() - same if node.is_data else ():  # Only a new frame may be a cache.
            was_frame = isinstance(self._keeper.tables.get(id(old.get(key))), Frame)
            if was_frame and key not in as_started and kind_of(now[key]) is Kind.SEALED:
                self.held["unsaved"].append(f"{node.path_of(key)} is replaced by a new DataFrame")
        if isinstance(node.value, nn.Module):
            return record | self._hooks(node, initial, started)
        has_items = isinstance(node.value, CONTAINERS) or node.kind in (Kind.BUILT, Kind.CONSUMED)
        earlier = (initial, started)
        if walk.is_series(node):
            join = torch.stack if isinstance(node.items[0], Tensor) else np.array
            record["series"] = self._refer(join(cast(list[Tensor], node.items)), node, "all")
        elif has_items and not all(e and _equal_items(e.items, node.items) for e in earlier):
            references = (self._refer(item, node, place) for place, item in enumerate(node.items))
            record["items"] = node.items if walk.are_values(node.items) else list(references)
        return record

    def _hooks(self, node: Node, initial: Node | None, started: Node | None) -> StateDict:
        """The forward hooks that a module has lost, and all that it has of torch's."""
        old, at_start = (each.items if each else [] for each in (initial, started))
        new = [hook for hook in node.items if hook not in at_start]
        if not all(map(walk.computes_weight, new)):  # Its handle could not be restored.
            self._refuse(node, "gains a forward hook")
        if _PARAMETRIZED in node.attributes and initial and _PARAMETRIZED not in initial.attributes:
            self._refuse(node, "is parametrized after __init__")
        if node.items == old == at_start:
            return {}
        lost = (self._keeper.names.get(id(e)) for e in old + at_start if e not in node.items)
        of_torch = [self._refer(e, node, "hook") for e in node.items if walk.computes_weight(e)]
        return {"unhooked": [(name,) for name in lost if name], "hooked": of_torch}

    def _is_same(self, old: object, new: object, key: str) -> bool:
        is_registered = key.startswith(REGISTERS) and id(old) in self._keeper.walk.closed
        if is_registered and isinstance(old, Tensor) and isinstance(new, Tensor):
            return old is new or old.shape == new.shape  # Its module's state dict has the values.
        return _equal(old, new) and self._keeper.walk.kind_of(new) is not Kind.CONSUMED

    def _refer(self, value: object, holder: Node, place: str | int) -> object:
        key, keeper = id(value), self._keeper
        if keeper.walk.kind_of(value) is Kind.VALUE:
            return value
        if key in keeper.initial:
            return (keeper.names[key],)
        if key not in self._nodes:  # The walk has skipped the rows of a large data set.
            rows = keeper.walk.visit({holder.path_of(place): value}, self._nodes, holder.is_excused)
            self._nodes |= rows
        self._holders[key].append(holder)
        if key not in self._names:
            node, objects = self._nodes[key], self.held["objects"]
            self._names[key] = keeper.names.get(key) or _unique(f"{node.path}@new", objects)
            objects[self._names[key]] = {}
            self._pending.append(node)
        return (self._names[key],)

    def _describe(self, node: Node) -> StateDict:
        """All that it takes to make the object again."""
        value = node.value
        if node.kind is Kind.ARRAY:
            return self._view(value) or self._array(value, self._names[id(value)])
        if node.kind is Kind.RANDOM:
            return {"state": generator_state(value), "device": getattr(value, "device", None)}
        if (isroutine(value) or isclass(value)) and imported(name_of(value)) is value:
            return {"code": name_of(value)}
        if id(value) not in self._keeper.names and (place := _place_of_inner(value)) is not None:
            return {"code": name_of(value), "inner": place} | self._parts(node, None)
        if isinstance(value, logging.Logger):
            return {"logger": value.name}
        if walk.is_shared_value(type(value)) and id(value) in self._keeper.names:
            return self._parts(node, None)
        if node.kind is Kind.SERVICE or walk.is_service(cast(type, type(value))):
            self._lacking += [] if name_of(type(value)) in LOCKS else [node]
            return {}
        needs_class = node.kind is Kind.MUTABLE or isinstance(value, tuple)
        is_nameless = needs_class and imported(name_of(type(value))) is not type(value)
        if node.kind in (Kind.SEALED, Kind.CODE) or is_nameless:
            self._refuse(node)
        most = {"most": value.maxlen} if isinstance(value, deque) else {}
        return self._parts(node, None) | most

    def _array(self, value: object, name: str) -> StateDict:
        self.held["arrays"][name] = value
        if not isinstance(value, Tensor):
            return {"array": True}
        is_permuted = is_strided(value) and is_dense(value) and not value.is_contiguous()
        return {
            "array": True,
            "on_device": not value.is_cpu,
            "requires_grad": value.is_leaf and value.requires_grad,
            "stride": list(value.stride()) if is_permuted else None,
        }

    @cached_property
    def _by_storage(self) -> dict[object, str]:
        keeper = self._keeper
        return {_storage(node.value): keeper.names[key] for key, node in keeper.initial.items()}

    def _view(self, value: object) -> StateDict:
        """A tensor that shares an older one's memory, such as `weight.data`, must go on sharing."""
        if type(value) is not Tensor or not (base := self._by_storage.get(_storage(value) or "")):
            return {}
        place = [list(value.shape), list(value.stride()), value.storage_offset()]
        return {"view": (base,), "place": place}

    def _refuse(self, node: Node, problem: str = "") -> None:
        self._lacking.append(node)
        is_made_again = id(node.value) in self._keeper.names
        is_lost = problem or isinstance(node.value, Iterator) or not is_made_again
        if is_lost and not node.is_excused:
            problem = problem or f"is a {type(node.value).__qualname__}"
            self.held["unsaved"].append(f"{node.path} {problem}")

    def _mark_lacking(self) -> None:
        """Mark the objects that can't be made again, as a part of them was left out."""
        while self._lacking:
            key = id((node := self._lacking.pop()).value)
            if key in self._names and "lacking" not in self.held["objects"][self._names[key]]:
                self.held["objects"][self._names[key]]["lacking"] = True
                self._lacking += self._holders[key]
                has_file = any(isinstance(each, IOBase) for each in node.items)
                is_lost = (node.attributes or has_file) and key not in self._keeper.names
                if is_lost and not self.held["unsaved"] and self._has_numbers(node):
                    self._refuse(node, "is made in training, with an open file or the like in it")

    def _has_numbers(self, node: Node) -> bool:
        """Whether a new object holds numbers, itself or in the new objects inside it."""
        parts = self._keeper.walk.visit({"": node.value}, besides=self._keeper.names).values()
        held = (e for part in parts for e in (*part.attributes.values(), *part.items))
        return any(isinstance(each, Number | Tensor | np.ndarray) for each in held)


def _place_of_inner(value: object) -> int | None:
    """Its place in `inner_codes`, for a function that its code and its closure's values define."""
    if not isinstance(value, FunctionType) or value.__defaults__ or value.__kwdefaults__:
        return None
    # Functions that assign to a `nonlocal` may share it, and rebuilt ones wouldn't.
    if vars(value) or any(e.opname == "STORE_DEREF" for e in dis.get_instructions(value)):
        return None
    codes = enumerate(inner_codes(name_of(value)))
    return next((place for place, code in codes if code is value.__code__), None)


def _unique(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "'"
    return name


def _equal(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(new) in VALUES and old == new)


def _equal_items(old: list[object], new: list[object]) -> bool:
    return len(old) == len(new) and (all(map(is_, old, new)) or all(map(_equal, old, new)))


def _storage(value: object) -> object:
    is_plain = isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter)
    if is_plain and is_strided(tensor := cast(Tensor, value)) and tensor.numel():
        return tensor.untyped_storage().data_ptr(), tensor.dtype
    return None
