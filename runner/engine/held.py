"""What the model, the task, the hooks and the data hold, that no state dict does."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import reduce
from inspect import getmodule
from itertools import islice
from operator import getitem
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from runner.common import findings
from runner.common.tensors.digests import checksum_of
from runner.common.tensors.held import SETTINGS, Keeper
from runner.common.tensors.rebuild import Held
from runner.common.tensors.walk import (
    TEMPORARY,
    Globals,
    Kind,
    Node,
    Walk,
    has_state_dict,
    is_local_module,
    public,
)
from runner.common.trees import leaves
from runner.common.types import StateDict
from runner.common.words import first_few
from runner.engine.attributes import ModelAttributes
from runner.loading.dataset_state import held_generators, unwrapped
from runner.store.snapshot import is_plain_tensor, is_shard
from runner.tasks.base import stateful_parts
from runner.tasks.ema import EMA
from runner.tasks.inspection import validation_model

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer

_LARGE = 2**16
"""Bytes from which a tensor is worth storing only once."""
_kind_of = Walk().kind_of


class HeldState:
    """Saves the changes since the trainer was made, for each process."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, task, model = trainer, trainer.task, trainer.model
        models = model, validation_model(task, model)
        walk = Walk()
        walk.ignored = {id(each): {"training"} for each in model.modules()}  # See `ChangedFlags`.
        for part in (*models, *stateful_parts(task).values()):
            for layer in part.modules() if isinstance(part, nn.Module) else ():
                kept = dict(layer.named_buffers(recurse=False)).keys() - vars(layer)[TEMPORARY]
                walk.close(*layer.parameters(False), *(getattr(layer, name) for name in kept))
        named = trainer.step.optimizers.items()
        optimizers: dict[str, object] = {f"optimizer.{n}": each.optimizer for n, each in named}
        optimizers |= {f"scheduler.{n}": e.schedule.scheduler for n, e in named if e.schedule}
        walk.close(*optimizers.values(), task.val_model if type(task.val_model) is EMA else None)
        self.keeper = Keeper(walk, trainer.device)
        hooks = {f"hooks.{name}": hook for name, hook in trainer.hooks.items()}
        roots = {"model": model, "trainer": trainer, **optimizers, "task": task}
        roots |= {"task.val_model.module": models[1], **hooks, **getattr(task, "holders", dict)()}
        self.keeper.add(roots)
        self._trained = roots
        self.attributes = ModelAttributes(models[1])
        self._modules: dict[str, Globals] = {}
        self._globals: dict[str, str] = {}
        self._held: set[int] = set()

    def add_data(self) -> None:
        """Add the data sets of this `fit`. Samplers and streams are their loaders' to restore."""
        trainer, walk, roots = self._trainer, self.keeper.walk, dict[str, object]()
        for split, loader in {"train": trainer.train_data, **trainer.validation.sets}.items():
            loader.options.trained.update(self._trained)
            dataset = getattr(loader, "dataset", getattr(loader.source, "dataset", None))
            while walk.kind_of(dataset := unwrapped(dataset)) is Kind.SERVICE:
                dataset = getattr(dataset, "dataset", None)  # Ours may wrap the user's.
            walk.close(loader.source, *loader.position_owners, *held_generators(dataset))
            if isinstance(dataset, IterableDataset) or has_state_dict(dataset):
                walk.close(dataset)
            roots[f"data.{split}"] = dataset
        walk.close(trainer.counter)
        self.keeper.add(roots | {"trainer.counter": trainer.counter})
        self._add_globals()

    def _add_globals(self) -> None:
        """Add the user's modules that define what is held, and those that they import."""
        code = (e.value for e in self.keeper.initial.values() if e.kind is Kind.CODE)
        homes = sorted({str(getattr(each, "__module__", "")) for each in code})
        for name in homes:
            if name not in self._modules and is_local_module(name):
                self._modules[name] = Globals(sys.modules[name])
                for value in vars(sys.modules[name]).values():
                    if isinstance(value, ModuleType | FunctionType):
                        homes.append(getattr(getmodule(value), "__name__", ""))
        self._held = set(self.keeper.initial)
        # These come last, so that an object which the model or the data holds is named after them.
        self.keeper.add({f"globals.{name}": each for name, each in self._modules.items()})
        self._globals = self._globals or self._summarise_globals()

    def check(self) -> None:
        """Fail if anything has changed that can't be saved. Every process must call this."""
        refuse_unsaved(self._trainer.ranks.gather({"held": {"unsaved": self.unsaved()}}))

    def unsaved(self) -> list[str]:
        return self.keeper.save()["unsaved"]

    def state_dict(self, rest: StateDict) -> tuple[StateDict, StateDict]:
        """This process's state, and its arrays apart. Arrays that are in `rest` become its keys."""
        unheld = self._leave_out_unheld_globals()
        held, trainer = self.keeper.save(), self._trainer
        own: StateDict = {**held, "arrays": {}}
        arrays = {n: v.detach() if isinstance(v, Tensor) else v for n, v in held["arrays"].items()}
        own["globals"] = unheld
        if any("as_started" in record for record in own["objects"].values()):
            own["budget"] = self._budget()
        if trainer.ranks.size > 1:  # A process stores only the arrays that differ from the first's.
            sums = {name: _summary(value) for name, value in arrays.items()}
            first = trainer.ranks.gather(sums)[0]
            own["arrays"] = {n: arrays[n] for n in arrays if n not in first or first[n] != sums[n]}
        places = {_place(v): list(key) for key, v in leaves(rest, in_lists=True)} if arrays else {}
        places.pop(None, None)
        return own, {name: places.get(_place(value), value) for name, value in arrays.items()}

    def load_state_dict(self, own: StateDict, state: StateDict, is_last: bool) -> None:
        """Restore before the start hooks, and again after them, as they may reset what they set."""
        refuse_unsaved([{"held": own}])
        if is_last and (names := own.get("globals")):
            findings.decide(
                f"Training had changed {first_few(names)}, which no checkpoint holds, so that "
                "module's variables start anew. If training depends on them, this resume "
                "is not exact."
            )
        arrays = state["held_arrays"] | own["arrays"]
        arrays |= {n: reduce(getitem, v, state) for n, v in arrays.items() if isinstance(v, list)}
        # The start hooks are right about the run's folder, and about a budget that has changed.
        anew = SETTINGS[:-1] if own.get("budget") == self._budget() else SETTINGS
        self.keeper.load(cast(Held, own | {"arrays": arrays}), is_last, anew if is_last else ())

    def _leave_out_unheld_globals(self) -> list[str]:
        """Name the changed variables that can't be saved, and leave their whole modules out.

        A flag such as `is_loaded` would be wrong without what it stands for.
        """
        names = sorted(dict(self._summarise_globals().items() - self._globals.items()))
        for name in names:
            module = self._modules[name.rpartition(".")[0]]
            self.keeper.walk.ignored[id(module)] = set(vars(module))
        return names

    def _summarise_globals(self) -> dict[str, str]:
        """The user's variables that are too large to save, or hold a library's objects."""
        found = {}
        for home, module in self._modules.items():
            Walk().fill(node := Node(module, Kind.MUTABLE, home))
            for name, value in public(dict(vars(module))).items():
                if not (name in node.attributes or id(value) in self._held):
                    found[f"{home}.{name}"] = repr(_outline(value))
        return found

    def _budget(self) -> list[int | None]:
        return [self._trainer.counter.total_steps, self._trainer.counter.total_epochs]


