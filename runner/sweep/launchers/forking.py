"""What forked trials inherit from the sweep's process, and whether forking it is safe."""

import ctypes
import importlib
import re
import sys
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from runner.config import Config
from runner.sweep.checks import Example, only_user_errors

_OMP_PAUSE_SOFT = 1
_THREADS_THAT_FORK_BREAKS = ("cuda", "pt_autograd", "gloo", "pt_gloo", "pt_nccl", "pt_tcpstore")
# Importing these starts no thread and opens no device.
_SAFE_TO_IMPORT = {"runner", "torch", "numpy", "safetensors", "sympy", "rich", "PIL", "optuna"}
_SAFE_TO_IMPORT |= {"torchmetrics", "scipy", *sys.stdlib_module_names}


def ready_to_fork() -> bool:
    """Whether a fork of this process would work. It first ends OpenMP's idle threads."""
    if sys.platform != "linux" or sys.modules["torch"].cuda.is_initialized():
        return False
    if has_other_threads():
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
    """A fork would inherit their locks. tqdm's monitor is ended; its next bar starts another."""
    for thread in threading.enumerate():
        if type(thread).__name__ == "TMonitor" and hasattr(thread, "exit"):
            thread.exit()
    return threading.active_count() > 1


def import_ahead(names: Iterable[str]) -> bool:
    """Import what a trial had to, so that later ones needn't. Returns whether there was any."""
    wanted = [n for n in names if n.partition(".")[0] in _SAFE_TO_IMPORT and n not in sys.modules]
    for name in wanted:
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(name)
    return bool(wanted)


@dataclass(frozen=True)
class SharedData:
    """Data that is built once, and that forked trials then read from the same pages."""

    source: str = ""
    data: object = None

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        """Empty unless every trial has the same data, and forks can't disturb each other's."""
        import torch

        from runner.experiment.assembly.data import build_data
        from runner.experiment.assembly.facts import with_task_fact

        config = examples[0][1]
        trainer = config.settings.trainer
        if len({_source(each) for _, each in examples}) > 1 or trainer.devices > 1:
            return cls()
        shared, before = cls(), _open_files()
        with only_user_errors((), config):
            if trainer.threads != "auto":
                torch.set_num_threads(trainer.threads)
            shared = cls(_source(config), build_data(with_task_fact(config)))
        return shared if _open_files() <= before else cls()

    def for_config(self, config: Config) -> object:
        return self.data if _source(config) == self.source else None


def _source(config: Config) -> str:
    """All that the data may depend on."""
    settings, trainer = config.settings, config.settings.trainer
    task = settings.task["_target_"]
    return repr(
        [
            settings.data,
            settings.split.seed,
            settings.init_from,
            task,
            trainer.threads,
            trainer.devices,
        ]
    )


def _open_files() -> set[tuple[str, str]]:
    """Those whose position a fork would share. A memory map has none."""
    found = set()
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if f" {(target := link.readlink())}\n" not in mapped:
                found.add((link.name, str(target)))
    return found
