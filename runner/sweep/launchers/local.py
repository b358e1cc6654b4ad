"""Trials on this machine, each in its own process: a fork where that is safe."""

import ctypes
import importlib
import os
import re
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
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
from runner.errors import ConfigError, StoreError, UserError
from runner.experiment import damage
from runner.experiment.provenance.record import DataReading, keeping_git
from runner.store.run_folder import RunFolder
from runner.sweep import trial
from runner.sweep.checks import Example, only_user_errors
from runner.sweep.folder import SweepFolder
from runner.sweep.launchers.base import Launcher, Requirements, TrialExit, WatchedTrial

_OMP_PAUSE_SOFT = 1
_THREADS_THAT_FORK_BREAKS = ("cuda", "pt_autograd", "gloo", "pt_gloo", "pt_nccl", "pt_tcpstore")
# Importing these starts no thread and opens no device.
_SAFE_TO_IMPORT = {"runner", "torch", "numpy", "safetensors", "sympy", "rich", "PIL", "optuna"}
_SAFE_TO_IMPORT |= {"torchmetrics", "scipy", *sys.stdlib_module_names}
T = TypeVar("T")
_SECONDS_TO_BUILD, _SECONDS_TO_READ = 10, 60
"""The time limits of the checks before the first trial. A slower check is left to the trials."""


class Local(Launcher):
    """Shares out this machine's cores and GPUs. conf/launcher/local.yaml explains the arguments."""

    is_local = True

    def __init__(self, fork: bool = True, share_data: bool = True) -> None:
        self.fork, self.share_data = fork, share_data
        self._shared: dict[str, object] = {}
        """Data that is built once and read by all forked trials, under its `_data_key`."""
        self._gpus: list[str] = []
        self._environments: list[dict[str, str]] = []
        """The variables of each slot in which a trial can run."""
        self._running: dict[int, tuple[int, WatchedTrial]] = {}
        """Each trial's slot and process."""
        self._cleanup = ExitStack()

    def check(self, needs: Requirements) -> None:
        import torch
        from threadpoolctl import threadpool_limits

        self._make_slots(needs)
        self.fork = self.fork and ready_to_fork()
        if not self.fork:
            return
        # Forks inherit these limits, where a fresh process would read them from the environment.
        threads = int(self._environments[0]["OPENBLAS_NUM_THREADS"])
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        self._cleanup.enter_context(threadpool_limits(threads, "blas"))
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        self._cleanup.enter_context(keeping_git())
        if self.share_data and self._builds_in_time(needs):
            self._shared = _build_shared(needs.examples)
        self.fork = ready_to_fork()
        if self.fork:
            self._build_in_a_fork(needs.examples)

    def _builds_in_time(self, needs: Requirements) -> bool:
        """Whether a fork builds the data in time. A hang in this process would stall the sweep."""

        def build(_: object) -> bool:
            release_signals()
            return bool(_build_shared(needs.examples))

        minutes = needs.options.trial_minutes
        return minutes is None or bool(self._ask_child(build, minutes * 60))

    def _make_slots(self, needs: Requirements) -> None:
        import torch

        cores, names, devices = usable_cores(), needs.device_names, needs.devices
        count = torch.cuda.device_count() if names & {"auto", "cuda"} else 0  # Starts no CUDA.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = [str(n) for n in range(count)] if visible is None else visible.split(",")[:count]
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
        """Check that the trials can be built, in a fork, which may safely crash or open a GPU."""

        def build(_: object) -> list[str]:
            from runner.experiment.assembly.training import build_training

            release_signals()
            loaded, last = set(sys.modules), None
            for combination, config in examples:
                allowed = config.settings.allow
                with only_user_errors(combination, config), gathering(allowed, lambda _: None):
                    if last and last.differs_only_in_optimizer(config):
                        last.try_optimizer(config)
                        continue
                    last, data = None, self._data_for(config)  # Free the last model first.
                    last = build_training(config, built_data=data, with_hooks=False)
                    last.trainer({})
            return [name for name in list(sys.modules) if name not in loaded]

        self.preload(self._ask_child(build, _SECONDS_TO_BUILD) or ())

    def first_with_changed_data(self, readings: Sequence[DataReading]) -> int | None:
        from runner.experiment.provenance.same_data import first_changed

        if not readings:
            return None
        built = [self._data_for(each.config) for each in readings]
        return self._ask_child(partial(first_changed, readings, built), _SECONDS_TO_READ)

    def has_data_for(self, config: Config) -> bool:
        return self._data_for(config) is not None

    def _data_for(self, config: Config) -> object:
        return self._shared.get(_data_key(config)) if self.fork else None

    def _ask_child(self, function: Callable[[Signals], T], seconds: float) -> T | None:
        """Call `function` in a child. A timeout, or any error but a ConfigError, gives None."""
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

    def start(self, spec: trial.TrialSpec) -> None:
        slot = min(set(range(self.jobs)) - {slot for slot, _ in self._running.values()})
        environment = self._environments[slot]
        if self.fork and not has_other_threads():
            if spec.folder.exists():  # Forks inherit the validator that this builds.
                with suppress(UserError, StoreError):
                    damage.read_result(RunFolder(spec.folder))
            start = partial(trial.fork, spec, environment, self._data_for(spec.config))
        else:
            start = partial(trial.spawn, spec, environment, Path.cwd())
        self._running[spec.number] = slot, WatchedTrial(spec, start, environment)

    def ended(self) -> dict[int, TrialExit]:
        exits = {}
        for number, (_, watched) in list(self._running.items()):
            if (exit := watched.poll()) is not None:
                exits[number] = exit
                del self._running[number]
        return exits

    def preload(self, modules: Sequence[str]) -> None:
        safe = (name for name in modules if name.partition(".")[0] in _SAFE_TO_IMPORT)
        if self.fork and (new := [name for name in safe if name not in sys.modules]):
            for name in new:
                with suppress(Exception), warnings.catch_warnings(action="ignore"):
                    importlib.import_module(name)
            self.fork = ready_to_fork()

    def stop(self) -> None:
        for _, watched in self._running.values():
            watched.stop()

    def kill(self) -> None:
        for _, watched in self._running.values():
            watched.kill()

    def close(self) -> None:
        self.kill()
        self._cleanup.close()


