"""What a Slurm job runs."""

import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from typing import Any

from runner.common.files import read_json
from runner.errors import StoreError
from runner.sweep import trial
from runner.sweep.launchers.base import Ending

_SECONDS_FOR_SECOND_SIGNAL = 3


@dataclass
class Attempt:
    order: trial.Order
    environment: dict[str, str]
    home: Path

    def __call__(self) -> Ending:
        from submitit import JobEnvironment

        # Slurm's warning goes to every process of the job, and must not kill the trial. Ignoring
        # is inherited, where a handler is not.
        warning = JobEnvironment._usr_sig()
        requeue = signal.signal(warning, signal.SIG_IGN)
        self._process: Popen[bytes] = trial.spawn(self.order, self.environment, self.home)
        signal.signal(signal.SIGTERM, lambda *_: self._process.terminate())
        signal.signal(warning, requeue)
        while self._process.poll() is None:  # Not wait(), whose lock `checkpoint` would need.
            time.sleep(0.05)
        with suppress(StoreError):
            if read_json(self.order.outcome)["status"] == "interrupted":
                time.sleep(_SECONDS_FOR_SECOND_SIGNAL)  # A preemption's warning follows SIGTERM.
        return Ending.of(self._process.returncode)

    def checkpoint(self) -> Any:
        """submitit calls this on the warning, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        if process := getattr(self, "_process", None):
            process.terminate()
            while process.poll() is None:
                time.sleep(0.05)
        return DelayedSubmission(Attempt(self.order, self.environment, self.home))
