"""Building a model whose large tensors take no memory until they are used.

Like one on the meta device, a deferred tensor has a shape and no storage. It also knows the
operators that made it, and the generator's state before each. So it gets the very values of an
ordinary build, from a constructor that needn't know, where the meta device would need a second
initialisation that draws other numbers.
"""

from __future__ import annotations

import copy
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import ClassVar, NamedTuple, Self, TypeGuard
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from runner.common.tensors import torch_compat
from runner.common.tensors.containers import map_parts
from runner.common.tensors.memory_layout import is_dense, is_strided
from runner.common.tensors.torch_compat import Args, Kwargs, operator_replacer
from runner.common.types import Batch

_CACHED_BYTES = 2**24
_serials = count()
_cache: dict[Recipe, UntypedStorage] = {}
"""The latest results, as a tensor is mostly worked on several times in a row."""
SMALLEST = 2**14
"""Tensors with fewer elements are ordinary ones."""
_LONGEST_RECIPE = 64
_VIEWS = ("alias", "detach", "permute", "select", "slice", "t", "transpose", "view")
_OVERWRITING = ("copy_", "fill_", "normal_", "uniform_", "zero_")


class Deferred(Tensor):
    """A tensor that keeps its recipe in place of its values."""

    memory: Memory

    @classmethod
    def over(cls, memory: Memory, like: Tensor, device: torch.device) -> Self:
        made = torch_compat.without_storage(cls, like, device)
        made.memory = memory
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Batch, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Batch:
        return _run(func, args, kwargs or {})

    def _real_view(self) -> Tensor:
        """A view of real storage, for code outside torch that may keep or change the memory."""
        with ordinary():
            return Layout.of(self).over(self.memory.keep())

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self._real_view().numpy(force=force)

    def tolist(self) -> Batch:
        return value_of(self).tolist()

    def data_ptr(self) -> int:
        return self._real_view().data_ptr()

    def untyped_storage(self) -> UntypedStorage:
        return self.memory.keep()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(value_of(self))

    def __reduce_ex__(self, protocol: Batch) -> Batch:
        return value_of(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Deferred:
        old, content = self.memory, self.memory.content
        if id(old) not in memo:
            if isinstance(content, Recipe):
                all_bytes = Input(content, Layout(torch.uint8, 0, (old.nbytes,), (1,)), False)
                memo[id(old)] = Memory(Recipe(torch.clone, (all_bytes,)), old.nbytes)
            else:
                with ordinary():
                    memo[id(old)] = Memory(content.clone(), old.nbytes)
        made = Deferred.over(memo[id(old)], self, self.device)  # type: ignore[arg-type]
        vars(made).update(copy.deepcopy(vars(self), memo))
        return made.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Deferred):
            storage = value.untyped_storage()
            value = Deferred.over(Memory(storage, storage.nbytes()), value, value.device)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.memory = value.memory


@contextmanager
def deferring() -> Iterator[None]:
    """Defer the large tensors that are made in the block."""
    if (replacing := operator_replacer()) is None:
        raise NotImplementedError("this PyTorch can't defer tensors")
    before, _State.is_deferring = _State.is_deferring, True
    try:
        with replacing(_run), _RealDataOnAssignment():
            yield
    finally:
        _State.is_deferring = before


def is_deferring() -> bool:
    return _State.is_deferring


def stop_deferring() -> None:
    """Deferred tensors that remain, as in a model's closure, keep their values once computed."""
    _cache.clear()
    for memory in _State.memories:
        memory.is_kept_once_read = True


def is_deferred(value: object) -> TypeGuard[Deferred]:
    """Whether `value` is a tensor that takes no memory now."""
    return isinstance(value, Deferred) and isinstance(value.memory.content, Recipe)


def value_of(tensor: Tensor) -> Tensor:
    """The values as an ordinary tensor, to be read. A deferred `tensor` stays deferred."""
    if not isinstance(tensor, Deferred):
        return tensor
    with ordinary():
        return Layout.of(tensor).over(tensor.memory.read(to_keep=True))


def from_reader(read: Callable[[], Tensor], like: Tensor) -> Tensor:
    """A tensor that calls `read` when used. `read` gives a new, contiguous CPU tensor.

    That tensor must have the shape and type of `like`.
    """
    with ordinary():
        if like.numel() < SMALLEST or not _is_plain(like) or operator_replacer() is None:
            return read()
        dense = torch.empty(like.shape, dtype=like.dtype, device="meta")
    return Deferred.over(Memory(Recipe(read), like.nbytes), dense, torch.device("cpu"))


@contextmanager
def ordinary() -> Iterator[None]:
    """In the block, operators run as usual and nothing is deferred."""
    with _State.lock, torch.no_grad():
        before, _State.is_computing = _State.is_computing, True
        try:
            yield
        finally:
            _State.is_computing = before


class _State:
    lock = threading.RLock()  # transformers reads its files in several threads.
    is_deferring = False
    is_computing = False
    memories: ClassVar[WeakSet[Memory]] = WeakSet()


