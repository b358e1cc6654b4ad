"""One of several processes' work on a job, whoever started them."""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING

from runner.common.devices import choose_device
from runner.common.signals import Interrupted, Signals
from runner.display.output import Output
from runner.distributed.collectives import Group, OutOfStepError, is_broken_link
from runner.distributed.ddp import Replicated
from runner.errors import RunnerWarning
from runner.experiment.execute import execute
from runner.experiment.launch.messages import Failure
from runner.store.records import Result

if TYPE_CHECKING:
    from runner.experiment.job import Job


def work_on(
    job: Job, group: Group, output: Output, signals: Signals
) -> tuple[Result | None, BaseException | None]:
    """The result if training began, and the error if the processes didn't end it together."""
    result, outer = None, sys.exception()
    try:
        result = execute(job, _with_strategy(job, group), output, signals)
        if result.exception is not None and not isinstance(result.exception, Interrupted):
            raise result.exception
        group.barrier()  # A hook may yet fail in another process.
        result.update(group.gather(dict(result))[0])
    except (Exception, KeyboardInterrupt) as error:
        signals.deliver = lambda _: None
        return result, _origin(error, outer)
    return result, None


def _with_strategy(job: Job, group: Group) -> Group:
    config = job.run.config
    if (rows := config["loader.batch_size"]) < group.size:
        message = (
            f"loader.batch_size counts the rows of all processes together. With {rows}, only that "
            f"many of the {group.size} have work. Raise it to at least {group.size}."
        )
        warnings.warn(message, RunnerWarning, stacklevel=1)
    if config["trainer.strategy"] == "ddp":
        return Replicated(group.channels)
    from runner.distributed.fsdp import Sharded

    return Sharded(group.channels, choose_device(config["trainer.device"], group.local_rank))


def failure_of(error: BaseException, group: Group) -> Failure:
    return Failure.of(error, group.rank, is_cause=not _is_consequence(error))


def _is_consequence(error: BaseException) -> bool:
    return is_broken_link(error) or isinstance(error, OutOfStepError)


def _origin(error: BaseException, outer: BaseException | None) -> BaseException:
    """Cleaning up after an error may meet a broken group, which must not hide that error."""
    if error.__cause__ is not None and is_broken_link(error.__cause__):
        error = error.__cause__  # It was taken for a mistake in the first batch.
    while _is_consequence(error) and (earlier := error.__context__) and earlier is not outer:
        error = earlier
    return error
