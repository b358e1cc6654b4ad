"""Classes and functions from a notebook's cells, as a module that a run stores like any other.

The module has their source and that of the definitions that they use. A variable goes in as its
present value, so no other statement of the notebook ever runs again. The module is named after
its content, so a redefined class is another `_target_`.
"""

import __future__

import ast
import base64
import hashlib
import importlib
import inspect
import io
import linecache
import math
import pickle
import re
import symtable
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, ModuleType, NotImplementedType, SimpleNamespace
from typing import cast

from runner.common import findings
from runner.common.failures import summarise
from runner.common.files.atomic import replacing
from runner.common.secrets import is_secret
from runner.common.trees import dotted, leaves
from runner.common.words import first_few
from runner.config import Config
from runner.config.overrides import Overrides, as_words
from runner.errors import UserError
from runner.experiment.provenance import code

_IN_MAIN = re.compile(r"\b__main__[.:](\w+)")
_TIMED = re.compile(r"get_ipython\(\)\.run_cell_magic\('time', '[^']*', (.+)\)\s*")
_MOST_BYTES = 10**7
_LITERALS = (str, int, bool, type(None))


@contextmanager
def cells_as_module(overrides: Overrides) -> Iterator[Sequence[str]]:
    """The overrides as words, in which a notebook's definitions are named by their module."""
    words = as_words(overrides)
    try:
        if _cells() and (names := sorted(set(_IN_MAIN.findall(" ".join(map(str, words)))))):
            try:
                module = _Module(names).load()
                words = [_IN_MAIN.sub(rf"{module}.\1", word) for word in words]
            except Exception as error:  # Pickling and importing run the user's code.
                allowed = "".join(word for word in words if word.startswith("allow="))
                _refuse(first_few(names), summarise(error), re.findall(r"\w+", allowed)[1:])
        yield words
    finally:  # A later call must start from the stored values, and not store this module too.
        for name in list(filter(code.NOTEBOOK.fullmatch, sys.modules)):
            del sys.modules[name]


def refuse_cells(config: Config) -> None:
    """Fail if a config file names a notebook's definition, which the run then wouldn't have."""
    for key, value in leaves(config.tree, in_lists=True) if _cells() else ():
        if isinstance(value, str) and _IN_MAIN.match(value):
            _refuse(value, f"Give {dotted(key)}={value} in the call.", config.settings.allow)


def _refuse(what: str, why: str, allowed: Iterable[str]) -> None:
    with findings.allow(*allowed):
        findings.fail("notebook_code", f"{what} can't be stored, to open the run later. {why}")


def restore(module: str, text: str) -> object:
    """A variable's value, for a notebook's module. Stored runs call this by name."""
    import torch

    class Unpickler(pickle.Unpickler):
        def find_class(self, home: str, name: str) -> object:
            return super().find_class(module if home == "__main__" else home, name)

    pickling = SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    return torch.load(io.BytesIO(base64.b64decode(text)), None, pickling, weights_only=False)


