"""Batches that the user's own loader makes. A resume replays the epoch up to its position.

Where a DataLoader has its own sampler, each process loads only its share of the indices.
"""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader

from runner.common import findings
from runner.common.tensors import rng
from runner.common.tensors.containers import parts_of
from runner.common.tensors.torch_compat import stop_kept_workers, stop_workers
from runner.common.tensors.walk import has_state_dict
from runner.common.types import Batch, Data, Sample, StateDict
from runner.data.adapters import length_of
from runner.distributed.ranks import Ranks
from runner.errors import DataError
from runner.loading.base import Collate, LoadOptions, MicroBatch, own_micro_batch, own_part
from runner.loading.dataset_state import Position, fork_with, held_generators, unwrapped
from runner.loading.streamed import Streamed
from runner.loading.workers import loaders_with_workers, managed_workers, start_workers
from runner.tasks.batches import first_tensor, target_of

_SETTINGS = (
    *("dataset", "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers"),
)


class BatchLoader(Streamed):
    """A DataLoader with its own sampler or settings, a list, or any other iterable of batches."""

    def __init__(
        self, source: Iterable[Batch], options: LoadOptions, rows: int | None = None
    ) -> None:
        parts = [source, *getattr(source, "combined_loaders", ())]  # It may read several at once.
        owners = [owner for part in parts for owner in _with_samplers(part)]
        self._epoch_setters = [getattr(owner, "set_epoch", None) for owner in owners]
        held = (getattr(owner, "generator", None) for owner in owners)
        self._generators = list(dict.fromkeys(g for g in held if isinstance(g, torch.Generator)))
        datasets = [unwrapped(getattr(part, "dataset", None)) for part in parts]
        self._dataset_generators = [each for data in datasets for each in held_generators(data)]
        self._epoch_setters += [getattr(each, "set_epoch", None) for each in datasets[1:]]
        others = [getattr(part, "collate_fn", None) for part in parts]
        others += filter(has_state_dict, datasets)
        position = Position([source] if has_state_dict(source) else [*owners, *others])
        super().__init__(options, position)
        self.source, self.rows, self.batches = source, rows, length_of(source) or None
        self._counting = _with_sample_counts(source)
        self._began: list[StateDict] = []
        """The position at the start of this epoch."""
        self._asked = 0
        """How often this epoch's iterator has been asked for a batch."""
        self._resumed: StateDict = {}
        self._has_reported_rows = False

    def _read(self, epoch: int, start: int) -> Generator[MicroBatch]:
        is_training, position = self.options.split == "train", self._position
        resumed, self._resumed = self._resumed if start else {}, {}
        if resumed:
            position.set(resumed["began"])
        self._began = position.get() if is_training else []

        def note_progress(asked: int) -> None:
            self._asked = asked
            # A hook may have changed a sampler in mid-epoch, which no replay repeats.
            if resumed.get("asked") == asked and _plain(position.get()) != _plain(resumed["now"]):
                position.set(resumed["now"])

        same_each_time = nullcontext() if is_training else position.kept()
        with same_each_time, closing(self._whole_batches(epoch)) as batches:
            number = -1
            for number, batch in enumerate(batches):
                note_progress(number + 1)
                if number >= start:
                    yield self._share(batch, number)
                else:
                    self._skip()
            note_progress(number + 2)

    def _share(self, given: Batch, number: int) -> MicroBatch:
        whole, ranks = self._with_rows(given), self.options.ranks
        return whole if ranks.size == 1 else own_micro_batch(*whole, number, ranks)

    def _skip(self) -> None:
        """Called for a batch that was read only to reach the position of a resume."""

    def _whole_batches(self, epoch: int) -> Generator[Batch]:
        return self.batches_of(self._counting, epoch)

    def batches_of(self, source: Iterable[Batch], epoch: int) -> Generator[Batch]:
        """Read `source`, which shares this loader's samplers, with the seeds of this epoch."""
        set_dataset_epoch = getattr(getattr(self.source, "dataset", None), "set_epoch", None)
        for set_epoch in filter(None, (set_dataset_epoch, *self._epoch_setters)):
            set_epoch(epoch)
        key = (self.options.seed, "batch", self.options.split, epoch)
        fork = partial(fork_with, self._dataset_generators, of_samplers=self._generators)
        with ExitStack() as stack:
            for loader in loaders_with_workers(source):
                stack.enter_context(managed_workers(loader))
            with fork(rng.derive_seed(*key)):
                batches = start_workers(source)
            if type(source) is DataLoader and not source.persistent_workers:
                stack.callback(stop_workers, batches)
            for number in count():
                if set_dataset_epoch:  # A validation loader may share the data set and set it too.
                    set_dataset_epoch(epoch)
                with fork(rng.derive_seed(*key, number)):
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch

    def _with_rows(self, given: Batch) -> MicroBatch:
        batch, samples = given if type(given) is _Counted else (given, None)
        rows, is_certain = _count_rows(batch, samples)
        if not (is_certain or self._has_reported_rows):
            self._has_reported_rows = True
            findings.decide(
                f"The parts of a {self.options.split} batch differ in length, so it is taken for "
                f"{rows} rows when losses are averaged, unless the task's result has a `count`."
            )
        return batch, rows

    def sample(self) -> MicroBatch:
        with self.keeping_position(), closing(self._whole_batches(0)) as batches:
            return self._first_of(self._with_rows(batch) for batch in batches)

    def gives_rows(self) -> bool:
        """Whether the first item could be a batch, as all its parts have one length."""
        with self.keeping_position(), closing(self._whole_batches(0)) as batches:
            parts = (parts_of(next(batches, None)) or {}).values()
            return all(map(_possible_rows, parts)) and bool(_shared_rows(parts))

    def close(self) -> None:
        super().close()
        for loader in (self._counting, *loaders_with_workers(self.source)):
            stop_kept_workers(loader)

    def state_dict(self) -> StateDict:
        return {"began": self._began, "asked": self._asked, "now": self._position.get()}

    def load_state_dict(self, state: StateDict) -> None:
        if "now" in state:
            self._resumed = state
            self._position.set(state["now"])


