"""Checking a config section against the signature that it is meant for."""

import collections.abc
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

from runner.config import rules
from runner.config.rules import UnwantedError

_SEQUENCES = (list, tuple, collections.abc.Sequence, collections.abc.Iterable)
Parameters = dict[str, inspect.Parameter]


def parameters_of(target: Callable[..., Any]) -> tuple[Parameters, bool]:
    """The names that it takes, through a subclass's **kwargs too, and whether any other goes."""
    functions: list[Any] = [target]
    if inspect.isclass(target) and target.__init__ is not object.__init__:
        inits = (vars(base).get("__init__") for base in target.__mro__[:-1])
        functions = [types.MethodType(init, target) for init in inits if init is not None]
    found: Parameters = {}
    for number, function in enumerate(functions):
        try:
            listed = inspect.signature(function).parameters
        except (TypeError, ValueError):
            return found, True
        for name, parameter in listed.items():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                # A subclass may well pass its parent's required arguments itself.
                default = (
                    None if number and parameter.default is parameter.empty else parameter.default
                )
                annotation = _evaluated(parameter.annotation, function)
                found.setdefault(name, parameter.replace(annotation=annotation, default=default))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in listed.values()):
            # What **kwargs collects may be used on the spot, unless it is visibly passed on.
            return found, number > 0 and not _passes_on(functions[0])
    bare_module = len(functions) == 1 and function.__qualname__ == "Module.__init__"
    return found, not bare_module


def _passes_on(function: Any) -> bool:
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        return False
    listed = inspect.signature(function).parameters.values()
    name = next(parameter.name for parameter in listed if parameter.kind is parameter.VAR_KEYWORD)
    return source.count(f"**{name}") == source.count(name) == 2 and "super()" in source


def _evaluated(annotation: Any, function: Any) -> Any:
    if not isinstance(annotation, str):
        return annotation
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        scope = vars(sys.modules[function.__module__])
        return typing.get_type_hints(holder, scope)["value"]
    except Exception:
        return Any  # It names something that is imported only for type checking.


def convert(value: Any, parameter: inspect.Parameter) -> Any:
    """The value in the type that the parameter declares, or that its default has."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        has_number = type(parameter.default) in (int, float) and isinstance(value, str)
        if has_number and (number := rules.as_number(value)) is not None:
            return number
        return value
    if value is None and parameter.default is None:
        return None
    return _convert(value, annotation)


def _convert(value: Any, annotation: Any) -> Any:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if not isinstance(value, bool | int | float | str | list | None):
        return value  # An object that was built from a `_target_`, or a mapping.
    if origin in (typing.Union, types.UnionType):
        return _convert_to_any(value, members)
    if annotation is types.NoneType and value is not None:
        raise UnwantedError("null")
    if annotation is float and type(value) in (int, float):
        return value
    simple = {int: rules.whole(), float: rules.number(), bool: rules.flag}
    if annotation in (int, float, bool):
        return simple[annotation](value)
    if annotation is str:
        return value if isinstance(value, str) else rules.text(value)
    if origin in _SEQUENCES and members:
        if value is None or (not isinstance(value, list) and origin is tuple):
            raise UnwantedError("a list")
        items = value if isinstance(value, list) else [value]
        kind = members[0] if len(set(members) - {...}) == 1 else Any
        try:
            converted = [_convert(item, kind) for item in items]
        except UnwantedError as error:
            raise UnwantedError(f"a list, each item {error.wanted}") from None
        return tuple(converted) if origin is tuple else converted
    if getattr(annotation, "__name__", "") == "Tensor":
        items = value if isinstance(value, list) else [value]
        if any(type(item) not in (int, float, list) for item in items):
            raise UnwantedError("a list of numbers")
        return sys.modules["torch"].tensor(value, dtype=sys.modules["torch"].float32)
    return value


def _convert_to_any(value: Any, members: tuple[Any, ...]) -> Any:
    if type(value) in members or (type(value) is int and float in members):
        return value
    wanted = []
    for member in members:
        try:
            return _convert(value, member)
        except UnwantedError as error:
            wanted.append(error.wanted)
    if float in members:
        wanted = [text for text in wanted if text != "a list of numbers"]
    raise UnwantedError(" or ".join(dict.fromkeys(wanted)))
