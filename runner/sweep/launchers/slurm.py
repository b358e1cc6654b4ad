"""Trials as Slurm jobs, through submitit."""

from __future__ import annotations

import getpass
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.processes.settings import usable_cores
from runner.common.processes.signals import GRACE_VARIABLE, grace_seconds
from runner.common.secrets import Secrets
from runner.common.status import Status
from runner.errors import ConfigError, RunnerError, import_extra, warn
from runner.sweep import trial
from runner.sweep.folder import SweepFolder
from runner.sweep.launchers.base import Launcher, Requirements, TrialExit, WatchedTrial

if TYPE_CHECKING:
    import submitit

_SECONDS_FOR_SECOND_SIGNAL = 3
_SECONDS_BETWEEN_QUERIES = (2, 30)
"""The shortest wait, while jobs are coming and going, and the longest."""
_SECONDS_TO_REQUEUE = 30
_JOBS, _ADAPTIVE_JOBS = 64, 8
"""Searches and pruners learn from earlier trials, so they get fewer jobs at once."""
_LOST = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
_REASONS = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "ran out of time. Raise launcher.minutes or launcher.requeues",
    "OUT_OF_MEMORY": "ran out of memory. Raise launcher.memory_gb",
}
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
"""Variables that say how to reach the cluster, and don't describe a job."""
_ENDED = {*_LOST, *_REASONS, "COMPLETED", "FAILED", "DEADLINE"}


