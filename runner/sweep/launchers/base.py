"""What a sweep asks of a launcher, and how every launcher watches a trial's process."""

from __future__ import annotations

import math
import os
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.files.atomic import writing
from runner.common.processes.children import Child, describe_exit
from runner.common.processes.settings import CORES_VARIABLE
from runner.common.processes.signals import GRACE_VARIABLE, grace_seconds
from runner.common.secrets import Secrets
from runner.errors import StoreError
from runner.sweep.trial import SHOW_STACK, TrialSpec, kill_descendants

if TYPE_CHECKING:
    from runner.config import Config
    from runner.config.settings import SweepSettings
    from runner.experiment.provenance.record import DataReading
    from runner.sweep.checks import Example
    from runner.sweep.folder import SweepFolder

_LEAST_SECONDS_TO_SAVE = 5
_OVERTIME = (
    "It took longer than sweep.trial_minutes={:g}, and was stopped. "
    "A resume continues it from its last checkpoint."
)
_CHUNK = 2**20
_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS")


class Launcher(ABC):
    """Runs trials somewhere. A sweep calls the methods in the order in which they stand here."""

    poll_seconds = 0.01
    is_local = False
    """Whether trials run on this machine, with this user's cache folder."""
    shares_files = True
    """Whether trials see this machine's copy of a sweep that is in a bucket."""
    jobs = 1
    """How many trials may be under way at once."""

    def check(self, needs: Requirements) -> None:
        """Raise for the mistakes that this launcher can find beyond those in the configs."""

    def first_with_changed_data(self, readings: Sequence[DataReading]) -> int | None:
        """The first of these trials whose data now reads otherwise, if this machine can tell."""
        return None

    def has_data_for(self, config: Config) -> bool:
        """Whether the trial gets data that was read before the sweep's first trial."""
        return False

    @abstractmethod
    def open(self, folder: SweepFolder, needs: Requirements) -> str:
        """Get ready, and end any trial that an earlier command left. Says where trials will run."""

    @abstractmethod
    def start(self, spec: TrialSpec) -> None: ...

    @abstractmethod
    def ended(self) -> dict[int, TrialExit]:
        """The trials that have ended since the last call, by number."""

    def preload(self, modules: Sequence[str]) -> None:
        """Import modules that one trial needed, if that makes later trials start sooner."""

    @abstractmethod
    def stop(self) -> None:
        """Ask every trial to save and exit. The sweep repeats this until they all have."""

    def kill(self) -> None:
        """The time to stop has run out. End the trials that can be ended at once."""

    def close(self) -> None:
        """Release everything. Any trial that is still there is ended."""


@dataclass(frozen=True)
class Requirements:
    """What the trials need. Where they differ, the largest need counts."""

    sweep_id: str | None
    options: SweepSettings
    examples: Sequence[Example]
    """A few of the trials, with every listed value among them."""
    count: float
    """How many trials there are to run."""

    @property
    def environment(self) -> set[str]:
        """The names of the variables that the trials' configs read."""
        return {name for _, config in self.examples for name in config.environment}

    @property
    def device_names(self) -> set[str]:
        return {config.settings.trainer.device for _, config in self.examples}

    @property
    def names_gpu(self) -> bool:
        return any(name.startswith("cuda") for name in self.device_names)

    @property
    def devices(self) -> int:
        return max(config.settings.trainer.devices for _, config in self.examples)

    @property
    def workers(self) -> int:
        """With `auto`, a trial's workers use the cores that it has anyway."""
        counts = (config.settings.loader.workers for _, config in self.examples)
        return self.devices * max(0 if n == "auto" else n for n in counts)

    @property
    def cores(self) -> int:
        threads = (config.settings.trainer.threads for _, config in self.examples)
        return self.devices * max(1 if n == "auto" else n for n in threads) + self.workers

    def jobs(self, room: int) -> int:
        """How many trials to run at once, where there is `room` for so many."""
        wanted = room if self.options.jobs == "auto" else self.options.jobs
        return int(max(1, min(wanted, self.count)))

    def thread_limits(self, cores: int) -> dict[str, str]:
        """The environment that keeps a trial to `cores`, its loaders' workers included."""
        cores = max(1, cores - self.workers)
        each = max(1, cores // self.devices)
        limits = {CORES_VARIABLE: str(cores), "OPENBLAS_NUM_THREADS": str(each)}
        for name in _THREAD_VARIABLES:
            if (asked := os.environ.get(name, "")).isdigit():
                limits[name] = str(min(int(asked), each))
        return limits


@dataclass(frozen=True)
class TrialExit:
    """How a trial's process ended. It matters only if the trial left no result of its own."""

    reason: str
    lost: bool = False
    """Whether the machine was at fault, so that the trial is to be tried again."""
    explains_signal: bool = False
    """Whether the reason also explains a trial that saved and exited on a signal."""
    timed_out: bool = False
    """Whether the trial was stopped at `sweep.trial_minutes`."""


class WatchedTrial:
    """A trial's process, watched from outside, so that a limit holds even if the trial hangs.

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
        """Ask the trial to save and exit. It has the grace time, or `seconds` if that is less."""
        if not self._stopping:
            self._stopping, self._kill_at = True, time.monotonic() + min(seconds, self._grace)
            self._child.send_signal()

    def kill(self) -> None:
        if self._child.poll() is None and self._child.process.pid:
            kill_descendants(self._child.process.pid)
        self._child.kill()
        self._close_log()

    def poll(self) -> TrialExit | None:
        """How the trial ended, or None while it runs."""
        if self._log:
            self._log.copy()
        if (code := self._child.poll()) is not None:
            self._close_log()
            if self._timed_out:
                return TrialExit(_OVERTIME.format(self._minutes), timed_out=True)
            advice = "Lower sweep.jobs or loader.batch_size."
            return TrialExit(f"The process {describe_exit(code, advice)}")
        limit = self._minutes * 60
        if self.seconds > limit and not self._stopping:
            self._timed_out = True
            if SHOW_STACK:
                self._child.send_signal(SHOW_STACK)
            self.stop(max(_LEAST_SECONDS_TO_SAVE, limit))
        if time.monotonic() > self._kill_at:
            self.kill()
        return None

    def wait(self) -> TrialExit:
        """Poll until the trial ends. A blocking wait holds a lock that signal handlers may need."""
        while (exit := self.poll()) is None:
            time.sleep(0.05)
        return exit

    def _close_log(self) -> None:
        log, self._log = self._log, None
        if log:
            log.close()
        elif self._unfiltered:  # A URL in what the trial printed may still have a password.
            Secrets(()).hide_in(self._unfiltered)


class FilteredLog:
    """A private file for a process to print to, from which `copy` fills the log.

    This needs no thread, and unlike a pipe it never holds the process up.
    """

    def __init__(self, log: Path, secrets: Secrets) -> None:
        descriptor, name = tempfile.mkstemp(prefix="runner-", suffix=".log")
        self.path, self._source = Path(name), os.fdopen(descriptor, "rb", 0)
        self._log, self._secrets, self._held = log, secrets, b""

    def copy(self) -> bool:
        """Copy new output to the log, with secrets hidden. Returns whether there was any."""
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