class _Module:
    """The statements that define `names` and all that those use, in an order that can run."""

    def __init__(self, names: Sequence[str]) -> None:
        self._live = vars(sys.modules["__main__"])
        self._imports: set[str] = set()
        self._statements: dict[str, str] = {}
        self._shared: list[str] = []
        for name in names:
            if name not in self._live:
                raise UserError(f"The notebook has no {name}. Run its cell.")
            self._add(name)

    def load(self) -> str:
        """Write the module to the cache and import it. Returns its name."""
        is_lazy = self._live.get("annotations") is __future__.annotations
        lines = ["from __future__ import annotations"] if is_lazy else []
        source = "\n\n".join([*lines, *sorted(self._imports), *self._statements.values()]) + "\n"
        name = f"notebook_{hashlib.sha256(source.encode()).hexdigest()[:10]}"
        with replacing(code.notebooks_folder() / f"{name}.py", durable=False) as partial:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.touch(0o600)  # It may hold the user's data.
            partial.write_bytes(source.encode())
        importlib.invalidate_caches()
        built = vars(importlib.import_module(name))
        for each in self._statements:
            if _outline(built[each], name) != _outline(self._live[each], "__main__"):
                raise UserError(
                    f"{each}, or a base class or default of it, has changed since its cell ran. "
                    "Run that cell again, with all its methods in it."
                )
        # What a hook appends to one of the notebook's lists must arrive there.
        built.update({each: self._live[each] for each in self._shared})
        return name

    def _add(self, name: str) -> None:
        if name in self._statements or name not in self._live or name.startswith("__"):
            return
        statement = self._statement(name, self._live[name])
        table = symtable.symtable(statement, name, "exec")
        for used in _globals_in(table, when_called=False):
            if used == name:
                raise UserError(f"{name} builds on an earlier {name}. Give it another name.")
            self._add(used)
        self._statements.setdefault(name, statement)
        for used in _globals_in(table, when_called=True):
            self._add(used)
        for first, rest in re.findall(r"(?<![\w.])(?<!from )(\w+)((?:\.\w+)+)", statement):
            if isinstance(package := self._live.get(first), ModuleType):  # As in sklearn.datasets.
                path = package.__name__
                for part in rest.split(".")[1:]:
                    if (path := f"{path}.{part}") in sys.modules:
                        self._imports.add(f"import {path}")

    def _statement(self, name: str, value: object) -> str:
        if isinstance(value, ModuleType):
            return f"import {value.__name__} as {name}"
        if _is_definition(value):
            own = getattr(value, "__name__", name)
            is_alias = own != name and self._live.get(own) is value
            return f"{name} = {own}" if is_alias else _source(name, value)
        home, own = getattr(value, "__module__", ""), getattr(value, "__name__", "")
        if callable(value) and getattr(sys.modules.get(home), own, None) is value:
            return f"from {home} import {own} as {name}"
        for key, each in leaves({name: getattr(value, "__dict__", value)}, in_lists=True):
            if is_secret(dotted(key), each):
                raise UserError(f"{dotted(key)} is a secret. Read it from os.environ where needed.")
        text, uses = (repr(value), []) if _is_literal(value) else _pickled(name, value)
        if len(text) > _MOST_BYTES:
            raise UserError(
                f'It uses {name}, which is over 7 MB. Run torch.save({name}, "{name}.pt"), and in '
                f'the function or __init__, {name} = torch.load("{name}.pt", weights_only=False).'
            )
        for used in uses:
            self._add(used)
        if isinstance(value, list | dict | set) and not uses:
            self._shared.append(name)
        if text.startswith("_restore("):
            self._imports.add(f"from {__name__} import restore as _restore")
        return f"{name} = {text}"


def _cells() -> list[str]:
    """The Python source of each cell that IPython has run. Empty anywhere else."""
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    return [
        main["get_ipython"]().transform_cell(ast.literal_eval(timed[1])) if timed else cell
        for cell in main.get("_ih", [])
        for timed in [_TIMED.fullmatch(cell)]
    ]


def _cell_of(function: CodeType) -> str:
    """The cell that made a function. IPython records that for all but `%%time` cells."""
    flags = function.co_flags & __future__.annotations.compiler_flag
    for cell in reversed(_cells()) if function.co_filename == "<timed exec>" else ():
        with suppress(SyntaxError):
            codes = [compile(cell, "", "exec", flags, dont_inherit=True)]
            for each in codes:
                codes += (inner for inner in each.co_consts if isinstance(inner, CodeType))
            if function in codes:
                return cell
    return "".join(linecache.getlines(function.co_filename))


def _is_definition(value: object) -> bool:
    is_function = callable(value) and isinstance(inspect.unwrap(value), FunctionType)
    return (is_function or isinstance(value, type)) and value.__module__ == "__main__"


