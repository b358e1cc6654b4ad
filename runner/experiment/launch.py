"""Where a job runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeVar

from runner.display.output import Output
from runner.experiment.result import Result
from runner.experiment.signals import Signals

if TYPE_CHECKING:
    from runner.engine.ranks import Ranks
    from runner.experiment.runs import Job

T = TypeVar("T")


def join_launcher(held: ExitStack) -> Ranks | None:
    return None


def planned_by_first(plan: Callable[[], T], ranks: Ranks | None) -> T:
    return plan()


def execute(job: Job, ranks: Ranks | None, output: Output, signals: Signals) -> Result:
    from runner.engine.ranks import Ranks
    from runner.experiment.execute import execute

    return execute(job, ranks or Ranks(), output, signals)
