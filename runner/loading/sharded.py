"""Data in shards, which different processes read side by side."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import cast

from torch import Tensor

from runner.common.tensors.devices import map_tensors, to_device
from runner.common.types import StateDict
from runner.errors import EmptyDataError
from runner.loading.base import Loader, LoadOptions, MicroBatch, Steps


class ShardedLoader(Loader):
    """A step has a batch of each shard that has one left, and an epoch lasts until none has.

    All processes must make as many forward passes, so one that has run out gets filler.

    Args:
        made: The loaders of this process's shards, by number. None for an empty shard.
        count: How many there are in all processes.
        whole: The data before runner cut it. None if it came in shards, one for each process.
    """

    def __init__(
        self, made: dict[int, Loader | None], count: int, options: LoadOptions, whole: Loader | None
    ) -> None:
        super().__init__(options)
        shards = {number: loader for number, loader in made.items() if loader}
        self.shards, self.count, self.whole = shards, count, whole
        self.dataset = [getattr(each, "dataset", each.source) for each in shards.values()]
        """The data that the shards read, whose mapped files are watched."""
        self._ended: set[int] = set()
        own = {number: (each.batches, each.rows) for number, each in shards.items()}
        everyone = options.ranks.gather(own)
        sizes = {number: size for each in everyone for number, size in each.items()}
        if not sizes:
            raise EmptyDataError(f"The {options.split} data is empty in every process.")
        batches, rows = zip(*sizes.values(), strict=True)
        self.batches = None if None in batches else max(batches)
        self.rows = None if None in rows else sum(rows)
        self._borrowed_sample: MicroBatch | None = None
        if whole is None and not all(everyone):
            sender = next(rank for rank, each in enumerate(everyone) if each)
            self._borrowed_sample = self._broadcast(self.sample() if shards else None, sender)

    def steps(self, epoch: int, start: int, accumulate: int) -> Steps:
        ranks = self.options.ranks
        self._ended = self._ended if start else set()
        readers = {
            number: _unless_empty(shard.steps(epoch, start, accumulate))
            for number, shard in self.shards.items()
            if number not in self._ended
        }
        has_more = True
        while has_more:
            own: list[MicroBatch] = []
            for number, reader in list(readers.items()):
                batches, is_last = next(reader, ([], True))
                own += batches
                if is_last is None:
                    is_last = start + 1 == self.shards[number].steps_per_epoch(accumulate)
                if is_last:
                    self._ended.add(number)
                    del readers[number]
            if not (filled := self._with_filler(own)):
                raise EmptyDataError(f"No process has a training batch in epoch {epoch + 1}.")
            has_more, start = bool(ranks.all_reduce_max(bool(readers))[0]), start + 1
            yield filled, not has_more

    def micro_batches(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        own = chain.from_iterable(each.micro_batches(epoch, start) for each in self.shards.values())
        while filled := self._with_filler([] if (batch := next(own, None)) is None else [batch]):
            yield filled[0]

    def _with_filler(self, own: list[MicroBatch]) -> list[MicroBatch]:
        """Pad with another process's batch: repeating an old one would skew batch norm."""
        ranks = self.options.ranks
        most, fewest, sender = ranks.all_reduce_max(len(own), -len(own), ranks.rank if own else 0)
        if most == -fewest:
            return own
        batch, _ = self._broadcast(own[0] if own else None, int(sender))
        return own + [(map_tensors(batch, Tensor.clone), 0) for _ in range(int(most) - len(own))]

    def _broadcast(self, own: MicroBatch | None, sender: int) -> MicroBatch:
        ranks = self.options.ranks
        # A view would be sent with all of the array behind it.
        sent = map_tensors(own, Tensor.clone) if ranks.rank == sender else None
        batch, rows = cast(MicroBatch, ranks.broadcast(sent, sender))
        return to_device(batch, self.options.device), rows

    def limit_to(self, batches: int) -> None:
        super().limit_to(batches)
        for shard in self.shards.values():
            shard.limit_to(batches)

    def sample(self) -> MicroBatch:
        return self._borrowed_sample or (self.whole or next(iter(self.shards.values()))).sample()

    @contextmanager
    def keeping_position(self) -> Iterator[None]:
        with ExitStack() as stack:
            for shard in self.shards.values():
                stack.enter_context(shard.keeping_position())
            yield

    def state_dict(self) -> StateDict:
        """The state of every shard, so all processes must call this."""
        own = {n: (n in self._ended, shard.state_dict()) for n, shard in self.shards.items()}
        everyone = self.options.ranks.gather(own)
        return {"shards": {n: state for each in everyone for n, state in each.items()}}

    def load_state_dict(self, state: StateDict) -> None:
        self._ended = {number for number, (ended, _) in state["shards"].items() if ended}
        for number, shard in self.shards.items():
            shard.load_state_dict(state["shards"][number][1])

    def close(self) -> None:
        for shard in self.shards.values():
            shard.close()


def _unless_empty(steps: Steps) -> Steps:
    with suppress(EmptyDataError):
        yield from steps
