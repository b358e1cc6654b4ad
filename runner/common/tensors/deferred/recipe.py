"""How to compute a tensor's storage again, to the same bits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from runner.common.types import Batch

_CACHED_BYTES = 2**24
_serials = count()
_cache: dict[Recipe, UntypedStorage] = {}
"""The latest results, as a tensor is mostly worked on several times in a row."""


class Layout(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def over(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


class Input(NamedTuple):
    """Stands for a deferred tensor among a call's arguments."""

    recipe: Recipe
    layout: Layout
    is_written: bool
    """Whether the call changes this tensor's storage, through it or through another view."""


class Draws:
    """The state of the generators that a call may draw from."""

    def __init__(self, generators: list[torch.Generator], device: torch.device) -> None:
        self.generators, self.device = generators, device
        self._own = [each.get_state() for each in (torch.default_generator, *generators)]
        self._module = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        self._of_device = self._module.get_rng_state(device) if self._module else None

    def _restore(self) -> None:
        for each, state in zip((torch.default_generator, *self.generators), self._own, strict=True):
            each.set_state(state)
        if self._module:
            self._module.set_rng_state(self._of_device, self.device)

    @contextmanager
    def again(self) -> Iterator[None]:
        now = Draws(self.generators, self.device)
        self._restore()
        try:
            yield
        finally:
            now._restore()


@dataclass(eq=False)
class Recipe:
    """One call. The result is the storage that it writes to, or else that of an output."""

    function: Callable[..., Batch]
    args: Batch = ()
    kwargs: Batch = field(default_factory=dict)
    output: int = 0
    draws: Draws | None = None

    def __post_init__(self) -> None:
        self.serial, self.default_dtype = next(_serials), torch.get_default_dtype()
        self.inputs = [each for each in leaves((self.args, self.kwargs)) if type(each) is Input]
        self.depth: int = 1 + max((each.recipe.depth for each in self.inputs), default=0)

    def _call(self, read: dict[Recipe, UntypedStorage], written: UntypedStorage | None) -> Batch:
        def real(value: object) -> object:
            if type(value) is not Input:
                return value
            use_written = value.is_written and written is not None
            return value.layout.over(written if use_written else read[value.recipe])  # type: ignore[arg-type]

        args, kwargs = mapped((self.args, self.kwargs), real)
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            if self.draws:
                stack.enter_context(self.draws.again())
            return self.function(*args, **kwargs)


def compute(wanted: Recipe, to_keep: bool) -> UntypedStorage:
    """With `to_keep`, it is the caller's to change. Otherwise it may only be read."""
    found, uses, pending = {wanted}, Counter[Recipe](), [wanted]
    while pending:
        for each in () if (recipe := pending.pop()) in _cache else recipe.inputs:
            uses[each.recipe] += 1
            pending += [] if each.recipe in found else [each.recipe]
            found.add(each.recipe)
    values = {recipe: _cache.pop(recipe) for recipe in found if recipe in _cache}
    for recipe in sorted(found - values.keys(), key=lambda each: each.serial):
        target = next((each.recipe for each in recipe.inputs if each.is_written), None)
        written = None
        if target is not None:
            is_last_use = uses[target] == 1
            written = values[target] if is_last_use else values[target].clone()
        outputs = leaves(recipe._call(values, written))
        values[recipe] = outputs[recipe.output].untyped_storage() if written is None else written
        for each in recipe.inputs:
            uses[each.recipe] -= 1
            if not uses[each.recipe]:
                del values[each.recipe]
    if not to_keep:
        remember(wanted, values[wanted])
    return values[wanted]


def remember(recipe: Recipe, storage: UntypedStorage) -> None:
    _cache[recipe] = storage
    while len(_cache) > 1 and sum(each.nbytes() for each in _cache.values()) > _CACHED_BYTES:
        del _cache[next(iter(_cache))]


def forget() -> None:
    _cache.clear()


def leaves(value: Batch) -> list[Batch]:
    found: list[Batch] = []
    mapped(value, found.append)
    return found


def mapped(value: Batch, change: Callable[[Batch], object]) -> Batch:
    """An operator's arguments and outputs nest only in these."""
    if type(value) in (list, tuple):
        return type(value)(mapped(each, change) for each in value)
    if type(value) is dict:
        return {key: mapped(each, change) for key, each in value.items()}
    return change(value)
