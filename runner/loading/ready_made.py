"""Batches that the user's own loader makes. It resumes by replaying the epoch so far."""

import copy
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader

from runner.common import findings
from runner.common.tensors import rng
from runner.common.tensors.attributes import has_state_dict
from runner.common.tensors.torch_compat import stop_kept_workers, stop_workers
from runner.common.types import Batch, Sample, StateDict
from runner.data.adapters import length_of
from runner.loading.base import Collate, LoadOptions, MicroBatch
from runner.loading.position import Position, unwrapped
from runner.loading.rows import count_rows, has_rows
from runner.loading.seeding import fork_with, held_generators
from runner.loading.sharing import own_micro_batch
from runner.loading.streamed import Streamed
from runner.loading.workers import loaders_with_workers, start_workers, workers_as_ours


class _Counted(NamedTuple):
    batch: Batch
    samples: int | None


def _collate_and_count(collate: Collate, samples: list[Sample]) -> _Counted:
    return _Counted(collate(samples), len(samples) if type(samples) is list else None)


def counting(source: Iterable[Batch]) -> Iterable[Batch]:
    """A DataLoader's batches come with the number of samples that were collated."""
    if type(source) is not DataLoader or source.batch_sampler is None:
        return source
    counted = copy.copy(source)
    counted.collate_fn = partial(_collate_and_count, source.collate_fn)
    return counted


class BatchLoader(Streamed):
    """A DataLoader with its own sampler or settings, a list, or any other iterable of batches."""

    def __init__(
        self, source: Iterable[Batch], options: LoadOptions, rows: int | None = None
    ) -> None:
        super().__init__(options)
        self.source, self.rows = source, rows
        self.batches = length_of(source) or None
        sampler = getattr(source, "sampler", None)
        batcher = getattr(source, "batch_sampler", None)
        owners = (source, sampler, batcher, getattr(batcher, "sampler", None))
        self._epoch_setters = [getattr(owner, "set_epoch", None) for owner in owners]
        held = (getattr(owner, "generator", None) for owner in owners)
        self._generators = list(dict.fromkeys(g for g in held if isinstance(g, torch.Generator)))
        dataset = unwrapped(getattr(source, "dataset", None))
        self._of_dataset = held_generators(dataset)
        others = [getattr(source, "collate_fn", None)]
        others += [dataset] if has_state_dict(dataset) else []
        self._position = Position([source] if has_state_dict(source) else [*owners, *others])
        self._counting = counting(source)
        self._began: list[StateDict] = []
        """The position at the start of this epoch."""
        self._asked = 0
        """How often this epoch's iterator has been asked for a batch."""
        self._resumed: StateDict = {}
        self._has_said = False

    def _read(self, epoch: int, start: int) -> Generator[MicroBatch]:
        is_training = self.options.split == "train"
        resumed, self._resumed = self._resumed if start else {}, {}
        if resumed:
            self._position.set(resumed["began"])
        self._began = self._position.get() if is_training else []

        def note_progress(asked: int) -> None:
            self._asked = asked
            # A hook may have changed a sampler in mid-epoch, which no replay repeats.
            if resumed.get("asked") == asked and not _same(self._position.get(), resumed["now"]):
                self._position.set(resumed["now"])

        same_each_time = nullcontext() if is_training else self._position.kept()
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
        """A batch was read only to get to the place of a resume."""

    def _whole_batches(self, epoch: int) -> Generator[Batch]:
        return self.batches_of(self._counting, epoch)

    def batches_of(self, source: Iterable[Batch], epoch: int) -> Generator[Batch]:
        """Read `source`, which has the samplers of ours, with the seeds of this epoch."""
        tell_dataset = getattr(getattr(self.source, "dataset", None), "set_epoch", None)
        for set_epoch in filter(None, (tell_dataset, *self._epoch_setters)):
            set_epoch(epoch)
        key = (self.options.seed, "batch", self.options.split, epoch)
        fork = self._fork_generators if self._generators or self._of_dataset else rng.fork_rng
        with ExitStack() as stack:
            for loader in loaders_with_workers(source):
                stack.enter_context(workers_as_ours(loader))
            with fork(rng.derive_seed(*key)):
                batches = start_workers(source)
            if type(source) is DataLoader and not source.persistent_workers:
                stack.callback(stop_workers, batches)
            for number in count():
                if tell_dataset:  # Again, as the validation loader may share the data set.
                    tell_dataset(epoch)
                with fork(rng.derive_seed(*key, number)):
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch

    def _with_rows(self, given: Batch) -> MicroBatch:
        batch, samples = given if type(given) is _Counted else (given, None)
        rows, is_certain = count_rows(batch, samples)
        if not (is_certain or self._has_said):
            self._has_said = True
            findings.decide(
                f"The parts of a {self.options.split} batch differ in length, so it is taken for "
                f"{rows} rows when losses are averaged, unless the task's result has a `count`."
            )
        return batch, rows

    @contextmanager
    def _fork_generators(self, seed: int) -> Iterator[None]:
        """Left to run on, a sampler's own generator would repeat the first epoch after a resume."""
        states = [generator.get_state() for generator in self._generators]
        try:
            for generator in self._generators:
                generator.manual_seed(rng.derive_seed(seed, generator.initial_seed()))
            with fork_with(self._of_dataset, seed):
                yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)

    def sample(self) -> MicroBatch:
        with self.keeping_position(), closing(self._whole_batches(0)) as batches:
            return self._first_of(self._with_rows(batch) for batch in batches)

    def gives_rows(self) -> bool:
        """Whether the first item could be a batch, as all its parts have one length."""
        with self.keeping_position(), closing(self._whole_batches(0)) as batches:
            return has_rows(next(batches, None))

    def keeping_position(self) -> AbstractContextManager[None]:
        return self._position.kept()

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


def _same(one: list[StateDict], other: list[StateDict]) -> bool:
    def comparable(value: object) -> object:
        if isinstance(value, dict):
            return {key: comparable(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(comparable, value))
        return value.tolist() if hasattr(value, "tolist") else value

    return comparable(one) == comparable(other)
