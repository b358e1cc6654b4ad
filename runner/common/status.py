"""The status of a run, a sweep or a trial, and the direction in which a metric improves."""

from enum import StrEnum
from typing import Literal

Direction = Literal["min", "max"]
"""Whether the lower or the higher value of a metric is better."""


class Status(StrEnum):
    """Each member equals its name in lower case, which is what files hold."""

    RUNNING = "running"
    FINISHED = "finished"
    EARLY_STOPPED = "early_stopped"
    PRUNED = "pruned"
    PAUSED = "paused"
    """A sweep's trial that was stopped with a checkpoint, and may go on if it earns it."""
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    DAMAGED = "damaged"
    """A run whose files can't be read."""
    PENDING = "pending"
    """A sweep's trial that has not started."""
    SKIPPED = "skipped"
    """A sweep's trial that won't start, because another repeat of its setting is behind."""

    __repr__ = str.__repr__

    @property
    def is_done(self) -> bool:
        """Whether the run has nothing left to do."""
        return self in (Status.FINISHED, Status.EARLY_STOPPED, Status.PRUNED)

    @classmethod
    def after(cls, error: BaseException) -> "Status":
        """The status of work that `error` ended."""
        return cls.INTERRUPTED if isinstance(error, KeyboardInterrupt) else cls.FAILED
