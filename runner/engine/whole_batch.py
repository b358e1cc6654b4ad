"""Serves `Task.whole_batch`, for a loss in which a row meets the others, as a contrastive one does.

Processes and accumulation cut a batch into parts. Each part computes the loss of the whole batch,
with a graph for its own rows only, so the parts' gradients add up to the whole one's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from runner.common.tensors import rng
from runner.common.tensors.devices import to_device
from runner.common.types import Batch, StateDict
from runner.distributed.ranks import Ranks
from runner.loading.base import MicroBatch
from runner.tasks.base import BatchResult, LossOf, NamedTensors, Task


class PartsOfStep:
    """Wraps a step's `loss_of`, which must then be called for each of `batches`, in their order.

    If the task asks for the whole batch, the later parts run ahead without a graph. In their own
    turn they run again with the same random draws, so only one part's graph is held at a time.
    """

    def __init__(
        self,
        task: Task,
        loss_of: LossOf,
        batches: list[MicroBatch],
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        self._task, self._loss_of, self._batches = task, loss_of, batches
        self._ranks, self._device = ranks, device
        self._number, self._calls = -1, 0
        """The current part, and how often it has asked for the whole batch."""
        self._draws: dict[int, StateDict] = {}
        self._ahead: dict[int, list[NamedTensors]] = defaultdict(list)
        """What each later part gave `whole_batch`, call by call."""
        self._gathered: list[list[tuple[NamedTensors, int]]] = []
        """For each of those calls: all processes' parts, with their rows."""

    def __call__(self, batch: Batch) -> BatchResult | Tensor:
        self._number, self._calls = self._number + 1, 0
        with _serving(self._task, self._whole):
            if self._number not in self._draws:
                return self._loss_of(batch)
            with rng.fork_rng(device=self._device):
                rng.set_state(self._draws[self._number], self._device)
                return self._loss_of(batch)

    def _whole(self, own: NamedTensors) -> NamedTensors:
        call, self._calls = self._calls, self._calls + 1
        if self._number == 0:
            if call == 0:
                self._run_ahead()
            given = [_detached(own), *(each[call] for each in self._ahead.values())]
            local = [(part, rows) for part, (_, rows) in zip(given, self._batches, strict=True)]
            self._gathered.append([each for parts in self._ranks.gather(local) for each in parts])
        place = self._ranks.rank * len(self._batches) + self._number
        parts = [part if count else {} for part, count in self._gathered[call]]
        if rows := self._batches[self._number][1]:
            # The step weights this part's loss by its share of the rows. Undo that for its tensors.
            factor = sum(count for _, count in self._gathered[call]) / rows
            parts[place] = {name: _with_gradient_times(factor, each) for name, each in own.items()}
        else:  # Filler adds no rows, but its backward pass must still reach the model.
            parts[place] = {name: each[:0] for name, each in own.items()}
        return _joined(parts, self._device)

    def _run_ahead(self) -> None:
        for number, (batch, _) in enumerate(self._batches[1:], start=1):

            def record(own: NamedTensors, number: int = number) -> NamedTensors:
                self._ahead[number].append(own)
                return own

            self._draws[number] = rng.get_state(self._device)
            with torch.no_grad(), _serving(self._task, record):
                self._loss_of(batch)


@contextmanager
def joining_processes(task: Task, ranks: Ranks, device: torch.device) -> Iterator[None]:
    """While evaluating, have `whole_batch` join what each process gives it."""
    with _serving(task, lambda own: _joined(ranks.gather(_detached(own)), device)):
        yield


@contextmanager
def _serving(task: Task, join: Callable[[NamedTensors], NamedTensors]) -> Iterator[None]:
    outer, task._join_parts = task._join_parts, join
    try:
        yield
    finally:
        task._join_parts = outer
        if outer is None:
            del task._join_parts  # A checkpoint would save a None as state.


def _detached(tensors: NamedTensors) -> NamedTensors:
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _with_gradient_times(factor: float, tensor: Tensor) -> Tensor:
    return tensor.detach() + (tensor - tensor.detach()) * factor if tensor.requires_grad else tensor


def _joined(parts: Sequence[NamedTensors], device: torch.device) -> NamedTensors:
    filled = [to_device(part, device) for part in parts if part]
    return {name: torch.cat([part[name] for part in filled]) for name in filled[0]}
