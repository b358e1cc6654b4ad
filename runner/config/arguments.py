"""Reading a constructor's signature, and converting config values to the types that it declares."""

import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pydantic import ValidationError

from runner.common.signatures import signature
from runner.common.trees import escaped
from runner.config import value_types
from runner.config.value_types import adapter, as_list, as_number, union_members, wanted

Target = Callable[..., object]
_SCALARS: dict[object, object] = {int: value_types.Whole, float: value_types.Number}
_SCALARS |= {bool: value_types.Flag, str: value_types.Text, Path: value_types.Text}
_NUMBERS = "a list of numbers"


def parameters_of(target: Target) -> tuple[dict[str, inspect.Parameter], bool]:
    """A target's parameters, inherited ones included, and whether it accepts any keyword."""
    functions = [target]
    if inspect.isclass(target) and target.__init__ is not object.__init__:
        inits = (vars(base).get("__init__") for base in target.__mro__[:-1])
        functions = [types.MethodType(init, target) for init in inits if init is not None]
    found: dict[str, inspect.Parameter] = {}
    for number, function in enumerate(functions):
        try:
            listed = signature(function).parameters
        except (TypeError, ValueError):
            return found, True
        for name, parameter in listed.items():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                if number and parameter.default is parameter.empty:
                    parameter = parameter.replace(default=None)  # The subclass may pass it itself.
                annotation = _evaluated(parameter.annotation, function)
                found.setdefault(name, parameter.replace(annotation=annotation))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in listed.values()):
            # A subclass may use its **kwargs itself, unless its source just passes them on.
            return found, number > 0 and not _passes_on(functions[0])
    bare_module = len(functions) == 1 and function.__qualname__ == "Module.__init__"
    return found, not bare_module


def _passes_on(function: Target) -> bool:
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        return False
    listed = signature(function).parameters.values()
    name = next(parameter.name for parameter in listed if parameter.kind is parameter.VAR_KEYWORD)
    return source.count(f"**{name}") == source.count(name) == 2 and "super()" in source


def _evaluated(annotation: object, function: Target) -> object:
    if not isinstance(annotation, str):
        return annotation
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, vars(sys.modules[function.__module__]))["value"]
    except Exception:
        return object  # The annotation's name is imported only for type checking.


def dataclass_of(parameter: inspect.Parameter) -> type | None:
    """The dataclass that a parameter declares, if it doesn't take a mapping as well."""
    kinds = [kind for kind in union_members(parameter.annotation) if kind is not types.NoneType]
    kind = kinds[0] if len(kinds) == 1 else None
    return kind if isinstance(kind, type) and dataclasses.is_dataclass(kind) else None


def wants_callable(parameter: inspect.Parameter) -> bool:
    """Whether a dotted name, given as text, stands for a class or function."""
    if parameter.name == "lr_lambda":  # torch's annotation of it can't be evaluated.
        return True
    if parameter.annotation is parameter.empty:
        default = None if parameter.default is parameter.empty else parameter.default
        return inspect.isclass(default) or inspect.isroutine(default)
    kinds = [typing.get_origin(kind) or kind for kind in union_members(parameter.annotation)]
    return str not in kinds and (type in kinds or Callable in kinds)


class AttributeDict(dict[str, object]):
    """A dict whose keys are attributes too, as code written for Hydra expects."""

    def __getattr__(self, name: str) -> object:
        if name not in self:
            raise AttributeError(f"The config section has no '{name}', only: {list(self)}.")
        return self[name]

    __setattr__ = dict.__setitem__


def as_mapping(value: object, parameter: inspect.Parameter, conversion: object) -> object:
    """A mapping from the config, in the form that the parameter's code will read."""
    if type(value) is not dict:
        return value
    if any(getattr(k, "__name__", "") == "DictConfig" for k in union_members(parameter.annotation)):
        from omegaconf import OmegaConf

        return OmegaConf.create(escaped(value), flags={"allow_objects": True})
    if parameter.annotation is parameter.empty and conversion in (None, "none"):
        return AttributeDict({k: as_mapping(v, parameter, conversion) for k, v in value.items()})
    return value


class ConversionError(Exception):
    """A value doesn't suit its parameter. `wanted` says in words what would."""

    def __init__(self, wanted: str) -> None:
        self.wanted = wanted


def convert(value: object, parameter: inspect.Parameter) -> object:
    """The value in the type that the parameter declares, or else that its default has."""
    if parameter.annotation is parameter.empty:
        number = as_number(value) if type(parameter.default) in (int, float) else None
        return value if number is None else number
    if value is None and parameter.default is None:
        return None
    return _convert(value, parameter.annotation)


def _convert(value: object, annotation: object) -> object:
    """Convert to the first member of the union that fits, unless the value's type is a member."""
    kinds = union_members(annotation)
    is_plain = isinstance(value, bool | int | float | str | list | None)
    if not is_plain or type(value) in kinds or (type(value) is int and float in kinds):
        return value
    refusals = []
    for kind in kinds:
        try:
            return _convert_to(kind, value)
        except ValidationError:
            refusals.append(wanted(_SCALARS[kind]))
        except ConversionError as error:
            refusals += [] if error.wanted == _NUMBERS and float in kinds else [error.wanted]
    raise ConversionError(" or ".join(dict.fromkeys(refusals)))


def _convert_to(kind: object, value: object) -> object:
    """Convert to one type. Unlike a TypeAdapter, this lets through a type that it can't check."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if kind is types.NoneType:
        raise ConversionError("null")
    if isinstance(kind, type) and kind in _SCALARS:
        converted = adapter(_SCALARS[kind]).validate_python(value)
        return Path(str(converted)) if kind is Path else converted
    if origin is typing.Literal or isinstance(kind, enum.EnumType):
        options = list(kind) if isinstance(kind, enum.EnumType) else members
        names = {str(getattr(option, "name", option)): option for option in options}
        for name, option in names.items():
            if value in (name, getattr(option, "value", option)):
                return option
        raise ConversionError(" or ".join(names))
    items = as_list(value)
    if origin in (list, tuple, Sequence, Iterable) and members:
        if value is None or (origin is tuple and items is not value):
            raise ConversionError("a list")
        if origin is tuple and ... not in members and 1 < len(members) != len(items):
            raise ConversionError(f"a list of {len(members)} items")
        item_kind = members[0] if len(set(members) - {...}) == 1 else object
        try:
            items = [_convert(item, item_kind) for item in items]
        except ConversionError as error:
            raise ConversionError(f"a list, each item {error.wanted}") from None
        return tuple(items) if origin is tuple else items
    if getattr(kind, "__name__", "") == "Tensor":
        if any(type(item) not in (int, float, list) for item in items):
            raise ConversionError(_NUMBERS)
        return sys.modules["torch"].tensor(value, dtype=sys.modules["torch"].float32)
    return value
