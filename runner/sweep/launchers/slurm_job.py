"""What a Slurm job runs."""

import signal
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from runner.common.status import Status
from runner.sweep import trial
from runner.sweep.launchers.base import TrialExit
from runner.sweep.launchers.watched import WatchedTrial

_SECONDS_FOR_SECOND_SIGNAL = 3


@dataclass
class Attempt:
    """A trial's time in one job. submitit pickles it, and calls it on the node."""

    spec: trial.TrialSpec
    environment: dict[str, str]
    workdir: Path
    spent: float = 0
    """The seconds that it ran before it was requeued."""
    watched: WatchedTrial | None = None

    def __call__(self) -> TrialExit:
        from submitit import JobEnvironment

        # Slurm's warning goes to every process of the job, and must not kill the trial. Ignoring
        # is inherited, where a handler is not.
        warning = JobEnvironment._usr_sig()
        requeue = signal.signal(warning, signal.SIG_IGN)
        start = partial(trial.spawn, self.spec, self.environment, self.workdir)
        self.watched = watched = WatchedTrial(self.spec, start, self.environment, self.spent)
        signal.signal(signal.SIGTERM, lambda *_: watched.stop())
        signal.signal(warning, requeue)
        exit, report = _wait(watched), self.spec.read_report()
        if report and report.status == Status.INTERRUPTED and not exit.timed_out:
            time.sleep(_SECONDS_FOR_SECOND_SIGNAL)  # A preemption's warning follows SIGTERM.
        return exit

    def checkpoint(self) -> object:
        """submitit calls this from the warning's handler, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        if self.watched is None:
            return DelayedSubmission(self)
        self.watched.stop()
        _wait(self.watched)
        return DelayedSubmission(replace(self, spent=self.watched.seconds, watched=None))


def _wait(watched: WatchedTrial) -> TrialExit:
    """By polling, as a blocking wait holds a lock that `checkpoint` would need."""
    while (exit := watched.poll()) is None:
        time.sleep(0.05)
    return exit
