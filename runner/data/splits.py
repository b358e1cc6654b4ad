"""The train, validation and test parts of a data set, and how rows are divided among them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, TypedDict, TypeVar, cast

import numpy as np

from runner.common import findings
from runner.common.artefacts import Artefact
from runner.common.types import Data
from runner.common.words import counted
from runner.data.leaks import Input, find_copies
from runner.errors import DataError

if TYPE_CHECKING:
    from runner.data.preprocessing import Preprocessing

T = TypeVar("T")
SPLITS = ("train", "val", "test")


def named_sets(split: str, data: Data) -> dict[str, Data]:
    """One data set under its split's name, or each of several under a name like `val/noisy`."""
    if split == "train" or not isinstance(data, Mapping):
        return {split: data}
    if not data or any(not isinstance(name, str) or not name or "/" in name for name in data):
        raise DataError(
            f"Several {split} sets need names without a slash, as in {{'clean': a, 'noisy': b}}, "
            f"but the names are {list(data)[:5]}."
        )
    return {f"{split}/{name}": each for name, each in data.items()}


class Origins(NamedTuple):
    """Where the user finds each row of a split: its `line`, say, or its `file`."""

    column: str
    values: Sequence[int | str] | np.ndarray


@dataclass(eq=False)
class Splits(Mapping[str, Data]):
    """What a reader returns: its data sets by split, and what is known about them."""

    train: Data
    val: Data = None
    test: Data = None
    outputs: int | None = None
    """How many values the model must give for a row."""
    classes: list[str] | None = None
    """The original label of each class id, or the name of each multi-label column."""
    target_mean: list[float] | None = None
    target_std: list[float] | None = None
    """With both, regression trains on standardised targets. The data keeps its units."""
    preprocessing: Preprocessing | None = None
    fingerprint: str | None = None
    """A digest of the content. Without one, a digest is made from the rows."""
    digest_as_built: str | None = None
    """A digest of a user's data sets, taken before reading a sample could fill a cache in them."""
    tables: dict[str, Artefact] = field(default_factory=dict)
    """Tables to show before training, by title."""
    val_origins: Origins | None = None
    target_transform: str | None = None
    """The scale that `target_mean` and `target_std` are on, if not the target's own."""
    vouched: Collection[str] = ()
    """Held-out splits that are not to be searched for training rows: the reader has cut them
    with their copies, or the user has named the training file itself."""
    facts: dict[str, object] = field(default_factory=dict)
    """Further facts, which the config may read as `${facts.NAME}`."""
    positive_chosen: bool = False
    """Whether the reader has made the positive class the second of two on purpose."""
    made_by: object = None
    """The data module, or the like, that made these sets. It may change them between epochs."""
    load_test: Callable[[], Data] | None = None
    """Makes `test` when it is needed, where making it sooner could change the training data."""
    files_digest: str | None = None
    """A digest of the content alone, if `fingerprint` also covers the reader's options."""
    source_files: Collection[Path] = field(default=(), init=False, repr=False)
    """The files that the readers and the preprocessing have named. runner sets this."""

    _results: dict[tuple[str, int], tuple[Data, object]] = field(
        default_factory=dict, init=False, repr=False
    )

    def once(self, what: str, data: Data, compute: Callable[[Data], T]) -> T:
        """`compute(data)`, remembered under `what`, as several steps of a run's start need it."""
        if (key := (what, id(data))) not in self._results:
            self._results[key] = data, compute(data)  # Holding `data` keeps its id from reuse.
        return cast(T, self._results[key][1])

    def with_test(self) -> Self:
        """These splits, once `load_test` has been called."""
        if (load := self.load_test) is not None:
            self.load_test = None
            self.test = load()
        return self

    def forget(self) -> None:
        """Drop the results of `once`, as the data may have changed since an earlier run."""
        self._results.clear()

    def __getitem__(self, name: str) -> Data:
        if name not in SPLITS or getattr(self, name) is None:
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in SPLITS if getattr(self, name) is not None)

    def sets(self) -> dict[str, Data]:
        """Every data set by its name. `val` and `test` may each be a mapping of several."""
        return {name: each for item in self.items() for name, each in named_sets(*item).items()}

    def __len__(self) -> int:
        return sum(1 for _ in self)


class SplitOptions(TypedDict, total=False):
    val: float
    test: float
    seed: int
    folds: int
    fold: int
    copies: str


@dataclass(frozen=True)
class SplitPlan:
    """The config's `split` section. With `folds` > 1, fold number `fold` replaces `val`."""

    val: float = 0.2
    test: float = 0.0
    seed: int = 0
    folds: int = 1
    fold: int = 0
    copies: str = "together"

    @classmethod
    def of(cls, options: SplitOptions | None) -> Self:
        return cls(**options) if options else cls()

    def split(
        self,
        rows: int,
        labels: np.ndarray | None = None,
        *,
        has_val: bool = False,
        has_test: bool = False,
        inputs: Sequence[Input] = (),
    ) -> dict[str, np.ndarray]:
        """Sorted row numbers for `train` and for each split that is wanted and not there already.

        With `labels` (class ids), every part has the classes in the same proportions. With
        `inputs`, rows that are copies in all of them stay in one split.
        """
        if has_val and self.folds > 1:
            raise DataError(
                "This data has its own validation split, so it can't be cut into folds. "
                "Use sweep.seeds to repeat a setting instead."
            )
        remaining = np.random.default_rng(self.seed).permutation(rows)
        if labels is not None:
            remaining = remaining[np.argsort(labels[remaining], kind="stable")]
        parts: dict[str, np.ndarray] = {}
        if self.test and not has_test:
            parts["test"], remaining = _take_evenly(remaining, max(1, round(rows * self.test)))
        if self.folds > 1:
            held = np.arange(len(remaining)) % self.folds == self.fold
            parts["val"], remaining = remaining[held], remaining[~held]
        elif self.val and not has_val:
            parts["val"], remaining = _take_evenly(remaining, max(1, round(rows * self.val)))
        parts["train"] = remaining
        if empty := [name for name, part in parts.items() if not len(part)]:
            raise DataError(
                f"The data has {rows} rows, which leaves none for '{empty[-1]}'. "
                "Give more data, or lower split.val, split.test or the number of folds."
            )
        keeps_copies = self.copies == "together" and len(parts) > 1
        if keeps_copies and (originals := find_copies(inputs)) is not None:
            firsts, which, sizes = np.unique(originals, return_inverse=True, return_counts=True)
            # Stratified by the number of copies too, so that each split gets its share of rows.
            strata = sizes if labels is None else labels[firsts].astype(int) * (rows + 1) + sizes
            with suppress(DataError):  # Too few different rows to fill the splits.
                kept = self.split(len(firsts), strata, has_val=has_val, has_test=has_test)
                parts = {name: np.flatnonzero(np.isin(which, part)) for name, part in kept.items()}
                findings.decide(
                    f"Copies stay in one split: {counted(rows - len(firsts), 'row')} of {rows:,} "
                    "had the inputs of an earlier row."
                )
        return {name: np.sort(part) for name, part in parts.items()}


def _take_evenly(order: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced entries, and the rest. On rows grouped by class, that stratifies."""
    count = min(count, len(order))
    taken = np.zeros(len(order), dtype=bool)
    taken[(2 * np.arange(count) + 1) * len(order) // max(1, 2 * count)] = True
    return order[taken], order[~taken]
