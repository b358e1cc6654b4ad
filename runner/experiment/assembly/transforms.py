"""Model transforms: changes to a model that leave its constructor as it is.

They run in this order: channels-last, the entries of the plug-ins' `[model_transforms]` tables,
the reference to frozen weights, and `trainer.recompute`, which wraps what `forward` has become.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from runner.common.trees import is_within

if TYPE_CHECKING:
    from pathlib import Path

    import torch
    from torch import nn

    from runner.common.types import StateDict
    from runner.config import Config
    from runner.distributed.ranks import Ranks
    from runner.experiment.assembly.data import RunData
    from runner.tasks import Task

State = TypeVar("State")

CANNOT_PACK = (
    "loader.pack is true, but no way to skip padding gives this model the same loss. It takes a "
    "model of transformers, and batches of several rows of input_ids, padded on the right, with an "
    "attention_mask. Set loader.pack=auto."
)


@dataclass
class ModelContext:
    """What a transform works on. It changes `model` in place."""

    config: Config
    task: Task
    model: nn.Module
    data: RunData | None
    """The run's data, whose `sample` is a training batch. None in eval, predict and export."""
    device: torch.device
    ranks: Ranks
    weights: Path | None = None
    """Outside training, the file that the model is about to get its weights from."""
    wrapper_prefix: str = ""
    """What a wrapper has put before the modules' names. `trainer.recompute` may leave it out."""
    cache_types: tuple[type, ...] = ()
    """The types of arguments that a module appends to, which a recomputed module must not get."""


class ModelTransform(Generic[State]):
    """The base class of a `[model_transforms]` entry. Override the stages that you need.

    Every command that builds the model calls them, in every process. The class is called without
    arguments, perhaps more than once, so keep nothing on the instance.
    """

    key: ClassVar[str | None] = None
    """Where run.json stores what `apply` returns."""
    depends_on: ClassVar[tuple[str, ...]] = ("model",)
    """A rerun that changes one of these config keys doesn't get the stored state."""

    def while_building(self) -> AbstractContextManager[None]:
        """A context around the model's constructor."""
        return nullcontext()

    def set_up(self, context: ModelContext) -> None:
        """Called once the model is on its device, before it has seen a batch or been frozen."""

    def apply(self, context: ModelContext, stored: State | None) -> State | None:
        """Called when the model is complete, before weights are loaded and optimizers are built.

        Returns what it has decided, in values that JSON can hold, or None to store nothing. A
        resume, rerun, eval, predict or export gets that back as `stored`. A new run gets None.
        """
        return None

    def translate(
        self, weights: StateDict, file: Path, model: nn.Module, config: Config
    ) -> StateDict:
        """The weights that `init_from` has read from `file`, in the form that `model` takes."""
        return weights

    def describe(self, state: State) -> str | None:
        """A few words for the `device` row of the header that a run prints."""
        return None


@dataclass(frozen=True)
class EarlierRun:
    """A run whose automatic choices are repeated, since they affect the last bits of a result."""

    record: Mapping[str, object]
    """The content of the run's run.json."""
    changed: Collection[str] = ()
    """The config keys that a rerun changes."""

    def state_of(self, transform: ModelTransform[object]) -> object:
        is_outdated = any(is_within(key, *transform.depends_on) for key in self.changed)
        return None if is_outdated or not transform.key else self.record.get(transform.key)
