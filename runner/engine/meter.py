"""Measuring training without waiting for the device: means of batch values, and time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Literal, TypedDict, get_args

import torch
from torch import Tensor

from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, NonFiniteError
from runner.store.timing import PHASES, Phase
from runner.tasks.batches import DeferredChecks

Number = Tensor | float
Window = Literal["log", "evaluation"]
Totals = dict[str, list[float]]
"""The weighted sum and the count of each value, by its name."""
_PACK_EVERY = 512


class MeterState(TypedDict):
    steps_read: int
    windows: dict[Window, Totals]


class Series:
    """Values and their counts, left on the device until `drain`."""

    def __init__(self) -> None:
        self._values: list[Number] = []
        self._counts: list[Number] = []
        self._packed: list[tuple[Tensor, Tensor]] = []

    def add(self, value: Number, count: Number) -> None:
        self._values.append(value)
        self._counts.append(count)
        if len(self._values) == _PACK_EVERY:
            self._pack()  # A scalar tensor takes a hundred times the memory of its number.

    def _pack(self) -> None:
        if self._values:
            self._packed.append((_stack(self._values), _stack(self._counts)))
            self._values, self._counts = [], []

    def drain(self) -> list[tuple[float, float]]:
        """The (value, count) pairs so far. This waits for the device."""
        self._pack()
        packed, self._packed = self._packed, []
        return [pair for v, c in packed for pair in zip(v.tolist(), c.tolist(), strict=True)]


def _stack(numbers: list[Number]) -> Tensor:
    device = next((number.device for number in numbers if isinstance(number, Tensor)), None)
    if device is None:
        return torch.tensor(numbers, dtype=torch.float64)
    stacked = torch.stack(
        [n if isinstance(n, Tensor) else torch.full((), n, device=device) for n in numbers]
    )
    if stacked.numel() != len(numbers):
        raise ConfigError(
            "A BatchResult's `count`, and each of its `values`, must be one number, but one has "
            f"shape {tuple(stacked.shape[1:])}. Take its mean."
        )
    return stacked.reshape(-1)


def checked_name(name: str) -> str:
    if name == "loss":
        raise ConfigError(
            "A BatchResult's `values` can't have the name 'loss', which is logged already. "
            "Give that value another name."
        )
    return name


def add_up(pairs: Iterable[tuple[float, float]], into: list[float]) -> list[float]:
    """Add to `into`, [weighted sum, count]. One by one, so the rounding is always the same."""
    for value, count in pairs:
        if count:
            into[0] += value * count
            into[1] += count
    return into


def mean(total: list[float]) -> float:
    return total[0] / total[1] if total[1] else math.nan


def pooled(windows: list[Totals], shared: str | None = None) -> Totals:
    """The sum of the processes' totals. The value named `shared` is already global."""
    totals = dict(windows[0])
    for window in windows[1:]:
        for name, (weighted, count) in window.items():
            if name != shared:
                so_far = totals.get(name, [0.0, 0.0])
                totals[name] = [so_far[0] + weighted, so_far[1] + count]
    return totals


class Clock:
    """The host's time in each phase since the loop began. No checkpoint holds it."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.samples = 0.0
        """This process's rows. `Meter.take` replaces them by the mean over all processes."""
        self._phase: Phase | None = None
        self._since = 0.0

    def switch(self, phase: Phase) -> None:
        now = perf_counter()
        if self._phase:
            self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        """Count the block as `phase`, unless the loop has not begun."""
        if outer := self._phase:
            self.switch(phase)
        yield
        if outer:
            self.switch(outer)


class Meter:
    """The training loss of each step, averaged since the last log and the last evaluation."""

    def __init__(self, ranks: Ranks, checks: DeferredChecks) -> None:
        self._ranks, self._checks = ranks, checks
        self.reset()

    def reset(self) -> None:
        self.loss, self.clock = Series(), Clock()
        self._others: dict[str, Series] = defaultdict(Series)
        self.latest = math.nan
        """The mean loss of the steps last read. Using it doesn't wait for the device."""
        self.failed_at: int | None = None
        self._steps_read = 0
        self._windows: dict[Window, Totals] = {name: {} for name in get_args(Window)}

    def add_values(self, values: Mapping[str, Number], count: Number) -> None:
        """Add a batch's means other than the loss."""
        for name, value in values.items():
            self._others[name].add(value.detach() if isinstance(value, Tensor) else value, count)

    def read(self) -> None:
        """Fetch what is pending, and raise if a loss was not finite. This waits for the device."""
        with self.clock.timing("compute"):  # A device may still be working on earlier steps.
            self._checks.raise_failed()
            losses = self.loss.drain()
        for offset, (loss, count) in enumerate(losses, start=1):
            if count and not math.isfinite(loss):
                self.failed_at = self._steps_read + offset
                raise NonFiniteError(
                    f"The training loss became {loss} at step {self.failed_at}.\n"
                    "Try a lower optimizer.lr or trainer.clip_norm=1, and check the data for NaN."
                )
        if losses:
            self._steps_read += len(losses)
            self.latest = mean(add_up(losses, [0.0, 0.0]))
        pending = {"loss": losses}
        pending |= {checked_name(name): series.drain() for name, series in self._others.items()}
        for window in self._windows.values():
            for name, pairs in pending.items():
                if pairs:
                    add_up(pairs, window.setdefault(name, [0.0, 0.0]))

    def take(self, window: Window) -> dict[str, float]:
        """The means since this window was last taken."""
        self.read()
        totals, self._windows[window] = self._windows[window], {}
        parts = self._ranks.gather((totals, self.clock.samples))
        self.clock.samples = sum(samples for _, samples in parts) / len(parts)
        totals = pooled([each for each, _ in parts], shared="loss")
        return {name: mean(total) for name, total in totals.items()}

    def state_dict(self) -> MeterState:
        self.read()
        return {"steps_read": self._steps_read, "windows": self._windows}

    def load_state_dict(self, state: MeterState) -> None:
        self._steps_read = state["steps_read"]
        self._windows = state["windows"]

    def load_merged(self, states: list[MeterState]) -> None:
        """Resume from another number of processes. The first process gets all their sums."""
        self._steps_read = states[0]["steps_read"]
        if self._ranks.is_main:
            for name in self._windows:
                self._windows[name] = pooled([state["windows"][name] for state in states], "loss")