class SampledLoader(BatchLoader):
    """Every process runs the same sampler, and loads its share of each batch."""

    def __init__(self, source: DataLoader[Sample], options: LoadOptions) -> None:
        super().__init__(source, options)
        ranks, batcher = options.ranks, cast(Iterable[Data], source.batch_sampler)
        self._own = _OwnIndices(batcher, ranks, not source.num_workers)
        start_worker = partial(_seed_by_rank, ranks.rank, source.worker_init_fn)
        own = loader_like(source, batch_sampler=self._own, worker_init_fn=start_worker)
        self._counting = _with_sample_counts(own)

    def _share(self, given: Batch, number: int) -> MicroBatch:
        batch, rows = self._with_rows(given)
        return batch, 0 if self._own.is_filler.popleft() else rows

    def _skip(self) -> None:
        self._own.is_filler.popleft()

    def sample(self) -> MicroBatch:
        with closing(BatchLoader(self.source, replace(self.options, ranks=Ranks()))) as whole:
            return whole.sample()

    def state_dict(self) -> StateDict:
        """Every process's state, as a stateful data set or collate saw other rows in each."""
        own = super().state_dict()
        return own | {"processes": self.options.ranks.gather(own)}

    def load_state_dict(self, state: StateDict) -> None:
        ranks, processes = self.options.ranks, state.get("processes", ())
        super().load_state_dict(processes[ranks.rank] if len(processes) == ranks.size else state)


def _with_samplers(loader: object) -> tuple[object, ...]:
    sampler, batcher = getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)
    return loader, sampler, batcher, getattr(batcher, "sampler", None)


def loader_like(loader: DataLoader[Sample], **changes: Data) -> DataLoader[Sample]:
    """A DataLoader with the settings of `loader`. `changes` must say how it batches."""
    return DataLoader(**{name: getattr(loader, name) for name in _SETTINGS} | changes)


