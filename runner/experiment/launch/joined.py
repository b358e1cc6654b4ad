"""Being one of the processes that torchrun or srun started. The first one owns the folder."""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
import torch.distributed as dist

from runner.common.failures import exit_code, explain, summarise
from runner.common.files import write_json
from runner.common.signals import Signals
from runner.display.output import Output
from runner.distributed.collectives import Channels, Group, start_group
from runner.distributed.environment import LOOPBACK_INTERFACE, Launcher
from runner.errors import ConfigError, RunnerError
from runner.experiment.launch.messages import Failure, ended_by, portable
from runner.experiment.launch.work import failure_of, work_on
from runner.store.records import Result

if TYPE_CHECKING:
    from runner.experiment.job import Job

_FAILURE = "runner/failure"
_SECONDS_TO_NOTICE = 3.0
_MEETING_TIME = timedelta(minutes=10)


class Joined:
    def __init__(self, launcher: Launcher, output: Output, signals: Signals) -> None:
        self.launcher, self.output, self.signals = launcher, output, signals
        self.is_main = launcher.rank == 0
        self._is_broken = False

    def __enter__(self) -> Self:
        launcher = self.launcher
        if not dist.is_initialized():  # A script may have joined already, or may train twice.
            if launcher.on_loopback:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
            start_group(_meeting_place(launcher), launcher.rank, launcher.size)
            atexit.register(_leave_group)
        # With --gpus-per-task, each of Slurm's tasks sees only its own GPU.
        has_own_gpu = launcher.name == "srun" and torch.cuda.device_count() == 1
        self.group = Group(Channels(0 if has_own_gpu else launcher.local_rank))
        if not self.is_main:
            self.output.mute()
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if self._is_broken or kind is not None:
            # The launcher stops the rest once one has left, and this one has an error to report.
            self.signals.ignore_afterwards(signal.SIGTERM)
        else:
            with suppress(RuntimeError):
                self.group.barrier()  # Until result.json is written.
                self.group.channels.close()

    def plan(self, plan: Callable[[], Job | Result], asked: Any) -> Job | Result:
        requests = self.group.gather(asked)
        if other := next((n for n, request in enumerate(requests) if request != requests[0]), 0):
            raise ConfigError(
                f"{self.launcher.name} started {self.launcher.size} processes for one run, but "
                f"process {other} was given other settings than the first. Give them all the same "
                "command, or start one task for each run."
            )
        planned: Any = None
        if self.is_main:
            try:
                planned = plan()
            except Exception as error:
                self.group.gather(Failure.of(error, 0))
                raise
        sent = planned if planned is None or isinstance(planned, Result) else portable(planned)
        received: Any = self.group.gather(sent)[0]
        if isinstance(received, Failure):
            raise received.error()
        return planned if self.is_main else received

    def execute(self, job: Job) -> Result:
        self._is_broken = True  # Until the processes have ended together.
        self.launcher.check(job.run.config["trainer.devices"])
        with self._watching(job):
            result, error = work_on(job, self.group, self.output, self.signals)
        if error is None:
            assert result is not None
            self._is_broken = False
            return result
        error = self._real_error(error)
        if result is None:
            raise error
        return ended_by(error, result)

    def _real_error(self, error: BaseException) -> BaseException:
        """Post ours for the others before we break the group; or find what broke it."""
        own = failure_of(error, self.group)
        if own.is_cause:
            with suppress(RuntimeError):
                self.group.channels.store.compare_set(_FAILURE, "", pickle.dumps(own).hex())
            if not isinstance(error, KeyboardInterrupt):  # That may be the launcher clearing up.
                return error
        deadline = time.monotonic() + 1
        while (posted := self._posted()) is None and time.monotonic() < deadline:
            time.sleep(0.05)
        return (posted or own).error()

    def _posted(self) -> Failure | None:
        with suppress(RuntimeError):  # The store may have gone with the process that kept it.
            if self.group.channels.store.check([_FAILURE]):
                return pickle.loads(bytes.fromhex(self.group.channels.store.get(_FAILURE).decode()))
        return None

    @contextmanager
    def _watching(self, job: Job) -> Iterator[None]:
        """A process that is busy, or waits for a GPU, doesn't notice that another has failed."""
        done, worker = threading.Event(), threading.current_thread()

        def watch() -> None:
            while (posted := self._posted()) is None:
                if done.wait(1):
                    return
            error = posted.error()

            def interrupt(_number: int) -> NoReturn:
                self.signals.deliver = lambda _: None
                raise error

            if not done.wait(_SECONDS_TO_NOTICE) and worker is threading.main_thread():
                self.signals.deliver = interrupt
                signal.pthread_kill(worker.ident or 0, signal.SIGTERM)
            if not done.wait(5 * _SECONDS_TO_NOTICE):
                self._give_up(job, error)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join(_SECONDS_TO_NOTICE)
            if self.signals.deliver is not None:
                self.signals.deliver = lambda _: None

    def _give_up(self, job: Job, error: BaseException) -> NoReturn:
        if self.is_main and not isinstance(error, KeyboardInterrupt):
            self.output.error(explain(error))
            with suppress(RunnerError):
                failed = {"status": "failed", "error": self.output.hide(summarise(error))}
                write_json(job.run.folder.result, job.run.folder.read_result() | failed)
        os._exit(exit_code(error))


def _meeting_place(launcher: Launcher) -> dist.Store:
    """torchrun keeps a store for its workers. Otherwise the first process does."""
    serves = launcher.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    place = launcher.address, launcher.port
    try:
        # Left to itself, torch listens on every interface.
        listener = socket.create_server(place).detach() if serves and launcher.on_loopback else None
        store = dist.TCPStore(
            *place, launcher.size, serves, _MEETING_TIME, master_listen_fd=listener
        )
    except (OSError, dist.DistError) as error:
        raise RunnerError(
            f"The {launcher.size} processes can't meet at {launcher.address}:{launcher.port}: "
            f"{str(error).splitlines()[0]}\n"
            "Set MASTER_ADDR to the first one's machine, and MASTER_PORT to a free port there."
        ) from None
    return dist.PrefixStore(f"runner/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
