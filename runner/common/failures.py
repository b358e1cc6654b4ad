"""An exception as a user should see it: their own frames, and the fix where one is known."""

import errno
import json
import os
import pickle
import re
import sys
import sysconfig
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from runner.common.secrets import hide
from runner.errors import RunnerError, UserError

_Frame = tuple[str, int, str, str | None]
"""A file, line number, function and line of code."""
_RUNNER_FOLDER = str(Path(__file__).resolve().parents[1]) + os.sep
_LIBRARY_FILE = re.compile(
    r"(site|dist)-packages[/\\](torch|hydra|omegaconf|typer|click|numpy)[/\\]"
)
_FROM_WORKER = "Original Traceback (most recent call last):\n"
_FRAME = re.compile(r'  File "(.+)", line (\d+), in (.+)\n((?:    .*\n)*)')
_NO_MEMORY = re.compile(
    r"(?i)out ?of ?memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC(ATION)?_FAILED"
    r"|^RuntimeError: Invalid buffer size"  # MPS's words for one tensor that is too large.
)
OUT_OF_MEMORY = "Out of memory."
"""A note on an exception that starts with these words replaces the usual advice."""
LESS_MEMORY = "trainer.precision=bf16, trainer.recompute, or trainer.strategy=fsdp on more devices."
_MEMORY_ADVICE = (
    f"{OUT_OF_MEMORY} Set a lower trainer.micro_batch, which gives the same update. Or try a lower "
    f"loader.batch_size or loader.workers, {LESS_MEMORY}"
)

# torch's messages for common mistakes, which have no types of their own, and the fix for each.
_FIXES = {
    "Expected more than 1 value per channel when training": "Batch norm can't train on a batch of "
    "one row. Set loader.drop_last=true, or another loader.batch_size.",
    "does not require grad and does not have a grad_fn": "The loss doesn't depend on the weights. "
    "Look for detach(), item(), argmax() or no_grad() between the model and the loss.",
    "backward through the graph a second time": "A tensor that outlives its step, in the data or "
    "the model, still has a graph. Call detach() on it.",
    "BdbQuit": "The debugger was quit, or had no terminal. A sweep's trials, a loader's workers "
    "and the processes of trainer.devices have none.",
}


def is_users_file(filename: str) -> bool:
    in_stdlib = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
    ours = filename.startswith((_RUNNER_FOLDER, "<frozen")) or Path(filename).name == "runner"
    return not (in_stdlib or ours or _LIBRARY_FILE.search(filename))


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised in another process."""

    def __init__(self, text: str, frames: Iterable[_Frame] = ()) -> None:
        super().__init__(text)
        self.frames = frames


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    if isinstance(error.__cause__, RemoteTraceback):
        return list(traceback.StackSummary.from_list(error.__cause__.frames))
    return list(traceback.extract_tb(error.__traceback__))


def _frames_and_message(error: BaseException) -> tuple[list[traceback.FrameSummary], str]:
    """The frames and the message, also where torch has put a worker's frames into the message."""
    frames = _frames(error)
    inside = [n for n, frame in enumerate(frames) if frame.filename.startswith(_RUNNER_FOLDER)]
    frames = frames[inside[0] :] if inside else frames
    message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    if _FROM_WORKER not in message:
        return frames, str(error)
    report = message.partition(_FROM_WORKER)[2]
    for file, line, name, _ in _FRAME.findall(report):
        frames.append(traceback.FrameSummary(file, int(line), name))
    return frames, _FRAME.split(report)[-1].partition(": ")[2].strip()


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [frame for frame in _frames_and_message(error)[0] if is_users_file(frame.filename)]


def arose_elsewhere(error: BaseException) -> bool:
    """Whether the error was raised in another process, such as a loader's worker."""
    return isinstance(error.__cause__, RemoteTraceback) or _FROM_WORKER in str(error)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(
        _NO_MEMORY.search(f"{type(error).__name__}: {error}")
    )


