"""One trial, in a process of its own. It is the same under every launcher."""

import faulthandler
import os
import signal
import sys
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from runner.common.failures import Failure, explain, summarise
from runner.common.processes import children
from runner.common.processes.children import Child, Reply
from runner.common.processes.settings import usable_cores
from runner.common.processes.signals import Signals, release_signals
from runner.common.status import Status
from runner.config import Config
from runner.display.output import Output
from runner.experiment import lifecycle
from runner.experiment.provenance import trust
from runner.experiment.provenance.code import Snapshot
from runner.experiment.sharing.request import Sharing
from runner.store.migrations import names_as_in
from runner.store.records import Result
from runner.store.run_folder import RunFolder
from runner.sweep.pause import Pause, PausePoint

SHOW_STACK: int | None = getattr(signal, "SIGURG", None)
"""The signal that makes a trial print its stack. A trial that isn't ready yet ignores it."""
_SECONDS_FOR_EARLIER_ATTEMPT_TO_END = 60


class TrialReport(NamedTuple):
    """A trial's reply. It is stored, so no value from the environment is in it."""

    status: Status
    error: str | None
    details: str | None
    warnings: list[str]
    imported: list[str]
    """The modules that the trial had to import."""


@dataclass(frozen=True)
class TrialSpec:
    """All that a trial needs. It may be stored, so no value from the environment is in it."""

    number: int
    folder: Path
    config: Config
    code: Path
    """The sweep's copy of the user's code."""
    debug: bool = False
    minutes: float | None = None  # From `sweep.trial_minutes`.
    pause: PausePoint | None = None
    sharing: Sharing | None = None
    import_paths: list[str] = field(default_factory=lambda: list(sys.path))

    @property
    def log(self) -> Path:
        """The file for the process's output: beside the run, whose folder must start out empty."""
        return self.folder.with_suffix(".log")

    @property
    def reply(self) -> Reply[TrialReport]:
        return Reply(self.folder.with_name(f".{self.folder.name}.reply"))

    def read_report(self) -> TrialReport | None:
        if isinstance(answer := self.reply.read(), Failure):  # The trial couldn't even begin.
            error = answer.error()
            return TrialReport(Status.FAILED, summarise(error), explain(error, self.debug), [], [])
        return answer


def spawn(spec: TrialSpec, environment: dict[str, str], workdir: Path, log: Path) -> Child:
    """Start the trial in a fresh interpreter."""
    paths = filter(None, [str(workdir), os.environ.get("PYTHONPATH")])
    environment = environment | {"PYTHONPATH": os.pathsep.join(paths)}
    spec.reply.clear()  # A requeued job finds the reply of its earlier attempt.
    return children.spawn(partial(_main, spec, log), spec.reply, environment, log, cwd=workdir)


def fork(spec: TrialSpec, environment: dict[str, str], data: object, log: Path) -> Child:
    """Start the trial in a copy of this process, with its `data` if that is built already."""
    return children.fork(
        partial(_main, spec, log, data=data, is_fork=True), spec.reply, environment, log
    )


def kill_descendants(pid: int) -> None:
    """Ranks and loader workers end with their parent, but a user's programs don't. Linux only."""
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for listing in Path(f"/proc/{parent}/task").glob("*/children"):
                found += map(int, listing.read_text().split())
    for each in found if found[1:] else ():  # Parents first, or they would report the deaths.
        with suppress(OSError):
            os.kill(each, signal.SIGKILL)


class _TrialOutput(Output):
    """Keeps warnings, for the sweep to show once for all its trials."""

    shows_graph = False  # Laying it out takes a tenth of a short trial, and graph.json has it.

    def __init__(self, variables: set[str]) -> None:
        super().__init__(quiet=True)
        self.warnings: list[str] = []
        self.hide_environment(variables)

    def warn(self, message: str) -> None:
        super().warn(message)
        self.warnings.append(self.hide(message))


def _main(
    spec: TrialSpec, log: Path, signals: Signals, data: object = None, is_fork: bool = False
) -> TrialReport:
    if log != spec.log:  # A log that still has secrets in it must not survive a kill.
        with suppress(OSError):
            log.unlink()
    faulthandler.enable(2, all_threads=False)
    if SHOW_STACK:
        faulthandler.register(SHOW_STACK, 2)  # Shows all threads, as any may get the signal.
    sys.path.extend(path for path in spec.import_paths if path not in sys.path)
    sys.argv = ["runner", "train", *spec.config.overrides]
    loaded, output = set(sys.modules), _TrialOutput(spec.config.environment)
    try:
        release_signals()
        code = nullcontext() if is_fork else Snapshot(spec.code).in_use()  # A fork has it in use.
        with names_as_in(spec.config.edition), code:
            result = _train(spec, output, data)
    except BaseException as raised:
        result = Result.empty(None, Status.FAILED).ended_by(raised)
    signals.ignore()  # Only the report is left to give.
    summary = details = None
    if (error := result.exception) is not None and result.status == Status.FAILED:
        output.error(error, spec.debug)
        summary, details = output.hide(summarise(error)), output.hide(explain(error, spec.debug))
    imported = [name for name in list(sys.modules) if name not in loaded]
    return TrialReport(result.status, summary, details, output.warnings, imported)


def _train(spec: TrialSpec, output: Output, data: object) -> Result:
    import torch

    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    hooks = {"_pause": Pause(spec.pause, spec.folder)} if spec.pause else {}
    folder = RunFolder(spec.folder)
    deadline = time.monotonic() + _SECONDS_FOR_EARLIER_ATTEMPT_TO_END
    while folder.lock.is_held() and time.monotonic() < deadline:
        time.sleep(0.1)
    if folder.is_run:
        # The sweep has checked the folder and chosen the code. This machine may have another cache.
        with trust.granted():
            return lifecycle.resume(
                folder, [], output, hooks=hooks, new_code=True, data=data, sharing=spec.sharing
            )
    return lifecycle.train(spec.config, output, hooks, data, sharing=spec.sharing)
