"""How a file becomes model inputs. It is fitted on the training split and saved with the run."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, ClassVar, NamedTuple, NotRequired, Protocol, Self, TypeVar

from pydantic import PydanticUserError, TypeAdapter
from typing_extensions import TypedDict

from runner.common.files.paths import matches
from runner.common.types import Batch, Data
from runner.errors import ConfigError, DataError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from torch import Tensor, nn

    from runner.data.shown import ShownRow

_Factory = TypeVar("_Factory")
_Record = TypeVar("_Record", bound="DataclassInstance")
_Subclass = TypeVar("_Subclass", bound="Preprocessing")
Arguments = Mapping[str, object]
Description = dict[str, object]
"""Plain JSON values, under keys that each kind of preprocessing chooses."""
_COLLECTED: ContextVar[list[Path] | None] = ContextVar("source files", default=None)


@dataclass
class Inputs:
    """One batch of new samples to predict."""

    values: Batch
    """What the model takes: a tensor, or a mapping of keyword arguments."""
    keys: Mapping[str, Sequence[object]]
    """Columns that tell the user which sample a prediction is for, such as `file`."""


class InputColumn(NamedTuple):
    """A column of the user's data that the model reads."""

    name: str
    type: str
    """The column's type, such as numeric or date. `runner explain` doesn't group by `text`."""
    features: slice
    """Where the column's features are in a flat row. They must depend on no other column."""


class InputLayer(Protocol):
    """An `nn.Module` that takes values in the data's own units to what the model was trained on."""

    def __call__(self, x: Tensor, /) -> Tensor: ...

    def inverse(self, x: Tensor, /) -> Tensor:
        """Convert back to the data's own units, to make the inputs that check an export."""


