"""The program of a rank that `trainer.devices` started: python -m ... FOLDER PARENT."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.failures import without_secrets
from runner.common.files import replacing
from runner.common.processes import end_with_parent
from runner.common.signals import Interrupted, Signals
from runner.display.output import Output
from runner.experiment.launch.messages import Failure
from runner.store.records import Result

if TYPE_CHECKING:
    from runner.experiment.job import Job

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class Orders:
    job: Job
    hooks: bytes
    """Pickled apart, as only the first rank needs their modules."""
    argv: list[str]
    quiet: bool


@dataclass
class Outcome:
    result: Result | None
    failure: Failure | None


def outcome_file(folder: Path, rank: int) -> Path:
    return folder / f"outcome-{rank}"


def serve(folder: Path, parent: int) -> None:
    end_with_parent(parent)
    if os.getppid() != parent:
        return
    rank = int(os.environ["RANK"])
    # One Ctrl-C may reach a rank both directly and through the parent, so only the parent counts.
    with Signals(leave_on_second=False) as signals:
        try:
            outcome = _work(folder, rank, signals)
        except (Exception, KeyboardInterrupt) as error:
            outcome = Outcome(None, Failure.of(error, rank))
        for number in STOP_SIGNALS:
            signals.ignore_afterwards(number)
        signals.deliver = lambda _: None
        with replacing(outcome_file(folder, rank), durable=False) as partial:
            partial.write_bytes(pickle.dumps(outcome))
    if outcome.failure is None:
        sys.modules["torch.distributed"].destroy_process_group()


def _work(folder: Path, rank: int, signals: Signals) -> Outcome:
    import torch.distributed as dist

    from runner.distributed.collectives import Channels, Group, start_group
    from runner.experiment.launch.work import failure_of, work_on

    orders: Orders = pickle.loads((folder / "orders").read_bytes())
    job, sys.argv = orders.job, orders.argv
    if rank == 0:
        job = replace(job, hooks=pickle.loads(orders.hooks))
    output = Output(quiet=orders.quiet or rank > 0)
    output.hide = lambda text: without_secrets(text, job.run.config.environment)
    size = int(os.environ["WORLD_SIZE"])
    start_group(dist.FileStore(str(folder / "store"), size), rank, size)
    group = Group(Channels(rank))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with output.showing_warnings():
        result, error = work_on(job, group, output, signals)
    if result is not None and not isinstance(result.exception, Interrupted):
        result.exception = None  # It travels as the failure.
    return Outcome(result, None if error is None else failure_of(error, group))


if __name__ == "__main__":
    # By its real name, under which the parent can unpickle an Outcome.
    from runner.experiment.launch import rank

    rank.serve(Path(sys.argv[1]), int(sys.argv[2]))
