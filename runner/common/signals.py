"""SIGINT and SIGTERM: finish the step, save, and leave."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

_SHOW_CURSOR = b"\x1b[?25h\n"


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


class Signals:
    """Until `deliver` is set, there is nothing to save, and a signal raises `Interrupted`."""

    def __init__(self, leave_on_second: bool = True) -> None:
        self._leave_on_second = leave_on_second
        self.deliver: Callable[[int], None] | None = None
        self._interrupts = 0
        self._former: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._former[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._former.items():
            signal.signal(number, handler)

    def ignore_afterwards(self, number: int) -> None:
        """For a process that has only its report left to give."""
        if number in self._former:
            self._former[number] = signal.SIG_IGN

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        # Only Ctrl-C counts twice: schedulers and launchers repeat SIGTERM as a matter of course.
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1 and self._leave_on_second:
            if sys.stderr.isatty():
                os.write(2, _SHOW_CURSOR)
            os._exit(130)  # Every file is either whole or absent, and children end with us.
        if self.deliver is None:
            raise Interrupted(number)
        self.deliver(number)
