"""Where a job runs: in this process, in several that it starts, or in those of a launcher."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from runner.common.signals import Signals
from runner.display.output import Output
from runner.distributed.environment import find_launcher
from runner.store.records import Result

if TYPE_CHECKING:
    from runner.experiment.job import Job
    from runner.experiment.launch.joined import Joined


def join_launcher(held: ExitStack, output: Output, signals: Signals) -> Joined | None:
    """Under torchrun or srun, meet the other processes."""
    if (launcher := find_launcher()) is None:
        return None
    from runner.experiment.launch.joined import Joined

    return held.enter_context(Joined(launcher, output, signals))


def planned_by_first(
    plan: Callable[[], Job | Result], asked: Any, joined: Joined | None
) -> Job | Result:
    """`asked` stands for the request, which must be the same in every process."""
    return plan() if joined is None else joined.plan(plan, asked)


def execute(job: Job, joined: Joined | None, output: Output, signals: Signals) -> Result:
    if joined is not None:
        return joined.execute(job)
    if job.run.config["trainer.devices"] > 1:
        from runner.experiment.launch.local import run_ranks

        return run_ranks(job, output, signals)
    with _importing_torch():
        from runner.distributed.ranks import Ranks
        from runner.experiment.execute import execute

    return execute(job, Ranks(), output, signals)


@contextmanager
def _importing_torch() -> Iterator[None]:
    """torch makes a great many objects that never die. Collecting garbage needn't visit them."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
