"""Debugging the user's code: `breakpoint()` under a live display, and `--pdb`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from traceback import walk_tb
from types import TracebackType

from runner.common.failures import arose_elsewhere, is_users_file
from runner.errors import RunnerError

POST_MORTEM = ContextVar("post_mortem", default=False)
"""Whether the command was given `--pdb`."""


@contextmanager
def before_breakpoint(pause: Callable[[], None]) -> Iterator[None]:
    """In the block, `breakpoint()` calls `pause` first."""
    ordinary = sys.breakpointhook

    class Hook:
        @property  # A method would be on the stack, and the debugger would open in it.
        def __call__(self) -> Callable[..., object]:
            pause()
            return ordinary

    sys.breakpointhook = Hook()
    try:
        yield
    finally:
        sys.breakpointhook = ordinary


def post_mortem(error: BaseException, say: Callable[[str], None]) -> None:
    """Open pdb in the user's innermost frame, of the error or of what caused it."""
    import pdb

    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    if any(map(arose_elsewhere, chain)):
        say("--pdb can't reach another process. Add loader.workers=0 trainer.devices=1.")
    elif found := next(filter(None, (_ending_in_own(each.__traceback__) for each in chain)), None):
        if type(error).__name__ != "BdbQuit":
            pdb.post_mortem(found)
    elif isinstance(error, RunnerError):
        say("--pdb has nothing to open, as the error didn't arise in your code.")
    else:
        pdb.post_mortem(error.__traceback__)


def _ending_in_own(entry: TracebackType | None) -> TracebackType | None:
    """The traceback without the libraries' frames at its end. None if it has no others."""
    kept = None
    for frame, line in reversed(list(walk_tb(entry))):
        file = frame.f_code.co_filename
        if kept or (is_users_file(file) and "-packages" not in file):
            kept = TracebackType(kept, frame, frame.f_lasti, line)
    return kept
