"""SIGINT and SIGTERM: finish the step, save, and leave."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SHOW_CURSOR = b"\x1b[?25h\n"


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


class Signals:
    """Handles the stop signals inside a `with` block. At first, each raises `Interrupted`.

    Args:
        leave_on_second: Whether a second Ctrl-C ends the process at once.
    """

    def __init__(self, leave_on_second: bool = True) -> None:
        self._leave_on_second = leave_on_second
        self._receiver: Callable[[int], None] | None = None
        self._interrupts = 0
        self._former: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._former[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._former.items():
            signal.signal(number, handler)

    def forward_to(self, receiver: Callable[[int], None]) -> None:
        """Pass each signal's number to `receiver` instead of raising, so that work can be saved."""
        self._receiver = receiver

    def ignore(self) -> None:
        """For the rest of the block. A second Ctrl-C still ends the process."""
        self.forward_to(lambda _: None)

    def ignore_afterwards(self, *numbers: int) -> None:
        """After the block, for a process that has only its report left to give."""
        for number in self._former.keys() & numbers:
            self._former[number] = signal.SIG_IGN

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        # Only Ctrl-C counts twice: schedulers and launchers repeat SIGTERM as a matter of course.
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1 and self._leave_on_second:
            if sys.stderr.isatty():
                os.write(2, _SHOW_CURSOR)
            os._exit(130)  # Every file is either whole or absent, and children end with us.
        if self._receiver is None:
            raise Interrupted(number)
        self._receiver(number)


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
