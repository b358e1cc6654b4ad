"""Writing while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    """Runs jobs one at a time, in order. After a job has failed, it runs no more."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="runner-writer")
        self._latest: dict[str, Future[None]] = {}
        self._failure: BaseException | None = None

    def submit(self, kind: str, job: Callable[[], None]) -> None:
        self._latest[kind] = self._thread.submit(self._run, job)

    def _run(self, job: Callable[[], None]) -> None:
        try:
            if self._failure is None:
                job()
        except BaseException as error:
            self._failure = error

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
        self._thread.shutdown()
