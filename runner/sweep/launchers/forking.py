"""Starting processes as copies of this one, which has paid for imports and data."""

import atexit
import ctypes
import gc
import importlib
import multiprocessing
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from runner.common.processes import end_with_parent

_OMP_PAUSE_SOFT = 1
_THREADS_THAT_FORK_BREAKS = ("cuda", "pt_autograd")
# Importing these starts no thread and opens no device.
_SAFE_TO_IMPORT = {"runner", "torch", "numpy", "safetensors", "sympy", "rich", "PIL", "optuna"}
_SAFE_TO_IMPORT |= {"torchmetrics", "scipy", *sys.stdlib_module_names}


def ready_to_fork() -> bool:
    """Whether a copy of this process would work. It ends OpenMP's idle threads to that end."""
    if sys.platform != "linux" or sys.modules["torch"].cuda.is_initialized():
        return False
    if sum(type(thread).__name__ != "TMonitor" for thread in threading.enumerate()) > 1:
        return False  # A copy would inherit that thread's locks. tqdm's idle monitor holds none.
    try:
        threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        mapped = Path("/proc/self/maps").read_text(errors="replace") if len(threads) > 1 else ""
        # In a copy, GNU OpenMP would wait forever for threads that only the original has.
        libraries = set(re.findall(r"(?m) (/.*/libgomp[^/\n]*)$", mapped))
        paused = [ctypes.CDLL(path).omp_pause_resource_all(_OMP_PAUSE_SOFT) for path in libraries]
    except (OSError, AttributeError):
        return False
    return not any(paused) and not any(t.startswith(_THREADS_THAT_FORK_BREAKS) for t in threads)


def fork(work: Callable[[], None], log: Path, environment: dict[str, str]) -> BaseProcess:
    parent = os.getpid()

    def child() -> None:
        end_with_parent(parent)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        gc.freeze()  # Or each collection walks, and so copies, all that the imports made.
        atexit._clear()
        os.environ.update(environment)
        with log.open("ab") as file, open(os.devnull, "rb") as nothing:  # noqa: PTH123
            for source, target in ((nothing, 0), (file, 1), (file, 2)):
                os.dup2(source.fileno(), target)
        text = {"buffering": 1, "errors": "backslashreplace", "closefd": False}
        sys.stdout, sys.stderr = (os.fdopen(number, "w", **text) for number in (1, 2))  # type: ignore[call-overload]
        work()
        atexit._run_exitfuncs()

    # Not a daemon: a trial starts loader workers and ranks of its own.
    process = multiprocessing.get_context("fork").Process(target=child)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        process.start()
    return process


def import_ahead(names: Iterable[str]) -> bool:
    """Import what a trial had to, so that later ones needn't. Returns whether there was any."""
    wanted = [n for n in names if n.partition(".")[0] in _SAFE_TO_IMPORT and n not in sys.modules]
    for name in wanted:
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(name)
    return bool(wanted)


def open_files() -> set[tuple[str, str]]:
    """Those whose position a copy of this process would share. A memory map has none."""
    found = set()
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if f" {(target := link.readlink())}\n" not in mapped:
                found.add((link.name, str(target)))
    return found
