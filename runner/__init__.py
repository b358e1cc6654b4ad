"""An exact, fast experiment runner for PyTorch."""

import importlib
import os
from typing import TYPE_CHECKING

from runner.version import __version__ as __version__

# By default an idle OpenMP thread spins for milliseconds. On a busy machine it then takes the core
# from the thread that it waits for. This is read when torch is imported, and changes no result.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

# The names are loaded on first use, so that the command starts without torch.
_NAMES = {
    "api": ("evaluate", "explain", "export", "load", "predict", "rerun", "resume", "train"),
    "common.counter": ("Counter",),
    "common.findings": ("allow",),
    "engine.hook": ("Hook", "Schedule", "Stage"),
    "engine.monitor": ("Monitor",),
    "engine.trainer": ("Trainer",),
    "optim.scheduled": ("ScheduledOptimizer",),
    "results.frames": ("history", "runs"),
    "store.records": ("Result",),
    "tasks": ("BatchResult", "Task"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

if TYPE_CHECKING:
    from runner.api import evaluate as evaluate
    from runner.api import explain as explain
    from runner.api import export as export
    from runner.api import load as load
    from runner.api import predict as predict
    from runner.api import rerun as rerun
    from runner.api import resume as resume
    from runner.api import train as train
    from runner.common.counter import Counter as Counter
    from runner.common.findings import allow as allow
    from runner.engine.hook import Hook as Hook
    from runner.engine.hook import Schedule as Schedule
    from runner.engine.hook import Stage as Stage
    from runner.engine.monitor import Monitor as Monitor
    from runner.engine.trainer import Trainer as Trainer
    from runner.optim.scheduled import ScheduledOptimizer as ScheduledOptimizer
    from runner.results.frames import history as history
    from runner.results.frames import runs as runs
    from runner.store.records import Result as Result
    from runner.tasks import BatchResult as BatchResult
    from runner.tasks import Task as Task
else:
    __all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(f"runner.{_HOMES[name]}"), name)
    if name in ("data", "errors", "evaluators", "graph", "hooks", "models", "sweep", "tasks"):
        return importlib.import_module(f"runner.{name}")
    raise AttributeError(f"module 'runner' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]


# A notebook may import a user's module, and edit its file, long before a run stores it.
importlib.import_module("runner.experiment.provenance.code").watch_imports()
