"""`trainer.devices=N`: start the ranks on this machine, and turn their outcomes into one result."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen
from typing import TYPE_CHECKING, Any

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes

from runner.common.signals import Signals
from runner.common.trees import dotted, leaves
from runner.config.instantiate import make_importable
from runner.display.output import Output
from runner.distributed.environment import LOOPBACK_INTERFACE
from runner.errors import ConfigError, RunnerError, StoreError
from runner.experiment.launch.messages import ended_by, portable
from runner.experiment.launch.rank import STOP_SIGNALS, Orders, Outcome, outcome_file
from runner.store.records import Result
from runner.store.run_folder import DONE

if TYPE_CHECKING:
    from runner.experiment.job import Job

_SECONDS_TO_FOLLOW = 5.0
"""How long the others get to clean up by themselves once one has failed."""


def run_ranks(job: Job, output: Output, signals: Signals) -> Result:
    """This process keeps the folder's lock, and passes signals on."""
    if os.name != "posix":
        raise ConfigError("trainer.devices above 1 needs Linux or macOS. On Windows, use WSL.")
    _require_importable(job)
    size = job.run.config["trainer.devices"]
    with tempfile.TemporaryDirectory(prefix="runner-ranks-") as name:
        folder = Path(name)
        orders = Orders(portable(job), pickle.dumps(dict(job.hooks)), sys.argv, output.quiet)
        (folder / "orders").write_bytes(pickle.dumps(orders))
        received: list[int] = []
        signals.deliver = received.append
        context = _start(folder, size)
        processes = [context.subprocess_handlers[rank].proc for rank in range(size)]
        try:
            codes = _wait(processes, folder, received)
        finally:
            _close(context, output)
        outcomes = [_outcome(folder, rank) for rank in range(size)]
        deaths = [
            _death(rank, code, context.stderrs[rank])
            for rank, code in codes.items()
            if outcomes[rank] is None
        ]
    return _result(job, outcomes, deaths)


def _require_importable(job: Job) -> None:
    for key, value in leaves(job.run.config.tree, in_lists=True):
        if isinstance(value, str) and value.startswith(("__main__.", "__main__:")):
            raise ConfigError(
                f"{dotted(key)} is {value}, but the processes of trainer.devices don't run your "
                "script. Move it to a module of its own, and name that."
            )


def _start(folder: Path, size: int) -> Any:
    shared = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "PYTHONPATH": os.pathsep.join(str(path or Path.cwd()) for path in sys.path),
    }
    envs = {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)}
    # A module, not a function to spawn: that would run the caller's script again in each rank.
    words = ("-P", "-m", "runner.experiment.launch.rank", str(folder), str(os.getpid()))
    others = dict.fromkeys(range(1, size), Std.ERR)
    logs = DefaultLogsSpecs(str(folder / "logs"), redirects=others, local_ranks_filter={0})
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    sys.stdout.flush()
    with _signals_held():
        return start_processes("runner", sys.executable, dict.fromkeys(envs, words), envs, logs)


@contextmanager
def _signals_held() -> Iterator[None]:
    """The ranks inherit the block until they can handle a signal. torch's handlers are undone."""
    handlers = {n: signal.getsignal(n) for n in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wait(processes: list[Popen[bytes]], folder: Path, received: list[int]) -> dict[int, int]:
    """The exit codes of the ranks that ended by themselves, the earliest first."""
    codes: dict[int, int] = {}
    reported: set[int] = set()
    deadline = float("inf")
    while len(codes) < len(processes) and time.monotonic() < deadline:
        time.sleep(0.02)
        while received:
            number = received.pop(0)
            for process in processes:
                process.send_signal(number)
        for rank, process in enumerate(processes):
            if (code := process.poll()) is not None:
                codes.setdefault(rank, code)
            if rank not in reported and ((outcome := _outcome(folder, rank)) or rank in codes):
                reported.add(rank)
                if outcome is None or outcome.failure is not None:
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW)
    return codes


def _close(context: Any, output: Output) -> None:
    context.close(signal.SIGKILL)
    for handler in context.subprocess_handlers.values():
        # Whatever a rank started and left behind. This also closes its log.
        with suppress(ProcessLookupError, PermissionError):
            handler.close(signal.SIGKILL)
        if handler._stderr is not None:
            handler._stdout.close()
            handler._stderr.close()
    if output.is_live:
        output.console.show_cursor()  # The first rank may have died under its progress bar.


def _outcome(folder: Path, rank: int) -> Outcome | None:
    try:
        return pickle.loads(outcome_file(folder, rank).read_bytes())
    except FileNotFoundError:
        return None


def _death(rank: int, code: int, log: str) -> RunnerError:
    how = f"ended with exit code {code}."
    if code < 0:
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})."
        how += " The system does that when it runs out of memory." * (-code == signal.SIGKILL)
    last_words = Path(log).read_text(errors="replace").splitlines()[-12:] if log else []
    return RunnerError("\n".join([f"Process {rank} {how}", *last_words]))


def _result(job: Job, outcomes: list[Outcome | None], deaths: list[RunnerError]) -> Result:
    first = outcomes[0]
    failures = [outcome.failure for outcome in outcomes if outcome and outcome.failure]
    if first is not None and first.result is not None and not (failures or deaths):
        return first.result
    failure = min(failures, key=lambda each: (not each.is_cause, each.time), default=None)
    make_importable()  # The exception's class may be the user's.
    error = failure.error() if failure and (failure.is_cause or not deaths) else deaths[0]
    if first is not None and first.result is not None:
        return ended_by(error, first.result)
    if first is None:  # It may have trained, and result.json tells how far.
        with suppress(StoreError):
            stored = Result(job.run.folder.read_result())
            if stored["status"] not in DONE:
                return ended_by(error, stored)
    raise error
