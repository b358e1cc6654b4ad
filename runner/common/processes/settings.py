"""Settings of a whole process: its allocator, and its ties to its parent."""

import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from runner.common.processes.signals import STOP_SIGNALS, drop_lost_output, release_signals

CORES_VARIABLE = "RUNNER_CORES"
"""Caps the cores that a run counts as its own. A sweep sets it for each trial."""
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (share := os.environ.get(CORES_VARIABLE, "")).isdigit():
        cores = min(cores or 1, int(share))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores or 1, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):
        return cores or 1


def reuse_freed_memory() -> None:
    """Have glibc keep a step's freed activations, or every step pays to fault them in again."""
    for largest in (2**25, 2**27):  # Before 2.35, glibc takes no more than the first.
        _set_allocator(mapped_from=largest, kept=2**31 - 1)


def return_freed_memory() -> None:
    """Have glibc give a large tensor back at once. In its heap, FSDP's gathers leave holes."""
    _set_allocator(mapped_from=2**20, kept=2**24)


def _set_allocator(mapped_from: int, kept: int) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, mapped_from)
        libc.mallopt(_M_TRIM_THRESHOLD, kept)


def peak_memory() -> int:
    """This process's peak memory in bytes, or 0 where that isn't known."""
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def end_with_parent(parent: int) -> None:
    """Have this process killed when `parent` dies, even by kill -9."""
    if sys.platform == "linux" and os.getppid() == parent:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            return

    def watch() -> None:
        try:
            while True:
                os.kill(parent, 0)
                time.sleep(0.2)
        except OSError:
            os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


def start_loader_worker(parent: int, then: Callable[[int], None] | None, worker: int) -> None:
    """A DataLoader's `worker_init_fn`. `then` is the user's own, which is called last."""
    # Ctrl-C and a scheduler's SIGTERM reach the whole process group. The parent still needs its
    # workers to finish the step, and shuts them down afterwards.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    release_signals()
    if sys.platform == "linux":
        blocked = (signal.SIGTERM, signal.SIGHUP)
        signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        threading.Thread(target=_exit_when_told, args=(parent, blocked), daemon=True).start()
    end_with_parent(parent)
    if then is not None:
        then(worker)


def _exit_when_told(parent: int, numbers: tuple[int, ...]) -> None:
    """Exit on the parent's SIGTERM alone, which Python sends to remaining workers as it exits."""
    while (sent := signal.sigwaitinfo(numbers)).si_pid != parent or sent.si_signo != signal.SIGTERM:
        drop_lost_output()
    os._exit(0)
