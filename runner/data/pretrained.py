"""How a model factory or a data reader keeps what it downloads in the run's `pretrained/`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

if TYPE_CHECKING:
    from torch import nn

Arguments: TypeAlias = Mapping[str, object]
Factory = TypeVar("Factory")


@dataclass(frozen=True)
class KeptFiles:
    """Decorates a `_target_`, so that resume, eval, predict and export need no network.

    Args:
        arguments: Takes the folder and the target's arguments. Returns the arguments that make
            the target read from the folder. The run's own weights are loaded afterwards.
        save_model: Writes a model's files as a run starts. Takes the folder, the model, its
            arguments, the class names and `facts.task`. Data is saved by `Preprocessing.save`.
    """

    arguments: Callable[[Path, Arguments], Arguments]
    save_model: Callable[[Path, nn.Module, Arguments, list[str], str], None] | None = None

    def __call__(self, factory: Factory) -> Factory:
        setattr(factory, "kept_files", self)  # noqa: B010
        return factory
