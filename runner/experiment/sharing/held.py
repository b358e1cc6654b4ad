"""Digests of all that the user's code holds, to find state that a checkpoint would miss."""

import hashlib
import logging
import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from inspect import getsource
from pathlib import Path, PurePath
from types import FunctionType, GeneratorType, MethodType, ModuleType

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from runner.common.counter import Counter
from runner.common.tensors.attributes import has_state_dict
from runner.common.tensors.digests import MOST_BYTES, add_to
from runner.common.tensors.memory_layout import is_strided
from runner.common.tensors.rng import generator_state
from runner.common.trees import is_within, leaves
from runner.config import Config
from runner.engine.trainer import Trainer
from runner.experiment.assembly.training import Training
from runner.experiment.provenance import code
from runner.experiment.provenance.record import packages_in
from runner.loading.dataset_state import held_generators, unwrapped
from runner.tasks.base import stateful_parts
from runner.tasks.inspection import validation_model

_LARGEST_ARRAY = 2**31
"""In bytes. It would take too long to see whether a larger one has changed."""
_READS_COMMAND = re.compile(r"argv\b|\b(parse_known_args|cmdline|HydraConfig)\b")
_RUN_AS_SCRIPT = re.compile(r"(?m)^if __name__ == .__main__.:.*\n(?:[ \t].*\n?|\r?\n)*")
_CONTAINERS = ("builtins", "collections")
_REDUCIBLE = ("builtins", "itertools", "functools")
"""These modules' iterators and partial functions show their state only to pickle."""


def held_state(trainer: Trainer, training: Training, unsaved: bool) -> dict[str, str]:
    """A digest of each holder that has any state.

    With `unsaved`, it leaves out what a checkpoint holds or a resume sets by itself.
    """
    modules = _own_modules(training.config)
    layers = {type(layer).__module__ for layer in trainer.model.modules()}
    if not modules and all(is_within(name, "runner", "torch.nn") for name in layers):
        return {}
    task, sets = trainer.task, list(training.data.splits.sets().values())
    trainer.scores.reset()  # As each evaluation does first.
    holders: dict[str, object] = {
        "the model": trainer.model,
        "the data": [*sets, training.data.loaders["train"].options.collate],
        "an evaluator": trainer.scores.evaluators,
        **{f"task.{name}": value for name, value in vars(task).items() if name != "counter"},
        **{f"the module {each.__name__}": _public(vars(each)) for each in modules},
    }
    skipped: list[object] = [task]
    if unsaved:
        models = trainer.model, validation_model(task, trainer.model)
        for part in (*models, *stateful_parts(task).values()):
            if isinstance(part, nn.Module):
                skipped += part.state_dict(keep_vars=True).values()
            else:
                skipped.append(part)
        skipped += trainer.step.of_task.values()
        for data in (each.dataset if isinstance(each, DataLoader) else each for each in sets):
            skipped += [*held_generators(data), *filter(has_state_dict, [unwrapped(data)])]
        skipped = [each for each in skipped if each is task or not _resumes_exactly(each)]
    walk = _Walk({each.__name__ for each in modules}, skipped)
    digests = {name: walk.digest(holder) for name, holder in holders.items()}
    return {name: digest for name, digest in digests.items() if digest != walk.digest(None)}


def _own_modules(config: Config) -> list[ModuleType]:
    """The user's modules, and the installed ones that the config names parts of."""
    files = code.imported([Path.cwd()], packages_in(config))
    names = {file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in files}
    for key, value in leaves(config.tree, in_lists=True):
        is_part = key[-1] in ("_target_", "collate") and key[0] not in ("launcher", "loggers")
        if is_part and not is_within(str(value), "runner", "torch.nn", "torch.optim"):
            names.add(str(value).replace(":", ".").rpartition(".")[0])
    return [sys.modules[name] for name in sorted(names) if name in sys.modules]


def changed_holder(trainer: Trainer, before: dict[str, str], now: dict[str, str]) -> str | None:
    """The first holder whose state has changed, apart from the task's saved attributes."""
    held = trainer.held_by_task.state_dict()
    saved = {f"task.{name}" for name in (*held["attributes"], *held["generators"])}
    changed = (name for name in before | now if before.get(name) != now.get(name))
    return next((name for name in changed if name not in saved), None)


