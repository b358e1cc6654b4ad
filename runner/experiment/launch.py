"""Where a job runs: in this process, in several that it starts, or in those of a launcher."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from runner.common.failures import summarise
from runner.common.files.json_files import write_json
from runner.common.files.locks import FolderLock
from runner.common.processes.imports import importing
from runner.common.processes.signals import Signals
from runner.common.trees import dotted, leaves
from runner.config.imports import make_importable
from runner.display.output import Output
from runner.distributed.environment import find_launcher
from runner.errors import ConfigError, RunnerError, StoreError, warn
from runner.experiment.saved import Job
from runner.store.records import Result
from runner.store.run_folder import RunFolder

if TYPE_CHECKING:
    from runner.distributed.collectives import Group
    from runner.distributed.join import JoinedGroup


def join_launcher(held: ExitStack, output: Output, signals: Signals) -> JoinedGroup | None:
    """Under torchrun or srun, join the other processes until `held` closes."""
    if (launcher := find_launcher()) is None:
        return None
    from runner.distributed.join import JoinedGroup

    joined = held.enter_context(JoinedGroup(launcher, signals))
    if not joined.is_main:
        output.mute()
    return joined


def planned_by_first(
    plan: Callable[[], Job | Result], asked: object, joined: JoinedGroup | None
) -> Job | Result:
    """Call `plan` in rank 0, which owns the folder. Every rank must give the same `asked`."""
    if joined is None:
        return plan()

    def portable(planned: Job | Result) -> Job | Result:
        return _portable(planned) if isinstance(planned, Job) else planned

    joined.require_same(asked)
    return joined.call_in_first(plan, portable)


def execute(job: Job, joined: JoinedGroup | None, output: Output, signals: Signals) -> Result:
    if joined is not None:

        def work(group: Group, signals: Signals) -> Result:
            joined.launcher.check(job.run.config.settings.trainer.devices)
            return _execute_in_group(job, output, group, signals)

        return joined.run(work, lambda error: _record_abort(job, error, output, joined.is_main))
    if job.run.config.settings.trainer.devices > 1:
        return _spawn_ranks(job, output, signals)
    with importing():
        from runner.distributed.ranks import Ranks
        from runner.experiment.execute import execute

    return execute(job, Ranks(), output, signals)


def on_this_machine(job: Job, held: ExitStack) -> Job:
    """The job of a run in a bucket, with this machine's own copy of its folder."""
    from runner.store.bucket.writer import following

    folder, config = RunFolder(job.run.folder.shown), job.run.config
    held.enter_context(following(folder.shown))
    run = replace(job.run, folder=folder)
    paths = config.import_paths and run.import_paths
    run.config = replace(config, folder=config.folder and folder.path, import_paths=paths)
    return replace(job, run=run)


def _portable(job: Job) -> Job:
    """A copy for another process: no lock, no caller's hooks or data, no environment values."""
    folder = job.run.folder
    folder = RunFolder(folder.address) if folder.address else copy.copy(folder)
    folder.lock = FolderLock(folder.path)
    run = replace(job.run, folder=folder, config=replace(job.run.config))
    return replace(job, run=run, hooks={}, data=None)


def _spawn_ranks(job: Job, output: Output, signals: Signals) -> Result:
    """Start a process for each device. This one keeps the folder's lock and forwards signals."""
    from runner.distributed.launch import FirstRankDiedError, run_ranks

    if os.name != "posix":
        raise ConfigError("trainer.devices above 1 needs Linux or macOS. On Windows, use WSL.")
    for key, value in leaves(job.run.config.tree, in_lists=True):
        if isinstance(value, str) and value.startswith(("__main__.", "__main__:")):
            raise ConfigError(
                f"{dotted(key)} is {value}, but the processes of trainer.devices don't run your "
                "script. Move it to a module of its own, and name that."
            )
    make_importable()  # The class of a rank's exception may be the user's.
    sent, others = _portable(job), job.run.config.settings.trainer.devices - 1
    first = partial(_execute_in_child, replace(sent, hooks=dict(job.hooks)), output.quiet)
    try:
        return run_ranks([first, *[partial(_execute_in_child, sent, True)] * others], signals)
    except FirstRankDiedError as died:
        error = died.reason
    finally:
        if output.is_live:
            output.console.show_cursor()  # The first rank may have died under its progress bar.
    with suppress(StoreError):  # The first rank may have trained, and result.json tells how far.
        if not (stored := job.run.folder.read_result()).status.is_done:
            return stored.ended_by(error)
    raise error


def _execute_in_child(job: Job, quiet: bool, group: Group, signals: Signals) -> Result:
    output = Output(quiet=quiet)
    output.hide_environment(job.run.config.environment)
    with output.showing_warnings():
        return _execute_in_group(job, output, group, signals)


def _execute_in_group(job: Job, output: Output, group: Group, signals: Signals) -> Result:
    from runner.common.tensors.devices import choose_device
    from runner.distributed.ddp import Replicated
    from runner.experiment.execute import execute

    settings = job.run.config.settings
    if (rows := settings.loader.batch_size) and rows < group.size:
        warn(
            f"loader.batch_size counts the rows of all processes together. With {rows}, only that "
            f"many of the {group.size} have work. Raise it to at least {group.size}."
        )
    if settings.trainer.strategy == "ddp":
        return execute(job, Replicated(group.channels), output, signals)
    from runner.distributed.fsdp import Sharded

    device = choose_device(settings.trainer.device, group.local_rank)
    ranks = Sharded(group.channels, device, settings.trainer.precision)
    return execute(job, ranks, output, signals)


def _record_abort(job: Job, error: BaseException, output: Output, is_main: bool) -> None:
    """Report another process's error, as this one is stuck and is about to exit."""
    if is_main and not isinstance(error, KeyboardInterrupt):
        output.error(error)
        with suppress(RunnerError):
            result = job.run.folder.read_result().ended_by(error)
            result.error = output.hide(summarise(error))
            write_json(job.run.folder.result, result)
