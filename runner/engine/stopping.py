"""Requests to end training early, which all of a run's processes must act on at the same step."""

from runner.common.status import Status
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError

_STOPS = (None, Status.EARLY_STOPPED, Status.PRUNED)


class Stopping:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.signal = 0
        """The number of the signal that has asked for a checkpoint and an exit, if any has."""
        self.reset()

    def reset(self) -> None:
        self.status: Status | None = None
        """How the run ends, once a hook has asked and the processes have agreed."""
        self._asked: Status | None = None

    def on_signal(self, number: int) -> None:
        """Safe in a signal handler."""
        self.signal = number

    def ask(self, status: str, too_late: bool) -> None:
        if status not in _STOPS[1:]:
            raise ConfigError(f"A run can stop as early_stopped or pruned, not as '{status}'.")
        if not too_late:
            self._asked = Status(status)
            if self._ranks.size == 1:
                self.status = self._asked

    def agree(self, flag: bool = False) -> tuple[int, bool]:
        """Stop if any process asked to. Returns any process's signal, and any one's `flag`."""
        if self._ranks.size == 1:
            return self.signal, False
        asked = _STOPS.index(self._asked or self.status)
        signal, stop, anywhere = self._ranks.all_reduce_max(self.signal, asked, flag)
        self.status = _STOPS[int(stop)]
        if signal:
            self.signal = int(signal)
        return int(signal), bool(anywhere)
