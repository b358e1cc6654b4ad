"""Loaders for data that can only be iterated. They resume by its state, or else by skipping."""

import copy
from abc import abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from runner.common import rng
from runner.common.devices import delivered, to_device
from runner.distributed.ranks import Ranks
from runner.errors import DataError
from runner.loading.base import (
    Loader,
    LoadOptions,
    MicroBatch,
    begin,
    collated,
    own_part,
    own_piece,
    shut_down,
    worker_pool,
)
from runner.tasks.batches import first_tensor

Place = tuple[int, Any]
"""Where a reader is: the batches that it has given this epoch, and the data set's own state."""
_ENDED = -1


class _Streamed(Loader):
    def __init__(self, options: LoadOptions) -> None:
        super().__init__(options)
        self._reading: Generator[MicroBatch] | None = None
        self._places: dict[int, Place] = {}
        self._trained_places: dict[int, Place] = {}

    @abstractmethod
    def _read(self, epoch: int, start: int) -> Generator[MicroBatch]: ...

    def pieces(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        self.close()
        self._reading = self._read(epoch, start)
        return delivered(self._reading, self.options.device)

    def groups(self, epoch: int, start: int, size: int) -> Iterator[tuple[list[MicroBatch], bool]]:
        """Reads one step ahead, as only that shows which step ends the epoch."""
        pieces = self.pieces(epoch, start * size)
        group = list(islice(pieces, size))
        if not group:
            raise DataError(
                f"The training data gave no batch in epoch {epoch + 1}. "
                "Its __iter__ must start again from the beginning once it has run out."
            )
        while group:
            before_looking_ahead = dict(self._places)
            following = list(islice(pieces, size))
            self._trained_places = before_looking_ahead if following else dict(self._places)
            yield group, not following
            group = following

    def _first_of(self, pieces: Generator[MicroBatch]) -> MicroBatch:
        with closing(pieces):
            for batch, rows in pieces:
                return to_device(batch, self.options.device), rows
        raise DataError(f"The {self.options.split} data is empty: it gave no batch.")

    def close(self) -> None:
        if self._reading is not None:
            self._reading.close()


class BatchLoader(_Streamed):
    """Ready-made batches: a DataLoader with its own sampler, or a list."""

    def __init__(self, source: Iterable[Any], options: LoadOptions) -> None:
        super().__init__(options)
        self.source = source
        self.batches = _length(source)
        sampler = getattr(source, "sampler", None)
        batcher = getattr(source, "batch_sampler", None)
        owners = (source, sampler, batcher, getattr(batcher, "sampler", None))
        self._epoch_setters = [getattr(owner, "set_epoch", None) for owner in owners]
        held = (getattr(owner, "generator", None) for owner in owners)
        self._generators = list(dict.fromkeys(g for g in held if isinstance(g, torch.Generator)))
        if options.ranks.size > 1 and getattr(sampler, "num_replicas", 1) > 1:
            raise DataError(
                f"The {options.split} data has a {type(sampler).__name__}, but runner shares out "
                "each batch among the processes itself. Return the Dataset, or drop the sampler."
            )

    def _read(self, epoch: int, start: int) -> Generator[MicroBatch]:
        ranks = self.options.ranks
        with closing(self._whole_batches(epoch, start)) as batches:
            for number, piece in enumerate(batches, start):
                yield piece if ranks.size == 1 else own_piece(*piece, number, ranks)

    def _whole_batches(self, epoch: int, start: int) -> Generator[MicroBatch]:
        tell_dataset = getattr(getattr(self.source, "dataset", None), "set_epoch", None)
        for set_epoch in filter(None, (tell_dataset, *self._epoch_setters)):
            set_epoch(epoch)
        key = (self.options.seed, "batch", self.options.split, epoch)
        aside = self._aside_with_generators if self._generators else rng.fork_rng
        with aside(rng.derive_seed(*key)):
            batches = iter(self.source)
        for number in count():
            if tell_dataset:  # Again, as the validation loader may share the data set.
                tell_dataset(epoch)
            with aside(rng.derive_seed(*key, number)):
                batch = next(batches, None)
            if batch is None:
                return
            if number >= start:
                yield batch, 1 if (first := first_tensor(batch)) is None else len(first)

    @contextmanager
    def _aside_with_generators(self, seed: int) -> Iterator[None]:
        """Left to run on, a sampler's own generator would repeat the first epoch after a resume."""
        states = [generator.get_state() for generator in self._generators]
        try:
            for generator in self._generators:
                generator.manual_seed(rng.derive_seed(seed, generator.initial_seed()))
            with rng.fork_rng(seed):
                yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)

    def sample(self) -> MicroBatch:
        return self._first_of(self._whole_batches(0, 0))


