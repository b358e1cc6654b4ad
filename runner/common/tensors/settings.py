"""The plain attributes of a model that training changes, such as an annealed temperature.

Its answers may depend on them, so they are stored with each set of weights.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import cast

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.common.tensors.walk import VALUES, Kind, Walk

Setting = float | str
ROOT = "model"


class ModelSettings:
    """Notes the numbers, flags and texts that a model holds, however nested, by their paths."""

    def __init__(self, model: nn.Module) -> None:
        self._places: dict[str, tuple[dict[str, object], str]] = {}
        for node in Walk().visit({ROOT: model}).values():
            if node.kind is Kind.MUTABLE and not node.is_data:
                value = node.value
                holder = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                for key in holder if isinstance(value, dict) else node.attributes:
                    if _plain(holder.get(key)) is not None and key != "training":
                        self._places[f"{node.path}.{key}"] = holder, key
        self.initial = self._present()
        holders = {id(holder): holder for holder, _ in self._places.values()}
        self._shapes = {key: _shapes_in(holder) for key, holder in holders.items()}

    def _present(self) -> dict[str, Setting]:
        found = {path: _plain(holder.get(key)) for path, (holder, key) in self._places.items()}
        return {path: value for path, value in found.items() if value is not None}

    def changed(self) -> dict[str, Setting]:
        """Beside a new or resized tensor, only floats count: an integer may be a cache's length."""
        found = {}
        for path, value in self._present().items() - self.initial.items():
            holder = self._places[path][0]
            if type(value) is float or _shapes_in(holder) == self._shapes[id(holder)]:
                found[path] = value
        return dict(sorted(found.items()))

    def set(self, values: Mapping[str, Setting]) -> None:
        for path in values.keys() & self._places.keys():
            holder, key = self._places[path]
            old = holder.get(key)
            holder[key] = old.new_tensor(values[path]) if isinstance(old, Tensor) else values[path]

    @contextmanager
    def as_they_were(self, changed: Mapping[str, Setting]) -> Iterator[None]:
        now = self.changed()
        self.set({path: self.initial[path] for path in now} | {**changed})
        try:
            yield
        finally:
            self.set({path: self.initial.get(path, 0) for path in changed} | now)


def _plain(value: object) -> Setting | None:
    if type(value) is Tensor and not value.dim() and value.is_floating_point():
        return value.item()
    if isinstance(value, float):  # NumPy's too.
        return float(value)
    return value if isinstance(value, int | str) and type(value) in VALUES else None


def _shapes_in(holder: dict[str, object]) -> list[object]:
    parts = (*holder.values(), *cast(dict[str, object], holder.get("_buffers", {})).values())
    return [each.shape for each in parts if isinstance(each, Tensor) and not is_lazy(each)]
