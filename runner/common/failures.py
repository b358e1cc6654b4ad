"""An exception as a user should see it: their own frames, and the fix where one is known."""

import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

from runner.errors import RunnerError

_OURS = str(Path(__file__).resolve().parents[1]) + os.sep
_MACHINERY = re.compile(r"(site|dist)-packages[/\\](torch|hydra|omegaconf|typer|click|numpy)[/\\]")
_FROM_WORKER = "Original Traceback (most recent call last):\n"
_FRAME = re.compile(r'  File "(.+)", line (\d+), in (.+)\n((?:    .*\n)*)')
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)
_MEMORY_ADVICE = (
    "Out of memory. Lower loader.batch_size and raise trainer.accumulate by the same factor, which "
    "gives the same update. Also: trainer.precision=bf16, a lower loader.eval_batch_size or "
    "loader.workers, or trainer.devices=N with trainer.strategy=fsdp."
)

# torch's words for common slips, and the fix for each.
_FIXES = {
    "Expected more than 1 value per channel when training": "Batch norm can't train on a batch of "
    "one row. Set loader.drop_last=true, or another loader.batch_size.",
    "does not require grad and does not have a grad_fn": "The loss doesn't depend on the weights. "
    "Look for detach(), item(), argmax() or no_grad() between the model and the loss.",
    "backward through the graph a second time": "A tensor that outlives its step, in the data or "
    "the model, still has a graph. Call detach() on it.",
}


def _is_users(filename: str) -> bool:
    in_stdlib = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
    ours = filename.startswith((_OURS, "<frozen")) or Path(filename).name == "runner"
    return not (in_stdlib or ours or _MACHINERY.search(filename))


def frames_of(error: BaseException) -> list[traceback.FrameSummary]:
    """Where it was raised, also if that was in another of the run's processes."""
    if elsewhere := getattr(error, "frames_elsewhere", None):
        return list(traceback.StackSummary.from_list(elsewhere))
    return list(traceback.extract_tb(error.__traceback__))


def _split(error: BaseException) -> tuple[list[traceback.FrameSummary], str]:
    """The frames and the message, also where torch has put a worker's frames into the message."""
    frames = frames_of(error)
    inside = [n for n, frame in enumerate(frames) if frame.filename.startswith(_OURS)]
    frames = frames[inside[0] :] if inside else frames
    message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    if _FROM_WORKER not in message:
        return frames, str(error)
    report = message.partition(_FROM_WORKER)[2]
    for file, line, name, _ in _FRAME.findall(report):
        frames.append(traceback.FrameSummary(file, int(line), name))
    return frames, _FRAME.split(report)[-1].partition(": ")[2].strip()


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [frame for frame in _split(error)[0] if _is_users(frame.filename)]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def summarise(error: BaseException) -> str:
    """The message without frames, as result.json has it."""
    message = _split(error)[1].strip()
    if isinstance(error, RunnerError):
        return message
    message = f"{type(error).__name__}: {message}".removesuffix(": ")
    if is_out_of_memory(error):
        return f"{message.splitlines()[0][:200]}\n{_MEMORY_ADVICE}"
    return "\n".join([message, *(fix for words, fix in _FIXES.items() if words in message)])


def explain(error: BaseException, debug: bool = False) -> str:
    if debug:
        return "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, RunnerError):
        return summarise(error)
    if isinstance(error, SyntaxError):
        return "".join(traceback.format_exception_only(error)).rstrip()
    frames = traceback.StackSummary.from_list(user_frames(error)[-8:])
    if not frames:
        return f"{summarise(error)}\nRun again with --debug to see where it arose."
    lines = "\n".join([summarise(error), *getattr(error, "__notes__", ())])
    return f"in your code (most recent call last):\n{''.join(frames.format())}{lines}"


def exit_code(error: BaseException) -> int:
    return getattr(error, "exit_code", 130 if isinstance(error, KeyboardInterrupt) else 1)


def without_secrets(text: str, variables: Iterable[str]) -> str:
    """Put the expression back wherever a message quotes a value from the environment."""
    for name in variables:
        value = os.environ.get(name, "")
        if len(value) >= 4 and not re.fullmatch(r"[-+\d.eE]{,7}|true|false|auto|cuda", value):
            text = text.replace(value, f"${{oc.env:{name}}}")
    return text
