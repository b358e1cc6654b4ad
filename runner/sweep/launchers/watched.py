"""A trial's process, watched from outside. So a limit holds even if the trial hangs."""

import math
import os
import signal
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from runner.common.files.atomic import writing
from runner.common.processes.children import Child
from runner.common.processes.watchdog import GRACE_VARIABLE, grace_seconds
from runner.common.secrets import Secrets
from runner.errors import StoreError
from runner.sweep.launchers.base import TrialExit
from runner.sweep.trial import SHOW_STACK, TrialSpec

_LEAST_SECONDS_TO_SAVE = 5
_CHUNK = 2**20


class WatchedTrial:
    """Every launcher runs one of these beside each trial, and calls `poll` until it has ended.

    Args:
        start: Starts the process, given the file that it is to print to.
        environment: The variables that the process has besides ours.
        spent: The seconds that earlier attempts have used of its time.
    """

    def __init__(
        self,
        spec: TrialSpec,
        start: Callable[[Path], Child],
        environment: Mapping[str, str],
        spent: float = 0,
    ) -> None:
        secrets = Secrets(spec.config.environment, {**os.environ, **environment})
        self._log = FilteredLog(spec.log, secrets) if secrets else None
        self._unfiltered = None if secrets else spec.log
        self._child = start(self._log.path if self._log else spec.log)
        self._began, self._minutes = time.monotonic() - spent, spec.minutes or math.inf
        self._grace = float(environment.get(GRACE_VARIABLE) or grace_seconds())
        self._kill_at = math.inf
        self._stopping = self._timed_out = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def stop(self, seconds: float = math.inf) -> None:
        """Ask it to save and leave. It is killed after the grace time, or `seconds` if less."""
        if not self._stopping:
            self._stopping, self._kill_at = True, time.monotonic() + min(seconds, self._grace)
            self._child.send_signal()

    def kill(self) -> None:
        if self._child.poll() is None and self._child.process.pid:
            kill_descendants(self._child.process.pid)
        self._child.kill()
        self._close_log()

    def poll(self) -> TrialExit | None:
        """None while it runs."""
        if self._log:
            self._log.copy()
        if (code := self._child.poll()) is not None:
            self._close_log()
            return self._overtime() if self._timed_out else TrialExit.of(code)
        limit = self._minutes * 60
        if self.seconds > limit and not self._stopping:
            self._timed_out = True
            if SHOW_STACK:
                self._child.send_signal(SHOW_STACK)
            self.stop(max(_LEAST_SECONDS_TO_SAVE, limit))
        if time.monotonic() > self._kill_at:
            self.kill()
        return None

    def _overtime(self) -> TrialExit:
        reason = (
            f"It took longer than sweep.trial_minutes={self._minutes:g}, and was stopped. "
            "A resume continues it from its last checkpoint."
        )
        return TrialExit(reason, timed_out=True)

    def _close_log(self) -> None:
        log, self._log = self._log, None
        if log:
            log.close()
        elif self._unfiltered:  # A URL in what the trial printed may still have a password.
            Secrets(()).hide_in(self._unfiltered)


class FilteredLog:
    """A private file for a process to print to, from which `copy` fills the log.

    It takes no thread, and unlike a pipe it never holds the process up.
    """

    def __init__(self, log: Path, secrets: Secrets) -> None:
        descriptor, name = tempfile.mkstemp(prefix="runner-", suffix=".log")
        self.path, self._source = Path(name), os.fdopen(descriptor, "rb", 0)
        self._log, self._secrets, self._held = log, secrets, b""

    def copy(self) -> bool:
        """Returns whether there was anything new."""
        if new := self._source.read(_CHUNK):
            content = self._held + new
            end = self._secrets.settled(content)
            self._write(content[:end])
            self._held = content[end:]
        return bool(new)

    def close(self) -> None:
        while self.copy():
            pass
        self._write(self._held)
        self._source.close()
        self.path.unlink(missing_ok=True)

    def _write(self, content: bytes) -> None:
        # A run reports a full disk itself.
        with suppress(OSError, StoreError), writing(self._log), self._log.open("ab") as file:
            file.write(self._secrets.hide_bytes(content))


def kill_descendants(pid: int) -> None:
    """On Linux. Ranks and loader workers end with their parent, but a user's programs don't."""
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for listing in Path(f"/proc/{parent}/task").glob("*/children"):
                found += map(int, listing.read_text().split())
    for each in found if found[1:] else ():  # Parents first, or they would report the deaths.
        with suppress(OSError):
            os.kill(each, signal.SIGKILL)
