"""Data adapters for the `datasets` library. They never import it, as the user's code does."""

import copy
import hashlib
import inspect
import sys
from collections.abc import Iterator
from itertools import islice

import numpy as np
from torch.utils.data import IterableDataset

from runner.common import findings
from runner.common.tensors import rng
from runner.common.types import Data, Sample, StateDict
from runner.data.adapters import DataAdapter
from runner.tasks.batches import TARGET_KEYS

_FINGERPRINT_BYTES, _FINGERPRINT_ROWS = 2**21, 32

# A stream is a chain of stages, whose classes these are.
_SOURCES = ("ExamplesIterable", "ArrowExamplesIterable")
_ROW_BY_ROW = (
    *("RebatchedArrowExamplesIterable", "FormattedExamplesIterable", "SelectColumnsIterable"),
    *("MappedExamplesIterable", "FilteredExamplesIterable"),
)
_REORDERING = (
    *("BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable"),
    *("VerticallyConcatenatedMultiSourcesExamplesIterable", "RepeatExamplesIterable"),
)
_MIXING = ("CyclingMultiSourcesExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable")


class _DatasetsAdapter(DataAdapter):
    def class_names(self, data: Data) -> list[str] | None:
        """The names of the target column, if that is a ClassLabel."""
        features = data.features or {}
        feature = next((features[name] for name in TARGET_KEYS if name in features), None)
        names = getattr(getattr(feature, "feature", feature), "names", None)
        return [str(name) for name in names] if names else super().class_names(data)


class TableAdapter(_DatasetsAdapter):
    """For a `datasets.Dataset`."""

    def matches(self, data: object) -> bool:
        return _is_instance(data, "Dataset")

    def labels(self, data: Data) -> np.ndarray | None:
        """The target column, read without decoding the others."""
        if data.format["type"] != "custom":
            name = next((name for name in TARGET_KEYS if name in data.format["columns"]), None)
            if name and str(getattr(data.features[name], "dtype", "")).startswith("int"):
                return data.select_columns(name).with_format("arrow")[:][name].to_numpy()
        return super().labels(data)

    def as_tensors(self, data: Data) -> Data:
        """Format the rows as tensors: as lists, they would be collated the wrong way round."""
        if data.format["type"] is not None or not len(data):
            return data
        if all(isinstance(value, int | str) for value in data[0].values()):
            return data
        return data.with_format("torch", data.format["columns"], data.format["output_all_columns"])

    def fingerprint(self, data: Data) -> str:
        """Digests all of a small table, or evenly spaced rows of a large one."""
        count = max(8, _FINGERPRINT_BYTES * data.data.num_rows // max(1, data.data.nbytes))
        rows = np.linspace(0, len(data) - 1, min(len(data), count)).round().astype(int)
        return _digest(data.with_format("arrow")[rows.tolist()].to_pylist())


class StreamAdapter(_DatasetsAdapter):
    """For a `datasets.IterableDataset`."""

    shards_before_shuffling = True

    def matches(self, data: object) -> bool:
        return _is_instance(data, "IterableDataset")

    def as_tensors(self, data: Data) -> Data:
        return data.with_format("torch")

    def resumable(self, data: Data, in_loader: bool) -> Data:
        """Wrap a stream, whose own state omits what its stages hold, such as a shuffle's buffer."""
        stages = list(_stages(getattr(data, "_ex_iterable", None)))
        if any(map(_is_unseeded, stages)):
            findings.fail(
                "unrepeatable_data",
                "The stream is shuffled or mixed without a seed, so the run can't be repeated or "
                "resumed. Give it one, as in dataset.shuffle(seed=0).",
            )
        if not in_loader and all(map(_holds_nothing, stages)):
            seeking = SeekingStream(data)
            if seeking.source is not data:  # Only a copy of the stream can be moved about.
                return seeking
        return ReplayedStream(data)

    def fingerprint(self, data: Data) -> str:
        """Digests the first rows."""
        with rng.fork_rng(0):
            stream = ReplayedStream(data)
            stream.set_epoch(0)
            stream.source.load_state_dict({})  # A state loaded earlier would hold for every pass.
            return _digest(list(islice(stream, _FINGERPRINT_ROWS)))

    def is_shard(self, data: Data) -> bool:
        """Whether the stream has been through `split_dataset_by_node`."""
        return getattr(getattr(data, "_distributed", None), "world_size", 1) > 1

    def max_shards(self, data: Data, processes: int, same_rows: bool) -> int:
        """A shard for each file, unless a stage such as `take` would then choose other rows.

        Without `same_rows`, the rows may differ at the ends of batched maps and of mixed sources.
        """

        def can_be_cut(stage: object) -> bool:
            name = type(stage).__name__
            if getattr(stage, "with_indices", False):
                return False
            if name in _MIXING or getattr(stage, "batched", False):
                return not same_rows
            return name in (*_SOURCES, *_ROW_BY_ROW, *_REORDERING)

        stages = _stages(getattr(data, "_ex_iterable", None))
        return max(1, data.num_shards) if all(map(can_be_cut, stages)) else 1

    def shard(self, data: Data, count: int, index: int) -> Data:
        return data.shard(num_shards=count, index=index)


class ReplayedStream(IterableDataset[Sample]):
    """Hides the stream's `state_dict`, so that a resume reads the epoch again up to its place."""

    def __init__(self, source: Data) -> None:
        # Streams that are made from one another share their stages, which hold the position.
        try:
            self.source = copy.deepcopy(source)
        except TypeError:  # The stream holds something like a lock or an open file.
            self.source = source

    def set_epoch(self, epoch: int) -> None:
        self.source.set_epoch(epoch)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.source)


