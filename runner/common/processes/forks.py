"""Forking while other threads run.

Only a fork gives a worker the user's lambdas, open files and large arrays as they are. But it
copies each lock as it stands, and not the thread that would free it. These locks matter:

- Python's list of threads. gloo's threads lock it, without the GIL, to free a finished collective's
  tensors. Python 3.11 takes it in the child before it has renewed it, so the child never starts.
- The lock of a module that another thread, such as a tracker's, is importing.
- Those of stdout, stderr and Rich's console, while the progress bar is drawn.

So a child does nothing until it is known to be sound, and one that isn't is replaced.
"""

import gc
import io
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from runner.errors import RunnerError

_SECONDS_TO_START = (1, 1, 2, 4, 8, 16, 32)
"""How long each attempt's child gets to answer. A sound one needs milliseconds."""
_SECONDS_FOR_IMPORTS = 10

warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning, __name__)


@contextmanager
def safe_forks() -> Iterator[None]:
    """Check every `os.fork` in the block, including those of users' loaders and pools."""
    plain = getattr(os, "fork", None)
    if plain is None or getattr(plain, "func", None) is _checked_fork:
        yield
        return
    os.fork = partial(_checked_fork, plain)
    try:
        yield
    finally:
        os.fork = plain


def _checked_fork(fork: Callable[[], int]) -> int:
    import_deadline = time.monotonic() + _SECONDS_FOR_IMPORTS
    waits = list(_SECONDS_TO_START)
    while waits:
        while _another_thread_imports() and time.monotonic() < import_deadline:
            time.sleep(0.005)
        modules = len(sys.modules)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            if (child := _fork_without_garbage(fork)) == 0:
                ours.close()
                _wait_for_admission(theirs)
                return 0
            try:
                theirs.close()
                met_import = _another_thread_imports() or len(sys.modules) != modules
                if not (met_import and time.monotonic() < import_deadline) and _admit(
                    ours, waits.pop(0)
                ):
                    return child
            except BaseException:
                _discard(child)
                raise
            _discard(child)
    raise RunnerError(
        f"A child process hung as it started, {len(_SECONDS_TO_START)} times in a row. Set "
        "loader.workers=0, or give your DataLoader multiprocessing_context='spawn'."
    )


def _fork_without_garbage(fork: Callable[[], int]) -> int:
    """Fork, and keep the child's garbage collector away from the objects that it inherits.

    Collecting one, such as an old process group, would crash it, and walking them copies them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        if (child := fork()) == 0:
            gc.freeze()
        return child
    finally:
        if was_enabled:
            gc.enable()


def _another_thread_imports() -> bool:
    frames = sys._current_frames()  # This also waits until the list of threads is unlocked.
    del frames[threading.get_ident()]
    stack = (frame for top in frames.values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_filename == "<frozen importlib._bootstrap>" for frame in stack)


def _admit(child: socket.socket, seconds: float) -> bool:
    """Whether the child answered in time. One that died counts, as its caller will report that."""
    child.settimeout(seconds)
    try:
        with suppress(ConnectionError):
            if child.recv(1):
                child.send(b".")
    except TimeoutError:
        return False
    return True


def _wait_for_admission(parent: socket.socket) -> None:
    """In the child, wait to be admitted, so that it holds no queue's lock if it is discarded."""
    try:
        _renew_streams()
        parent.settimeout(None)
        parent.send(b".")
        if parent.recv(1):
            return
    except (OSError, KeyboardInterrupt):
        pass
    os._exit(1)


def _renew_streams() -> None:
    sys.stdout = getattr(sys.stdout, "rich_proxied_file", sys.stdout)
    sys.stderr = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(OSError, ValueError):  # It may be closed.
            if type(buffer := getattr(stream, "buffer", None)) is io.BufferedWriter:
                # A new lock in the same object, which logging's handlers refer to as well.
                io.BufferedWriter.__init__(buffer, buffer.raw)


def _discard(child: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
