"""An exact, fast experiment runner for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from runner.version import __version__ as __version__

if TYPE_CHECKING:
    from runner.api import evaluate, explain, export, load, predict, rerun, resume, train
    from runner.common.counter import Counter
    from runner.common.findings import allow
    from runner.engine.hook import Hook, Schedule, Stage
    from runner.engine.monitor import Monitor
    from runner.engine.trainer import Trainer
    from runner.optim.scheduled import ScheduledOptimizer
    from runner.store.records import Result
    from runner.tasks import BatchResult, Task

__all__ = [
    "BatchResult",
    "Counter",
    "Hook",
    "Monitor",
    "Result",
    "Schedule",
    "ScheduledOptimizer",
    "Stage",
    "Task",
    "Trainer",
    "allow",
    "evaluate",
    "explain",
    "export",
    "load",
    "predict",
    "rerun",
    "resume",
    "train",
]

# Loaded on first use, so that the command starts without torch.
_HOMES = {
    "BatchResult": "tasks",
    "Counter": "common.counter",
    "Hook": "engine.hook",
    "Monitor": "engine.monitor",
    "Result": "store.records",
    "Schedule": "engine.hook",
    "ScheduledOptimizer": "optim.scheduled",
    "Stage": "engine.hook",
    "Task": "tasks",
    "Trainer": "engine.trainer",
    "allow": "common.findings",
    "evaluate": "api",
    "explain": "api",
    "export": "api",
    "load": "api",
    "predict": "api",
    "rerun": "api",
    "resume": "api",
    "train": "api",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(f"runner.{_HOMES[name]}"), name)
    if name in ("data", "errors", "evaluators", "graph", "hooks", "models", "sweep", "tasks"):
        return importlib.import_module(f"runner.{name}")
    raise AttributeError(f"module 'runner' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*globals(), *__all__]


# A notebook may import a user's module, and edit its file, long before a run stores it.
importlib.import_module("runner.experiment.provenance.code").watch_imports()
