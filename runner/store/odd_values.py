"""Values in a state dict that are more than plain data: odd tensors, and the user's records."""

import argparse
import dataclasses
import enum
import io
import pickle
import sys
from contextlib import suppress
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from runner.errors import StoreError

_SAFETENSORS_DTYPES = {
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.complex64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}


def is_plain_tensor(value: object) -> bool:
    """Whether its shape, dtype and bytes are all there is to it, so that safetensors holds it."""
    return (
        isinstance(value, Tensor)
        and value.dtype in _SAFETENSORS_DTYPES
        and value.layout == torch.strided
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (value.is_nested or value.is_meta or nn.parameter.is_lazy(value))
    )


def to_bytes(value: object) -> Tensor | None:
    """As `torch.save` writes it, or None if reading that back could run code."""
    with suppress(pickle.PicklingError, TypeError, AttributeError, pickle.UnpicklingError):
        torch.save(value, file := io.BytesIO())
        if None not in _tensor_classes(file):
            return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
    return None


def from_bytes(stored: Tensor) -> object:
    file = io.BytesIO(stored.numpy().tobytes())
    with torch.serialization.safe_globals(list(filter(None, _tensor_classes(file)))):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise StoreError(f"A stored value can't be read safely. {error}") from None


def _tensor_classes(file: io.BytesIO) -> list[type | None]:
    """For each name in the file that torch doesn't trust: its subclass of Tensor, or else None."""
    file.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    file.seek(0)
    found = (imported(*name.rsplit(".", 1)) for name in names)
    return [kind if kind and issubclass(kind, Tensor) else None for kind in found]


def imported(module: str, name: str) -> type | None:
    """A stored name never causes an import."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


def _is_record(kind: type) -> bool:
    return (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, enum.Enum | SimpleNamespace | argparse.Namespace)
        or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    )


def take_apart(record: object) -> tuple[str, object] | None:
    """The class's name and the content of a dataclass, a named tuple, an enum or a namespace."""
    kind = type(record)
    if not _is_record(kind) or imported(kind.__module__, kind.__qualname__) is not kind:
        return None
    name = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(record, enum.Enum):
        return name, record.value
    if isinstance(record, tuple):
        return name, list(record)
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    return name, {key: getattr(record, key) for key in getattr(record, "__dict__", fields)}


def put_together(name: str, content: object) -> object:
    """The inverse of `take_apart`. It calls no constructor but an enum's."""
    kind = imported(*name.split(":"))
    if kind is None or not _is_record(kind):
        raise StoreError(
            f"The stored state holds a {name.replace(':', '.')}, and no such class has been "
            "imported. Put the class back, or name its module in `imports`."
        )
    if issubclass(kind, enum.Enum):
        return kind(content)
    if issubclass(kind, tuple) and isinstance(content, list):
        return tuple.__new__(kind, content)
    record: object = kind.__new__(kind)
    for key, value in content.items() if isinstance(content, dict) else ():
        object.__setattr__(record, key, value)  # It may be frozen.
    return record
