"""How a file becomes model inputs. It is fitted on the training split and saved with the run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self


@dataclass
class Inputs:
    """One batch of new samples to predict."""

    values: Any
    """What the model takes: a tensor, or a mapping of keyword arguments."""
    keys: dict[str, list[Any]]
    """Columns that tell the user which sample a prediction is for, such as `file`."""


class Preprocessing(ABC):
    kind: ClassVar[str]
    """The name under which it is stored."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain JSON values, complete enough to repeat the preprocessing without `runner`."""

    @classmethod
    @abstractmethod
    def from_description(cls, description: dict[str, Any]) -> Self: ...

    @abstractmethod
    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """Stream a file of new samples in its own order. It need not have targets."""

    @abstractmethod
    def labelled(self, path: Path) -> Any:
        """A data set of all of another file, with targets, encoded as the training data was."""
