"""Walking through a batch, so that each container keeps its class and its attributes."""

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from types import SimpleNamespace

from torch import Tensor

from runner.common.types import Batch


def moves_itself(value: object) -> bool:
    """Whether `value` has its own `to` method, as a PackedSequence or a graph has."""
    return callable(getattr(type(value), "to", None))  # An attribute dict would raise KeyError.


def parts_of(batch: Batch) -> dict[object, Batch] | None:
    """What a container holds, by key, position or attribute. None for anything else."""
    if isinstance(batch, Mapping):
        return dict(batch.items())
    if isinstance(batch, list | tuple | UserList | deque):
        return dict(enumerate(batch))
    if isinstance(batch, SimpleNamespace):
        return dict(vars(batch).items())
    if dataclasses.is_dataclass(type(batch)):
        names = (field.name for field in dataclasses.fields(batch))
        return {name: getattr(batch, name) for name in names if hasattr(batch, name)}
    return None


def map_parts(batch: Batch, change: Callable[[Batch], object]) -> Batch:
    """A container like `batch`, with each part changed. Anything else is returned as it is."""
    if type(batch) in (list, tuple):
        return type(batch)(map(change, batch))
    if type(batch) is dict:
        return {key: change(value) for key, value in batch.items()}
    old = parts_of(batch) or {}
    new = {key: change(value) for key, value in old.items()}
    return batch if all(new[key] is old[key] for key in old) else _rebuilt(batch, new)


def _rebuilt(batch: Batch, parts: dict[object, Batch]) -> Batch:
    """`batch` with other parts. Avoids the constructor, whose arguments a subclass may change."""
    kind = type(batch)
    if isinstance(batch, tuple):
        if hasattr(kind, "n_fields") or kind.__module__ == "torch":  # A tuple type written in C.
            return kind(list(parts.values()))
        made = tuple.__new__(kind, parts.values())
        getattr(made, "__dict__", {}).update(getattr(batch, "__dict__", {}))
        return made
    if isinstance(batch, Mapping) and not isinstance(batch, dict | UserDict):
        try:
            return kind(parts)  # A copy would share its storage with the original.
        except TypeError:
            return parts
    made = copy.copy(batch)
    is_indexed = isinstance(batch, Mapping | list | UserList | deque)
    for key, value in parts.items():
        if is_indexed:
            made[key] = value
        else:
            object.__setattr__(made, str(key), value)  # A dataclass may be frozen.
    if isinstance(batch, dict) and getattr(batch, "__dict__", None) is batch:
        made.__dict__ = made
    return made


def outline(batch: Batch, describe: Callable[[Tensor], object]) -> Batch:
    """Plain lists, tuples and dicts of described tensors. Other objects give their class's name."""
    if isinstance(batch, Tensor):
        return describe(batch)
    if isinstance(batch, Mapping):
        return {key: outline(value, describe) for key, value in batch.items()}
    if isinstance(batch, list | tuple) and not moves_itself(batch):
        parts = [outline(value, describe) for value in batch]
        return tuple(parts) if isinstance(batch, tuple) else parts
    return batch if isinstance(batch, str | int | float | None) else type(batch).__name__


def held_objects(
    roots: Iterable[object], parts: Callable[[object], Iterable[object]], depth: int, width: int
) -> Iterator[object]:
    """`roots` and what they hold, each once, breadth first, with `width` parts an object."""
    level, seen = list(roots), set[int]()
    for _ in range(depth):
        new = {id(each): each for each in level if id(each) not in seen}
        seen.update(new)
        yield from new.values()
        level = [part for each in new.values() for part in islice(parts(each), width)][: width**2]
