"""Jobs and errors, in a form that can pass from one process to another."""

from __future__ import annotations

import copy
import pickle
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from runner.common.failures import frames_of
from runner.errors import RunnerError
from runner.store.lock import FolderLock
from runner.store.records import Result

if TYPE_CHECKING:
    from runner.experiment.job import Job


def portable(job: Job) -> Job:
    """Without the folder's lock, the caller's hooks or any value from the environment."""
    folder = copy.copy(job.run.folder)
    folder.lock = FolderLock(folder.path)
    return replace(
        job,
        run=replace(job.run, folder=folder, config=replace(job.run.config)),
        hooks={},
        data=None,
    )


class RankError(Exception):
    """The whole traceback in another process, for --debug and for Python's own report."""


@dataclass(frozen=True)
class Failure:
    """An exception with its frames, which a pickle alone would lose."""

    rank: int
    time: float
    is_cause: bool
    """False if it only follows from another process's failure."""
    pickled: bytes | None
    name: str
    base: type[BaseException]
    message: str
    frames: list[tuple[str, int | None, str, str | None]]
    report: str

    @classmethod
    def of(cls, error: BaseException, rank: int, is_cause: bool = True) -> Self:
        pickled = None
        with suppress(Exception):
            pickled = pickle.dumps(error)
        known = (c for c in type(error).__mro__ if c.__module__ in ("builtins", "runner.errors"))
        frames = [(f.filename, f.lineno, f.name, f.line) for f in frames_of(error)]
        report = "".join(traceback.format_exception(error)).rstrip()
        described = (type(error).__name__, next(known), str(error), frames, report)
        return cls(rank, time.time(), is_cause, pickled, *described)

    def error(self) -> BaseException:
        """The same exception if it can be unpickled here, or else one that reads the same."""
        if not self.is_cause and not issubclass(self.base, RunnerError):
            error: BaseException = RunnerError(
                "Another process of this run has ended, or can't be reached. If the system killed "
                f"it, it may have run out of memory.\nPyTorch says: {self.message.strip()[:400]}"
            )
        else:
            error = self._unpickled() or self._imitated()
            error.frames_elsewhere = self.frames  # type: ignore[attr-defined]
        error.__cause__ = RankError(f"in process {self.rank}:\n{self.report}")
        return error

    def _unpickled(self) -> BaseException | None:
        with suppress(Exception):
            error = pickle.loads(self.pickled or b"")
            if str(error) == self.message:
                return error
        return None

    def _imitated(self) -> BaseException:
        message = self.message
        kind = type(self.name, (self.base,), {"__str__": lambda _: message})
        try:
            return kind(message)
        except TypeError:
            return type(self.name, (Exception,), {})(message)


def ended_by(error: BaseException, result: Result) -> Result:
    result["status"] = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
    result.exception = error
    return result