def summarise(error: BaseException) -> str:
    """The message without frames, as result.json has it."""
    message = _frames_and_message(error)[1].strip()
    if isinstance(error, RunnerError):
        return message
    message = f"{type(error).__name__}: {message}".removesuffix(": ")
    if is_out_of_memory(error):
        notes = [n for n in getattr(error, "__notes__", ()) if n.startswith(OUT_OF_MEMORY)]
        return "\n".join([message.splitlines()[0][:200], *(notes or [_MEMORY_ADVICE])])
    return "\n".join([message, *(fix for words, fix in _FIXES.items() if words in message)])


def explain(error: BaseException, debug: bool = False) -> str:
    if debug:
        return "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, RunnerError):
        return summarise(error)
    if isinstance(error, SyntaxError):
        return "".join(traceback.format_exception_only(error)).rstrip()
    if name := _overlong_name(error):
        return f"This is too long for the name of a file: {name[:60]}..."
    frames = traceback.StackSummary.from_list(user_frames(error)[-8:])
    if not frames:
        return f"{summarise(error)}\nRun again with --debug to see where it arose."
    summary = summarise(error)
    lines = "\n".join([summary, *(n for n in getattr(error, "__notes__", ()) if n not in summary)])
    return f"in your code (most recent call last):\n{''.join(frames.format())}{lines}"


def _overlong_name(error: BaseException) -> str:
    """The name that is too long for a file, or "". Any key or option may be looked up on disk."""
    if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG and not user_frames(error):
        return max(Path(str(error.filename or "")).parts, key=len, default="")
    return ""


def exit_code(error: BaseException) -> int:
    if _overlong_name(error):
        return UserError.exit_code
    return getattr(error, "exit_code", 130 if isinstance(error, KeyboardInterrupt) else 1)


@dataclass(frozen=True)
class Failure:
    """An exception in a form that can pass between processes. A pickle alone loses its frames."""

    time: float
    classes: list[tuple[str, str]]
    """The module and name of the exception's class, and then of each base."""
    message: str
    notes: list[str]
    exit_code: int
    frames: list[_Frame]
    traceback: str
    pickled: bytes = b""
    """The exception itself, passed only from a child to its parent. `to_json` leaves it out."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        classes = [(kind.__module__, kind.__name__) for kind in type(error).__mro__]
        frames = [(f.filename, f.lineno or 0, f.name, f.line) for f in _frames(error)]
        notes, whole = list(getattr(error, "__notes__", ())), explain(error, debug=True)
        code = exit_code(error)
        return cls(time.time(), classes, str(error), notes, code, frames, whole, pickled)

    def to_json(self) -> str:
        """The failure for other machines. Secrets are hidden, as the store is on the network."""
        texts = {"message": hide(self.message), "traceback": hide(self.traceback)}
        return json.dumps(vars(self) | texts | {"pickled": None}, default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"frames": list(map(tuple, fields["frames"])), "pickled": b""})

    def error(self, process: str = "another process") -> BaseException:
        """The original exception if it unpickles here, or else an imitation with its message."""
        error = self._unpickled() or self._imitated()
        error.__cause__ = RemoteTraceback(f"in {process}:\n{self.traceback}", self.frames)
        return error

    def _unpickled(self) -> BaseException | None:
        with suppress(Exception):
            if self.pickled and str(error := pickle.loads(self.pickled)) == self.message:
                return error
        return None

    def _imitated(self) -> BaseException:
        """An instance of a subclass of the nearest imported class. No constructor is called."""
        members = {"__str__": lambda _: self.message, "exit_code": self.exit_code}
        for module, name in (*self.classes, ("builtins", "Exception")):
            base = getattr(sys.modules.get(module), "__dict__", {}).get(name)
            if isinstance(base, type) and issubclass(base, BaseException):
                with suppress(TypeError):
                    kind = type(self.classes[0][1], (base,), members | {"__module__": module})
                    error: BaseException = kind.__new__(kind)  # type: ignore[call-overload]
                    break
        error.args, error.__notes__ = (self.message,), self.notes
        return error
