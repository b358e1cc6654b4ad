"""Writing files on a background thread while training goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from threading import Timer

Job = Callable[[], None]
_SECONDS_BETWEEN_REWRITES = 0.5


class BackgroundWriter:
    """Runs jobs one at a time, in order. After a job has failed, it runs no more."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="runner-writer")
        self._latest: dict[str, Future[None]] = {}
        self._failure: BaseException | None = None
        self._postponed: dict[str, Job] = {}
        self._not_before: dict[str, float] = {}
        self._timer: Timer | None = None

    def submit(self, kind: str, job: Job) -> None:
        self._latest[kind] = self._thread.submit(self._run, job)

    def _run(self, job: Job) -> None:
        try:
            if self._failure is None:
                job()
        except BaseException as error:
            with suppress(Exception):  # Writes postponed before the failure are still valid.
                self.catch_up()
            self._failure = error

    def rewrite(self, file: str, write: Job) -> None:
        """Called by a job: write a file, or postpone that if it was written just now.

        A newer write replaces a postponed one. Each write takes the GIL from training many times,
        which shows if epochs take milliseconds.
        """
        self._postponed[file] = write
        if (delay := self._not_before.get(file, 0) - time.monotonic()) <= 0:
            self.catch_up()
        elif self._timer is None:
            self._timer = Timer(delay, self._ask_to_catch_up)
            self._timer.start()

    def catch_up(self) -> None:
        """Called by a job: do the postponed writes."""
        self._stop_timer()
        for file in list(self._postponed):
            self._not_before[file] = time.monotonic() + _SECONDS_BETWEEN_REWRITES
            self._postponed.pop(file)()

    def _ask_to_catch_up(self) -> None:
        with suppress(RuntimeError):  # The writer is closed, and caught up as it closed.
            self._thread.submit(self._run, self.catch_up)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
            self._timer = None

    def check(self) -> None:
        """Raise the error of a job that failed."""
        if self._failure is not None:
            raise self._failure

    def wait(self, kind: str | None = None) -> None:
        """Wait for the last job of a kind, or for all. That bounds the copies held in memory."""
        for name, future in self._latest.items():
            if kind in (None, name):
                future.result()
        self.check()

    def close(self) -> None:
        self._ask_to_catch_up()
        self._thread.shutdown()
        self._stop_timer()