def _is_literal(value: object) -> bool:
    if isinstance(value, dict | list | tuple) and type(value).__module__ == "builtins":
        return all(map(_is_literal, value.items() if isinstance(value, dict) else value))
    return math.isfinite(value) if type(value) is float else type(value) in _LITERALS


def _source(name: str, value: object) -> str:
    """The statement that defines a class, a function or a named lambda."""
    is_class = isinstance(value, type)
    codes = (_code_of(each) for each in (vars(value).values() if is_class else [value]))
    qualified = f"{name}." if is_class else ""
    own = next((each for each in codes if each and each.co_qualname.startswith(qualified)), None)
    # Only a function knows its cell. A class without one is the latest of its name.
    for cell in [_cell_of(own)] if own else reversed(_cells()):
        with suppress(SyntaxError):
            for node in reversed(list(_top_level(ast.parse(cell)))):
                is_there = not own or own.co_firstlineno in _lines(node)
                if is_there and isinstance(node, ast.FunctionDef | ast.ClassDef):
                    if node.name == name:
                        return ast.unparse(node)
                elif is_there and own and isinstance(getattr(node, "value", None), ast.Lambda):
                    return f"{name} = {ast.unparse(cast(ast.Assign, node).value)}"
    raise UserError(f"The source of {name} isn't known. Define it in a plain cell, or in a file.")


def _top_level(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements that run in the notebook's own scope, also under an `if` or a `with`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.expr):
            yield from _top_level(child)


def _lines(node: ast.stmt) -> range:
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or first) + 1)


def _code_of(value: object) -> CodeType | None:
    function = value.fget if isinstance(value, property) else value
    if isinstance(function, staticmethod | classmethod):
        function = function.__func__
    return getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None


def _globals_in(table: symtable.SymbolTable, when_called: bool) -> Iterator[str]:
    """The global names that a statement reads as it runs, or also when its functions are called."""
    for symbol in table.get_symbols():
        if symbol.is_global() and (symbol.is_referenced() or symbol.is_declared_global()):
            yield symbol.get_name()
    for inner in table.get_children():
        if when_called or not isinstance(inner, symtable.Function) or "comp" in inner.get_name():
            yield from _globals_in(inner, when_called)


def _pickled(name: str, value: object) -> tuple[str, list[str]]:
    """An expression for the value, and the notebook's classes and functions that it needs."""
    import torch  # Unlike pickle's, its bytes are the same for equal tensors.

    file, uses = io.BytesIO(), []

    class Pickler(pickle.Pickler):
        def reducer_override(self, part: object) -> NotImplementedType:
            if isinstance(part, type | FunctionType) and part.__module__ == "__main__":
                uses.append(part.__qualname__.partition(".")[0])
            return NotImplemented

    try:
        torch.save(value, file, SimpleNamespace(__name__="pickle", Pickler=Pickler), 4)
    except Exception as error:
        problem = f"It uses {name}, which can't be pickled ({summarise(error)})."
        raise UserError(f"{problem} Run its cell again, or make it inside the function.") from None
    return f"_restore(__name__, '{base64.b64encode(file.getvalue()).decode()}')", uses


def _outline(value: object, module: str) -> object:
    """What a definition consists of, to tell whether running its source gives it again."""
    if isinstance(value, type) and value.__module__ == module:
        parts = {name: _outline(each, module) for name, each in vars(value).items()}
        own = {k: v for k, v in parts.items() if not k.startswith("__") or _code_of(vars(value)[k])}
        return own, [_outline(base, module) for base in value.__bases__]
    if isinstance(value, FunctionType) and value.__module__ == module:
        function = inspect.unwrap(value)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        tree, line = ast.parse(_cell_of(function.__code__)), function.__code__.co_firstlineno
        nodes = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        source = [ast.dump(node) for node in nodes if _lines(node)[0] == line]
        return source, [_outline(each, module) for each in defaults]
    return value if _is_literal(value) else getattr(value, "__name__", type(value).__name__)
