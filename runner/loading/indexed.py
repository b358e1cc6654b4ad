"""Loaders for data that can be indexed. They seek a position without reading up to it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from runner.common import findings
from runner.common.tensors import rng
from runner.common.tensors.devices import to_device
from runner.common.tensors.torch_compat import stop_workers
from runner.common.types import Data, StateDict
from runner.data.array_data import ArrayData, as_arrays
from runner.data.leaks import split_mix
from runner.errors import DataError
from runner.loading.added_workers import AddedWorkers
from runner.loading.base import Loader, LoadOptions, MicroBatch, Steps, on_device, own_part
from runner.loading.dataset_state import (
    SampleSeeding,
    held_generators,
    position_of_dataset,
    reseed,
)
from runner.loading.workers import start_workers, worker_pool

Request = tuple[int, list[int], int]
"""A batch to load: its epoch, its samples' indices, and how many of them count."""
_GATHER_BYTES = 2**18  # Small enough to stay in the CPU's cache until it is used.
_ROUNDS, _BLOCK = 8, 2**13


class IndexedLoader(Loader):
    """The order and the length of an epoch, for data that can be indexed."""

    batches: int
    rows: int

    def __init__(self, dataset: Data, options: LoadOptions) -> None:
        super().__init__(options, position_of_dataset(dataset))
        self.dataset = dataset
        self._length_varies = False
        self._saved_rows: int | None = None
        self._measure()

    def _measure(self) -> None:
        rows, size, options = len(self.dataset), self.options.batch_size, self.options
        self.rows, self.batches = rows, rows // size if options.drop_last else -(-rows // size)
        self.batches = min(self.batches, self.limit or self.batches)
        if not self.batches:
            raise DataError(
                f"The {options.split} data has {rows} rows, fewer than one batch of {size}, and "
                "loader.drop_last drops them all. Lower loader.batch_size or keep the last batch."
            )

    def _start_epoch(self, epoch: int, start: int) -> None:
        """Begin an epoch. The length is read again, as a curriculum may have changed it."""
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        before, saved, self._saved_rows = self.rows, self._saved_rows, None
        self._measure()
        self._length_varies |= self.rows != before
        if start and saved not in (None, self.rows):
            raise DataError(
                f"The training data had {saved} rows in this epoch, and has {self.rows} now. A "
                "hook that changes it must do so again in on_train_start."
            )

    def steps(self, epoch: int, start: int, accumulate: int) -> Steps:
        for number, (batches, _) in enumerate(super().steps(epoch, start, accumulate), start + 1):
            is_last = number == self.steps_per_epoch(accumulate) if self._length_varies else None
            yield batches, is_last

    def state_dict(self) -> StateDict:
        state: StateDict = {"rows": self.rows} if self._length_varies else {}
        return state | ({"position": self._position.get()} if self._position.owners else {})

    def load_state_dict(self, state: StateDict) -> None:
        self._saved_rows, self._length_varies = state.get("rows"), "rows" in state
        self._position.set(state.get("position", []))

    def order(self, epoch: int) -> Tensor:
        used = self.batches * self.options.batch_size
        if not self.options.shuffle:
            return torch.arange(self.rows)[:used]
        shuffler = rng.generator(self.options.seed, "order", epoch)
        return torch.randperm(self.rows, generator=shuffler)[:used]

    def own_indices(
        self, order: Tensor | np.ndarray | LazyOrder, start: int
    ) -> Iterator[tuple[Tensor, int]]:
        size, ranks = self.options.batch_size, self.options.ranks
        for batch in range(start, self.batches):
            yield own_part(order[batch * size : (batch + 1) * size], ranks.rank, ranks.size, size)


