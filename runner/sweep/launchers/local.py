"""Trials on this machine, each in its own process."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

from runner.common.failures import Failure
from runner.common.findings import gathering
from runner.common.processes import children
from runner.common.processes.children import Reply
from runner.common.processes.settings import CORES_VARIABLE, usable_cores
from runner.common.processes.signals import Signals, release_signals
from runner.common.words import counted
from runner.config import Config
from runner.errors import ConfigError
from runner.sweep import trial
from runner.sweep.checks import Example, only_user_errors
from runner.sweep.folder import SweepFolder
from runner.sweep.launchers import forking
from runner.sweep.launchers.base import Launcher, Requirements, TrialExit
from runner.sweep.launchers.watched import WatchedTrial
from runner.sweep.same_data import Witness, first_outdated

T = TypeVar("T")
_SECONDS_TO_BUILD, _SECONDS_TO_READ = 10, 60
"""Before the first trial. What takes longer is left for the trials to show."""


class Local(Launcher):
    """Shares out this machine's cores and GPUs.

    Args:
        fork: Start trials as copies of a process that has done the imports, where that is safe.
        share_data: If all forked trials have the same `data`, build it once.
    """

    def __init__(self, fork: bool = True, share_data: bool = True) -> None:
        self.fork, self.share_data = fork, share_data
        self._data = forking.SharedData()
        self._gpus: list[str] = []
        self._environments: list[dict[str, str]] = []
        """For each slot in which a trial can run."""
        self._running: dict[int, tuple[int, WatchedTrial]] = {}
        """Each trial's slot and process."""
        self._cleanup = ExitStack()

    def check(self, needs: Requirements) -> None:
        import torch
        from threadpoolctl import threadpool_limits

        self._make_slots(needs)
        self.fork = self.fork and forking.ready_to_fork()
        if not self.fork:
            return
        # Forks inherit these, where a fresh process would read them from the environment.
        threads = int(self._environments[0]["OPENBLAS_NUM_THREADS"])
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        self._cleanup.enter_context(threadpool_limits(threads, "blas"))
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        if self.share_data and self._builds_in_time(needs):
            self._data = forking.SharedData.of(needs.examples)
        self.fork = forking.ready_to_fork()
        if self.fork:
            self._build_in_a_fork(needs.examples)

    def _builds_in_time(self, needs: Requirements) -> bool:
        """Data that hangs in this process would hold up the sweep, so a fork tries it first."""

        def build(_: object) -> bool:
            release_signals()
            return forking.SharedData.of(needs.examples).data is not None

        minutes = needs.options.trial_minutes
        return minutes is None or bool(self._ask_child(build, minutes * 60))

    def _make_slots(self, needs: Requirements) -> None:
        import torch

        cores, names, devices = usable_cores(), needs.device_names, needs.devices
        gpus = _visible_gpus() if names & {"auto", "cuda"} else []
        if gpus:
            room = len(gpus) // devices
        elif names - {"auto", "cpu"} or ("auto" in names and torch.backends.mps.is_available()):
            room = 1  # One device, which the user named.
        else:
            room = cores // needs.cores
        self._gpus = gpus = [] if any(":" in name for name in names) else gpus
        self.jobs = needs.jobs(room)
        self._environments = [needs.thread_limits(cores // self.jobs) for _ in range(self.jobs)]
        for slot, environment in enumerate(self._environments if len(gpus) >= devices else ()):
            own = (gpus[(slot * devices + n) % len(gpus)] for n in range(devices))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)

    def _build_in_a_fork(self, examples: Sequence[Example]) -> None:
        """Build all that the trials will. A fork may crash or open a GPU without harm."""

        def build(_: object) -> list[str]:
            from runner.experiment.assembly.training import build_training

            release_signals()
            loaded = set(sys.modules)
            for combination, config in examples:
                allowed = config.settings.allow
                with only_user_errors(combination, config), gathering(allowed, lambda _: None):
                    data = self._data.for_config(config)
                    build_training(config, built_data=data, with_hooks=False).trainer({})
            return [name for name in list(sys.modules) if name not in loaded]

        self.preload(self._ask_child(build, _SECONDS_TO_BUILD) or ())

    def first_outdated(self, witnesses: Sequence[Witness]) -> int | None:
        if not witnesses:
            return None
        built = [self._data.for_config(each.config) if self.fork else None for each in witnesses]
        return self._ask_child(partial(first_outdated, witnesses, built), _SECONDS_TO_READ)

    def has_data_for(self, config: Config) -> bool:
        return self.fork and self._data.for_config(config) is not None

    def _ask_child(self, function: Callable[[Signals], T], seconds: float) -> T | None:
        """None if it takes too long, or fails with anything but a mistake in a config."""
        with tempfile.TemporaryDirectory(prefix="runner-") as folder, ExitStack() as stack:
            reply = Reply[T](Path(folder, "reply"))
            start = children.fork if self.fork else children.spawn
            child = start(function, reply, self._environments[0], Path(os.devnull))
            stack.callback(child.kill)
            deadline = time.monotonic() + seconds
            while child.poll() is None and not reply.path.exists() and time.monotonic() < deadline:
                time.sleep(0.002)
            answer = reply.read()
        if not isinstance(answer, Failure):
            return answer
        if isinstance(answer.error(), ConfigError):
            raise ConfigError(answer.message)
        return None

    def open(self, folder: SweepFolder, needs: Requirements) -> str:
        cores = counted(int(self._environments[0][CORES_VARIABLE]), "core")
        place = f"on {counted(len(self._gpus), 'GPU')}" if self._gpus else f"with {cores} each"
        return place if self.fork else f"{place}, spawned"

    def start(self, order: trial.TrialSpec) -> None:
        slot = min(set(range(self.jobs)) - {slot for slot, _ in self._running.values()})
        environment = self._environments[slot]
        if self.fork and not forking.has_other_threads():
            start = partial(trial.fork, order, environment, self._data.for_config(order.config))
        else:
            start = partial(trial.spawn, order, environment, Path.cwd())
        self._running[order.number] = slot, WatchedTrial(order, start, environment)

    def ended(self) -> dict[int, TrialExit]:
        exits = {}
        for number, (_, watched) in list(self._running.items()):
            if (exit := watched.poll()) is not None:
                exits[number] = exit
                del self._running[number]
        return exits

    def preload(self, modules: Sequence[str]) -> None:
        if self.fork and forking.import_ahead(modules):
            self.fork = forking.ready_to_fork()

    def stop(self) -> None:
        for _, watched in self._running.values():
            watched.stop()

    def kill(self) -> None:
        for _, watched in self._running.values():
            watched.kill()

    def close(self) -> None:
        self.kill()
        self._cleanup.close()


def _visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Counting them doesn't start CUDA."""
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [str(n) for n in range(count)] if named is None else named.split(",")[:count]
