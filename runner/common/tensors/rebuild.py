"""Putting a saved state back into objects, without importing a module or unpickling."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from inspect import unwrap
from itertools import chain
from types import CellType, CodeType, FunctionType
from typing import TypedDict, cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.tensors import walk
from runner.common.tensors.memory_layout import is_strided
from runner.common.tensors.rng import set_generator_state
from runner.common.tensors.tables import apply_edit
from runner.common.tensors.torch_compat import forward_hooks
from runner.common.tensors.walk import Kind
from runner.common.trees import ABSENT
from runner.common.types import StateDict
from runner.errors import StoreError

LOCKS = {"_thread:lock": threading.Lock, "_thread:RLock": threading.RLock}
_kind_of = walk.Walk().kind_of


class Held(TypedDict):
    objects: dict[str, StateDict]
    arrays: StateDict
    """The values of the tensors and arrays among those objects. They are not copies."""
    unsaved: list[str]
    """A phrase for each change that is missing."""


def name_of(code: object) -> str:
    name = getattr(code, "__qualname__", "").removeprefix("_VariableFunctionsClass.")  # torch.relu
    return f"{getattr(code, '__module__', '')}:{name}"


def imported(name: str) -> object:
    """The class or function with this `name_of`, or None if its module isn't imported."""
    module, _, path = name.partition(":")
    return reduce(lambda at, key: getattr(at, key, None), path.split("."), sys.modules.get(module))


def inner_codes(name: str) -> list[CodeType]:
    """The code of the lambdas or inner functions with this `name_of`, in the file's order."""
    outer = imported(name.partition(".<locals>")[0])
    found = [unwrap(outer).__code__] if isinstance(outer, FunctionType) else []
    for code in found:
        found += (each for each in code.co_consts if isinstance(each, CodeType))
    return [code for code in found[1:] if code.co_qualname == name.partition(":")[2]]


def code_named_in(processes: Iterable[object]) -> list[str]:
    """The classes and functions that a checkpoint would bring in, besides containers and arrays."""
    saved = (cast(StateDict, e).get("held", {}).get("objects", {}).values() for e in processes)
    made = (each for each in chain(*saved) if "lacking" not in each)
    names = {each.get("code") or each.get("class") for each in made}
    return sorted(names - {None, *map(name_of, (*walk.CONTAINERS, tuple, Tensor, np.ndarray))})