class ArrayLoader(IndexedLoader):
    """Gathers batches by index, on the device if the arrays fit there."""

    def __init__(self, dataset: Data, options: LoadOptions) -> None:
        super().__init__(dataset, options)
        self._added = AddedWorkers(options)
        self._place_arrays()

    def _place_arrays(self) -> None:
        if (data := as_arrays(self.dataset)) is None:
            raise DataError(f"The {self.options.split} data no longer holds plain tensors.")
        device, self.data, self._served = self.options.device, data, data
        self.is_scaled = data.is_scaled
        self._resident = device.type == "cpu" or (
            all(isinstance(field, Tensor) and _is_dense(field) for field in data.fields)
            and not data.stays_on_host
            and _fits_on(device, round(data.row_bytes * len(data)))
        )
        if self._resident and device.type != "cpu":
            self._served = data.to(device)

    def micro_batches(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        self._start_epoch(epoch, start)
        if self.options.may_change and self.data is not self.dataset:
            self._place_arrays()
        options = self.options
        if self.data.stays_on_host and (options.workers or options.device.type != "cpu"):
            return self._from_host(epoch, start)
        batches = self._gather(epoch, start)
        return batches if self._resident else on_device(batches, options)

    def _from_host(self, epoch: int, start: int) -> Iterator[MicroBatch]:
        """Batches that start on the host, perhaps in workers, and end on the device."""
        options, noise = self.options, self._noise(epoch)
        parts = list(self.own_indices(self.order(epoch), start))
        taker, numbers = _Taker(self.data, parts, noise), range(len(parts))
        if options.workers:
            loading = start_workers(worker_pool(taker, options, numbers))
        else:
            loading = self._added.load(taker, iter(numbers), len(parts))
        try:
            for (indices, _), (batch, rows) in zip(parts, on_device(loading, options), strict=True):
                yield self.data.finish(batch, None if noise is None else noise[indices]), rows
        finally:
            stop_workers(loading)

    def _gather(self, epoch: int, start: int) -> Iterator[MicroBatch]:
        data, size = self._served, self.options.batch_size
        order, noise = self.order(epoch), self._noise(epoch)
        if self._resident:  # Copied once an epoch: a copy for each batch would wait for the device.
            order, noise = to_device((order, noise), self.options.device)
        if self.options.ranks.size > 1 or not all(map(_is_dense, data.fields)):
            for indices, rows in self.own_indices(order, start):
                yield data.take(indices, None if noise is None else noise[indices]), rows
            return
        # Small batches are gathered many at a time. The blocks don't shift with `start`, as the
        # alignment of a batch in memory can change the last bit of a product.
        block = max(1, _GATHER_BYTES * len(data.fields[0]) // (size * max(1, data.nbytes)))
        for first in range(start - start % block, self.batches, block):
            indices = order[first * size : (first + block) * size]
            taken = data.take(indices, None if noise is None else noise[indices])
            if block == 1:  # There is nothing to split.
                yield taken, indices.shape[0]
                continue
            fields = taken.values() if isinstance(taken, dict) else taken
            # Unlike views, these parts may be changed in place, as by `x += self.position`.
            batches = list(zip(*(field.unsafe_split(size) for field in fields), strict=True))
            for batch in batches[max(0, start - first) :]:
                yield data.pack(batch), batch[0].shape[0]

    def _noise(self, epoch: int) -> Tensor | None:
        if self.data.augment is None or self.options.split != "train":
            return None
        source = rng.generator(self.options.seed, "augment", epoch)
        return torch.rand(self.rows, self.data.augment.draws, generator=source)

    def sample(self) -> MicroBatch:
        indices = torch.arange(min(self.rows, self.options.batch_size))
        return to_device(self.data.take(indices), self.options.device), len(indices)


class DatasetLoader(IndexedLoader):
    """Loads any map-style data set, in this process or in workers, with the same result."""

    def __init__(self, dataset: Data, options: LoadOptions) -> None:
        super().__init__(dataset, options)
        self._fetcher = _Fetcher(dataset, options)
        self._requests = _Requests()
        # A data set with a state dict says that it has state, which workers would keep from us.
        alone = replace(options, adds_workers=False) if self._position.owners else options
        self._added = AddedWorkers(alone, data=dataset, collate=options.collate)
        self._pool: DataLoader[MicroBatch] | None = None
        self._loading: Iterator[MicroBatch] | None = None

    def micro_batches(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        self._start_epoch(epoch, start)
        order = self._lazy_order(epoch) or self.order(epoch).numpy()  # NumPy slices faster.
        requests = ((epoch, own.tolist(), rows) for own, rows in self.own_indices(order, start))
        if not self.options.workers:
            batches = self._added.load(self._fetcher, requests, self.batches - start)
            return on_device(batches, self.options)
        self._requests.pending = requests
        if self._pool is None:
            self._pool = worker_pool(self._fetcher, self.options, self._requests)
        if not self._pool.persistent_workers:
            stop_workers(self._loading)
        self._loading = start_workers(self._pool)
        return on_device(self._loading, self.options)

    def _lazy_order(self, epoch: int) -> LazyOrder | None:
        """The epoch's order, if the data set `shuffles_lazily`: it has too many rows to list."""
        if getattr(self.dataset, "shuffles_lazily", False) is not True:
            return None
        seed = rng.derive_seed(self.options.seed, "order", epoch)
        return LazyOrder(self.rows, seed if self.options.shuffle else None)

    def sample(self) -> MicroBatch:
        indices = list(range(min(self.rows, self.options.batch_size)))
        with self.keeping_position(), rng.fork_rng():
            batch, rows = self._fetcher[0, indices, len(indices)]
        return to_device(batch, self.options.device), rows

    def close(self) -> None:
        stop_workers(self._loading)
        self._pool = self._loading = None


class LazyOrder:
    """The numbers below `rows`, shuffled by `seed` if there is one, and computed slice by slice.

    A place is written as two digits, and each round of a Feistel network adds a hash of one to the
    other. That can be undone, so no number comes twice. Stored runs need this order to resume.
    """

    def __init__(self, rows: int, seed: int | None) -> None:
        self.rows = rows
        self._base = np.uint64(math.isqrt(rows - 1) + 1)
        rounds = () if seed is None else range(_ROUNDS)
        self._keys = [np.uint64(rng.derive_seed(seed, number)) for number in rounds]
        self._first, self._held = 0, torch.empty(0, dtype=torch.int64)

    def __getitem__(self, places: slice) -> Tensor:
        start, stop, _ = places.indices(self.rows)
        if not self._first <= start <= stop <= self._first + len(self._held):
            ahead = np.arange(start, min(self.rows, max(stop, start + _BLOCK)), dtype=np.uint64)
            self._first, self._held = start, torch.from_numpy(self._rows_at(ahead))
        return self._held[start - self._first : stop - self._first]

    def _rows_at(self, places: np.ndarray) -> np.ndarray:
        rows = self._scrambled(places)
        # Two digits reach a little beyond `rows`. Scrambling again leads back into the range.
        while (outside := rows >= self.rows).any():
            rows[outside] = self._scrambled(rows[outside])
        return rows.astype(np.int64)

    def _scrambled(self, places: np.ndarray) -> np.ndarray:
        high, low = np.divmod(places, self._base)
        for key in self._keys:
            high, low = low, (high + split_mix(low + key) % self._base) % self._base
        return high * self._base + low


def fetches_batches(dataset: Data) -> bool:
    """Whether the data set has its own `__getitems__`, which a DataLoader would call."""
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        if type(dataset).__getitem__ is not Subset.__getitem__:
            return False
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def _fits_on(device: torch.device, nbytes: int) -> bool:
    """Whether data of this size can live on the device and leave most of it to the model."""
    if device.type == "cuda":
        return nbytes < torch.cuda.mem_get_info(device)[0] // 4
    return nbytes < 2**28


def _is_dense(field: object) -> bool:
    return not isinstance(field, Tensor) or field.layout == torch.strided


class _Fetcher(Dataset[MicroBatch]):
    """Loads one batch. Its random draws depend on (seed, epoch, indices) and nothing else."""

    def __init__(self, dataset: Data, options: LoadOptions) -> None:
        self.dataset, self.collate = dataset, options.collate_fn
        self.key = (options.seed, "sample", options.split)
        self._fetches_batches = fetches_batches(dataset)
        by_sample = options.seeding == "sample" and not self._fetches_batches
        self._by_sample = SampleSeeding(dataset, self.collate) if by_sample else None
        # Unless reseeded, these generators would repeat in each worker, and differ on a resume.
        self._generators = held_generators(dataset)
        if self._generators:
            findings.decide("The data set's own random generators are seeded for each batch.")

    def __getitem__(self, request: Request) -> MicroBatch:
        epoch, indices, rows = request
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        base = rng.derive_seed(*self.key, epoch)
        if self._generators:
            reseed(self._generators, rng.derive_seed(base, indices))
        if self._by_sample is not None:
            return self._by_sample.batch(indices, base), rows
        rng.seed_all(rng.derive_seed(base, indices))
        if self._fetches_batches:
            return self.collate(self.dataset.__getitems__(indices)), rows
        return self.collate([self.dataset[index] for index in indices]), rows


@dataclass
class _Taker(Dataset[MicroBatch]):
    """An epoch's batches of arrays, for workers to augment."""

    data: ArrayData
    parts: list[tuple[Tensor, int]]
    noise: Tensor | None

    def __getitem__(self, number: int) -> MicroBatch:
        indices, rows = self.parts[number]
        return self.data.begin(indices, None if self.noise is None else self.noise[indices]), rows


class _Requests:
    """The sampler of the workers, refilled for each epoch."""

    pending: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.pending
