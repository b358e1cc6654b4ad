"""A process of its own for object storage's client.

The client's threads would hang in a fork, such as a trial or a loader's worker. There, they also
take no time from a step, and a step that holds the GIL can't delay the lease.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Concatenate, Generic, ParamSpec, TypeVar

from runner.common.processes.settings import end_with_parent
from runner.common.processes.signals import signals_held
from runner.errors import RunnerError, StoreError

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")


class Apart(Generic[T]):
    """An object that lives in a child process, which ends with this one."""

    def __init__(self, subject: T) -> None:
        start = f"from {__name__} import _serve; _serve({os.getpid()})"
        # The child never unblocks the stop signals: it must outlast a SIGTERM to the whole job.
        with signals_held():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        self._is_idle = True
        self._exchange(subject)

    def call(self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        return self._exchange((method, args, kwargs))  # type: ignore[return-value]

    def _exchange(self, request: object) -> object:
        assert self.process.stdin and self.process.stdout
        with suppress(EOFError, BrokenPipeError):
            if self._is_idle:  # After an interrupted call, the next answer would be that one's.
                self._is_idle = False
                self.process.stdin.write(pickle.dumps(request))
                self.process.stdin.flush()
                answer = pickle.load(self.process.stdout)
                self._is_idle = True
                if isinstance(answer, RunnerError):
                    raise answer
                return answer
        raise StoreError("The process that reaches the bucket has ended. Repeat the command.")

    def close(self) -> None:
        with suppress(BrokenPipeError), self.process:
            self.process.kill()


def call_apart(function: Callable[Concatenate[T, P], R], on: T, *a: P.args, **k: P.kwargs) -> R:
    with closing(Apart(on)) as apart:
        return apart.call(function, *a, **k)


def say(message: str) -> None:
    """Tell the user, from the child. A closed terminal must not stop an upload."""
    with suppress(OSError):
        os.write(2, f"{message}\n".encode(errors="backslashreplace"))


def _serve(parent: int) -> None:
    end_with_parent(parent)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints must not garble the answers.
    with suppress(EOFError):
        subject, answer = pickle.load(sys.stdin.buffer), None
        while True:
            answers.write(pickle.dumps(answer))
            answers.flush()
            method, args, kwargs = pickle.load(sys.stdin.buffer)
            try:
                answer = method(subject, *args, **kwargs)
            except RunnerError as error:
                answer = error
            except OSError as error:
                place = f" {error.filename}" if error.filename else ""
                answer = StoreError(f"Can't keep the local copy{place}: {error.strerror}.")
    os._exit(0)
