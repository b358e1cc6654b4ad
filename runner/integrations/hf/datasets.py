"""Objects of the `datasets` library as data. It is never imported here: their maker has done so."""

import copy
import hashlib
import inspect
import sys
from collections.abc import Iterator
from itertools import islice

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from runner.common import findings
from runner.common.tensors import rng
from runner.common.types import Data, Sample, StateDict

_MOST_BYTES, _STREAMED_ROWS = 2**21, 32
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


def _is(data: object, name: str) -> bool:
    kind = getattr(sys.modules.get("datasets"), name, None)  # A user's module may have that name.
    is_theirs = getattr(kind, "__module__", "").endswith((".arrow_dataset", ".iterable_dataset"))
    return is_theirs and isinstance(kind, type) and isinstance(data, kind)


def is_table(data: object) -> bool:
    return _is(data, "Dataset")


def is_stream(data: object) -> bool:
    return _is(data, "IterableDataset")


def as_tensors(data: Data) -> Data:
    """Left as lists, the rows of a batch would be collated the wrong way round."""
    if is_stream(data):
        return data.with_format("torch")
    if not is_table(data) or data.format["type"] is not None or not len(data):
        return data
    if all(isinstance(value, int | str) for value in data[0].values()):
        return data
    return data.with_format("torch", data.format["columns"], data.format["output_all_columns"])


def class_names(data: Data, columns: tuple[str, ...]) -> list[str] | None:
    """Those of the first of these columns that it has, if that is a ClassLabel."""
    features = (data.features or {}) if is_table(data) or is_stream(data) else {}
    feature = next((features[name] for name in columns if name in features), None)
    return getattr(getattr(feature, "feature", feature), "names", None)


def label_column(data: Data, columns: tuple[str, ...]) -> np.ndarray | None:
    """The first of these columns that it has, without decoding the others."""
    if not is_table(data) or data.format["type"] == "custom":
        return None
    name = next((name for name in columns if name in data.format["columns"]), None)
    if name is None or not str(getattr(data.features[name], "dtype", "")).startswith("int"):
        return None
    return data.select_columns(name).with_format("arrow")[:][name].to_numpy()


def content_digest(data: Data) -> str:
    """Of all of a small table, evenly spaced rows of a large one, or the start of a stream."""
    if is_stream(data):
        with rng.fork_rng(0):
            stream = ReplayedStream(data)
            stream.set_epoch(0)
            stream.source.load_state_dict({})  # One that was loaded would hold for every pass.
            rows = list(islice(stream, _STREAMED_ROWS))
    else:
        count = max(8, _MOST_BYTES * data.data.num_rows // max(1, data.data.nbytes))
        places = np.linspace(0, len(data) - 1, min(len(data), count)).round().astype(int)
        rows = data.with_format("arrow")[places.tolist()].to_pylist()
    return hashlib.sha256(repr(_content(rows)).encode()).hexdigest()[:16]


def _content(value: object) -> object:
    """Without paths, which may move, and objects whose text would hold their address."""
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


class ReplayedStream(IterableDataset[Sample]):
    """Hides the stream's `state_dict`, so that a resume reads the epoch again up to its place."""

    def __init__(self, source: Data) -> None:
        # Streams that are made from one another share their stages, which hold the position.
        try:
            self.source = copy.deepcopy(source)
        except TypeError:  # It holds something like a lock or an open file.
            self.source = source

    def set_epoch(self, epoch: int) -> None:
        self.source.set_epoch(epoch)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.source)


class SeekingStream(ReplayedStream):
    """Resumes in the shard where it was. A loaded state holds for one pass, not for all to come."""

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


def resumable(data: Data) -> Data:
    """A stream, or a DataLoader of one, made to resume exactly. Anything else is left as it is.

    A stream's own state leaves out what its stages hold, such as the buffer of a shuffle.
    """
    stream = data.dataset if type(data) is DataLoader else data
    if not is_stream(stream):
        return data
    stages = list(_stages(getattr(stream, "_ex_iterable", None)))
    if any(map(_is_unseeded, stages)):
        findings.fail(
            "unrepeatable_data",
            "The stream is shuffled or mixed without a seed, so the run can't be repeated or "
            "resumed. Give it one, as in dataset.shuffle(seed=0).",
        )
    if stream is not data:
        loader = copy.copy(data)
        vars(loader)["dataset"] = ReplayedStream(stream)
        return loader
    seeking = SeekingStream(stream)
    can_seek = seeking.source is not stream and all(map(_holds_nothing, stages))
    return seeking if can_seek else ReplayedStream(stream)


def is_split_by_node(data: object) -> bool:
    return is_stream(data) and getattr(getattr(data, "_distributed", None), "world_size", 1) > 1


def most_shards(stream: Data, same_rows: bool) -> int:
    """How many parts `stream.shard` may cut it into. `take` or `skip` would choose other rows.

    Without `same_rows`, the rows may differ at the ends of batched maps and of mixed sources.
    """

    def can_be_cut(stage: object) -> bool:
        name = type(stage).__name__
        if getattr(stage, "with_indices", False):
            return False
        if name in _MIXING or getattr(stage, "batched", False):
            return not same_rows
        return name in (*_SOURCES, *_ROW_BY_ROW, *_REORDERING)

    stages = _stages(getattr(stream, "_ex_iterable", None))
    return max(1, stream.num_shards) if all(map(can_be_cut, stages)) else 1


def _stages(last: object) -> Iterator[object]:
    yield last
    inner = getattr(last, "ex_iterables", None) or [getattr(last, "ex_iterable", None)]
    for stage in filter(None, inner):
        yield from _stages(stage)


def _holds_nothing(stage: object) -> bool:
    function = getattr(stage, "mask_function", getattr(stage, "function", None))
    reads_ahead = (
        getattr(stage, "batched", False)
        or (getattr(stage, "batch_size", 1) != 1 and function is None)
        or inspect.iscoroutinefunction(function)
    )
    return type(stage).__name__ in (*_SOURCES, *_ROW_BY_ROW) and not reads_ahead


def _is_unseeded(stage: object) -> bool:
    """NumPy takes 128 bits from the system if it gets no seed."""
    generator = getattr(stage, "generator", None)
    seeds = generator.bit_generator.seed_seq if isinstance(generator, np.random.Generator) else None
    return isinstance(entropy := getattr(seeds, "entropy", None), int) and entropy >= 2**64
