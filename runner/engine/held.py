"""What the model, the task, the hooks and the data hold, that no state dict does."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import getitem
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from runner.common import findings
from runner.common.tensors.digests import checksum_of
from runner.common.tensors.held import SETTINGS, Keeper
from runner.common.tensors.rebuild import Held
from runner.common.tensors.torch_compat import Args, Kwargs
from runner.common.tensors.walk import TEMPORARY, Kind, Walk, has_state_dict
from runner.common.trees import leaves
from runner.common.types import StateDict
from runner.common.words import first_few
from runner.graph.operators import tensors_in
from runner.loading.dataset_state import held_generators, unwrapped
from runner.store.snapshot import is_plain_tensor, is_shard
from runner.tasks.base import stateful_parts
from runner.tasks.ema import EMA
from runner.tasks.inspection import validation_model

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer

_LARGE = 2**16
"""Bytes from which a tensor is worth leaving out, or storing only once."""
_WAS_LEFT_OUT = (
    " was left out of the checkpoint as unread, but now it is read. Make it a buffer of a module. "
    "Going on gives it zeros."
)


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
        self._unread = _UnreadTensors()

    def add_data(self) -> None:
        """Add the data sets of this `fit`. Samplers and streams are their loaders' to restore."""
        trainer, walk, roots = self._trainer, self.keeper.walk, dict[str, object]()
        for split, loader in {"train": trainer.train_data, **trainer.validation.sets}.items():
            dataset = getattr(loader, "dataset", getattr(loader.source, "dataset", None))
            while walk.kind_of(dataset := unwrapped(dataset)) is Kind.SERVICE:
                dataset = getattr(dataset, "dataset", None)  # Ours may wrap the user's.
            walk.close(loader.source, *loader.position_owners, *held_generators(dataset))
            if isinstance(dataset, IterableDataset) or has_state_dict(dataset):
                walk.close(dataset)
            roots[f"data.{split}"] = dataset
        walk.close(trainer.counter)
        self.keeper.add(roots | {"trainer.counter": trainer.counter})

    def check(self) -> None:
        """Fail if anything has changed that can't be saved. Every process must call this."""
        refuse_unsaved(self._trainer.ranks.gather({"held": {"unsaved": self.unsaved()}}))

    def unsaved(self) -> list[str]:
        return cast(list[str], self._save()[0]["unsaved"])

    def _save(self) -> tuple[StateDict, StateDict]:
        self._unread.stop_watching()
        held, trainer = self.keeper.save(), self._trainer
        self._unread.review(held["arrays"], trainer.counter.step)
        # Until an epoch has been seen to start, its hooks may yet read what a step leaves.
        is_safe = not (trainer.counter.epoch_ended and trainer.hooks.listeners["on_epoch_start"])
        arrays, is_safe = held["arrays"], is_safe or trainer.counter.epoch > 1
        for name, value in arrays.items():
            if self._unread.can_leave_out(name, value, is_safe):
                held["objects"][name]["left_out"], arrays[name] = [value.shape, value.dtype], None
                self._unread.watch(name, value, trainer.counter.step)
            elif isinstance(value, Tensor):
                arrays[name] = value.detach()
                # A watched tensor would make a compiled model compile again.
                is_watched = trainer.counter.step == 1 and not trainer.step.parts.compile
                if is_watched and type(value) is Tensor and "@new" in name and _place(value):
                    self._unread.watch(name, value, 1)
        return {**held, "arrays": {}, "unread": dict(self._unread.is_unread)}, arrays

    def state_dict(self, rest: StateDict) -> tuple[StateDict, StateDict]:
        """This process's state, and its arrays apart. Arrays that are in `rest` become its keys."""
        (own, arrays), trainer = self._save(), self._trainer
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
        arrays = state["held_arrays"] | own["arrays"]
        for name, record in own["objects"].items():
            if "left_out" in record:
                device = self._trainer.device if record["on_device"] else "cpu"
                arrays[name] = self._unread.stand_in(name, device, *record["left_out"])
            elif isinstance(keys := arrays.get(name), list):
                arrays[name] = reduce(getitem, keys, state)
        self._unread.is_unread |= own["unread"]
        # The start hooks are right about the run's folder, and about a budget that has changed.
        anew = SETTINGS[:-1] if own.get("budget") == self._budget() else SETTINGS
        self.keeper.load(cast(Held, own | {"arrays": arrays}), is_last, anew if is_last else ())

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


class _UnreadTensors:
    """Finds the tensors that a step replaces without reading, such as attention maps for a plot.

    The second step is watched, and so is the one after each checkpoint that leaves a tensor out.
    """

    def __init__(self) -> None:
        self.is_unread: dict[str, bool] = {}
        self._watched: dict[str, tuple[weakref.ref[Tensor], int]] = {}
        self._stand_ins = weakref.WeakValueDictionary[str, Tensor]()

    def watch(self, name: str, tensor: Tensor, step: int) -> None:
        self._watched[name] = weakref.ref(tensor), step
        on_read = partial(self.is_unread.update, {name: False})
        if self._stand_ins.get(name) is tensor:
            on_read = partial(findings.fail, "unsaved_state", name.split("@")[0] + _WAS_LEFT_OUT)
        vars(tensor)["on_read"], tensor.__class__ = on_read, _Watched

    def stop_watching(self) -> None:
        for tensor in (*self._stand_ins.values(), *(ref() for ref, _ in self._watched.values())):
            _unwatch(tensor)

    def review(self, arrays: StateDict, step: int) -> None:
        """A watched tensor is unread if the very next step has dropped it."""
        watched, self._watched = self._watched, {}
        present = set(map(id, arrays.values()))
        for name, (tensor, since) in watched.items():
            if since < step and id(tensor()) in present:
                self.is_unread[name] = False
            elif since == step - 1:
                self.is_unread.setdefault(name, True)

    def can_leave_out(self, name: str, value: object, is_safe: bool) -> bool:
        is_unread = is_safe and self.is_unread.get(name, False) and type(value) is Tensor
        return is_unread or self._stand_ins.get(name) is value

    def stand_in(self, name: str, device: object, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        tensor = self._stand_ins[name] = torch.zeros(shape, dtype=dtype, device=str(device))
        self.watch(name, tensor, -1)
        return tensor


class _Watched(Tensor):
    """The class of a tensor until its first use."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], _: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        for value in tensors_in([args, kwargs]):
            if on_read := _unwatch(value):
                on_read()
        return func(*args, **(kwargs or {}))


def _unwatch(value: object) -> Callable[[], None] | None:
    if type(value) is not _Watched:
        return None
    value.__class__ = Tensor  # type: ignore[assignment]
    return vars(value).pop("on_read")


def _place(value: object) -> object:
    """Where a large tensor lies in memory. None for any other value."""
    if isinstance(value, Tensor) and is_plain_tensor(value) and value.nbytes >= _LARGE:
        return value.data_ptr(), value.shape, value.stride(), value.dtype, value.device
    return None


def _summary(value: Tensor | None) -> object:
    """Equal in two processes if the first's copy serves both. Each process writes its own shard."""
    return None if value is None or is_shard(value) else checksum_of(value)
