"""Printing to the terminal, and to the run's train.log."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TextIO, cast

from rich.console import Console, RenderableType
from rich.text import Text

from runner.common.debugger import before_breakpoint
from runner.common.failures import explain, user_frames
from runner.common.files.addresses import with_addresses
from runner.common.secrets import hide
from runner.display.text import literal, printable
from runner.errors import RunnerError, RunnerWarning

_FILE_WIDTH = 120


class _SafeStream(io.TextIOBase):
    """Ignores failed writes, as a closed pipe or terminal must not end a training run."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self.stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        try:
            self.stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self.stream.flush()
        except (OSError, ValueError):
            # Point the stream at /dev/null, so that Python's flush at exit doesn't fail too.
            with suppress(OSError, ValueError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)

    def isatty(self) -> bool:
        return self.stream.isatty()

    def fileno(self) -> int:
        return self.stream.fileno()


def _console(stream: IO[str]) -> Console:
    width = None if stream.isatty() or "COLUMNS" in os.environ else _FILE_WIDTH
    file = cast(IO[str], _SafeStream(stream))
    return Console(file=file, width=width, markup=False, highlight=False, emoji=False)


class Output:
    """Prints for people, and copies what it prints to a log.

    Args:
        stream: Where to print; stdout if None. Warnings and errors go to stderr.
        quiet: Write only the log.
    """

    shows_graph = True

    def __init__(self, stream: IO[str] | None = None, quiet: bool = False) -> None:
        self.console = _console(io.StringIO() if quiet else stream or sys.stdout)
        self._errors = self.console if quiet else _console(sys.stderr)
        self.quiet = quiet
        self.muted = False
        self._secret_variables: tuple[str, ...] = ()
        self._log: IO[bytes] | None = None
        self._unlogged: list[str] = []

    @property
    def is_live(self) -> bool:
        return self.console.is_terminal and not self.console.is_dumb_terminal

    def mute(self) -> None:
        """Print nothing more, because another process prints this run's output and its JSON."""
        self.console = self._errors = _console(io.StringIO())
        self.quiet = self.muted = True

    def hide_environment(self, names: Iterable[str]) -> None:
        """Keep the values of these environment variables out of messages and the log."""
        self._secret_variables = tuple(names)

    def hide(self, text: str) -> str:
        """The text without secrets, and without the values named to `hide_environment`."""
        return hide(with_addresses(text), self._secret_variables)

    def show(self, renderable: RenderableType) -> None:
        segments = list(self.console.render(renderable))
        plain = "".join(segment.text for segment in segments if not segment.control)
        plain = "\n".join(line.rstrip() for line in plain.rstrip("\n").split("\n"))
        self._emit(self.console, plain, renderable)

    def line(self, text: Text | str) -> None:
        """Print one line, never wrapped, so that a path or command in it can be copied."""
        text = literal(text) if isinstance(text, str) else text
        self._emit(self.console, text.plain, text, soft_wrap=True)

    def note(self, message: str) -> None:
        self.line(self.hide(message))

    def warn(self, message: str) -> None:
        self._labelled("Warning: ", "yellow", message)

    def warn_each(self, messages: Iterable[str]) -> None:
        for message in messages:
            self.warn(message)

    def error(self, error: BaseException, debug: bool = False) -> None:
        """Explain an exception. With `debug`, show its whole traceback."""
        # With the user's frames, the line reads "Error in your code".
        needs_no_frames = debug or isinstance(error, RunnerError | SyntaxError)
        label = "Error: " if needs_no_frames or not user_frames(error) else "Error "
        self._labelled(label, "bold red", explain(error, debug))

    def _labelled(self, label: str, style: str, message: str) -> None:
        text = Text.assemble((label, style), printable(self.hide(message)))
        # While a progress bar is up, only its own console can write above it.
        console = self.console if self.is_live and self._errors.is_terminal else self._errors
        self._emit(console, text.plain, text, soft_wrap=True)

    def _emit(
        self, console: Console, plain: str, rich: RenderableType, soft_wrap: bool = False
    ) -> None:
        if console.is_terminal:
            console.print(rich, soft_wrap=soft_wrap)
        elif not self.quiet:
            console.file.write(plain + "\n")
        self._unlogged.append(plain)
        self._write_log()

    @contextmanager
    def spinner(self, title: str) -> Iterator[Callable[[str], None]]:
        """Spin on a terminal while the block runs. Yields a function to report progress."""
        if not self.is_live:
            yield lambda progress: None
            return
        with self.console.status(title) as status, before_breakpoint(status.stop):
            yield lambda progress: status.update(f"{title}: {progress}")

    def keep_log(self, path: Path) -> None:
        """Append to `path` from here on, beginning with what has been printed so far."""
        if self._log is None:
            with suppress(OSError):
                self._log = path.open("ab", buffering=0)
            self._write_log()

    def _write_log(self) -> None:
        if self._log is not None:
            text = self.hide("".join(f"{line}\n" for line in self._unlogged))
            self._unlogged.clear()
            with suppress(OSError):  # Writing the run's other files reports a full disk.
                self._log.write(text.encode(errors="backslashreplace"))

    def close_log(self) -> None:
        if self._log is not None:
            self._log.close()
            self._log = None

    @contextmanager
    def showing_warnings(self) -> Iterator[None]:
        """Inside the block, print each of runner's warnings once, as a plain line."""
        seen: set[str] = set()
        ordinary = warnings.showwarning

        def show(
            message: Warning | str,
            category: type[Warning],
            filename: str,
            lineno: int,
            file: TextIO | None = None,
            line: str | None = None,
        ) -> None:
            if not issubclass(category, RunnerWarning):
                ordinary(message, category, filename, lineno, file, line)
            elif str(message) not in seen:
                seen.add(str(message))
                self.warn(str(message))

        warnings.showwarning = show
        try:
            yield
        finally:
            warnings.showwarning = ordinary