def refuse_unsaved(processes: Iterable[object]) -> None:
    states = (cast(StateDict, own)["held"] for own in processes)
    if unsaved := list(dict.fromkeys(each for held in states for each in held["unsaved"])):
        findings.fail(
            "unsaved_state",
            f"Training changes what a checkpoint can't hold, so a resume would go on differently: "
            f"{first_few(unsaved)}. Make it in __init__ or on_train_start, and keep what changes "
            "as numbers or tensors, such as an index in place of an iterator; or give its holder a "
            "state_dict and a load_state_dict. If training doesn't depend on it, name it in its "
            'holder\'s class: not_saved = ("attribute",).',
        )


def _outline(value: object, depth: int = 2) -> object:
    """Shows most changes to a value, and is cheap however large that is."""
    if isinstance(value, Tensor | np.ndarray) and _kind_of(value) is Kind.ARRAY:
        return checksum_of(value, may_sample=True)
    if depth and _kind_of(value) is Kind.MUTABLE:
        held = value if isinstance(value, list | dict) else getattr(value, "__dict__", {})
        parts = held.values() if isinstance(held, dict) else held
        return len(parts), [_outline(each, depth - 1) for each in islice(parts, 100)]
    return value if _kind_of(value) is Kind.VALUE else None


def _place(value: object) -> object:
    """Where a large tensor lies in memory. None for any other value."""
    if isinstance(value, Tensor) and is_plain_tensor(value) and value.nbytes >= _LARGE:
        return value.data_ptr(), value.shape, value.stride(), value.dtype, value.device
    return None


def _summary(value: Tensor) -> object:
    """Equal in two processes if the first's copy serves both. Each process writes its own shard."""
    return None if is_shard(value) else checksum_of(value)
