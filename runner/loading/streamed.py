"""Loaders for data that can only be iterated. They resume by its state, or else by skipping."""

import copy
from abc import abstractmethod
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count, islice

from torch.utils.data import IterableDataset, get_worker_info

from runner.common.tensors import rng
from runner.common.tensors.devices import to_device
from runner.common.tensors.torch_compat import stop_workers
from runner.common.tensors.walk import has_state_dict
from runner.common.types import Data, Sample, StateDict
from runner.data.adapters import length_of
from runner.distributed.ranks import Ranks
from runner.errors import EmptyDataError
from runner.loading.base import Loader, LoadOptions, MicroBatch, Steps, on_device, own_part
from runner.loading.dataset_state import Position, position_of_dataset
from runner.loading.workers import start_workers, worker_pool

Place = tuple[int, StateDict | None]
"""Where a reader is: the batches that it has given this epoch, and the data set's own state."""
Delivery = tuple[int, MicroBatch | None, Place]
"""A worker's number, its next batch or None at the end, and where that leaves it."""
_ENDED = -1


class Streamed(Loader):
    """The base of loaders that learn where an epoch ends only by reading on."""

    def __init__(self, options: LoadOptions, position: Position) -> None:
        super().__init__(options, position)
        self._reading: Generator[MicroBatch] | None = None
        self._places: dict[int, Place] = {}
        self._trained_places: dict[int, Place] = {}

    @abstractmethod
    def _read(self, epoch: int, start: int) -> Generator[MicroBatch]: ...

    def micro_batches(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        self._end_pass()
        self._reading = self._read(epoch, start)
        remaining = islice(self._reading, self.limit and self.limit - start)
        return on_device(remaining, self.options)

    def steps(self, epoch: int, start: int, accumulate: int) -> Steps:
        """Each step's batches. Reads one step ahead, to learn which step ends the epoch."""
        remaining = self.micro_batches(epoch, start * accumulate)
        batches = list(islice(remaining, accumulate))
        if not batches:
            raise EmptyDataError(
                f"The training data gave no batch in epoch {epoch + 1}. "
                "Its __iter__ must start again from the beginning once it has run out."
            )
        while batches:
            before_looking_ahead = dict(self._places)
            following = list(islice(remaining, accumulate))
            self._trained_places = before_looking_ahead if following else dict(self._places)
            yield batches, not following
            batches = following

    def _first_of(self, batches: Generator[MicroBatch]) -> MicroBatch:
        with closing(batches):
            for batch, rows in batches:
                return to_device(batch, self.options.device), rows
        raise EmptyDataError(f"The {self.options.split} data is empty: it gave no batch.")

    def close(self) -> None:
        self._end_pass()

    def _end_pass(self) -> None:
        if self._reading is not None:
            self._reading.close()


class _Reader(IterableDataset[Delivery]):
    """One pass of one worker over the data set."""

    def __init__(
        self, dataset: Data, options: LoadOptions, epoch: int, places: dict[int, Place]
    ) -> None:
        self.dataset, self.epoch, self.places = dataset, epoch, places
        self.key = (options.seed, "stream", options.split, epoch)
        self.size, self.drop_last = options.batch_size, options.drop_last
        self.collate = options.collate_fn
        self.share = (options.ranks.rank, options.ranks.size)

    def __iter__(self) -> Iterator[Delivery]:
        worker = info.id if (info := get_worker_info()) else 0
        done, state = self.places.get(worker, (0, None))
        state = state if has_state_dict(self.dataset) else None
        if done == _ENDED:  # The data set's state may have wrapped round to the start already.
            yield worker, None, (done, state)
            return
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        if state is not None:
            self.dataset.load_state_dict(copy.deepcopy(state))
        first = 0 if state is None else done
        with rng.fork_rng(rng.derive_seed(*self.key, worker)):
            samples = _without_restarts(iter(self.dataset))
        for number in count(first):
            with rng.fork_rng(rng.derive_seed(*self.key, worker, number)):
                batch = list(islice(samples, self.size))
                if not batch and number == 0 and state is not None:
                    # The restored state was at the very end of the last epoch, so start again.
                    rng.seed_all(rng.derive_seed(*self.key, worker, number))
                    samples = _without_restarts(iter(self.dataset))
                    batch = list(islice(samples, self.size))
                if len(batch) < (self.size if self.drop_last else 1):
                    break
                if number < done:
                    continue
                own, rows = own_part(batch, *self.share, self.size)
                micro_batch = self.collate(own), rows
            ran_out = len(batch) < self.size
            yield worker, micro_batch, (_ENDED if ran_out else number + 1, _state_of(self.dataset))
        yield worker, None, (_ENDED, _state_of(self.dataset))


def _without_restarts(samples: Iterator[Sample]) -> Iterator[Sample]:
    """Hides `__iter__`: a data set that is its own iterator would restart at each islice."""
    while True:
        try:
            yield next(samples)
        except StopIteration:
            return


class StreamLoader(Streamed):
    """Loads an IterableDataset, which as in PyTorch must split itself among the workers."""

    def __init__(self, dataset: Data, options: LoadOptions) -> None:
        super().__init__(options, position_of_dataset(dataset))
        self.dataset = dataset
        self.rows = length_of(dataset) or None
        self.batches = -(-self.rows // options.batch_size) if self.rows else None
        self._restored: dict[int, Place] = {}
        self._initial_state = _state_of(dataset)

    def _read(self, epoch: int, start: int) -> Generator[MicroBatch]:
        options = self.options
        places, self._restored = self._restored, {}
        if options.split != "train":
            places = {0: (0, self._initial_state)}  # Every evaluation sees the same rows.
        if start == 0:  # Workers begin each epoch on a fresh copy of the data set.
            places = {} if options.workers else {w: (0, s) for w, (_, s) in places.items()}
        self._places = dict(places)
        reader = _Reader(self.dataset, options, epoch, places)
        source = start_workers(worker_pool(reader, options) if options.workers else reader)
        try:
            yield from self._round_robin(source, 0 if places else start)
        finally:
            stop_workers(source)

    def _round_robin(self, source: Iterator[Delivery], skip: int) -> Iterator[MicroBatch]:
        """The workers' batches in rotation, going on from the saved places."""
        workers = range(max(1, self.options.workers))
        waiting = {worker: deque[tuple[MicroBatch | None, Place]]() for worker in workers}
        while waiting:
            turn = min(waiting, key=lambda worker: self._places.get(worker, (0, None))[0])
            while not waiting[turn]:
                worker, micro_batch, place = next(source)
                waiting[worker].append((micro_batch, place))
            micro_batch, self._places[turn] = waiting[turn].popleft()
            if micro_batch is None:
                del waiting[turn]
            elif (skip := skip - 1) < 0:
                yield micro_batch

    def sample(self) -> MicroBatch:
        here = replace(self.options, workers=0, ranks=Ranks())
        with self.keeping_position():
            return self._first_of(StreamLoader(self.dataset, here)._read(0, 0))

    def state_dict(self) -> StateDict:
        return {"places": self._trained_places}

    def load_state_dict(self, state: StateDict) -> None:
        self._restored = self._trained_places = state["places"]


def _state_of(dataset: Data) -> StateDict | None:
    return copy.deepcopy(dataset.state_dict()) if has_state_dict(dataset) else None