def outside_inputs(config: Config) -> tuple[bool, dict[str, str]]:
    """Whether the user's code may read the command line, and the variables that it names."""
    source = ""
    for module in _own_modules(config):
        with suppress(OSError, TypeError):
            source += _RUN_AS_SCRIPT.sub("", getsource(module))
    names = sorted(os.environ.keys() & re.findall(r"""["'](\w+)["']""", source))
    return bool(_READS_COMMAND.search(source)), {name: os.environ[name] for name in names}


def _resumes_exactly(value: object) -> bool:
    """This package's objects do, but a counter also holds the budget."""
    return is_within(type(value).__module__, "runner") and not isinstance(value, Counter)


class _Walk:
    """Visits all that an object refers to. Digests don't depend on the process."""

    def __init__(self, own_modules: Collection[str], skipped: Iterable[object]) -> None:
        self._own_modules = own_modules
        self._skipped = {id(each): each for each in skipped}

    def digest(self, holder: object) -> str:
        self._digest, self._seen = hashlib.sha256(), dict[tuple[int, bool], object]()
        self._queue = deque([(holder, True)])
        try:
            with warnings.catch_warnings(action="ignore"):
                while self._queue:
                    self._visit(*self._queue.popleft())
        except Exception:  # What can't be looked into is never taken to be the same.
            self._digest.update(os.urandom(8))
        return self._digest.hexdigest()

    def _visit(self, value: object, counts: bool) -> None:
        """`counts` is false for the values in an object that resumes exactly."""
        if value is None or isinstance(value, ModuleType | logging.Logger):
            return
        if isinstance(value, str | bytes | int | float | complex | np.generic | range | PurePath):
            self._digest.update(repr(value).encode() if counts else b"")
        elif id(value) not in self._skipped and (id(value), counts) not in self._seen:
            self._seen[id(value), counts] = value  # Holding it keeps its id from being reused.
            if isinstance(value, Tensor | np.ndarray):
                add_to(self._digest, _pieces(value) if counts else None, objects=True)
            elif isinstance(value, Collection) and type(value).__module__ in _CONTAINERS:
                self._queue += ((item, counts) for item in _items(value))
            else:
                counts = not _resumes_exactly(value)
                self._queue += ((part, counts) for part in self._parts(value))

    def _parts(self, value: object) -> list[object]:
        if isinstance(value, type):
            is_own = value.__module__ in self._own_modules
            return [value.__name__, _public(vars(value)) if is_own else None]
        if isinstance(value, FunctionType):
            cells: list[object] = []
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    cells.append(cell.cell_contents)
            return [*cells, value.__defaults__, value.__kwdefaults__, _public(vars(value))]
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, GeneratorType):
            return [os.urandom(8)]  # Nothing tells where it stands, so it never compares equal.
        if (state := generator_state(value)) is not None:
            return [state]
        if type(value).__module__ in _REDUCIBLE:
            with suppress(TypeError):
                return [value.__reduce__()]
            return [repr(value)] if type(value).__module__ == "itertools" else []
        items = _items(value) if isinstance(value, dict | list | tuple | set | deque) else []
        attributes = object.__getstate__(value)
        if isinstance(attributes, dict):
            # A checkpoint holds a module's mode, and a loader sets a data set's epoch anew.
            restored = ["training"] if isinstance(value, nn.Module) else []
            restored += ["epoch", "_epoch"] if hasattr(type(value), "set_epoch") else []
            attributes = {name: each for name, each in attributes.items() if name not in restored}
        return [attributes, *items]


def _public(attributes: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in attributes.items() if not name.startswith("__")}


def _items(container: Collection[object]) -> list[object]:
    """The length and the items, or of a mapping the keys and the values."""
    if isinstance(container, set | frozenset):  # The order of a set depends on the process.
        container = sorted(container, key=repr)
    values = container.values() if isinstance(container, Mapping) else ()
    return [len(container), *container, *values]


def _pieces(array: Tensor | np.ndarray) -> object:
    """The array in pieces that `add_to` reads whole, since a sample would miss a changed row."""
    if isinstance(array, np.memmap) and array.mode == "r":
        return array.shape
    is_dense = isinstance(array, np.ndarray) or is_strided(array)
    if not is_dense or array.nbytes <= MOST_BYTES // 2:
        return array
    if array.nbytes > _LARGEST_ARRAY and not isinstance(array, nn.Parameter):
        raise OverflowError
    values, length = array.reshape(-1), MOST_BYTES // 16
    return [values[start : start + length] for start in range(0, len(values), length)]
