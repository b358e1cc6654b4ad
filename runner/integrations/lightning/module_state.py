"""What a module holds besides its state dict: metrics' sums, plain attributes, modes and flags."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from runner.common.types import StateDict
from runner.engine.task_state import HeldByTask
from runner.graph.snapshot import Snapshot
from runner.integrations.lightning.classes import own_classes
from runner.tasks import Task

_TORCHS = frozenset(vars(nn.Module()))


def attributes_of(module: nn.Module) -> StateDict:
    return {name: value for name, value in vars(module).items() if name not in _TORCHS}


@contextmanager
def keeping(model: nn.Module, chosen: Callable[[nn.Module], bool]) -> Iterator[None]:
    """Puts back the attributes of the chosen modules. Unlike `untouched`, it copies no weights."""
    before = [(module, attributes_of(module)) for module in model.modules() if chosen(module)]
    with Snapshot() as snapshot:
        snapshot.keep(*(held for _, held in before))
        yield
    for module, held in before:
        for name in attributes_of(module).keys() - held.keys():
            del vars(module)[name]
        vars(module).update(held)


class _Attributes:
    """Saves one module's attributes as those of a task are saved."""

    def __init__(self, module: nn.Module, earlier: StateDict, device: torch.device) -> None:
        self._module, self._holder = module, Task.__new__(Task)
        now = attributes_of(module).items()
        vars(self._holder).update({n: v for n, v in now if n in earlier and earlier[n] is v})
        self._held = HeldByTask(self._holder, device)

    def state_dict(self) -> StateDict:
        self._holder.__dict__ = attributes_of(self._module)
        return dict(self._held.state_dict({}))

    def load_state_dict(self, state: StateDict) -> None:
        self._holder.__dict__ = attributes_of(self._module)
        self._held.load_state_dict(state)  # type: ignore[arg-type]
        vars(self._module).update(vars(self._holder))


class ModuleState:
    """Made once the hooks that start training have run, which they do again on a resume.

    `earlier` has the attributes from before those hooks. Any that they replaced is always saved,
    and the others only once they have changed.
    """

    def __init__(
        self, model: nn.Module, earlier: Mapping[nn.Module, StateDict], device: torch.device
    ) -> None:
        self._model, self._device = model, device
        self._parts = {
            name: _Attributes(module, earlier.get(module, {}), device)
            for name, module in model.named_modules()
            if own_classes(module)
        }

    def state_dict(self) -> StateDict:
        model, parts = self._model, self._parts.items()
        stored = model.state_dict().keys()
        return {
            "attributes": {n: s for n, part in parts if any((s := part.state_dict()).values())},
            "buffers": {name: each for name, each in model.named_buffers() if name not in stored},
            "evaluating": [name for name, module in model.named_modules() if not module.training],
            "frozen": [name for name, each in model.named_parameters() if not each.requires_grad],
        }

    def load_state_dict(self, state: StateDict) -> None:
        for name, saved in state["attributes"].items():
            self._parts[name].load_state_dict(saved)
        for name, saved in state["buffers"].items():
            owner, _, key = name.rpartition(".")
            setattr(self._model.get_submodule(owner), key, saved.to(self._device, copy=True))
        evaluating, frozen = set(state["evaluating"]), set(state["frozen"])
        for name, module in self._model.named_modules():
            module.training = name not in evaluating
        for name, weight in self._model.named_parameters():
            weight.requires_grad_(name not in frozen)
