"""Stop signals: a run finishes its step, saves and exits, or a watchdog ends it."""

import _thread
import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn, Self

from runner.common.files.addresses import address_of
from runner.common.files.locks import claimed_folders
from runner.common.processes.forks import safe_forks
from runner.errors import ConfigError

_IF_UNCLAIMED = (signal.SIGHUP, signal.SIGUSR1) if os.name == "posix" else ()
"""Signals that are left alone if they are ignored, as by nohup, or have the caller's handler."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_IF_UNCLAIMED)
GRACE_VARIABLE = "RUNNER_STOP_SECONDS"
_GRACE_SECONDS = 60
_SAME_REQUEST_SECONDS = 0.5
"""A SIGTERM repeated this soon is the same request: launchers often send it twice."""
_SECONDS_AFTER_SECOND = 5
_SECONDS_TO_TIDY_UP = 2
_SHOW_CURSOR = "\x1b[?25h\n"
_listening: list["Watchdog"] = []


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


class Signals:
    """Handles the stop signals inside a `with` block. At first, each raises `Interrupted`.

    If the block doesn't end in time after one, the `Watchdog` ends the process.

    Args:
        leave_on_second: Whether a second Ctrl-C ends the process at once, and a second SIGTERM
            shortens its time.
    """

    def __init__(self, leave_on_second: bool = True) -> None:
        self._leave_on_second = leave_on_second
        self._receiver: Callable[[int], None] | None = None
        self._interrupts = 0
        self._former: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}
        self._watchdog = Watchdog(self._handles, leave_on_second)
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self._held.enter_context(safe_forks())
        if threading.current_thread() is threading.main_thread():
            self._held.enter_context(self._watchdog.watching())
            for number in STOP_SIGNALS:
                if number not in _IF_UNCLAIMED or _is_unclaimed(number):
                    self._former[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            for number, handler in self._former.items():
                signal.signal(number, handler)

    @property
    def overdue(self) -> int:
        """The signal whose time to stop has run out, or 0.

        A parent then has two seconds to kill its children and report, before it is ended itself.
        """
        return self._watchdog.number if self._watchdog.is_overdue else 0

    def forward_to(self, receiver: Callable[[int], None]) -> None:
        """Pass each signal's number to `receiver` instead of raising, so that work can be saved."""
        self._receiver = receiver

    def ignore(self) -> None:
        """Ignore signals for the rest of the block. A second Ctrl-C still ends the process."""
        self.forward_to(lambda _: None)

    def ignore_afterwards(self, *numbers: int) -> None:
        """Ignore these signals after the block, in a process that has only to report."""
        for number in self._former.keys() & numbers:
            self._former[number] = signal.SIG_IGN

    def _handles(self, number: int) -> bool:
        return signal.getsignal(number) == self._handle

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1 and self._leave_on_second:
            leave(signal.SIGINT)
        drop_lost_output()
        if self._receiver is None:
            raise Interrupted(number)
        self._receiver(number)


def _is_unclaimed(number: int) -> bool:
    handler = signal.getsignal(number)  # A forked trial inherits its sweep's handler.
    return handler == signal.SIG_DFL or isinstance(getattr(handler, "__self__", None), Signals)


def drop_lost_output() -> None:
    """Send output to /dev/null if its reader has gone, so a `print` can't fail a step."""
    if not hasattr(select, "poll"):
        return
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, 0)
    for descriptor, events in streams.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


@contextmanager
def signals_held() -> Iterator[None]:
    """Block stop signals. A child started in the block calls `release_signals` to get them."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def release_signals() -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


class Watchdog:
    """Receives signals on a thread, as Python runs no handler while the main one is in native code.

    Args:
        is_ours: Whether a signal is a request to stop. Users' code may have taken it over.
        leave_on_second: Whether a repeated signal is the user's, rather than passed on by a parent.
    """

    def __init__(self, is_ours: Callable[[int], bool], leave_on_second: bool) -> None:
        self._is_ours, self._leave_on_second = is_ours, leave_on_second
        # A parent's time is up first, so that it is the one to report.
        self._grace = grace_seconds() + (0 if leave_on_second else _SECONDS_TO_TIDY_UP)
        self._first_received: dict[int, float] = {}
        self._deadline = math.inf
        self.number = 0
        """The last signal that was received."""

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch for signals during the block. Only the main thread may call this."""
        source, sink = socket.socketpair()
        sink.setblocking(False)
        former, owner = signal.set_wakeup_fd(sink.fileno(), warn_on_full_buffer=False), os.getpid()
        _listening.append(self)
        # This thread holds no lock, so it is hidden from the check for threads before a fork.
        _thread.start_new_thread(self._watch, (source,))
        try:
            yield
        finally:
            if os.getpid() == owner:
                _listening.remove(self)
                signal.set_wakeup_fd(former)
                sink.shutdown(socket.SHUT_WR)  # Closing isn't enough: forks have copies.
            sink.close()

    def _watch(self, source: socket.socket) -> None:
        with source:
            while (left := self._deadline + _SECONDS_TO_TIDY_UP - time.monotonic()) > 0:
                source.settimeout(min(left, 3600))
                with suppress(TimeoutError):
                    if not (received := source.recv(1)):
                        return
                    if self._is_ours(received[0]):
                        self._on_signal(received[0])
        leave(self.number, overdue_message())

    def _on_signal(self, number: int) -> None:
        self.number, now = number, time.monotonic()
        is_second = number in self._first_received and self._leave_on_second
        since_first = now - self._first_received.setdefault(number, now)
        if number == signal.SIGINT:  # Whoever pressed Ctrl-C decides how long to wait.
            if is_second:
                leave(number)
            return
        self._deadline = min(self._deadline, now + self._grace)
        if number == signal.SIGTERM and is_second and since_first > _SAME_REQUEST_SECONDS:
            self._deadline = min(self._deadline, now + _SECONDS_AFTER_SECOND)


def grace_seconds() -> float:
    """How long a run has to save, after a stop signal other than Ctrl-C."""
    text = os.environ.get(GRACE_VARIABLE) or _GRACE_SECONDS
    with suppress(ValueError):
        if (seconds := float(text)) > 0:
            return seconds
    raise ConfigError(f"{GRACE_VARIABLE} must be seconds above 0, or inf, not '{text}'.")


def overdue_message() -> str:
    what = "the step to end. The last checkpoint is whole."
    if address := next(filter(None, map(address_of, claimed_folders())), None):
        what = (
            f"the step or the upload to end, so {address} may lack the last checkpoint. The same "
            "command on this machine sends it."
        )
    return (
        f"Stopped without waiting any longer for {what} "
        f"A stop may take {grace_seconds():g} s ({GRACE_VARIABLE}), or {_SECONDS_AFTER_SECOND} s "
        "from a second SIGTERM."
    )


def leave(number: int, message: str = "") -> NoReturn:
    """Exit at once. That is safe: files are whole or absent, and children end with us."""
    try:
        text = (_SHOW_CURSOR if os.isatty(2) else "") + (message and f"{message}\n")
        if os.name != "posix" or select.select([], [2], [], 0)[1]:  # A full pipe would block.
            os.write(2, text.encode())
    finally:
        os._exit(128 + number)


def _stop_listening() -> None:
    """A forked child's signals must not reach its parent's watchdog."""
    if _listening:
        _listening.clear()
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening)
