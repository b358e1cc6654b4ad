"""Visiting all that users' objects hold: attributes, items, closures and their classes' values."""

import hashlib
import itertools
import math
import os
import random
import re
import sys
from argparse import Namespace
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache, partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from runner.common.failures import is_users_file
from runner.common.tensors.digests import checksum_of, short_digest
from runner.common.tensors.rng import generator_state
from runner.common.tensors.torch_compat import forward_hooks
from runner.common.trees import is_within


class Kind(Enum):
    VALUE = auto()
    """A number, a text or the like, which a checkpoint holds as it is."""
    ARRAY = auto()
    RANDOM = auto()
    MUTABLE = auto()
    """An object or a container, whose parts can be replaced one by one."""
    BUILT = auto()
    """Made from its items in one call, such as a tuple, a date or a bound method."""
    CONSUMED = auto()
    """Built too, but using it changes it, such as an iterator."""
    CODE = auto()
    SERVICE = auto()
    """A file, a logger, a tokenizer or the like. What it holds is not training's state."""
    SEALED = auto()
    """An object that doesn't show what it holds."""


VALUES = frozenset(
    (type(None), bool, int, float, str, bytes, type(Path()), torch.dtype, torch.device, torch.Size)
)
CONTAINERS = (OrderedDict, defaultdict, deque, dict, list, set)
REGISTERS = ("_modules", "_parameters", "_buffers")
"""A module's registered parts have attribute names such as `_buffers.mean`."""
TEMPORARY = "_non_persistent_buffers_set"
_BUILT = (tuple, frozenset, range, slice, complex, Enum, PurePath, np.dtype, partial, MethodType)
_SERVICES = (
    *("io", "_io", "logging", "threading", "multiprocessing", "loguru", "structlog", "tqdm"),
    *("rich", "matplotlib", "wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml"),
    *("neptune", "clearml", "aim", "dvclive", "requests", "botocore", "fsspec"),
    *("tokenizers", "sentencepiece", "tiktoken", "transformers.tokenization_utils_base"),
    *("PIL", "h5py", "lmdb", "pyarrow", "datasets", "torch.utils.tensorboard", "torch.utils.hooks"),
    *("torch.profiler", "torch.cuda.streams", "torch.distributed", "torch._dynamo"),
    *("lightning.fabric.loggers", "lightning_fabric.loggers"),
)
_TRACKERS = "runner.hooks.loggers"
_STATE = ("runner.tasks", "runner.evaluators", "runner.common.counter")
"""The objects of runner\'s that hold state for whoever holds them."""
_TORCH_ATTRIBUTES = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"training"}
_TORCH_ATTRIBUTES |= {"_output_capturing_hooks_installed"}  # transformers adds those when needed.
_PLAIN = (*CONTAINERS, Counter, SimpleNamespace, Namespace)
_C_NUMBERS = ("c_bool", "c_byte", "c_short", "c_int", "c_uint", "c_long", "c_float", "c_double")
_CACHE = re.compile(r"(?i)cache|memo(?!r)")
_MOST_ROWS_VISITED = 1000
_LARGEST_CACHE = 2**24


