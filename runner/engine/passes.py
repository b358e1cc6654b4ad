"""`trainer.micro_batch`: cutting batches into passes, and halving those when memory runs out."""

import copy
import gc
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Literal, TypeVar

from torch import Tensor

from runner.common import findings
from runner.common.failures import LESS_MEMORY, OUT_OF_MEMORY, is_out_of_memory
from runner.common.tensors import rng
from runner.common.types import Batch
from runner.common.words import counted, error_line
from runner.engine.split_trial import SplitTrial
from runner.errors import UserError
from runner.graph.operators import tensors_in
from runner.loading.base import MicroBatch
from runner.tasks.batches import take_rows

T = TypeVar("T")
PassRows = int | Literal["auto"]
_TRIAL_EVERY = 500
"""Steps between an epoch's trials, as a term may join the loss late in training."""


class Passes:
    """The size of the passes of `use`, which is training or evaluation."""

    def __init__(self, setting: PassRows, use: Literal["training", "evaluation"]) -> None:
        self.use, self.is_auto = use, setting == "auto"
        self.rows = None if setting == "auto" else setting
        """The most rows in a pass. None while whole batches fit."""
        self.done = 0
        """How many of the parts have been scored. `work` counts them, and scores none twice."""
        self.is_spoilt = False
        """`work` sets this while it changes what a second attempt couldn't undo."""
        self._tried: dict[str, object] = {}

    def run(
        self,
        work: Callable[[list[MicroBatch]], T],
        batches: list[MicroBatch],
        trial: SplitTrial,
        stale: Iterable[Tensor] = (),
        name: str = "",
    ) -> T:
        """Call `work` on the batches' parts, and again on smaller ones if memory runs out.

        `work` sets the gradients of `stale` anew. `name` tells a step's losses apart.
        """
        kept, parts, draws = _copies(batches), batches, rng.get_torch_state(trial.device)
        self.done, self.is_spoilt, failure = 0, False, None
        while True:
            try:
                if self.rows is not None:
                    for weight in stale:
                        weight.grad = None
                    scored = sum(rows for _, rows in parts[: self.done])
                    parts = self._split(batches, self.rows, scored, trial, name, failure)
                result = work(parts)
                break
            except Exception as error:
                if error is failure or not (self.is_auto and is_out_of_memory(error)):
                    raise
                failure = error
                self._halve(error, max(rows for _, rows in batches), trial.ranks.size)
            traceback.clear_frames(failure.__traceback__)  # They hold the pass's tensors.
            gc.collect()
            batches = _copies(kept)
            rng.rewind_torch(draws, trial.device, _step(trial), self.rows)
        if failure:
            self.announce()
        return result

    def announce(self) -> None:
        size = counted(self.rows or 0, "row")
        findings.decide(f"Memory ran out, so {self.use} goes on in passes of {size}.")

    def _halve(self, error: Exception, rows: int, processes: int) -> None:
        """Halve the passes, or raise `error` with the reason why that won't do."""
        rows = min(rows, self.rows or rows)
        if rows <= 1:
            error.add_note(
                f"{OUT_OF_MEMORY} Not even one row fits. Try smaller ones, {LESS_MEMORY}"
            )
            raise error
        self.rows = (rows + 1) // 2
        # Other processes may be waiting inside a collective, which can't be called off.
        if processes > 1 or self.is_spoilt:
            fix = f"Set trainer.micro_batch={self.rows}, which a resume takes too."
            error.add_note(f"{OUT_OF_MEMORY} This pass can't be repeated. {fix}")
            raise error

    def _split(
        self,
        batches: list[MicroBatch],
        size: int,
        scored: int,
        trial: SplitTrial,
        name: str,
        failure: Exception | None,
    ) -> list[MicroBatch]:
        """The parts, once a trial has passed. One ends after the rows that were `scored`."""
        lengths = [rows or _length(batch) for batch, rows in batches]
        needed = sum(-(-rows // size) or 1 for _, rows in batches)
        most, count = map(int, trial.ranks.all_reduce_max(max(lengths), needed))
        if most <= size:
            return batches
        modes = [each.training for each in trial.model.modules()]
        epoch = trial.task.counter and trial.task.counter.epoch
        situation = (size, modes, epoch, _step(trial) // _TRIAL_EVERY)
        try:
            parts = list(_cut(batches, lengths, size, scored))
            if self._tried.get(name) != situation:
                largest, failed = batches[lengths.index(rows := max(lengths))][0], bool(failure)
                self._check(trial, partial(trial.fault, largest, rows, most, size, failed))
                self._tried[name] = situation
        except UserError as refusal:
            if failure is None:
                raise
            failure.add_note(f"{OUT_OF_MEMORY} {refusal}")
            raise failure from None
        self.done = sum(0 < end <= scored for end in accumulate(rows for _, rows in parts))
        # Every process must make as many passes.
        filler = (take_rows(batches[0][0], lengths[0], [0]) for _ in range(count - len(parts)))
        return parts + [(each, 0) for each in filler]

    def _check(self, trial: SplitTrial, find: Callable[[], str | None]) -> None:
        try:
            cause = (
                trial.ranks.with_weights(trial.model, find, casts=True) if trial.trains else find()
            )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = f"a trial on a few rows failed ({error_line(error)})"
            cause = str(error).rstrip(".") if isinstance(error, UserError) else cause
        if cause:
            key = "loader.batch_size" if trial.trains else "loader.eval_batch_size"
            advice = f"Lower {key} instead, or try {LESS_MEMORY}"
            findings.fail("split_batch", f"Smaller passes may change {self.use}: {cause}. {advice}")


def _step(trial: SplitTrial) -> int:
    return trial.task.counter.step if trial.task.counter else 0


def _copies(batches: list[MicroBatch]) -> list[MicroBatch]:
    """A task may pop keys from its batch, which a second attempt needs."""
    return [(copy.copy(b), rows) if hasattr(b, "keys") else (b, rows) for b, rows in batches]


def _cut(
    batches: list[MicroBatch], lengths: list[int], size: int, scored: int
) -> Iterator[MicroBatch]:
    for (batch, rows), length in zip(batches, lengths, strict=True):
        edges = sorted({*range(0, rows, size), rows or 1, max(0, min(scored, rows))})
        for start, stop in pairwise(edges):
            yield take_rows(batch, length, range(start, stop)), min(rows, stop - start)
        scored -= rows


def in_halves(
    work: Callable[[Batch], T], batch: Batch, most: PassRows | None = None
) -> Iterator[T]:
    """What `work` gives for a batch of independent rows, or for parts of it that fit in memory."""
    rows, results = _length(batch), []
    try:
        results += [] if isinstance(most, int) and rows > most else [work(batch)]
    except Exception as error:
        if rows < 2 or not is_out_of_memory(error):
            raise
    yield from results
    for start, stop in () if results else pairwise((0, rows // 2, rows)):
        yield from in_halves(work, take_rows(batch, rows, range(start, stop)), most)


def _length(batch: Batch) -> int:
    return next((each.size(0) for each in tensors_in(batch) if each.dim()), 1)
