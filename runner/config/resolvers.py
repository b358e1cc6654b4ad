"""Resolving `${...}` with OmegaConf: within limits, and with each call of a resolver remembered.

A config is resolved many times: once the data is read, in every rank, and on resume. A random name
must come out the same each time, while `${mul:${optimizer.lr},2}` must follow an override. So a
call of a user's resolver is remembered by its key, its resolver and its arguments.
"""

import ast
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import getitem
from pathlib import PurePath

from omegaconf import Container, DictConfig, Node, OmegaConf
from omegaconf.basecontainer import BaseContainer

from runner.common.trees import KeyPath, Tree, assign, copy_tree, dotted, leaves
from runner.config.limits import Lookups
from runner.errors import closest

Calls = dict[str, str]
"""The value of each call, as a Python literal."""
Resolver = Callable[..., object]
"""OmegaConf calls a resolver with the root, the parent, the node, the arguments and their texts."""
_COUNTED = "runner.counted"
_LONG_TEXT = 1_000
_CALL = re.compile(r"(?<!\\)\$\{\s*([\w.-]+)\s*:")
_REGISTRY = threading.RLock()


def own_resolvers(text: str) -> list[str]:
    """The resolvers in an expression that are neither OmegaConf's nor Hydra's."""
    return [name for name in _CALL.findall(text) if not _is_built_in(name)]


def _is_built_in(name: str) -> bool:
    return name in ("hydra", "now") or (name.startswith("oc.") and OmegaConf.has_resolver(name))


def advice_for(name: str) -> str:
    """The fix for a resolver that isn't registered."""
    known = [*BaseContainer._resolvers, "now", "hydra"]
    if match := closest(name, known, 0.65) or (f"oc.{name}" in known and f"oc.{name}"):
        return f"Did you mean ${{{match}:...}}?"
    return "Name the module that registers it: --import my.resolvers, or imports: [my.resolvers]"


def plain(value: object) -> object:
    """A path, a config or one of NumPy's numbers as the value that YAML would hold."""
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Container):
        return OmegaConf.to_container(value, resolve=True, enum_to_str=True)
    is_number = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return value.item() if is_number and hasattr(value, "item") else value


class Interpolator:
    """Resolves the values of one tree.

    In the tree that OmegaConf gets, each expression and each long text stands behind a resolver
    of ours. So every use is counted, also one through a computed name.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._counted = [
            (path, value)
            for path, value in leaves(tree, in_lists=True)
            if isinstance(value, str) and ("${" in value or len(value) > _LONG_TEXT)
        ]
        self.lookups = Lookups(len(self._counted))

    @cached_property
    def _root(self) -> DictConfig:
        tree = copy_tree(self._tree)
        for number, (path, _) in enumerate(self._counted):
            assign(tree, path, f"${{{_COUNTED}:{number}}}")
        return OmegaConf.create(tree)

    def resolve(self, path: KeyPath, calls: "RememberedCalls | None" = None) -> object:
        key = dotted(path)
        with _REGISTRY:
            create = partial(self._create, key, BaseContainer._resolvers["oc.create"])
            ours = {_COUNTED: partial(self._count, key), "oc.create": create}
            with _registered(ours | (calls.resolvers() if calls else {})):
                try:
                    return plain(reduce(getitem, path, self._root))
                finally:
                    if self.lookups.refusal:  # OmegaConf wraps errors, and oc.select hides some.
                        raise self.lookups.refusal from None

    def _count(
        self,
        key: str,
        _root: Container,
        parent: MutableMapping[str | int, object],
        _node: Node,
        arguments: tuple[int],
        _texts: tuple[str],
    ) -> object:
        (*_, name), text = self._counted[arguments[0]]
        self.lookups.spend(text.count("${"), key)
        parent[name] = text  # In its own place, for relative references.
        try:
            value = parent[name]
        finally:
            parent[name] = f"${{{_COUNTED}:{arguments[0]}}}"
        is_section = isinstance(value, Container)
        self.lookups.add(OmegaConf.to_container(value) if is_section else value, key)
        return value

    def _create(self, key: str, create: Resolver, *call: tuple[object, ...]) -> object:
        """`oc.create` with a size limit, as the aliases in its YAML may expand exponentially."""
        if call[3] and isinstance(text := call[3][0], str):
            self.lookups.check_yaml(text, key)
        return create(*call)


@contextmanager
def _registered(resolvers: Mapping[str, Resolver]) -> Iterator[None]:
    """Register `resolvers` only inside the block, as OmegaConf's registry is global."""
    registry = BaseContainer._resolvers
    before = dict(registry)
    registry.update(resolvers)
    try:
        yield
    finally:
        for name in resolvers:
            del registry[name]
        registry.update(before)


@dataclass
class RememberedCalls:
    """How the user's resolvers are called for one config.

    Args:
        calls: What is remembered. New calls are added to it.
        unstored: The keys whose values come from the environment or the run's folder.
        output_dir: What `${hydra:runtime.output_dir}` gives.
        constants_only: Whether to leave out the calls that have `${...}` in their arguments.
    """

    calls: Calls
    unstored: Collection[str]
    output_dir: str
    constants_only: bool = False

    def resolvers(self) -> dict[str, Resolver]:
        registry = BaseContainer._resolvers
        # A remembered call needs no resolver, which only the user's script may have registered.
        names = {*registry, *(call.partition("(")[0] for call in self.calls if "(" in call)}
        own: dict[str, Resolver] = {
            name: partial(self._call, name, registry.get(name))
            for name in names
            if not _is_built_in(name)
        }
        return own | {"hydra": lambda *_: self.output_dir}

    def _call(
        self,
        name: str,
        resolver: Resolver | None,
        root: Container,
        parent: Container,
        node: Node,
        arguments: tuple[object, ...],
        texts: tuple[str, ...],
    ) -> object:
        key = re.sub(r"\[(\d+)\]", r".\1", node._get_full_key(None))
        is_constant = not any("${" in text for text in texts)
        if self.constants_only and not is_constant:
            return None
        call = f"{name}({', '.join(repr(plain(each)) for each in arguments)}) at {key}"
        if call in self.calls and not _reads_config(resolver):
            return ast.literal_eval(self.calls[call])
        if resolver is None:
            raise LookupError(f"Unsupported interpolation type {name}")
        value = plain(resolver(root, parent, node, arguments, texts))
        if is_constant or key not in self.unstored:
            with suppress(ValueError, SyntaxError):  # A non-literal value isn't remembered.
                if not _reads_config(resolver) and ast.literal_eval(repr(value)) == value:
                    self.calls[call] = repr(value)
        return value


def _reads_config(resolver: Resolver | None) -> bool:
    """Whether a resolver takes `_root_` or `_parent_`, so that its calls can't be remembered."""
    code, cells = getattr(resolver, "__code__", None), getattr(resolver, "__closure__", None)
    flags = zip(code.co_freevars, cells, strict=True) if code and cells else ()
    return any(name in ("pass_root", "pass_parent") and cell.cell_contents for name, cell in flags)