@dataclass(slots=True)
class Node:
    """An object as it was when it was visited. A mapping's items are its keys, then its values."""

    value: object
    kind: Kind
    path: str
    is_data: bool = False
    """Whether it lies in a data set or a data module, which may be very large."""
    is_excused: bool = False
    """Whether an object that holds it answers for its state, by a `state_dict` or as a data set."""
    attributes: dict[str, object] = field(default_factory=dict)
    items: list[object] = field(default_factory=list)

    def path_of(self, key: str | int) -> str:
        """The path of an attribute, or of the item at this place."""
        if isinstance(key, str):
            return f"{self.path}.{key.rpartition('.')[2]}"
        if isinstance(self.value, dict) and key >= (length := len(self.items) // 2):
            name = self.items[key - length]
            return f"{self.path}[{name if type(name) in VALUES else key - length!r}]"
        return f"{self.path}[{key}]"


class Globals:
    """A module of the user's, as an object whose attributes are its variables."""

    def __init__(self, module: ModuleType) -> None:
        self.__dict__ = vars(module)


class Walk:
    """Visits objects breadth first, so that the same objects get the same paths in any process."""

    compares_tables = True

    def __init__(self) -> None:
        self.closed: dict[int, object] = {}
        """Objects that aren't looked into, by id. Holding them keeps their ids from reuse."""
        self.ignored: dict[int, set[str]] = {}
        """The attributes that something else saves, by their object's id."""

    def close(self, *values: object) -> None:
        self.closed |= {id(value): value for value in values}

    def visit(
        self, roots: Mapping[str, object], besides: Container[int] = (), is_excused: bool = False
    ) -> dict[int, Node]:
        """Each object that the roots lead to, by its id."""
        nodes: dict[int, Node] = {}
        for name, root in roots.items():
            queue = deque([Node(root, self.kind_of(root), name, is_excused=is_excused)])
            while queue:
                node = queue.popleft()
                if id(node.value) not in nodes and id(node.value) not in besides:
                    nodes[id(node.value)] = node
                    if id(node.value) not in self.closed:
                        self.fill(node)
                        queue += self._children(node)
        return nodes

    def digest(self, holder: object) -> str:
        """A digest that doesn't depend on the process."""
        digest = hashlib.sha256()
        for key, node in self.visit({"": [holder]}).items():  # A plain value counts as an item.
            if key in self.closed:
                continue
            if node.kind is Kind.ARRAY:
                digest.update(repr(checksum_of(cast(Tensor, node.value))).encode())
            elif node.kind is Kind.RANDOM:
                digest.update(short_digest(generator_state(node.value)).encode())
            elif node.kind is Kind.SEALED and isinstance(node.value, Iterator):
                digest.update(os.urandom(8))  # Nothing tells where it stands.
            parts = (*node.attributes.values(), *node.items)
            values = [each for each in parts if self.kind_of(each) is Kind.VALUE]
            digest.update(repr([node.path, values]).encode())
        return digest.hexdigest()

    def kind_of(self, value: object) -> Kind:
        kind = kind_of_class(cast(type, type(value)))
        if isinstance(value, np.ndarray) and (value.dtype.hasobject or value.dtype.names):
            return Kind.SEALED
        home = value.__globals__.get("__name__") if type(value) is FunctionType else None
        return Kind.SERVICE if home and is_within(home, "runner", *_SERVICES) else kind

    def is_own(self, kind: type) -> bool:
        """Whether the class is the user's, so that its own attributes are visited."""
        return is_users_module(kind.__module__)

    def skips_rows(self, node: Node) -> bool:
        return len(node.items) > _MOST_ROWS_VISITED and (node.is_data or is_series(node))

    def left_out(self, node: Node) -> Container[str]:
        """The attributes that the object lists as `not_saved`, and a data set's large caches."""
        value, classes = node.value, type(node.value).__mro__
        names = {name for kind in classes for name in vars(kind).get("not_saved", ())}
        names |= self.ignored.get(id(value), set())
        if isinstance(value, Globals):
            names |= {k for k, v in node.attributes.items() if _plain_bytes(v) > _LARGEST_CACHE}
            return names | {*vars(value).get("not_saved", ())}
        names |= {"_iterator"} if isinstance(value, DataLoader) else set()
        if node.is_data and hasattr(type(value), "set_epoch"):  # Its loader sets that anew.
            names |= {"epoch", "_epoch"}
        if is_service(cast(type, type(value))):  # The user's subclass adds to a library's parts.
            own = (each for kind in classes if self.is_own(kind) for each in vars(kind).values())
            codes = (each.__code__ for each in own if isinstance(each, FunctionType))
            names |= node.attributes.keys() - {name for code in codes for name in code.co_names}
        # All go or none, as a flag such as `is_cached` is wrong without its cache.
        caches = {k: v for k, v in node.attributes.items() if node.is_data and _CACHE.search(k)}
        is_large = caches and _plain_bytes(caches, depth=6) > _LARGEST_CACHE
        return names | caches.keys() if is_large else names

    def fill(self, node: Node) -> None:
        """Note what the object holds now."""
        value = node.value
        if isinstance(value, tuple | frozenset) and node.kind is Kind.BUILT:
            node.items = _items(value)
        elif node.kind in (Kind.BUILT, Kind.CONSUMED):
            try:  # A function, its arguments, and maybe a state to set.
                node.items = list(value.__reduce_ex__(2))
            except Exception:
                node.kind = Kind.SEALED
        elif isinstance(value, FunctionType) and node.kind is Kind.CODE:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            for name, cell in cells:
                with suppress(ValueError):  # The cell is empty.
                    node.attributes[name] = cell.cell_contents
        elif isinstance(value, type) and self.is_own(value) and not issubclass(value, Enum):
            own = public(vars(value)).items()
            node.attributes = {k: v for k, v in own if not hasattr(type(v), "__get__")}
        elif is_shared_value(cast(type, type(value))):
            node.attributes = {"value": cast(SimpleNamespace, value).value}
        elif node.kind is Kind.MUTABLE:
            node.attributes, node.items = _attributes(value), _items(value)
            is_dataset, is_datamodule, saves_itself = _roles(cast(type, type(value)))
            node.is_data |= is_dataset or is_datamodule
            node.is_excused |= is_dataset or saves_itself
            if node.attributes and (left_out := self.left_out(node)):
                node.attributes = {k: v for k, v in node.attributes.items() if k not in left_out}

    def _children(self, node: Node) -> Iterator[Node]:
        parts: list[tuple[str | int, object]] = [*node.attributes.items()]
        if not (self.skips_rows(node) or are_values(node.items)):
            parts += enumerate(node.items)
        if node.kind is Kind.MUTABLE:
            parts += (("__class__", each) for each in type(node.value).__mro__ if self.is_own(each))
        for key, part in parts:
            if (kind := self.kind_of(part)) is not Kind.VALUE:
                yield Node(part, kind, node.path_of(key), node.is_data, node.is_excused)


@lru_cache(4096)
def kind_of_class(kind: type) -> Kind:
    module = str(kind.__module__)
    if kind in VALUES or issubclass(kind, np.number | np.bool_ | np.str_):
        return Kind.VALUE
    if issubclass(kind, Tensor | np.ndarray):
        return Kind.SERVICE if issubclass(kind, np.memmap) else Kind.ARRAY
    if kind in (torch.Generator, np.random.Generator, np.random.RandomState, random.Random):
        return Kind.RANDOM
    if issubclass(kind, type | FunctionType | BuiltinFunctionType):
        return Kind.CODE
    if issubclass(kind, nn.Module | Globals) or is_shared_value(kind):
        return Kind.MUTABLE
    bases = [str(base.__module__) for base in kind.__mro__]
    is_machinery = is_within(module, "runner") and not any(is_within(b, *_STATE) for b in bases)
    if is_machinery or kind is ModuleType or any(is_within(base, _TRACKERS) for base in bases):
        return Kind.SERVICE
    if any(is_within(base, *_SERVICES) for base in bases):
        return Kind.MUTABLE if is_local_module(module) else Kind.SERVICE
    is_standard = module.split(".")[0] in sys.stdlib_module_names and not is_users_module(module)
    if is_standard and issubclass(kind, Iterator | bytearray | array):
        return Kind.CONSUMED
    if issubclass(kind, _BUILT) or module in ("datetime", "decimal", "fractions"):
        return Kind.BUILT
    if is_standard and module not in ("builtins", "collections", "types", "argparse", "queue"):
        return Kind.SERVICE
    is_loading = module.startswith("torch.utils.data") and issubclass(kind, Iterator)
    is_sealed = is_loading or is_within(module, "pandas") or not native_base(kind)
    return Kind.SEALED if is_sealed else Kind.MUTABLE


@lru_cache(4096)
def is_service(kind: type) -> bool:
    bases = () if issubclass(kind, nn.Module) else kind.__mro__
    return is_shared_value(kind) or any(is_within(str(e.__module__), *_SERVICES) for e in bases)


def is_shared_value(kind: type) -> bool:
    """Whether it is a `multiprocessing.Value`, with or without its lock."""
    return kind.__name__ == "Synchronized" or kind.__name__ in _C_NUMBERS


def are_values(items: list[object]) -> bool:
    return VALUES.issuperset(map(type, items))


def is_series(node: Node) -> bool:
    """Whether it is a long list of tensor or NumPy scalars, such as losses, to save as one."""
    if len(items := node.items) <= _MOST_ROWS_VISITED or not isinstance(node.value, list | deque):
        return False
    if node.is_data or len(set(map(type, items))) > 1:
        return False
    if type(items[0]) is not Tensor:
        return isinstance(items[0], np.number)
    forms = {(each.shape, each.dtype, each.device) for each in cast(list[Tensor], items)}
    return len(forms) == 1 and not forms.pop()[0]


def _plain_bytes(value: object, depth: int = 3) -> float:
    """A rough size. It is infinite for code, a model, a data set or a library's object."""
    kind = kind_of_class(of := cast(type, type(value)))
    if kind is Kind.ARRAY and not isinstance(value, nn.Parameter):
        array = cast(Tensor, value)
        return math.prod(array.shape) * array.itemsize + 2**12
    is_simple = isinstance(value, Enum | itertools.count) or is_shared_value(of)
    if is_simple or kind in (Kind.VALUE, Kind.RANDOM):
        return sys.getsizeof(value)
    is_own = kind is Kind.MUTABLE and is_local_module(of.__module__) and not _roles(of)[0]
    is_plain = is_own or of in _PLAIN or isinstance(value, tuple)
    if not (depth and is_plain) or isinstance(value, nn.Module):
        return math.inf
    rows = [*getattr(value, "__dict__", {}).values(), *_items(value)]
    stride = len(rows) // 20 + 1
    return stride * sum(_plain_bytes(row, depth - 1) for row in rows[::stride])


def native_base(kind: type) -> type | None:
    """The built-in class whose `__new__` makes a blank `kind`. None if C code holds its state."""
    for base in kind.__mro__:
        if base in (*CONTAINERS, SimpleNamespace, object):
            return base
        if isinstance(vars(base).get("__new__"), BuiltinFunctionType):
            return None
    return None


@lru_cache(4096)
def is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_users_file(file) if file else name == "__main__"


def is_local_module(name: str) -> bool:
    """Whether it is the user's and not installed. `is_users_module` takes in most libraries."""
    return is_users_module(name) and "-packages" not in str(sys.modules[name])


def computes_weight(hook: object) -> bool:
    """Whether it is the forward pre-hook of pruning, `weight_norm` or `spectral_norm`."""
    return any(is_within(base.__module__, "torch.nn.utils") for base in type(hook).__mro__)


def has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def public(attributes: Mapping[str, object]) -> dict[str, object]:
    return {k: v for k, v in attributes.items() if isinstance(k, str) and not k.startswith("__")}


@lru_cache(4096)
def _roles(kind: type) -> tuple[bool, bool, bool]:
    """Whether the class is a data set, a data module, and one that saves its own state."""
    is_module = issubclass(kind, nn.Module)
    savers = {"get_extra_state", "on_save_checkpoint"} | (set() if is_module else {"state_dict"})
    frameworks = ("runner", "torch.nn", "lightning", "pytorch_lightning")
    own = (base for base in kind.__mro__ if not is_within(str(base.__module__), *frameworks))
    has_rows = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    is_dataset = issubclass(kind, Dataset) or (has_rows and "dataset" in kind.__name__.lower())
    is_dataset |= kind is Globals  # It too may be large, and hold what can't be saved.
    is_datamodule = hasattr(kind, "train_dataloader") and not is_module
    return is_dataset, is_datamodule, any(savers & vars(base).keys() for base in own)


def _attributes(value: object) -> dict[str, object]:
    state = None if type(value) in CONTAINERS else object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, {})
    found = public((own or {}) | slots)
    if isinstance(value, defaultdict):
        found["default_factory"] = value.default_factory
    if isinstance(value, nn.Module):
        temporary = vars(value).get(TEMPORARY, ())
        registered = {
            f"{TEMPORARY if name in temporary else register}.{name}": part
            for register in REGISTERS
            for name, part in getattr(value, register).items()
        }
        return registered | {k: v for k, v in found.items() if k not in _TORCH_ATTRIBUTES}
    return found


def _is_users_hook(hook: object) -> bool:
    home = getattr(getattr(hook, "func", hook), "__module__", "")
    return is_users_module(home) and not is_within(home, "transformers")


def _items(value: object) -> list[object]:
    """A container's items. A module's are the user's forward hooks, and torch's for weights."""
    if isinstance(value, nn.Module):
        hooks = (hook for register in forward_hooks(value) for hook in register.values())
        return [hook for hook in hooks if _is_users_hook(hook) or computes_weight(hook)]
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, set | frozenset):  # The order of texts depends on the process.
        return sorted(value, key=lambda each: each if isinstance(each, str) else "")
    return list(value) if isinstance(value, list | deque | tuple) else []