def _count_rows(batch: Batch, samples: int | None) -> tuple[int, bool]:
    """A batch's rows, and whether that is certain. `samples` is how many were collated."""
    part_rows = _shared_rows(batch) if type(batch) in (list, tuple) else None
    possible = part_rows or _possible_rows(batch)
    # A collate function may drop samples, or make several rows of each.
    if samples is not None and (_has_axis(batch, samples) or len(possible or ()) != 1):
        return samples, True
    if possible is None or len(possible) == 1:
        return min(possible or {1}), True
    with suppress(DataError):
        if len(target_rows := _possible_rows(target_of(batch)) or set()) == 1:
            return target_rows.pop(), False
    return (1 if (first := first_tensor(batch)) is None else len(first)), False


class _Counted(NamedTuple):
    batch: Batch
    samples: int | None


def _collate_and_count(collate: Collate, samples: list[Sample]) -> _Counted:
    return _Counted(collate(samples), len(samples) if type(samples) is list else None)


def _with_sample_counts(source: Iterable[Batch]) -> Iterable[Batch]:
    """A copy of a DataLoader whose batches come with the number of samples in them."""
    if type(source) is not DataLoader or source.batch_sampler is None:
        return source
    counted = copy.copy(source)
    counted.collate_fn = partial(_collate_and_count, source.collate_fn)
    return counted


def _plain(state: object) -> object:
    """`state` with lists in place of its arrays, so that `==` can compare it."""
    if isinstance(state, dict):
        return {key: _plain(item) for key, item in state.items()}
    if isinstance(state, list | tuple):
        return list(map(_plain, state))
    return state.tolist() if hasattr(state, "tolist") else state


def _possible_rows(value: Batch) -> set[int] | None:
    """The possible numbers of rows, or None if `value` doesn't tell."""
    if isinstance(value, PackedSequence):
        return {int(value.batch_sizes[0])}
    if isinstance(value, Tensor):
        return {value.size(0)} if value.dim() else None
    if isinstance(getattr(type(value), "num_graphs", None), property):  # PyTorch Geometric's batch.
        return {value.num_graphs}
    if (parts := parts_of(value)) is None:
        return {value.shape[0]} if getattr(value, "ndim", 0) else None
    shared = _shared_rows(parts.values())
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return {len(value)} | (shared or set())  # An item for each row, or several inputs.
    return shared


def _shared_rows(parts: Batch) -> set[int] | None:
    known = [each for each in map(_possible_rows, parts) if each is not None]
    return set.intersection(*known) if known else None


def _has_axis(batch: Batch, size: int) -> bool:
    """Whether a tensor's first or second axis has `size`. Sequences may put time first."""
    if isinstance(batch, Tensor):
        return size == batch.size(0) if batch.is_nested else size in batch.shape[:2]
    parts = batch.values() if isinstance(batch, Mapping) else batch
    return isinstance(batch, Mapping | list | tuple) and any(_has_axis(p, size) for p in parts)


class _OwnIndices:
    """A batch sampler that gives this process's share of each of another's batches."""

    def __init__(self, whole: Iterable[Data], ranks: Ranks, loads_here: bool) -> None:
        self.whole, self.ranks, self.loads_here = whole, ranks, loads_here
        self.is_filler = deque[bool]()
        """Whether each batch is filler, for those handed out that have not arrived yet."""

    def __iter__(self) -> Iterator[Data]:
        self.is_filler.clear()
        return map(self._share, self.whole)

    def _share(self, indices: Data) -> Data:
        own, rows = own_part(indices, self.ranks.rank, self.ranks.size, len(indices))
        self.is_filler.append(not rows)
        if self.loads_here:
            _seed_by_rank(self.ranks.rank, None, 0)
        return own


def _seed_by_rank(rank: int, then: Callable[[int], None] | None, worker: int) -> None:
    """Reseed by rank. Samplers draw alike in all processes, but augmentation must not."""
    rng.seed_all(rng.derive_seed(torch.initial_seed(), rank))
    if then is not None:
        then(worker)