class _Reader(IterableDataset[Any]):
    """One pass of one worker over the data set. It yields (worker, piece, place); None ends it."""

    def __init__(
        self, dataset: Any, options: LoadOptions, epoch: int, places: dict[int, Place]
    ) -> None:
        self.dataset, self.epoch, self.places = dataset, epoch, places
        self.key = (options.seed, "stream", options.split, epoch)
        self.size, self.drop_last = options.batch_size, options.drop_last
        self.collate = options.collate
        self.share = (options.ranks.rank, options.ranks.size)

    def __iter__(self) -> Iterator[tuple[int, MicroBatch | None, Place]]:
        worker = info.id if (info := get_worker_info()) else 0
        done, state = self.places.get(worker, (0, None))
        if done == _ENDED:  # Its state may have wrapped round to the start already.
            yield worker, None, (done, state)
            return
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        if state is not None:
            self.dataset.load_state_dict(copy.deepcopy(state))
        first = 0 if state is None else done
        with rng.fork_rng(rng.derive_seed(*self.key, worker)):
            samples = _plain(iter(self.dataset))
        for number in count(first):
            with rng.fork_rng(rng.derive_seed(*self.key, worker, number)):
                batch = list(islice(samples, self.size))
                if not batch and number == 0 and state is not None:
                    # Restored to the very end of the last epoch, it first had to run out.
                    rng.seed_all(rng.derive_seed(*self.key, worker, number))
                    samples = _plain(iter(self.dataset))
                    batch = list(islice(samples, self.size))
                if len(batch) < (self.size if self.drop_last else 1):
                    break
                if number < done:
                    continue
                own, rows = own_part(batch, *self.share, self.size)
                piece = collated(own, self.collate), rows
            ran_out = len(batch) < self.size
            yield worker, piece, (_ENDED if ran_out else number + 1, _state_of(self.dataset))
        yield worker, None, (_ENDED, _state_of(self.dataset))


def _plain(samples: Iterator[Any]) -> Iterator[Any]:
    """A data set that is its own iterator would start again each time that islice asked for one."""
    while True:
        try:
            yield next(samples)
        except StopIteration:
            return


class StreamLoader(_Streamed):
    """An IterableDataset. As in PyTorch, it must share out its samples among the workers itself."""

    def __init__(self, dataset: Any, options: LoadOptions) -> None:
        super().__init__(options)
        self.dataset = dataset
        self.rows = _length(dataset)
        self.batches = -(-self.rows // options.batch_size) if self.rows else None
        self._restored: dict[int, Place] = {}
        self._initial_state = _state_of(dataset)

    def _read(self, epoch: int, start: int) -> Generator[MicroBatch]:
        places, self._restored = self._restored, {}
        if self.options.split != "train":
            places = {0: (0, self._initial_state)}  # Every evaluation sees the same rows.
        if start == 0:  # Workers begin each epoch on a fresh copy of the data set.
            places = {} if self.options.workers else {w: (0, s) for w, (_, s) in places.items()}
        self._places = dict(places)
        reader = _Reader(self.dataset, self.options, epoch, places)
        source = begin(worker_pool(reader, self.options)) if self.options.workers else iter(reader)
        try:
            yield from self._in_turn(source, 0 if places else start)
        finally:
            shut_down(source)

    def _in_turn(self, source: Iterator[Any], skip: int) -> Iterator[MicroBatch]:
        """The workers' batches in rotation, taken up where it was left."""
        waiting: dict[int, deque[Any]] = {w: deque() for w in range(max(1, self.options.workers))}
        while waiting:
            turn = min(waiting, key=lambda worker: self._places.get(worker, (0, None))[0])
            while not waiting[turn]:
                worker, piece, place = next(source)
                waiting[worker].append((piece, place))
            piece, self._places[turn] = waiting[turn].popleft()
            if piece is None:
                del waiting[turn]
            elif (skip := skip - 1) < 0:
                yield piece

    def sample(self) -> MicroBatch:
        here = replace(self.options, workers=0, ranks=Ranks())
        with left_as_found(self.dataset):
            return self._first_of(StreamLoader(self.dataset, here)._read(0, 0))

    def state_dict(self) -> dict[str, Any]:
        return {"places": self._trained_places}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = self._trained_places = state["places"]


@contextmanager
def left_as_found(dataset: Any) -> Iterator[None]:
    """Reading inside doesn't move a data set that keeps its own position."""
    before = _state_of(dataset)
    try:
        yield
    finally:
        if before is not None:
            dataset.load_state_dict(before)


def _state_of(dataset: Any) -> Any:
    if hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict"):
        return copy.deepcopy(dataset.state_dict())
    return None


def _length(source: Any) -> int | None:
    try:
        return len(source) or None
    except TypeError:
        return None
