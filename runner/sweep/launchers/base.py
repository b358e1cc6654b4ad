"""What a sweep asks of a launcher."""

from __future__ import annotations

import signal
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.sweep.checks import Example
    from runner.sweep.folder import SweepFolder
    from runner.sweep.trial import Order

_SIGNAL_ADVICE = {
    "SIGKILL": " If nobody killed it, it ran out of memory: lower sweep.jobs or loader.batch_size.",
    "SIGSEGV": " That is a segmentation fault in native code.",
}


@dataclass(frozen=True)
class Needs:
    """What the trials ask for. Where they differ, it is the most that any of them does."""

    sweep: str
    """Its id."""
    examples: Sequence[Example]
    """A few of the trials, with every listed value among them."""
    count: float
    jobs: int | None
    """sweep.jobs, unless that is auto."""
    learns: bool
    """Whether later trials gain from the results of earlier ones."""

    def values(self, key: str) -> list[Any]:
        return [config[key] for _, config in self.examples]

    @property
    def devices(self) -> int:
        return max(self.values("trainer.devices"))

    @property
    def workers(self) -> int:
        return self.devices * max(self.values("loader.workers"))

    @property
    def cores(self) -> int:
        threads = max(1 if each == "auto" else each for each in self.values("trainer.threads"))
        return self.devices * threads + self.workers

    @property
    def insists_on_gpu(self) -> bool:
        return any(device.startswith("cuda") for device in self.values("trainer.device"))


@dataclass(frozen=True)
class Ending:
    """How a trial's process ended. It matters only if the trial left no result of its own."""

    reason: str
    lost: bool = False
    """Whether the machine was at fault, so that the trial deserves another go."""
    definite: bool = False
    """Whether the reason also explains a trial that saved and left on a signal."""

    @classmethod
    def of(cls, code: int) -> Ending:
        if code >= 0:
            return cls(f"The process ended early, with exit code {code}.")
        name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
        return cls(f"The process was killed by {name}.{_SIGNAL_ADVICE.get(name, '')}")


class Launcher(ABC):
    pause = 0.01
    """Seconds between two looks at the trials."""
    jobs = 1
    """How many trials may be under way at once."""

    def rehearse(self, needs: Needs) -> None:
        """Raise for the mistakes that this launcher can find beyond those in the configs."""

    @abstractmethod
    def open(self, folder: SweepFolder, needs: Needs) -> str:
        """Get ready, with no trial of an earlier sitting left. Returns where trials will run."""

    @abstractmethod
    def start(self, order: Order) -> None: ...

    @abstractmethod
    def ended(self) -> dict[int, Ending]:
        """The trials that have ended since the last call, by number."""

    @abstractmethod
    def stop(self) -> None:
        """Ask every trial to save and leave. It is asked again until they all have."""

    def learn(self, imported: Sequence[str]) -> None:
        """The modules that a trial had to import."""

    def close(self) -> None:
        """Release everything. Any trial that is still there is ended."""