class Preprocessing(ABC):
    """Turns files into model inputs, for eval, predict and export. See `Splits.preprocessing`.

    A dataclass of plain values needs only `inputs` and `labelled`. Any other subclass also needs
    `describe` and `from_description`. It is loaded by its import path.
    """

    kind: ClassVar[str] = "custom"
    """What preprocessing.json and an export's description call it."""
    variable_length: ClassVar[bool] = False
    """Whether axis 1 of the inputs may have any length, so that an export leaves it free."""

    def describe(self) -> Description:
        """Plain JSON values, complete enough to repeat the preprocessing without `runner`."""
        return _adapter(type(self)).dump_python(self, mode="json")

    @classmethod
    def from_description(cls, description: Description) -> Self:
        """The inverse of `describe`."""
        return _adapter(cls).validate_python(description)

    @abstractmethod
    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """Stream a file of new samples in its own order. It need not have targets."""

    def prompts(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """Prompts for `task.generate`: ids shaped (rows, context), padded at the end by -1."""
        return self.inputs(path, batch_size)

    @abstractmethod
    def labelled(self, path: Path) -> Data:
        """A data set of all of another file, with targets, encoded as the training data was."""

    def inputs_from_rows(
        self, rows: object, batch_size: int, *, are_prompts: bool = False
    ) -> Iterator[Inputs]:
        """Batches for `runner.load(run).predict(rows)`, by default through a temporary file."""
        with TemporaryDirectory(prefix="runner-rows-") as scratch:
            if file := self.write_rows(rows, Path(scratch)):
                read = self.prompts if are_prompts else self.inputs
                try:
                    yield from read(file, batch_size)
                except DataError as error:
                    raise DataError(str(error).replace(str(file), "The input")) from None

    def write_rows(self, rows: object, folder: Path) -> Path | None:
        """Write rows to a file: Parquet for named columns, or else .npy. None for no rows."""
        from runner.data.in_memory import write_rows

        return write_rows(rows, folder)

    def source_files(self) -> Collection[Path]:
        """The files of all the splits, which `-o` must not replace. Called as a run starts.

        Override this, or have the reader call `with_source_files`.
        """
        return vars(self).get("_source_files", ())

    def with_source_files(self, files: Iterable[Path]) -> Self:
        """Set what `source_files` returns. The paths stay out of the description."""
        vars(self)["_source_files"] = paths = [file.absolute() for file in files]
        if (collected := _COLLECTED.get()) is not None:
            collected += paths
        return self

    def files_at(self, path: Path) -> Iterable[Path]:
        """What `inputs` would read for a folder or a pattern, as far as that is known."""
        return matches(path)

    @property
    def input_columns(self) -> list[InputColumn] | None:
        """The columns for `runner explain`. The report suggests it if `describe` has `columns`."""
        return None

    @property
    def target_names(self) -> list[str] | None:
        """What the data calls its targets, to name the columns of predictions."""
        return None

    @property
    def feature_names(self) -> list[str] | None:
        """A name for each number of a flat row, by which `init_from` makes room for new ones.

        A name starts with `~` if its feature depends on other rows.
        """
        return None

    @property
    def flat_rows(self) -> bool:
        """Whether a sample is one vector of numbers, so that predict may use large batches."""
        return False

    def with_options(self, **options: object) -> Self:
        """A copy that reads another file with these `data.*` settings, such as its encoding."""
        for name in options:
            raise ConfigError(f"data.{name} was fixed in training, so it would have no effect.")
        return self

    def save(self, folder: Path) -> None:
        """Write what the description can't hold, such as a tokenizer, into a folder of the run."""

    @classmethod
    def load(cls, description: Description, folder: Path) -> Self:
        """Rebuild the preprocessing from what `describe` returned and `save` wrote."""
        return cls.from_description(description)

    def first_layer(self) -> InputLayer | None:
        """What an exported model does to its input itself, so that callers needn't."""
        return None

    def export(self, model_file: Path) -> Description:
        """Write any companion files beside an exported model, and return the description."""
        return self.describe()

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow | None:
        """One row of a batch, for `runner preview`. With None, its values are shown.

        A tuple's parts are named `input`, `target` and `weight`. A weight, and a target of the
        core's kinds, may be left out.
        """
        return None

    def usage(self) -> Description:
        """What a user of the bare weights, as of `--format hf`, must do to the model's input."""
        return {}


@dataclass(frozen=True)
class KeptFiles:
    """Decorates a `_target_`, so that what it downloads is kept in the run's `pretrained/`.

    Args:
        arguments: Takes the folder and the target's arguments. Returns the arguments that make
            the target read from the folder. The run's own weights are loaded afterwards.
        save_model: Writes a model's files as a run starts. Takes the folder, the model, its
            arguments, the class names and `facts.task`. Data is saved by `Preprocessing.save`.
        labels: Takes a model's arguments, and returns the labels of its trained head, if any.
            Readers put the data's classes in that order: see `runner.data.inherited`.
        scale: Takes a model's arguments and the number of regression targets. If a trained head
            predicts those, returns the means and deviations that replace the data's.
    """

    arguments: Callable[[Path, Arguments], Arguments]
    save_model: Callable[[Path, nn.Module, Arguments, list[str], str], None] | None = None
    labels: Callable[[Arguments], list[str]] | None = None
    scale: Callable[[Arguments, int], tuple[list[float], list[float]] | None] | None = None

    def __call__(self, factory: _Factory) -> _Factory:
        setattr(factory, "kept_files", self)  # noqa: B010
        return factory


@contextmanager
def collecting_source_files() -> Iterator[list[Path]]:
    """Collect the files that readers pass to `with_source_files` in the block.

    A user's function may call several readers, or return only their data sets.
    """
    files: list[Path] = []
    token = _COLLECTED.set(files)
    try:
        yield files
    finally:
        _COLLECTED.reset(token)


@cache
def _adapter(cls: type[_Subclass]) -> TypeAdapter[_Subclass]:
    try:
        return TypeAdapter(cls)
    except PydanticUserError as error:
        raise ConfigError(
            f"{cls.__name__} is not a dataclass of plain values, so it needs the methods describe "
            "and from_description."
        ) from error


def from_fields(cls: type[_Record], description: Mapping[str, object]) -> _Record:
    """A dataclass, from the entries of a description that are its fields."""
    return cls(**{f.name: description[f.name] for f in fields(cls) if f.name in description})


class StoredPreprocessing(TypedDict):
    """A preprocessing's entries in preprocessing.json. For a run without one, they are None."""

    kind: str | None
    settings: Description | None
    _target_: NotRequired[str]


def target_of(kind: type[Preprocessing]) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def store_preprocessing(preprocessing: Preprocessing | None) -> StoredPreprocessing:
    if preprocessing is None:
        return {"kind": None, "settings": None}
    target = target_of(type(preprocessing))
    return {"kind": preprocessing.kind, "settings": preprocessing.describe(), "_target_": target}


def load_preprocessing(stored: StoredPreprocessing, folder: Path) -> Preprocessing | None:
    """The inverse of `store_preprocessing`. `folder` is the one that `save` was given."""
    kind, target = stored["kind"], stored.get("_target_")
    if kind is None:
        return None
    if target is None:
        raise DataError(f"This runner can't read '{kind}' inputs. Upgrade it.")
    try:
        found: type[Preprocessing] = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"preprocessing.json's _target_ is '{target}', but that can't be imported: {error}. "
            "Its module must be installed or in the working folder."
        ) from None
    return found.load(stored["settings"] or {}, folder)
