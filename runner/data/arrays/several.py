"""New samples for a model that takes several tensors."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn, Self, cast

from runner.data.arrays.files import Array, ArrayFiles
from runner.data.arrays.preprocessing import ArrayPreprocessing
from runner.data.preprocessing import Description, Inputs, Preprocessing
from runner.errors import DataError


@dataclass
class SeveralArrays(Preprocessing):
    """A .npz file, or a folder of .npy files, with an array under each input's name."""

    kind = "several_arrays"

    parts: dict[str, ArrayPreprocessing]
    by_keyword: bool
    """Whether the model takes them by name, and not by position."""

    def describe(self) -> Description:
        return asdict(self)

    @classmethod
    def from_description(cls, description: Description) -> Self:
        parts = cast("dict[str, Description]", description["parts"]).items()
        read = {name: ArrayPreprocessing.from_description(part) for name, part in parts}
        return cls(read, bool(description["by_keyword"]))

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        arrays = self._arrays(path)
        streams = (part.batches(arrays[name], batch_size) for name, part in self.parts.items())
        for batch in zip(*streams, strict=True):
            values = [part.values for part in batch]
            named = dict(zip(self.parts, values, strict=True))
            yield Inputs(named if self.by_keyword else tuple(values), batch[0].keys)

    def labelled(self, path: Path) -> NoReturn:
        raise DataError(
            f"This model takes several inputs, so {path} can't be scored as arrays. "
            "Score it through the run's own Dataset, by giving that other arguments."
        )

    def _arrays(self, path: Path) -> dict[str, Array]:
        files = ArrayFiles(path)
        if not self.parts.keys() <= set(files.names):
            call = ", ".join(f"{name}=..." for name in self.parts)
            raise DataError(
                f"The model takes {', '.join(self.parts)}, but {path} has "
                f"{', '.join(files.names[:10]) or 'no arrays'}. "
                f"Save them with np.savez(file, {call})."
            )
        arrays = {name: files.read(name) for name in self.parts}
        if len(set((rows := {name: len(a.values) for name, a in arrays.items()}).values())) > 1:
            raise DataError(f"The arrays in {path} must have the same number of rows: {rows}.")
        return arrays
