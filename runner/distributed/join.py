"""Being one of the processes that torchrun or srun started."""

import atexit
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn, Self, TypeVar, cast

import torch
import torch.distributed as dist

from runner.common.failures import Failure, exit_code
from runner.common.processes.signals import Signals
from runner.distributed.collectives import Channels, Group, start_group
from runner.distributed.environment import LOOPBACK_INTERFACE, Launcher
from runner.distributed.launch import RankFailure, Work, run_together
from runner.errors import ConfigError, RunnerError
from runner.store.records import Result

T = TypeVar("T")
_FAILURE_KEY = "runner/failure"
_SECONDS_TO_NOTICE = 3.0
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)


class JoinedGroup:
    """This process's place among those of `launcher`. Leaving the `with` block waits for all."""

    def __init__(self, launcher: Launcher, signals: Signals) -> None:
        self.launcher, self.signals = launcher, signals
        self.is_main = launcher.rank == 0
        self._is_broken = False
        if not dist.is_initialized():  # A script may have joined already, or may train twice.
            if launcher.on_loopback:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
            start_group(_rendezvous(launcher), launcher.rank, launcher.size)
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        # With --gpus-per-task, each of Slurm's tasks sees only its own GPU.
        has_own_gpu = launcher.name == "srun" and torch.cuda.device_count() == 1
        self.group = Group(Channels(0 if has_own_gpu else launcher.local_rank))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_broken or kind is not None:
            # The launcher sends SIGTERM once a process exits. This one must still report.
            self.signals.ignore_afterwards(signal.SIGTERM)
        else:
            with suppress(RuntimeError):
                self.group.barrier()  # Wait until rank 0 has written its files.
                self.group.channels.close()

    def require_same(self, request: object) -> None:
        requests = self.group.gather(request)
        if other := next((n for n, each in enumerate(requests) if each != requests[0]), 0):
            raise ConfigError(
                f"{self.launcher.name} started {self.launcher.size} processes for one run, but "
                f"process {other} was given other settings than the first. Give them all the same "
                "command, or start one task for each run."
            )

    def call_in_first(self, function: Callable[[], T], portable: Callable[[T], T]) -> T:
        """The first process calls `function`. The others get its `portable` value, or its error."""
        if not self.is_main:
            failure, received = self.group.broadcast(("", cast(T, None)), 0)
            if failure:
                raise Failure.from_json(failure).error("process 0")
            return received
        try:
            value = function()
        except Exception as error:
            self.group.broadcast((Failure.of(error).to_json(), None), 0)
            raise
        self.group.broadcast(("", portable(value)), 0)
        return value

    def run(self, work: Work, before_abort: Callable[[BaseException], None]) -> Result:
        """Call `work`. An error of any process is in the result, or is raised if there is none.

        If another process has failed and `work` can't be interrupted, `before_abort` is called
        with that error in another thread, and this process exits.
        """
        self._is_broken = True  # Cleared once the processes have ended together.
        with self._watching(before_abort):
            result, error = run_together(work, self.group, self.signals)
        if error is None:
            assert result is not None
            self._is_broken = False
            return result
        error = self._root_cause(error)
        if result is None:
            raise error
        return result.ended_by(error)

    def _root_cause(self, error: BaseException) -> BaseException:
        """Post this process's error before the group breaks, or find the error that broke it."""
        own = RankFailure.of(error, self.group.rank)
        if own.is_cause:
            with suppress(RuntimeError):
                posting = f"{own.rank} {own.failure.to_json()}"
                self.group.channels.store.compare_set(_FAILURE_KEY, "", posting)
            if not isinstance(error, KeyboardInterrupt):  # The launcher may be clearing up.
                return error
        deadline = time.monotonic() + 1
        while (posted := self._posted_failure()) is None and time.monotonic() < deadline:
            time.sleep(0.05)
        return (posted or own).error()

    def _posted_failure(self) -> RankFailure | None:
        # The store may have ended with the process that served it, and anyone can write to it.
        with suppress(RuntimeError, ValueError, TypeError, KeyError):
            if (store := self.group.channels.store).check([_FAILURE_KEY]):
                rank, _, failure = store.get(_FAILURE_KEY).decode().partition(" ")
                return RankFailure(int(rank), Failure.from_json(failure))
        return None

    @contextmanager
    def _watching(self, before_abort: Callable[[BaseException], None]) -> Iterator[None]:
        """Watch for other processes' failures, which a busy process would not notice."""
        done, worker = threading.Event(), threading.current_thread()

        def watch() -> None:
            while (posted := self._posted_failure()) is None:
                if done.wait(1):
                    return
            error = posted.error()

            def interrupt(_number: int) -> NoReturn:
                self.signals.ignore()
                raise error

            if not done.wait(_SECONDS_TO_NOTICE) and worker is threading.main_thread():
                self.signals.forward_to(interrupt)
                signal.pthread_kill(worker.ident or 0, signal.SIGTERM)
            if not done.wait(5 * _SECONDS_TO_NOTICE):
                before_abort(error)
                os._exit(exit_code(error))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join(_SECONDS_TO_NOTICE)
            self.signals.ignore()


def _rendezvous(launcher: Launcher) -> dist.Store:
    """The store at which the processes meet. torchrun serves it, or else the first process."""
    serves = launcher.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    place = launcher.address, launcher.port
    try:
        # Left to itself, torch listens on every interface.
        listener = socket.create_server(place).detach() if serves and launcher.on_loopback else None
        store = dist.TCPStore(
            *place, launcher.size, serves, _RENDEZVOUS_TIMEOUT, master_listen_fd=listener
        )
    except (OSError, dist.DistError) as error:
        raise RunnerError(
            f"The {launcher.size} processes can't meet at {launcher.address}:{launcher.port}: "
            f"{str(error).splitlines()[0]}\n"
            "Set MASTER_ADDR to the first one's machine, and MASTER_PORT to a free port there."
        ) from None
    return dist.PrefixStore(f"runner/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