class SeekingStream(ReplayedStream):
    """A stream that resumes in the shard where it was. A loaded state holds for one pass."""

    def __init__(self, source: Data) -> None:
        super().__init__(source)
        self._loaded: StateDict | None = {}

    def __iter__(self) -> Iterator[Sample]:
        self.source.load_state_dict(self._loaded or {})
        self._loaded = None
        return iter(self.source)

    def state_dict(self) -> StateDict:
        return self.source.state_dict() if self._loaded is None else self._loaded

    def load_state_dict(self, state: StateDict) -> None:
        self._loaded = state


def _is_instance(data: object, class_name: str) -> bool:
    kind = getattr(sys.modules.get("datasets"), class_name, None)
    # A user's own module may be named `datasets` too.
    is_theirs = getattr(kind, "__module__", "").endswith((".arrow_dataset", ".iterable_dataset"))
    return is_theirs and isinstance(kind, type) and isinstance(data, kind)


def _digest(rows: list[Sample]) -> str:
    return hashlib.sha256(repr(_content(rows)).encode()).hexdigest()[:16]


def _content(value: object) -> object:
    """`value` without paths, which may move, and without objects' addresses."""
    if isinstance(value, dict):
        return {key: _content(item) for key, item in sorted(value.items()) if key != "path"}
    if isinstance(value, list | tuple):
        return value if value and type(value[0]) in (int, float) else list(map(_content, value))
    if isinstance(value, str):
        return None if value.startswith("/") and " " not in value else value
    if isinstance(value, int | float | bytes):
        return value
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return _content(array.tolist()) if array.dtype.hasobject else array.tobytes()
    return type(value).__name__


def _stages(last: object) -> Iterator[object]:
    yield last
    inner = getattr(last, "ex_iterables", None) or [getattr(last, "ex_iterable", None)]
    for stage in filter(None, inner):
        yield from _stages(stage)


def _holds_nothing(stage: object) -> bool:
    """Whether the stage keeps no rows between calls, so that the stream's state is complete."""
    function = getattr(stage, "mask_function", getattr(stage, "function", None))
    reads_ahead = (
        getattr(stage, "batched", False)
        or (getattr(stage, "batch_size", 1) != 1 and function is None)
        or inspect.iscoroutinefunction(function)
    )
    return type(stage).__name__ in (*_SOURCES, *_ROW_BY_ROW) and not reads_ahead


def _is_unseeded(stage: object) -> bool:
    """Whether a stage's generator got no seed, in which case NumPy takes 128 random bits."""
    generator = getattr(stage, "generator", None)
    seeds = generator.bit_generator.seed_seq if isinstance(generator, np.random.Generator) else None
    return isinstance(entropy := getattr(seeds, "entropy", None), int) and entropy >= 2**64
