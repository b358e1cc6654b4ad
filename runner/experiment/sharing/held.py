"""Digests of all that the user's code holds, to find state that a checkpoint would miss."""

import os
import re
import sys
from collections.abc import Collection, Container, Iterator
from contextlib import suppress
from enum import Enum
from inspect import getsource
from pathlib import Path
from types import FunctionType, ModuleType

import numpy as np
from torch import nn
from torch.utils.data import DataLoader

from runner.common.counter import Counter
from runner.common.tensors.walk import Kind, Node, Walk, has_state_dict, public
from runner.common.trees import is_within, leaves
from runner.config import Config
from runner.engine.trainer import Trainer
from runner.experiment.assembly.training import Training
from runner.experiment.provenance import code
from runner.experiment.provenance.record import packages_in
from runner.loading.dataset_state import held_generators, unwrapped

_PLAIN = (Kind.VALUE, Kind.ARRAY)
_READS_COMMAND = re.compile(r"argv\b|\b(parse_known_args|cmdline|HydraConfig)\b")
_RUN_AS_SCRIPT = re.compile(r"(?m)^if __name__ == .__main__.:.*\n(?:[ \t].*\n?|\r?\n)*")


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
        "the data": [*sets, training.data.loaders["train"].options.collate],
        "an evaluator": trainer.scores.evaluators,
        **{f"the module {each.__name__}": public(vars(each)) for each in modules},
    }
    walk = _ThoroughWalk({each.__name__ for each in modules})
    walk.close(task, trainer)
    if unsaved:
        walk.close(trainer.model)
        for data in (each.dataset if isinstance(each, DataLoader) else each for each in sets):
            walk.close(*held_generators(data), *filter(has_state_dict, [unwrapped(data)]))
    else:
        holders["the model"] = trainer.model
        holders["the task"] = {name: each for name, each in vars(task).items() if name != "counter"}
    return {name: walk.digest(holder) for name, holder in holders.items()}


def _own_modules(config: Config) -> list[ModuleType]:
    """The user's modules, and the installed ones that the config names parts of."""
    files = code.imported([Path.cwd()], packages_in(config))
    names = {file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in files}
    for key, value in leaves(config.tree, in_lists=True):
        is_part = key[-1] in ("_target_", "collate") and key[0] not in ("launcher", "loggers")
        if is_part and not is_within(str(value), "runner", "torch.nn", "torch.optim"):
            names.add(str(value).replace(":", ".").rpartition(".")[0])
    return [sys.modules[name] for name in sorted(names) if name in sys.modules]


def outside_inputs(config: Config) -> tuple[bool, dict[str, str]]:
    """Whether the user's code may read the command line, and the variables that it names."""
    source = ""
    for module in _own_modules(config):
        with suppress(OSError, TypeError):
            source += _RUN_AS_SCRIPT.sub("", getsource(module))
    names = sorted(os.environ.keys() & re.findall(r"""["'](\w+)["']""", source))
    return bool(_READS_COMMAND.search(source)), {name: os.environ[name] for name in names}


class _ThoroughWalk(Walk):
    """Also visits caches, every row, functions' defaults, and what runner's own objects wrap."""

    def __init__(self, own_modules: Collection[str]) -> None:
        super().__init__()
        self._own_modules = own_modules

    def kind_of(self, value: object) -> Kind:
        is_wrapper = is_within(type(value).__module__, "runner") and not isinstance(value, Enum)
        return Kind.MUTABLE if is_wrapper else super().kind_of(value)

    def is_own(self, kind: type) -> bool:
        return kind.__module__ in self._own_modules

    def skips_rows(self, node: Node) -> bool:
        return False

    def left_out(self, node: Node) -> Container[str]:
        """A checkpoint holds a module's mode, and a loader sets a data set's epoch anew."""
        restored = ["training"] if isinstance(node.value, nn.Module) else []
        return restored + (["epoch", "_epoch"] if hasattr(type(node.value), "set_epoch") else [])

    def fill(self, node: Node) -> None:
        super().fill(node)
        value = node.value
        if isinstance(value, FunctionType) and node.kind is Kind.CODE:
            node.items = [value.__defaults__, value.__kwdefaults__, public(vars(value))]
        elif isinstance(value, type) and self.is_own(value):
            node.attributes = public(vars(value))
        elif isinstance(value, np.ndarray) and node.kind is Kind.SEALED:
            node.items = [value.tolist()]
        elif node.kind is Kind.SEALED and not isinstance(value, Iterator):
            node.items = [getattr(value, "__dict__", None)]
        elif is_within(type(value).__module__, "runner") and not isinstance(value, Counter):
            # This package's objects resume exactly, but a counter also holds the budget.
            held = node.attributes.items()
            node.attributes = {k: v for k, v in held if self.kind_of(v) not in _PLAIN}