class Memory:
    """What a tensor and its views share: a recipe, or real storage once that is needed."""

    def __init__(self, content: Recipe | UntypedStorage, nbytes: int) -> None:
        self.content, self.nbytes = content, nbytes
        self.is_kept_once_read = False
        _State.memories.add(self)

    def read(self, to_keep: bool = False) -> UntypedStorage:
        if not isinstance(self.content, Recipe):
            return self.content
        with ordinary():
            return _compute(self.content, to_keep)

    def keep(self) -> UntypedStorage:
        self.content = self.read(to_keep=True)
        return self.content


class _RealDataOnAssignment(TorchFunctionMode):
    """Computes `deferred` in `ordinary.data = deferred`, which no operator hook sees."""

    def __torch_function__(
        self, func: Batch, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Batch:
        if func == Tensor.data.__set__ and not isinstance(args[0], Deferred):  # type: ignore[attr-defined]
            args = [each._real_view() if isinstance(each, Deferred) else each for each in args]
        return func(*args, **(kwargs or {}))


def _run(func: Batch, args: Args, kwargs: Kwargs) -> Batch:
    name, first = func.overloadpacket.__name__, next(iter(args), None)
    if name == "_has_compatible_shallow_copy_type" and Deferred in map(type, args):
        return all(isinstance(each, Deferred) for each in args)  # Asked before `a.data = b`.
    with _State.lock:
        if _State.is_computing:
            return func(*args, **kwargs)
        with ordinary():
            if name not in _VIEWS or not isinstance(first, Deferred):
                return _Call(func, name, tuple(args), dict(kwargs)).run()
            blank = Layout.of(first).over(UntypedStorage(first.memory.nbytes, device="meta"))
            return Deferred.over(first.memory, func(blank, *args[1:], **kwargs), first.device)


class _Call:
    """Runs an operator on real values, so that generators advance, and records its recipe."""

    def __init__(self, func: Batch, name: str, args: Batch, kwargs: Batch) -> None:
        self.func, self.given = func, (args, kwargs)
        self.tensors = [each for each in _leaves(self.given) if isinstance(each, Tensor)]
        written = _leaves(torch_compat.written(func, args, kwargs))
        self.written = [each for each in written if each is not None]
        deferred = [each for each in self.tensors if isinstance(each, Deferred)]
        if deferred and name == "set_":
            raise NotImplementedError("Tensor.set_ shares a deferred tensor's storage")
        for each in deferred:
            recipe = each.memory.content
            is_long = isinstance(recipe, Recipe) and recipe.depth >= _LONGEST_RECIPE
            if is_long or each.memory.is_kept_once_read:
                each.memory.keep()
        can_repeat = len(self.written) < 2 and all(map(_can_be_input, self.tensors))
        for each in self.written:
            if not can_repeat and isinstance(each, Deferred):
                each.memory.keep()
        self.target = next((each for each in self.written if is_deferred(each)), None)
        if (target := self.target) is not None and name in _OVERWRITING:
            memory = target.memory
            is_all = is_dense(target) and target.nbytes == memory.nbytes
            if is_all and sum(each.memory is memory for each in deferred) == 1:
                blank = partial(torch.empty, memory.nbytes, dtype=torch.uint8, device=target.device)
                memory.content = Recipe(blank)  # The old values needn't be computed.
        self.storages = {
            memory: memory.read(to_keep=target is not None and memory is target.memory)
            for memory in dict.fromkeys(each.memory for each in deferred)
        }
        self.is_new = _State.is_deferring and can_repeat and not self.written
        self.draws = self._draws() if self.is_new or target is not None else None

    def run(self) -> Batch:
        real = {
            id(each): Layout.of(each).over(self.storages[each.memory])
            for each in self.tensors
            if isinstance(each, Deferred)
        }
        args, kwargs = _mapped(self.given, lambda each: real.get(id(each), each))
        result = self.func(*args, **kwargs)
        if self.target is not None:
            memory, storage = self.target.memory, self.storages[self.target.memory]
            memory.content, memory.nbytes = self._recipe(0), storage.nbytes()
            _remember(memory.content, storage)
        for each in self.written:  # An operator such as `t_` or `resize_` changes the layout.
            if isinstance(each, Deferred) and Layout.of(each) != Layout.of(real[id(each)]):
                each.data = Deferred.over(each.memory, real[id(each)], each.device)
        changed = {id(real[id(each)]): each for each in self.written if id(each) in real}
        numbers = count()
        return _mapped(result, lambda each: self._output(each, next(numbers), changed))

    def _output(self, value: Batch, number: int, changed: Batch) -> Batch:
        if id(value) in changed or not _is_plain(value):
            return changed.get(id(value), value)
        storage = value.untyped_storage()
        memory = next((each for each, held in self.storages.items() if held is storage), None)
        if memory is None and self.is_new and value.numel() >= SMALLEST:
            if any(t.untyped_storage() is storage for t in self.tensors if _is_plain(t)):
                return value  # A view of a small tensor, such as `expand` gives.
            memory = Memory(recipe := self._recipe(number), storage.nbytes())
            _remember(recipe, storage)
        return value if memory is None else Deferred.over(memory, value, value.device)

    def _draws(self) -> Draws | None:
        if not torch_compat.draws(self.func):
            return None
        generators = [each for each in _leaves(self.given) if isinstance(each, torch.Generator)]
        device = self.given[1].get("device") or next((t.device for t in self.tensors), "cpu")
        return Draws(generators, torch.device(device))

    def _recipe(self, output: int) -> Recipe:
        def noted(value: object) -> object:
            if is_deferred(value) and isinstance(recipe := value.memory.content, Recipe):
                is_written = self.target is not None and value.memory is self.target.memory
                return Input(recipe, Layout.of(value), is_written)
            return value.detach().clone() if isinstance(value, Tensor) else value

        args, kwargs = _mapped(self.given, noted)
        return Recipe(self.func, args, kwargs, output, self.draws)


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
        self._device_state = self._module.get_rng_state(device) if self._module else None

    def restore(self) -> None:
        for each, state in zip((torch.default_generator, *self.generators), self._own, strict=True):
            each.set_state(state)
        if self._module:
            self._module.set_rng_state(self._device_state, self.device)


@dataclass(eq=False)
class Recipe:
    """A call that makes a tensor: the storage that it writes to, or else an output's."""

    function: Callable[..., Batch]
    args: Batch = ()
    kwargs: Batch = field(default_factory=dict)
    output: int = 0
    draws: Draws | None = None

    def __post_init__(self) -> None:
        self.serial, self.default_dtype = next(_serials), torch.get_default_dtype()
        self.inputs = [each for each in _leaves((self.args, self.kwargs)) if type(each) is Input]
        self.depth: int = 1 + max((each.recipe.depth for each in self.inputs), default=0)

    def _call(self, read: dict[Recipe, UntypedStorage], written: UntypedStorage | None) -> Batch:
        def real(value: object) -> object:
            if type(value) is not Input:
                return value
            use_written = value.is_written and written is not None
            return value.layout.over(written if use_written else read[value.recipe])  # type: ignore[arg-type]

        args, kwargs = _mapped((self.args, self.kwargs), real)
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            if self.draws:
                stack.callback(Draws(self.draws.generators, self.draws.device).restore)
                self.draws.restore()
            return self.function(*args, **kwargs)


def _compute(wanted: Recipe, to_keep: bool) -> UntypedStorage:
    """The recipe's storage. The caller may change it only with `to_keep`."""
    found, uses, pending = {wanted}, Counter[Recipe](), [wanted]
    while pending:
        if (recipe := pending.pop()) in _cache:
            continue
        for each in recipe.inputs:
            uses[each.recipe] += 1
            if each.recipe not in found:
                found.add(each.recipe)
                pending.append(each.recipe)
    values = {recipe: _cache.pop(recipe) for recipe in found if recipe in _cache}
    for recipe in sorted(found - values.keys(), key=lambda each: each.serial):
        target = next((each.recipe for each in recipe.inputs if each.is_written), None)
        written = None
        if target is not None:
            is_last_use = uses[target] == 1
            written = values[target] if is_last_use else values[target].clone()
        outputs = _leaves(recipe._call(values, written))
        values[recipe] = outputs[recipe.output].untyped_storage() if written is None else written
        for each in recipe.inputs:
            uses[each.recipe] -= 1
            if not uses[each.recipe]:
                del values[each.recipe]
    if not to_keep:
        _remember(wanted, values[wanted])
    return values[wanted]


def _remember(recipe: Recipe, storage: UntypedStorage) -> None:
    _cache[recipe] = storage
    while len(_cache) > 1 and sum(each.nbytes() for each in _cache.values()) > _CACHED_BYTES:
        del _cache[next(iter(_cache))]


def _leaves(value: Batch) -> list[Batch]:
    found: list[Batch] = []
    _mapped(value, found.append)
    return found


def _mapped(value: Batch, change: Callable[[Batch], object]) -> Batch:
    """Map over lists, tuples and dicts, the only containers in an operator's arguments."""
    if type(value) in (list, tuple, dict):
        return map_parts(value, lambda each: _mapped(each, change))
    return change(value)


def _is_plain(value: object) -> TypeGuard[Tensor]:
    if type(value) not in (Tensor, nn.Parameter) or not isinstance(value, Tensor):
        return False
    return is_strided(value) and not (value.is_quantized or value.is_complex())


def _can_be_input(tensor: Tensor) -> bool:
    """A recipe copies any input that has no recipe, so such an input must be small."""
    is_small = _is_plain(tensor) and tensor.numel() < SMALLEST
    return is_small or tensor.is_meta or is_deferred(tensor)
