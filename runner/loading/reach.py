"""What a data set's code can reach, and whether a worker's copy of that would go out of date."""

import dis
import math
import sys
from argparse import Namespace
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from logging import Logger
from types import CodeType, FunctionType, ModuleType, SimpleNamespace

from torch import Tensor
from torch.utils.data import Dataset

from runner.common.tensors.digests import checksum_of
from runner.common.tensors.torch_compat import writes_to
from runner.common.tensors.walk import CONTAINERS, VALUES, Kind, Node, Walk, is_local_module
from runner.errors import DataError

_HANDLES = ("sqlite3", "h5py", "mmap", "tempfile")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_MOST_PARTS = 1000


class Reach(Walk):
    """Also follows methods, and the globals that the user's code names.

    It sees caches, but doesn't look into a library's helpers: a transform may note its draws.
    """

    def kind_of(self, value: object) -> Kind:
        kind = Kind.MUTABLE if isinstance(value, Dataset) else super().kind_of(value)
        return Kind.SERVICE if kind is Kind.MUTABLE and not self.looks_into(value) else kind

    def looks_into(self, value: object) -> bool:
        is_plain = isinstance(value, (*CONTAINERS, Dataset, SimpleNamespace, Namespace))
        return is_plain or self.is_own(type(value))

    def is_own(self, kind: type) -> bool:
        return is_local_module(kind.__module__)

    def left_out(self, node: Node) -> Container[str]:
        return ()

    def fill(self, node: Node) -> None:
        super().fill(node)
        if isinstance(value := node.value, FunctionType):
            node.attributes |= _named_globals(value)
            node.items = [*(value.__defaults__ or ()), getattr(value, "__wrapped__", None)]
        elif isinstance(value, type) and self.is_own(value):
            for name, part in vars(value).items():
                code = getattr(part, "fget", getattr(part, "__func__", part))
                if callable(code) and name != "__init__":
                    node.attributes[name] = code


class _WholeReach(Reach):
    def looks_into(self, value: object) -> bool:
        return True


def check_unshared(nodes: dict[int, Node], seeded: Container[int], others: object) -> None:
    """Raise if reading uses one of the nodes up, or if the code of `others` could change one."""
    theirs = _WholeReach().visit({"": others})
    if _uses_environment(nodes) and _uses_environment(theirs):
        raise DataError("the model or the task could change its environment variables")
    assigned = set[str]()
    for key, node in (nodes | theirs).items():
        if isinstance(code := node.value, FunctionType):
            assigned |= _names(code, "STORE_GLOBAL")
            assigned |= _names(code, "STORE_DEREF") & {*code.__code__.co_freevars}
            if key in theirs:  # As in `settings.level = 2`, where `settings` is a module.
                assigned |= _names(code, "STORE_ATTR")
    for key, node in nodes.items():
        value, home = node.value, type(node.value).__module__.partition(".")[0]
        if isinstance(value, FunctionType):
            if names := assigned & {name.rpartition(".")[2] for name in node.attributes}:
                raise DataError(f"your code assigns its variable {min(names)}")
        elif isinstance(value, Iterator) or hasattr(value, "cache_info") or home in _HANDLES:
            raise DataError(f"{node.path} is a file, an iterator or a cache")
        elif isinstance(value, Tensor) and not value.is_cpu:
            raise DataError(f"{node.path} is on the GPU")
        elif node.kind is Kind.RANDOM and key not in seeded:
            raise DataError(f"{node.path} is a random generator")
        elif key in theirs and _can_change(node):
            raise DataError(f"the model or the task could change {node.path}")


def outline(nodes: Iterable[Node]) -> list[object]:
    """Shows most changes to the nodes, and is cheap enough to make for each batch."""
    found: list[object] = []
    for node in nodes:
        if node.kind is Kind.ARRAY:
            array: Tensor = node.value  # type: ignore[assignment]
            found.append(isinstance(array, Tensor) and writes_to(array))
            found.append(math.prod(array.shape) <= _MOST_PARTS and checksum_of(array))
        elif node.kind is Kind.MUTABLE or isinstance(node.value, type):
            held = node.value if isinstance(node.value, CONTAINERS) else {}
            for parts in (
                held.values() if isinstance(held, dict) else held,
                getattr(node.value, "__dict__", {}).values(),
            ):
                first = islice(parts, _MOST_PARTS)
                found += len(parts), [e if type(e) in VALUES else id(e) for e in first]
    return found


def _uses_environment(nodes: dict[int, Node]) -> bool:
    functions = (node.value for node in nodes.values() if isinstance(node.value, FunctionType))
    return any({"environ", "getenv"} & _names(e, "LOAD_GLOBAL", *_ATTRIBUTES) for e in functions)


def _can_change(node: Node) -> bool:
    if isinstance(value := node.value, type):
        return bool(node.attributes)
    is_fixed = node.kind in (Kind.BUILT, Kind.CODE)
    return not (is_fixed or isinstance(value, ModuleType | Logger))


def _named_globals(function: FunctionType) -> dict[str, object]:
    """The variables that the function names, of its own module and of the user's others."""
    own, found = function.__globals__.get("__name__", ""), {}
    variables = _names(function, "LOAD_GLOBAL")
    attributes = _names(function, *_ATTRIBUTES)
    homes = [own, *_names(function, "IMPORT_NAME")]
    for home in filter(is_local_module, homes):
        for name in (variables if home == own else attributes) & vars(sys.modules[home]).keys():
            found[f"{home}.{name}"] = value = vars(sys.modules[home])[name]
            if isinstance(value, ModuleType) and value.__name__ not in homes:
                homes.append(value.__name__)
    return found


def _names(function: FunctionType, *operations: str) -> set[str]:
    """The names that these operations use in the user's function, and in those inside it."""
    is_own = is_local_module(function.__globals__.get("__name__", ""))
    codes = [function.__code__] if is_own else []
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    steps = (step for code in codes for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname in operations}
