"""Checking a config section against the signature that it is meant for."""

import collections.abc
import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections.abc import Callable
from pathlib import Path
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


def _declared(parameter: inspect.Parameter) -> tuple[Any, ...]:
    """The types that a parameter takes."""
    is_union = typing.get_origin(parameter.annotation) in (typing.Union, types.UnionType)
    return typing.get_args(parameter.annotation) if is_union else (parameter.annotation,)


def dataclass_of(parameter: inspect.Parameter) -> type | None:
    """The dataclass that a parameter declares, if it doesn't take a mapping as well."""
    kinds = [kind for kind in _declared(parameter) if kind is not types.NoneType]
    return kinds[0] if len(kinds) == 1 and dataclasses.is_dataclass(kinds[0]) else None  # type: ignore[return-value]


def wants_callable(parameter: inspect.Parameter) -> bool:
    """Whether a dotted name, given as text, stands for a class or function."""
    if parameter.name == "lr_lambda":  # torch's annotation of it can't be evaluated.
        return True
    if parameter.annotation is parameter.empty:
        return inspect.isclass(parameter.default) or inspect.isroutine(parameter.default)
    kinds = [typing.get_origin(kind) or kind for kind in _declared(parameter)]
    return str not in kinds and (type in kinds or collections.abc.Callable in kinds)


class Section(dict[str, Any]):
    """A dict whose keys are attributes too, as code written for Hydra expects."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The config section has no '{name}', only: {list(self)}.")
        return self[name]

    __setattr__ = dict.__setitem__


def as_section(value: Any, parameter: inspect.Parameter, conversion: str) -> Any:
    """A mapping from the config, in the form that the parameter's code will read."""
    declared = [getattr(kind, "__name__", "") for kind in _declared(parameter)]
    if "DictConfig" in declared:
        from omegaconf import OmegaConf

        return OmegaConf.create(value, flags={"allow_objects": True})
    if parameter.annotation is parameter.empty and conversion == "none" and type(value) is dict:
        return Section({k: as_section(v, parameter, conversion) for k, v in value.items()})
    return value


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
    if annotation is Path:
        return Path(rules.text(value))
    if origin is typing.Literal or isinstance(annotation, enum.EnumType):
        return _choose(value, members or tuple(annotation))
    if origin in _SEQUENCES and members:
        if value is None or (not isinstance(value, list) and origin is tuple):
            raise UnwantedError("a list")
        items = value if isinstance(value, list) else [value]
        if origin is tuple and ... not in members and 1 < len(members) != len(items):
            raise UnwantedError(f"a list of {len(members)} items")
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


def _choose(value: Any, options: tuple[Any, ...]) -> Any:
    """One of a Literal's values, or an Enum's member by its name or value."""
    names = {str(getattr(option, "name", option)): option for option in options}
    for name, option in names.items():
        if value in (name, getattr(option, "value", option)):
            return option
    raise UnwantedError(" or ".join(names))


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