class Slurm(Launcher):
    """Submits each trial as a job. conf/launcher/slurm.yaml explains the arguments."""

    poll_seconds = 0.1

    def __init__(
        self,
        partition: str | None = None,
        account: str | None = None,
        minutes: int = 60,
        cpus: int | None = None,
        gpus: int | None = None,
        memory_gb: float | None = None,
        requeues: int = 20,
        warning_seconds: int = 90,
        setup: Sequence[str] = (),
        sbatch: dict[str, object] | None = None,
        cluster: str = "slurm",
    ) -> None:
        if cluster not in ("slurm", "local"):
            raise ConfigError(f"launcher.cluster must be slurm or local, not '{cluster}'.")
        if not 0 < warning_seconds < minutes * 60:
            raise ConfigError(
                f"launcher.warning_seconds is {warning_seconds}, which leaves no time to train in "
                f"launcher.minutes={minutes}. Lower it, or raise the minutes."
            )
        self.cpus, self.gpus, self.requeues = cpus, gpus, requeues
        self.is_slurm = cluster == "slurm"
        self._parameters: dict[str, object] = {"signal_delay_s": warning_seconds, "setup": [*setup]}
        if self.is_slurm:
            memory = None if memory_gb is None else f"{round(memory_gb * 1024)}M"
            self._parameters |= {"time": minutes, "partition": partition, "account": account}
            self._parameters |= {"mem": memory, "wckey": None, "ntasks_per_node": 1}
            self._parameters["additional_parameters"] = {"requeue": True} | (sbatch or {})
        else:
            self._parameters["timeout_min"] = minutes
        self._grace = max(grace_seconds(), warning_seconds - _SECONDS_TO_REQUEUE)
        self._jobs: dict[int, submitit.Job[TrialExit]] = {}
        self._refused: dict[int, TrialExit] = {}
        self._accepted_any = False
        self._cancelled: set[str] = set()
        self._queried_at = self._changed_at = time.monotonic()

    def open(self, folder: SweepFolder, needs: Requirements) -> str:
        submitit = import_extra("submitit", "slurm")
        if self.is_slurm and not all(map(shutil.which, ("sbatch", "srun", "squeue", "scancel"))):
            raise ConfigError(
                "launcher=slurm needs sbatch, which isn't on the PATH. Run this on a login node, "
                "or try it out on this machine with launcher.cluster=local."
            )
        cpus, gpus = self.cpus or needs.cores, self.gpus
        if gpus is None:
            gpus = needs.devices if needs.names_gpu else 0
        learns = needs.options.sampler in ("auto", "tpe") or needs.options.pruner
        room = _ADAPTIVE_JOBS if learns else _JOBS
        self.jobs = needs.jobs(room if self.is_slurm else usable_cores() // cpus)
        self._limits = needs.thread_limits(cpus) | {GRACE_VARIABLE: str(self._grace)}
        self._secrets, self._job_name = Secrets(needs.environment), f"runner-{needs.sweep_id}"
        kind = submitit.SlurmExecutor if self.is_slurm else submitit.LocalExecutor
        self._executor = kind(folder.jobs, max_num_timeout=self.requeues)
        own = {"cpus_per_task": cpus, "gpus_per_node": gpus or None, "job_name": self._job_name}
        own = own if self.is_slurm else {"gpus_per_node": gpus}
        self._executor.update_parameters(**self._parameters, **own, stderr_to_stdout=True)
        if self.is_slurm:
            self._end_leftovers()
        place = "Slurm" if self.is_slurm else "submitit's local executor"
        return f"on {place} with {cpus} CPU{f', {gpus} GPU' if gpus else ''} each"

    def _end_leftovers(self) -> None:
        """Cancel jobs that outlived a killed sweep. Their trials save, and resume as new jobs."""
        while (states := self._states()) is None or set(states.values()) - _ENDED:
            if states is None:
                raise RunnerError("Slurm doesn't answer. Check that `squeue` works here.")
            self._cancel([job for job, state in states.items() if state not in _ENDED])
            time.sleep(_SECONDS_BETWEEN_QUERIES[0])

    def start(self, spec: trial.TrialSpec) -> None:
        from submitit.core.utils import FailedJobError

        try:
            with _outside_allocation():
                job = self._executor.submit(Attempt(spec, self._limits, Path.cwd()))
        except FailedJobError as error:
            reason = f"Slurm refused the job: {str(error).strip()}"
            if not self._accepted_any:
                raise ConfigError(f"{reason}\nCheck the keys under `launcher`.") from None
            # A job limit or a busy controller refused the job. Leave the running jobs alone.
            self._refused[spec.number] = TrialExit(reason, lost=True)
            self.jobs = max(1, len(self._jobs))
        else:
            self._jobs[spec.number], self._accepted_any = job, True
            self._secrets.hide_in(job.paths.submission_file)  # Slurm runs a copy of its own.
        self._changed_at = time.monotonic()

    def _states(self) -> dict[str, str] | None:
        """Each job's state from squeue, which, unlike submitit's sacct, needs no database."""
        command = ["squeue", "--all", "--noheader", "--states=all", "--format=%i %T"]
        self._queried_at = time.monotonic()
        answer = _call([*command, f"--name={self._job_name}", f"--user={getpass.getuser()}"])
        lines = answer.stdout.splitlines()
        return None if answer.returncode else dict(line.split()[:2] for line in lines)

    def ended(self) -> dict[int, TrialExit]:
        if self.is_slurm:
            least, most = _SECONDS_BETWEEN_QUERIES
            wait = min(most, max(least, (time.monotonic() - self._changed_at) / 10))
            if time.monotonic() - self._queried_at < wait:
                return {}
            if (states := self._states()) is None:
                warn("squeue failed. The jobs go on, and it will be asked again.")
                return {}
        else:
            states = {job.job_id: "RUNNING" for job in self._jobs.values() if not job.done()}
        ended = [n for n, job in self._jobs.items() if states.get(job.job_id, "FAILED") in _ENDED]
        exits, self._refused = self._refused, {}
        for number in ended:
            job, self._changed_at = self._jobs.pop(number), time.monotonic()
            self._secrets.hide_in(job.paths.stdout)  # A line of `setup` may have printed a secret.
            exits[number] = _exit_of(job, states)
        return exits

    def stop(self) -> None:
        self._changed_at = time.monotonic()
        if self.is_slurm:
            self._cancel([job.job_id for job in self._jobs.values()])
        else:
            for job in self._jobs.values():
                # submitit's public cancel() sends SIGINT, but a job saves on SIGTERM.
                job._process.send_signal(signal.SIGTERM)  # type: ignore[attr-defined]

    def _cancel(self, jobs: list[str]) -> None:
        """Slurm sends SIGTERM, on which a trial saves, and SIGKILL only after its KillWait."""
        new = [job for job in jobs if job not in self._cancelled]
        if new and not _call(["scancel", *new]).returncode:
            self._cancelled.update(new)

    def kill(self) -> None:
        """Slurm itself kills a cancelled job, after its KillWait."""
        for job in () if self.is_slurm else self._jobs.values():
            trial.kill_descendants(job._process.pid)  # type: ignore[attr-defined]

    def close(self) -> None:
        if self._jobs:
            self.stop()


@dataclass
class Attempt:
    """A trial's time in one job. submitit pickles it, and calls it on the node."""

    spec: trial.TrialSpec
    environment: dict[str, str]
    workdir: Path
    spent: float = 0
    """The seconds that the trial ran before it was requeued."""
    watched: WatchedTrial | None = None

    def __call__(self) -> TrialExit:
        from submitit import JobEnvironment

        # Slurm's warning goes to every process of the job, and must not kill the trial. A child
        # process inherits SIG_IGN, but not a handler.
        warning = JobEnvironment._usr_sig()
        requeue = signal.signal(warning, signal.SIG_IGN)
        start = partial(trial.spawn, self.spec, self.environment, self.workdir)
        self.watched = watched = WatchedTrial(self.spec, start, self.environment, self.spent)
        signal.signal(signal.SIGTERM, lambda *_: watched.stop())
        signal.signal(warning, requeue)
        exit, report = watched.wait(), self.spec.read_report()
        if report and report.status == Status.INTERRUPTED and not exit.timed_out:
            time.sleep(_SECONDS_FOR_SECOND_SIGNAL)  # A preemption's warning follows SIGTERM.
        return exit

    def checkpoint(self) -> object:
        """submitit calls this from the warning's handler, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        if self.watched is None:
            return DelayedSubmission(self)
        self.watched.stop()
        self.watched.wait()
        return DelayedSubmission(replace(self, spent=self.watched.seconds, watched=None))


@contextmanager
def _outside_allocation() -> Iterator[None]:
    """Hide this job's Slurm variables, or a new job would inherit its CPU binding and size."""
    from unittest import mock  # Slow to import, and a local sweep loads this file too.

    with mock.patch.dict(os.environ):
        for name in [*os.environ] if "SLURM_JOB_ID" in os.environ else ():
            if name.startswith(("SLURM_", "SLURMD_", "SRUN_")) and name not in _CLUSTER_VARIABLES:
                del os.environ[name]
        yield


def _call(command: list[str]) -> subprocess.CompletedProcess[str]:
    # A session of its own keeps Ctrl-C from ending the command.
    return subprocess.run(command, capture_output=True, text=True, start_new_session=True)


def _exit_of(job: submitit.Job[TrialExit], states: dict[str, str]) -> TrialExit:
    from submitit.core.utils import pickle_load

    state, name = states.get(job.job_id), f"Slurm job {job.job_id}"
    if state in _LOST:
        return TrialExit(f"{name} ended as {state}.", lost=True)
    if state in _REASONS:
        return TrialExit(f"{name} {_REASONS[state]}.", explains_signal=True)
    with suppress(OSError):
        kind, answer = pickle_load(job.paths.result_pickle)
        if kind == "success":
            return answer
        if "timed-out too many times" in answer:
            return TrialExit(f"{name} {_REASONS['TIMEOUT']}.", explains_signal=True)
    if not (log := job.paths.stdout).exists():
        return TrialExit(f"{name} left no log. Put sweep.dir on storage that every node has.")
    return TrialExit(f"{name} ended without a result. Its log is {log}", explains_signal=True)
