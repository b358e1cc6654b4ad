"""Calling a function in a child process. Ranks and a sweep's trials both start this way.

The function reaches the child in memory, and is called with the child's `Signals`. Stop signals
wait until it calls `release_signals`. What it returns, or a `Failure` for what it raises, is
pickled to a reply file as the child's last act, so a missing reply means that the child died.
A child never outlives its parent.
"""

import atexit
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Generic, TypeVar

from runner.common.failures import Failure
from runner.common.files.atomic import replacing
from runner.common.processes.forks import safe_forks
from runner.common.processes.settings import end_with_parent
from runner.common.processes.signals import STOP_SIGNALS, Signals, signals_held

T = TypeVar("T")


@dataclass(frozen=True)
class Reply(Generic[T]):
    """The file in which a child answers. On shared storage, another machine can read it."""

    path: Path

    def read(self) -> T | Failure | None:
        """The child's answer, or None if it has not answered."""
        try:
            return pickle.loads(self.path.read_bytes())
        except (OSError, EOFError):
            return None

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Child:
    process: BaseProcess | subprocess.Popen[bytes]
    has_own_session: bool = False

    def poll(self) -> int | None:
        """The exit code, which is negative after a death by signal. None while it runs."""
        process = self.process
        return process.exitcode if isinstance(process, BaseProcess) else process.poll()

    def send_signal(self, number: int = signal.SIGTERM) -> None:
        if self.poll() is None and self.process.pid:
            os.kill(self.process.pid, number)

    def kill(self) -> None:
        """Kill the child. If it has its own session, kill its whole process group too."""
        if self.has_own_session and self.process.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join() if isinstance(self.process, BaseProcess) else self.process.wait()


def spawn(
    function: Callable[[Signals], T],
    reply: Reply[T],
    environment: Mapping[str, str],
    log: Path | None,
    *,
    cwd: Path | None = None,
    log_stdout: bool = True,
    own_session: bool = False,
) -> Child:
    """Call `function` in a fresh interpreter, which does not run the caller's script again.

    Args:
        environment: Variables to add to ours.
        log: The file for what it prints. With None it shares our terminal, which needs POSIX.
        log_stdout: Whether the log gets stdout as well as stderr. If not, stdout is dropped.
        own_session: Keep the terminal's Ctrl-C from reaching it.
    """
    pickled = pickle.dumps(function)
    source, sink = os.pipe()
    arguments = (os.getpid(), 0 if log else source, reply.path)
    with suppress(BrokenPipeError), os.fdopen(sink, "wb") as pipe:
        with ExitStack() as stack:
            stack.callback(os.close, source)
            file = stack.enter_context(log.open("ab")) if log else None
            stack.enter_context(signals_held())
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import _main; _main()"]
                + [str(argument) for argument in arguments],
                stdin=source if log else None,
                pass_fds=() if log else (source,),
                stdout=file if log_stdout else subprocess.DEVNULL,
                stderr=file,
                cwd=cwd,
                env={**os.environ, **environment},
                start_new_session=own_session,
            )
        pipe.write(pickled)
    return Child(process, own_session)


def _main() -> None:
    parent, source, reply = sys.argv[1:]
    end_with_parent(int(parent))
    with os.fdopen(int(source), "rb", closefd=source != "0") as pipe:
        pickled = pipe.read()
    # Unpickling imports modules, and an error in that is to be answered like any other.
    _answer(lambda signals: pickle.loads(pickled)(signals), Reply(Path(reply)))


def fork(
    function: Callable[[Signals], T], reply: Reply[T], environment: Mapping[str, str], log: Path
) -> Child:
    """As `spawn`, but in a copy of this process, which has our imports and data already."""
    parent = os.getpid()

    def main() -> None:
        end_with_parent(parent)
        atexit._clear()  # The parent's handlers aren't the child's to run.
        os.environ.update(environment)
        with log.open("ab") as file, Path(os.devnull).open("rb") as nothing:
            for source, target in ((nothing, 0), (file, 1), (file, 2)):
                os.dup2(source.fileno(), target)
        sys.stdout, sys.stderr = (
            os.fdopen(number, "w", 1, errors="backslashreplace", closefd=False) for number in (1, 2)
        )
        _answer(function, reply)
        atexit._run_exitfuncs()  # multiprocessing leaves through os._exit, which skips them.

    # Not a daemon, so that it may start loader workers and ranks of its own.
    process = multiprocessing.get_context("fork").Process(target=main)
    with safe_forks(), signals_held():
        process.start()
    return Child(process)


def _answer(function: Callable[[Signals], T], reply: Reply[T]) -> None:
    answer: T | Failure
    # One Ctrl-C may arrive both directly and through the parent, so only the parent counts them.
    with Signals(leave_on_second=False) as signals:
        signals.ignore_afterwards(*STOP_SIGNALS)
        try:
            answer = function(signals)
            signals.ignore()
        except (Exception, KeyboardInterrupt) as error:
            signals.ignore()
            answer = Failure.of(error)
        with replacing(reply.path, durable=False) as partial:
            partial.write_bytes(pickle.dumps(answer))


def describe_exit(code: int, memory_advice: str = "") -> str:
    """The end of a sentence about a child that left no reply, such as "was killed by ...".

    `memory_advice` is how to use less memory, said if that may be why it was killed.
    """
    if code >= 0:
        return f"ended early, with exit code {code}."
    name = {each.value: each.name for each in signal.Signals}.get(-code, "unknown")
    advice = {
        "SIGKILL": f"If nobody killed it, it ran out of memory. {memory_advice}",
        "SIGSEGV": "That is a segmentation fault in native code.",
    }
    return f"was killed by signal {-code} ({name}). {advice.get(name, '')}".strip()
