"""A model's frozen leading part: running it alone, and skipping it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from inspect import isroutine
from typing import ClassVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from runner.common.tensors.containers import outline, parts_of
from runner.common.tensors.devices import map_tensors, tensors_in, to_device
from runner.common.tensors.memory_layout import as_integers, is_dense
from runner.common.tensors.torch_compat import has_forward_hooks
from runner.common.types import Batch, ModelOutput
from runner.errors import ConfigError
from runner.experiment.assembly.frozen_base import bit_sum
from runner.experiment.frozen.calls import Call, Forward, Reached, intercepting

_NUMBERS = (bool, int, float)
_SCALARS = (*_NUMBERS, type(None), str)
_METADATA = ("__get__", "__len__", "size", "dim", "numel", "stride", "is_floating_point")


class UnfitError(Exception):
    """Why a part's output can't be kept, as the end of a sentence."""


def is_plain(value: Batch) -> bool:
    """Whether `value` holds only dense tensors and scalars, and no object that may have state."""
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.layout == torch.strided and not value.is_nested
    parts = parts_of(value)
    return isinstance(value, _SCALARS) if parts is None else all(map(is_plain, parts.values()))


class Skipped(Tensor):
    """What a skipped module returns: a shape without values, as is all that is made from it.

    So the model's own code between the modules still runs, and can't use a value unnoticed.
    """

    before_cut: ClassVar[bool] = False
    alive: ClassVar[WeakValueDictionary[int, Tensor]] = WeakValueDictionary()
    route: ClassVar[list[object]] = []
    """The operators that have run on them, with their factors."""

    @classmethod
    def __torch_function__(
        cls, func: Forward, types: Batch, args: Batch = (), kwargs: Batch = None
    ) -> ModelOutput:
        result, name = super().__torch_function__(func, types, args, kwargs), func.__name__
        made = tensors_in(result)
        cls.alive.update({id(each): each for each in made})
        in_place = name.endswith("_") and not name.endswith("__")
        escapes = (in_place and not isinstance(args[0], cls)) or "out" in (kwargs or {})
        if name not in _METADATA and (escapes or not (made and cls.before_cut)):
            raise UnfitError("the rest of the model uses values from inside it")
        if name not in _METADATA:
            cls.route += [name, *(each for each in args if type(each) is float)]
        return result


@dataclass
class Rows:
    """The rows of a call. With a mask of padding, `lengths` has each one's count of tokens."""

    count: int
    width: int = 0
    lengths: list[int] = field(default_factory=list)

    def pieces(self, tensors: list[Tensor], form: "Form") -> Iterator[list[np.ndarray]]:
        """Each row of each tensor, without its padding. On the CPU, these are views."""
        arrays = [as_integers(each).cpu().numpy() for each in tensors]
        for row in range(self.count):
            yield [
                array[row : row + 1, : self.lengths[row]] if "width" in shape else array[row, None]
                for array, shape in zip(arrays, form.shapes, strict=True)
            ]


@dataclass
class Form:
    """A value without its content: its containers, and each tensor's type, layout and shape."""

    empty: Batch
    shapes: list[tuple[int | str, ...]]
    """The sizes that vary from call to call are named "rows" and "width"."""
    orders: list[tuple[int, ...]]

    def sized(self, rows: Rows) -> Iterator[tuple[list[int], Tensor]]:
        """Each tensor's shape for these rows, and an empty tensor of its type."""
        named = {"rows": rows.count, "width": rows.width}
        for shape, like in zip(self.shapes, tensors_in(self.empty), strict=True):
            yield [named[size] if isinstance(size, str) else size for size in shape], like

    def zeros(self, rows: Rows) -> list[Tensor]:
        """Tensors on the CPU, laid out as the real ones, which may decide dropout's masks."""
        return [
            torch.empty_permuted(shape, order, dtype=like.dtype).zero_()
            for (shape, like), order in zip(self.sized(rows), self.orders, strict=True)
        ]


