"""Starting a run's processes on this machine, and telling a failure's cause from its effects.

Nothing here imports torch at the top, as the parent of the processes doesn't need it.
"""

from __future__ import annotations

import atexit
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from runner.common.failures import Failure
from runner.common.processes.children import Child, Reply, describe_exit, spawn
from runner.common.processes.signals import Interrupted, Signals, overdue_message, release_signals
from runner.distributed.environment import LOOPBACK_INTERFACE
from runner.errors import RunnerError, warn
from runner.store.records import Result

if TYPE_CHECKING:
    from runner.distributed.collectives import Group

Work: TypeAlias = Callable[["Group", Signals], Result]
_SECONDS_TO_CLEAN_UP = 5.0
"""How long the other ranks get to end by themselves once one has failed."""


class RankFailure(NamedTuple):
    rank: int
    failure: Failure
    is_cause: bool = True
    """False if this failure only follows from another process's."""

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


class FirstRankDiedError(RunnerError):
    """The first rank left no reply, so only its files show how far the run got."""

    def __init__(self, reason: BaseException) -> None:
        super().__init__(str(reason))
        self.reason = reason


class _Report(NamedTuple):
    result: Result | None
    failure: RankFailure | None


def run_ranks(works: Sequence[Work], signals: Signals) -> Result:
    """Call each of `works` in a process of its own, and return the first one's result.

    Stop signals are passed on. An error of any rank is in the result, or is raised if there is
    none. Only the first rank prints to the terminal.
    """
    received: list[int] = []
    signals.forward_to(received.append)
    with tempfile.TemporaryDirectory(prefix="runner-ranks-") as name:
        folder, ranks = Path(name), range(len(works))
        replies = [Reply[_Report](folder / f"{rank}.reply") for rank in ranks]
        logs = [folder / f"{rank}.log" if rank else None for rank in ranks]
        sys.stdout.flush()
        with ExitStack() as stack:
            children = []
            for rank, work in enumerate(works):
                main = partial(_rank_main, work, folder / "store", sys.argv, os.getpid())
                variables, log = _environment(rank, len(works)), logs[rank]
                children.append(
                    spawn(main, replies[rank], variables, log, log_stdout=not log, own_session=True)
                )
                stack.callback(children[-1].kill)
            codes = _wait(children, replies, received, signals)
        reports = [_read(reply, rank) for rank, reply in enumerate(replies)]
        deaths = [_exit_error(n, code, logs[n]) for n, code in codes.items() if reports[n] is None]
    return _result(reports, deaths)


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
    from runner.distributed.collectives import OutOfStepError, is_broken_link

    return is_broken_link(error) or isinstance(error, OutOfStepError)


def _origin(error: BaseException, outer: BaseException | None) -> BaseException:
    """The first error of a chain, not the broken group that cleaning up then met."""
    from runner.distributed.collectives import is_broken_link

    if error.__cause__ is not None and is_broken_link(error.__cause__):
        error = error.__cause__  # A broken link was wrapped as a mistake in the first batch.
    while _is_consequence(error) and (earlier := error.__context__) and earlier is not outer:
        error = earlier
    return error


def _environment(rank: int, size: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK_INTERFACE),
        "PYTHONPATH": os.pathsep.join(str(path or Path.cwd()) for path in sys.path),
    }


def _rank_main(work: Work, store: Path, argv: list[str], parent: int, signals: Signals) -> _Report:
    import torch.distributed as dist

    from runner.distributed.collectives import Channels, Group, start_group

    if os.getppid() != parent:  # The parent died before this process could ask to end with it.
        sys.exit()
    rank, size, sys.argv = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), argv
    start_group(dist.FileStore(str(store), size), rank, size)
    group = Group(Channels(rank))
    release_signals()  # An earlier stop would leave the others waiting for this rank.
    result, error = run_together(work, group, signals)
    if result is not None and not isinstance(result.exception, Interrupted):
        result.exception = None  # The report's failure carries it.
    if error is not None:
        return _Report(result, RankFailure.of(error, rank))
    atexit.register(dist.destroy_process_group)
    return _Report(result, None)


def _read(reply: Reply[_Report], rank: int) -> _Report | None:
    answer = reply.read()
    return _Report(None, RankFailure(rank, answer)) if isinstance(answer, Failure) else answer


def _wait(
    children: list[Child], replies: list[Reply[_Report]], received: list[int], signals: Signals
) -> dict[int, int]:
    """The exit codes of the ranks that ended by themselves, the earliest first."""
    codes: dict[int, int] = {}
    reported: set[int] = set()
    deadline = math.inf
    while len(codes) < len(children) and time.monotonic() < deadline:
        time.sleep(0.02)
        if signals.overdue:
            warn(overdue_message())
            raise FirstRankDiedError(Interrupted(signals.overdue))
        while received:
            number = received.pop(0)
            for child in children:
                child.send_signal(number)
        for rank, child in enumerate(children):
            if (code := child.poll()) is not None:
                codes.setdefault(rank, code)
            if rank not in reported and ((report := _read(replies[rank], rank)) or rank in codes):
                reported.add(rank)
                if report is None or report.failure is not None:
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_CLEAN_UP)
    return codes


def _exit_error(rank: int, code: int, log: Path | None) -> RunnerError:
    last_lines = log.read_text(errors="replace").splitlines()[-12:] if log else []
    return RunnerError("\n".join([f"Process {rank} {describe_exit(code)}", *last_lines]))


def _result(reports: list[_Report | None], deaths: list[RunnerError]) -> Result:
    result = reports[0].result if reports[0] else None
    failures = [report.failure for report in reports if report and report.failure]
    if result is not None and not (failures or deaths):
        return result
    first = min(failures, key=lambda each: (not each.is_cause, each.failure.time), default=None)
    error = first.error() if first and (first.is_cause or not deaths) else deaths[0]
    if result is not None:
        return result.ended_by(error)
    raise error if reports[0] else FirstRankDiedError(error)