@dataclass
class Rebuilding:
    """One pass over a saved state."""

    held: Held
    present: Mapping[str, object]
    """The objects that exist in this process, by name."""
    rebuilt: dict[str, object]
    """Those that an earlier pass has made. This pass adds its own."""
    device: torch.device | None
    anew: tuple[type, ...]
    _done: dict[str, object] = field(default_factory=dict)
    _unfilled: deque[tuple[object, StateDict]] = field(default_factory=deque)

    def run(self) -> None:
        for name in filter(self.present.__contains__, self.held["objects"]):
            self._find((name,))
        self._fill()

    def _find(self, stored: object) -> object:
        """The value that a stored one stands for, or ABSENT if it can't be had."""
        if type(stored) is not tuple:
            return stored
        if (name := stored[0]) not in self._done:
            present = self.present.get(name, self.rebuilt.get(name, ABSENT))
            record = self.held["objects"].get(name)
            self._done[name] = present if record is None else self._restore(name, record, present)
        return self._done[name]

    def _restore(self, name: str, record: StateDict, present: object) -> object:
        is_new, kind = "class" in record, _kind_of(present)
        if is_new and record["class"] != name_of(type(present)):
            present = ABSENT
        is_rebuilt = present is ABSENT or "view" in record or kind in (Kind.BUILT, Kind.CONSUMED)
        value = present
        if "array" in record and (is_new or present is not ABSENT):
            value = self._array(self.held["arrays"][name], record, present)
        elif is_rebuilt and is_new and "lacking" not in record:
            value = self._make(record)
        if name not in self.present:
            self.rebuilt[name] = value
        for edit in record.get("edits", ()) if value is not ABSENT else ():
            apply_edit(value, *edit)
        if "state" in record:
            set_generator_state(value, record["state"])
        elif value is not ABSENT and _kind_of(value) in (Kind.MUTABLE, Kind.CODE):
            self._unfilled.append((value, record))
        return value

    def _array(self, saved: Tensor | np.ndarray, record: StateDict, present: object) -> object:
        form = (getattr(present, "shape", None), getattr(present, "dtype", None))
        if isinstance(saved, np.ndarray):
            if isinstance(present, np.ndarray) and form == (saved.shape, saved.dtype):
                with suppress(ValueError):  # A read-only array is a view of another.
                    np.copyto(present, saved)
                return present
            return saved.copy()
        fits = form == (saved.shape, saved.dtype)
        if isinstance(present, Tensor) and fits and is_strided(present) and all(present.stride()):
            with torch.inference_mode(present.is_inference()):
                present.detach().copy_(saved)
            return present.requires_grad_(record["requires_grad"]) if present.is_leaf else present
        value = saved.to(self.device if record["on_device"] else "cpu", copy=True)
        if record["stride"]:
            value = value.new_empty_strided(value.shape, record["stride"]).copy_(value)
        if isinstance(present, Tensor) and "class" not in record:
            present.data = value
            return present
        if record["class"] == name_of(nn.Parameter):
            return nn.Parameter(value, record["requires_grad"])
        return value.requires_grad_(record["requires_grad"])

    def _make(self, record: StateDict) -> object:
        if "view" in record:
            base = self._find(record["view"])
            return base.detach().as_strided(*record["place"]) if isinstance(base, Tensor) else base
        if "logger" in record:
            return logging.getLogger(record["logger"])
        if (name := record.get("code") or record["class"]) in LOCKS:
            return LOCKS[name]()
        if codes := inner_codes(name)[record["inner"] :] if "inner" in record else None:
            cells = tuple(CellType() for _ in codes[0].co_freevars)
            return FunctionType(codes[0], vars(sys.modules[name.partition(":")[0]]), closure=cells)
        found = cast(type, imported(name))
        is_mutable = isinstance(found, type) and walk.kind_of_class(found) is Kind.MUTABLE
        if found is None and not name.startswith("builtins:"):
            raise StoreError(
                f"The checkpoint holds a {name.replace(':', '.')}, which has not been imported. "
                "Put it back, or name its module in `imports`."
            )
        if "code" in record:
            return found
        if "state" in record and found is np.random.Generator:
            return np.random.Generator(getattr(np.random, record["state"]["bit_generator"])())
        if "state" in record and walk.kind_of_class(found) is Kind.RANDOM:
            return found(record["device"]) if record["device"] else found()
        if not is_mutable:
            return self._build(found, list(map(self._find, record["items"])))
        value: object = cast(type[object], walk.native_base(found)).__new__(found)
        if isinstance(value, nn.Module):
            nn.Module.__init__(value)
        elif isinstance(value, deque):
            deque.__init__(value, (), record["most"])
        return value

    def _build(self, kind: type | None, items: list[object]) -> object:
        if any(item is ABSENT for item in items):
            return ABSENT
        if kind and issubclass(kind, tuple | frozenset):
            return getattr(kind, "_make", kind)(items)  # A named tuple has `_make`.
        self._fill()  # An iterator checks its place against the length of its list.
        make, arguments, state, *_ = cast(list[type], [*items, None])
        if not (make in (iter, getattr) or walk.kind_of_class(make) in (Kind.BUILT, Kind.CONSUMED)):
            raise StoreError(f"A checkpoint may not call {name_of(make)}.")
        value = make(*cast(tuple[object, ...], arguments))
        if state is not None:
            value.__setstate__(state)
        return value

    def _fill(self) -> None:
        while self._unfilled:
            value, record = self._unfilled.popleft()
            for key in record.get("deleted", ()):  # First, as pruning turns a parameter plain.
                with suppress(AttributeError):
                    delattr(value, key.rpartition(".")[2])
            for key, stored in record.get("attributes", {}).items():
                is_set_anew = type(stored) in self.anew and key in record.get("as_started", ())
                is_set_anew = is_set_anew and hasattr(value, key)
                if not is_set_anew and (part := self._find(stored)) is not ABSENT:
                    set_attribute(value, key, part)
            if "items" in record:
                _set_items(value, list(map(self._find, record["items"])))
            elif "series" in record:
                _set_items(value, list(cast(Tensor, self._find(record["series"]))))
            elif "hooked" in record:
                lost, gained = (list(map(self._find, record[k])) for k in ("unhooked", "hooked"))
                _set_hooks(cast(nn.Module, value), lost, gained)


def _set_hooks(module: nn.Module, lost: list[object], gained: list[object]) -> None:
    for hooks in forward_hooks(module):
        for key in [k for k, hook in hooks.items() if hook in lost or walk.computes_weight(hook)]:
            del hooks[key]
    for hook in filter(walk.computes_weight, gained):
        module.register_forward_pre_hook(cast(Callable[..., None], hook))


def set_attribute(owner: object, key: str, value: object) -> None:
    register, _, name = key.rpartition(".")
    if isinstance(owner, nn.Module) and register in (*walk.REGISTERS, walk.TEMPORARY):
        vars(owner).pop(name, None)
        getattr(owner, "_buffers" if register == walk.TEMPORARY else register)[name] = value
        if register == walk.TEMPORARY:
            getattr(owner, register).add(name)
    elif isinstance(owner, FunctionType):
        cells = dict(zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True))
        cells.get(key, CellType()).cell_contents = value  # Edited code may lack the variable.
    elif isinstance(owner, type):
        setattr(owner, key, value)
    else:
        object.__setattr__(owner, key, value)  # The class may be frozen.


def _set_items(container: object, items: list[object]) -> None:
    """Replace the items. Where one can't be had, the present one stays."""
    if isinstance(container, dict):
        pairs = zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True)
        found = [(k, container.get(k, v) if v is ABSENT else v) for k, v in pairs]
        container.clear()
        for key, value in found:
            if key is not ABSENT and value is not ABSENT:
                container[key] = value
    elif isinstance(container, list | deque | set):
        present = dict(enumerate(container))
        items = [present.get(n, item) if item is ABSENT else item for n, item in enumerate(items)]
        container.clear()
        add = container.update if isinstance(container, set) else container.extend
        add(item for item in items if item is not ABSENT)