@dataclass
class Part:
    """What `owner` computes from its arguments, up to the cut.

    It calls the frozen modules `steps[:-1]` in turn. The cut is at the last step: before it, where
    its first argument is kept, or after it. Without steps, all of `owner` is frozen.
    """

    name: str
    owner: nn.Module
    steps: list[nn.Module]
    cuts_before: bool
    around: list[nn.Module]
    """The modules whose own code runs before the cut, from `owner` inwards."""
    unwraps: bool = False
    """Whether to go past what has replaced the owner's `forward`, as to pack its rows."""
    mask: int | None = None
    """Which of the call's tensors tells tokens from padding."""
    inputs: Form = field(init=False)
    forms: list[Form | None] = field(init=False)
    """The output of each step before the last. A step without a form is not skipped."""
    kept: Form = field(init=False)
    calls: int = 0
    """How often a batch calls the owner."""
    probe: str = ""
    """A digest of the output for some rows, which tells of code and settings."""
    routes: dict[str, int] = field(init=False, default_factory=dict)
    """For each kind of call, a digest of what the model's own code does between the steps."""

    @property
    def inside(self) -> list[nn.Module]:
        outermost = self.steps[: -1 if self.cuts_before else None] or [self.owner]
        return list(dict.fromkeys(each for step in outermost for each in step.modules()))

    def rows_of(self, call: Call) -> Rows:
        tensors = tensors_in(call)
        if not (tensors and is_plain(call)) or any(t.requires_grad or not t.dim() for t in tensors):
            raise UnfitError("its inputs need gradients, or are not plain tensors of rows")
        if self.mask is None or self.mask >= len(tensors) or tensors[self.mask].dim() != 2:
            return Rows(len(tensors[0]))
        mask = tensors[self.mask].numpy(force=True)
        lengths = (mask != 0).sum(1)
        if not np.array_equal(mask, np.arange(mask.shape[1]) < lengths[:, None]):
            raise UnfitError("its inputs are not padded on the right")
        return Rows(len(mask), mask.shape[1], lengths.tolist())

    def keys(self, call: Call, rows: Rows) -> list[bytes]:
        """A digest of each row's inputs, whatever its padding."""
        tensors = tensors_in(call)
        if [list(t.shape) for t in tensors] != [shape for shape, _ in self.inputs.sized(rows)]:
            raise UnfitError("the shape of its inputs varies, and no `mask` tells what is padding")
        device, keys = tensors[0].device.type, []
        casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        common = repr([outline(call, lambda tensor: tensor.dtype), casts]).encode()
        for pieces in rows.pieces(tensors, self.inputs):
            digest = xxh3_128(common)
            for piece in pieces:
                digest.update(np.ascontiguousarray(piece).data)
            keys.append(digest.digest())
        return keys

    def compute(self, forward: Forward, call: Call, seen: list[Batch] | None = None) -> Batch:
        """The value at the cut. `seen` gets the output of each step before the last."""

        def visit(number: int, inner: Forward, given: Call) -> ModelOutput:
            is_last = number == len(self.steps) - 1
            if is_last and self.cuts_before:
                raise Reached(given[0][0])
            if seen is not None and not is_plain(given):
                raise UnfitError("it is given an object that it may change")
            output = inner(*given[0], **given[1])
            if is_last:
                raise Reached(output)
            if seen is not None:
                seen.append(map_tensors(output, Tensor.detach))
            return output

        try:
            return self._run(forward, call, visit)
        except Reached as reached:
            return reached.args[0]

    def serve(self, forward: Forward, call: Call, rows: Rows, values: list[Tensor]) -> ModelOutput:
        """The owner's output, given the tensors at the cut. After `UnfitError`, it may run anew."""
        remaining = iter(values)
        value = map_tensors(self.kept.empty, lambda like: to_device(next(remaining), like.device))

        def visit(number: int, inner: Forward, given: Call) -> ModelOutput:
            if number == len(self.steps) - 1:
                route = xxh3_128(repr(Skipped.route).encode()).intdigest()
                if self.routes.setdefault(repr(outline(call, Tensor.dim)), route) != route:
                    raise UnfitError("the code between its layers has taken another course")
                Skipped.before_cut = False
                return inner(value, *given[0][1:], **given[1]) if self.cuts_before else value
            if (form := self.forms[number]) is None:
                return inner(*given[0], **given[1])
            nans = ((e.new_zeros(()).div(0).to(e.dtype), size) for size, e in form.sized(rows))
            made = (nan.as_subclass(Skipped).expand(shape) for nan, shape in nans)
            return map_tensors(form.empty, lambda _: next(made))

        Skipped.before_cut, Skipped.route = True, []
        try:
            return self._run(forward, call, visit) if self.steps else value
        except UnfitError as error:
            if Skipped.before_cut:
                raise
            raise ConfigError(
                f"The output of {self.name} is cached, but now {error}. Set "
                "trainer.cache_frozen=false."
            ) from None
        finally:
            Skipped.before_cut = False

    def _run(self, forward: Forward, call: Call, visit: Callable[..., ModelOutput]) -> ModelOutput:
        """Call the owner, with `visit` in place of each step."""
        done, is_inside = 0, False

        def handle(module: nn.Module, inner: Forward, given: Call) -> ModelOutput:
            nonlocal done, is_inside
            if is_inside or done == len(self.steps):
                return inner(*given[0], **given[1])
            if module is not self.steps[done]:
                raise UnfitError("its layers don't always run in the same order")
            is_inside = True
            output = visit(done, inner, given)
            done, is_inside = done + 1, False
            return output

        with ExitStack() as stack:
            for module in set(self.steps):
                stack.enter_context(intercepting(module, partial(handle, module)))
            chosen = vars(forward)["__wrapped__"] if self.unwraps else forward
            output = chosen(*call[0], **call[1])
        if done < len(self.steps):
            raise UnfitError("its layers don't always run in the same order")
        return output

    def state(self) -> tuple[list[object], list[object]]:
        """All that the part computes with: its modules' own values, and those of their helpers."""
        own, held, helpers = list[object](), list[object](), dict[int, Batch]()
        for module in self.inside:
            # A private enum may only note the last call of `train`, as in transformers.
            seen = {k: v for k, v in vars(module).items() if k[0] != "_" or not isinstance(v, Enum)}
            seen["forward"] = None if module is self.owner else seen.get("forward")
            _flatten(map(seen.get, sorted(seen)), own, helpers)
        for module in self.around:  # Their lists and private objects serve the rest of the model.
            public = [v for k, v in vars(module).items() if k[0] != "_" and type(v) in _SCALARS]
            public += (v for k, v in vars(module).items() if k[0] == "_" and type(v) in _NUMBERS)
            tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            _flatten([public, [each for each in tensors if not each.requires_grad]], own, helpers)
        hooked = (*self.around, *self.steps)
        own += [has_forward_hooks(module) for module in hooked if module is not self.owner]
        _flatten(helpers.values(), held, {})
        return _read(own), _read(held)


