"""What a sweep asks of a launcher."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.common.processes.children import describe_exit
from runner.common.processes.settings import CORES_VARIABLE

if TYPE_CHECKING:
    from runner.config import Config
    from runner.config.settings import SweepSettings
    from runner.sweep.checks import Example
    from runner.sweep.folder import SweepFolder
    from runner.sweep.same_data import Witness
    from runner.sweep.trial import TrialSpec

_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS")


@dataclass(frozen=True)
class Requirements:
    """What the trials need. Where they differ, it is the most that any of them does."""

    sweep_id: str | None
    options: SweepSettings
    examples: Sequence[Example]
    """A few of the trials, with every listed value among them."""
    count: float
    """How many trials there are to run."""

    @property
    def environment(self) -> set[str]:
        """The names of the variables that their configs read."""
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
        return self.devices * max(config.settings.loader.workers for _, config in self.examples)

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
    """Whether the reason also explains a trial that saved and left on a signal."""
    timed_out: bool = False
    """Whether it was stopped at `sweep.trial_minutes`."""

    @classmethod
    def of(cls, code: int) -> TrialExit:
        return cls(f"The process {describe_exit(code, 'Lower sweep.jobs or loader.batch_size.')}")


class Launcher(ABC):
    """Runs trials somewhere. A sweep calls the methods in the order in which they stand here."""

    poll_seconds = 0.01
    jobs = 1
    """How many trials may be under way at once."""

    def check(self, needs: Requirements) -> None:
        """Raise for the mistakes that this launcher can find beyond those in the configs."""

    def first_outdated(self, witnesses: Sequence[Witness]) -> int | None:
        """The number of one whose data now reads otherwise, if this machine can tell."""
        return None

    def has_data_for(self, config: Config) -> bool:
        """Whether the trial gets data that was read before the sweep's first trial."""
        return False

    @abstractmethod
    def open(self, folder: SweepFolder, needs: Requirements) -> str:
        """Get ready, and end any trial that an earlier command left. Says where trials will run."""

    @abstractmethod
    def start(self, order: TrialSpec) -> None: ...

    @abstractmethod
    def ended(self) -> dict[int, TrialExit]:
        """The trials that have ended since the last call, by number."""

    def preload(self, modules: Sequence[str]) -> None:
        """A trial had to import these modules, so later ones will too."""

    @abstractmethod
    def stop(self) -> None:
        """Ask every trial to save and leave. It is called again until they all have."""

    def kill(self) -> None:
        """The time to stop has run out. End the trials that can be ended at once."""

    def close(self) -> None:
        """Release everything. Any trial that is still there is ended."""