def _build_shared(examples: Sequence[Example]) -> dict[str, object]:
    """Build the data once for all trials. Empty if their data differs, or forks can't share it."""
    import torch

    from runner.data.preprocessing import store_preprocessing
    from runner.experiment.assembly.data import build_data
    from runner.experiment.assembly.facts import with_task_fact
    from runner.hooks.worst import read_cells_ahead

    config = examples[0][1]
    trainer = config.settings.trainer
    if len({_data_key(each) for _, each in examples}) > 1 or trainer.devices > 1:
        return {}
    shared, before = dict[str, object](), _open_files()
    with only_user_errors((), config):
        if trainer.threads != "auto":
            torch.set_num_threads(trainer.threads)
        shared[_data_key(config)] = built = build_data(with_task_fact(config))
        # Storing the preprocessing builds a pydantic schema, which the trials then inherit.
        store_preprocessing(getattr(built.data, "preprocessing", None))
        if config.settings.hooks.worst:
            read_cells_ahead(getattr(built.data, "val", None))
    return shared if _open_files() <= before else {}


def ready_to_fork() -> bool:
    """Whether a fork of this process would work. It first ends OpenMP's idle threads."""
    if sys.platform != "linux" or sys.modules["torch"].cuda.is_initialized() or has_other_threads():
        return False
    try:
        threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        mapped = Path("/proc/self/maps").read_text(errors="replace") if len(threads) > 1 else ""
        # In a fork, GNU OpenMP would wait forever for threads that only the parent has.
        libraries = set(re.findall(r"(?m) (/.*/libgomp[^/\n]*)$", mapped))
        paused = [ctypes.CDLL(path).omp_pause_resource_all(_OMP_PAUSE_SOFT) for path in libraries]
    except (OSError, AttributeError):
        return False
    return not any(paused) and not any(t.startswith(_THREADS_THAT_FORK_BREAKS) for t in threads)


def has_other_threads() -> bool:
    """Whether other threads run, whose locks a fork would inherit. It ends tqdm's monitor first."""
    for thread in threading.enumerate():
        if type(thread).__name__ == "TMonitor" and hasattr(thread, "exit"):
            thread.exit()
    return threading.active_count() > 1


def _data_key(config: Config) -> str:
    """A key made of all the settings that the data may depend on."""
    settings, trainer = config.settings, config.settings.trainer
    named = [settings.data, settings.split.seed, settings.init_from, settings.task["_target_"]]
    return repr([*named, trainer.threads, trainer.devices])


def _open_files() -> set[tuple[str, str]]:
    """The open files whose position a fork would share. A memory map has none."""
    found = set()
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if f" {(target := link.readlink())}\n" not in mapped:
                found.add((link.name, str(target)))
    return found
