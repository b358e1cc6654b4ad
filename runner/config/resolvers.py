"""Calls of users' own resolvers, each made once and then remembered.

A config is resolved many times: once the data is read, in every rank, and on resume. A random name
must come out the same each time, while `${mul:${optimizer.lr},2}` must follow an override. So a
call is remembered by its key, its resolver and its arguments.
"""

import ast
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath

from omegaconf import Container, Node, OmegaConf
from omegaconf.basecontainer import BaseContainer

from runner.errors import closest

Calls = dict[str, str]
"""The value of each call, as a Python literal."""
_CALL = re.compile(r"(?<!\\)\$\{\s*([\w.-]+)\s*:")
_REGISTRY = threading.RLock()


def own_resolvers(text: str) -> list[str]:
    """The resolvers in an expression that are neither OmegaConf's nor Hydra's."""
    return [name for name in _CALL.findall(text) if not _is_built_in(name)]


def _is_built_in(name: str) -> bool:
    return name in ("hydra", "now") or (name.startswith("oc.") and OmegaConf.has_resolver(name))


def advice_for(name: str) -> str:
    """For a resolver that isn't registered."""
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


@dataclass
class Resolving:
    """How resolvers are called for one config.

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

    @contextmanager
    def active(self) -> Iterator[None]:
        """OmegaConf has one registry for the process, so ours stand in it only for a moment."""
        registry = BaseContainer._resolvers
        with _REGISTRY:
            before = dict(registry)
            # A remembered call needs no resolver, which only the user's script may have registered.
            names = {*before, *(call.partition("(")[0] for call in self.calls if "(" in call)}
            ours = [name for name in names if not _is_built_in(name)]
            registry.update({name: partial(self._call, name, before.get(name)) for name in ours})
            registry["hydra"] = lambda *_: self.output_dir
            try:
                yield
            finally:
                for name in (*ours, "hydra"):
                    del registry[name]
                registry.update(before)

    def _call(
        self,
        name: str,
        resolver: Callable[..., object] | None,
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
            with suppress(ValueError, SyntaxError):  # Such as a class, which is looked up again.
                if not _reads_config(resolver) and ast.literal_eval(repr(value)) == value:
                    self.calls[call] = repr(value)
        return value


def _reads_config(resolver: Callable[..., object] | None) -> bool:
    """With `_root_` or `_parent_`, its arguments don't tell whether its value still holds."""
    code, cells = getattr(resolver, "__code__", None), getattr(resolver, "__closure__", None)
    flags = zip(code.co_freevars, cells, strict=True) if code and cells else ()
    return any(name in ("pass_root", "pass_parent") and cell.cell_contents for name, cell in flags)
