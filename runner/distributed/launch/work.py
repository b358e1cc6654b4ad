"""Running the same work in every process, and telling a failure's cause from its consequences."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from runner.common.failures import Failure
from runner.common.processes.signals import Interrupted, Signals
from runner.errors import RunnerError
from runner.store.records import Result

if TYPE_CHECKING:
    from runner.distributed.collectives import Group

Work: TypeAlias = Callable[["Group", Signals], Result]


class RankFailure(NamedTuple):
    rank: int
    failure: Failure
    is_cause: bool = True
    """False if it only follows from another process's failure."""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> RankFailure:
        return cls(rank, Failure.of(error), is_cause=not _is_consequence(error))

    def error(self) -> BaseException:
        error = self.failure.error(f"process {self.rank}")
        if self.is_cause or isinstance(error, RunnerError):
            return error
        lost = RunnerError(
            "Another process of this run has ended, or can't be reached. If the system killed "
            f"it, it may have run out of memory.\nPyTorch says: {str(error).strip()[:400]}"
        )
        lost.__cause__ = error.__cause__
        return lost


def run_together(
    work: Work, group: Group, signals: Signals
) -> tuple[Result | None, BaseException | None]:
    """The result if `work` gave one, and the error if the processes didn't end it together."""
    result, outer = None, sys.exception()
    try:
        result = work(group, signals)
        if result.exception is not None and not isinstance(result.exception, Interrupted):
            raise result.exception
        group.barrier()  # A hook may yet fail in another process.
        result.update(group.gather(dict(result))[0])
    except (Exception, KeyboardInterrupt) as error:
        signals.ignore()
        return result, _origin(error, outer)
    return result, None


def _is_consequence(error: BaseException) -> bool:
    # Not at the top, because the parent of spawned ranks needs no torch.
    from runner.distributed.collectives import OutOfStepError, is_broken_link

    return is_broken_link(error) or isinstance(error, OutOfStepError)


def _origin(error: BaseException, outer: BaseException | None) -> BaseException:
    """Cleaning up after an error may meet a broken group, which must not hide that error."""
    from runner.distributed.collectives import is_broken_link

    if error.__cause__ is not None and is_broken_link(error.__cause__):
        error = error.__cause__  # It was taken for a mistake in the first batch.
    while _is_consequence(error) and (earlier := error.__context__) and earlier is not outer:
        error = earlier
    return error