def _read(values: list[object]) -> list[object]:
    """`values` with numbers in place of the sums on a device, for which it waits only once."""
    sums = [each for each in values if isinstance(each, Tensor)]
    numbers = iter(torch.stack(sums).tolist() if sums else ())
    return [next(numbers) if isinstance(each, Tensor) else each for each in values]


def _flatten(values: Iterable[Batch], found: list[object], helpers: dict[int, Batch]) -> None:
    """Add scalars and checksums to `found`, and the attributes of other objects to `helpers`."""
    for value in values:
        if type(value) in _SCALARS:
            found.append(value)
        elif isinstance(value, dict | list | tuple):
            _flatten(value.values() if isinstance(value, dict) else value, found, helpers)
        elif isinstance(value, Tensor):
            found += (value.requires_grad, _checksum(value))
        elif isinstance(value, np.ndarray | np.number):
            found.append(xxh3_128(value.tobytes()).intdigest())
        else:
            found.append((value if isroutine(value) else type(value)).__name__)
            if hasattr(value, "__dict__") and not isinstance(value, nn.Module | type):
                helpers[id(value)] = vars(value)


def _checksum(tensor: Tensor) -> int | Tensor:
    """A write through `.data` moves no version counter, so only the values can tell."""
    if not tensor.is_cpu:
        return as_integers(tensor).sum()
    if not is_dense(tensor):
        return bit_sum(tensor)
    memory = as_integers(tensor).as_strided((tensor.numel(),), (1,))
    return xxh3_128(memory.numpy().data).intdigest()
