"""SIGINT, SIGTERM, SIGHUP and SIGUSR1: finish the step, save, and leave."""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Self

from runner.common.processes.forks import safe_forks
from runner.common.processes.watchdog import Watchdog, leave

_IF_UNCLAIMED = (signal.SIGHUP, signal.SIGUSR1) if os.name == "posix" else ()
"""Signals that are left alone if they are ignored, as by nohup, or have the caller's handler."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_IF_UNCLAIMED)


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
        """Ignore these after the block, in a process that has only its report left to give."""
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
    """If the terminal or a pipe's reader has gone, a `print` must not fail the last step."""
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
    """A process that is started inside gets no stop signal until it calls `release_signals`."""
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
