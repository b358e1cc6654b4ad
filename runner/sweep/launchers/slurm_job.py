"""What a Slurm job runs."""

import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

from runner.common.child_process import Child
from runner.common.status import Status
from runner.sweep import trial
from runner.sweep.launchers.base import TrialExit

_SECONDS_FOR_SECOND_SIGNAL = 3


@dataclass
class Attempt:
    """A trial's time in one job. submitit pickles it, and calls it on the node."""

    spec: trial.TrialSpec
    environment: dict[str, str]
    workdir: Path
    child: Child | None = None

    def __call__(self) -> TrialExit:
        from submitit import JobEnvironment

        # Slurm's warning goes to every process of the job, and must not kill the trial. Ignoring
        # is inherited, where a handler is not.
        warning = JobEnvironment._usr_sig()
        requeue = signal.signal(warning, signal.SIG_IGN)
        self.child = child = trial.spawn(self.spec, self.environment, self.workdir)
        signal.signal(signal.SIGTERM, lambda *_: child.send_signal())
        signal.signal(warning, requeue)
        code = _wait(child)
        if (report := self.spec.read_report()) and report.status == Status.INTERRUPTED:
            time.sleep(_SECONDS_FOR_SECOND_SIGNAL)  # A preemption's warning follows SIGTERM.
        return TrialExit.of(code)

    def checkpoint(self) -> object:
        """submitit calls this from the warning's handler, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        if self.child is not None:
            self.child.send_signal()
            _wait(self.child)
        return DelayedSubmission(replace(self, child=None))


def _wait(child: Child) -> int:
    """By polling, as a blocking wait holds a lock that `checkpoint` would need."""
    while (code := child.poll()) is None:
        time.sleep(0.05)
    return code
