"""Run a model, then put back everything that the run changed."""

import dataclasses
import random
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_ATOMS = (type(None), bool, int, float, str, bytes, type)
_FLAGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp),
    (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp),
)


@contextmanager
def untouched(model: nn.Module, *others: Any) -> Iterator[None]:
    """On leaving, even by an exception, `model` and the process are as they were on entering.

    That covers parameters, gradients, buffers, modes, hooks and plain attributes, the global
    random generators and torch's global flags. Lazy modules are uninitialised again. `others`,
    such as a batch, are put back too. Inside, compiled code runs eagerly; the model's mode and
    the grad mode are the caller's to choose. It holds one copy of the model's tensors.
    """
    with Snapshot() as snapshot:
        _keep_process(snapshot)
        snapshot.keep(model, *others)
        # Casts cached without a gradient would otherwise serve the next training step.
        torch.clear_autocast_cache()
        snapshot.callback(torch.clear_autocast_cache)
        # TorchScript counts its runs, and changes kernels after the first few.
        snapshot.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:  # Otherwise nothing has been compiled.
            snapshot.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _keep_process(stack: ExitStack) -> None:
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    stack.callback(np.random.set_state, np.random.get_state(legacy=False))
    stack.callback(random.setstate, random.getstate())
    for read, write in _FLAGS:
        stack.callback(_put_flag, read, write, read())


def _put_flag(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
    if read() != value:
        write(value)


class Snapshot(ExitStack):
    """Puts objects back in place on exit, so that references to them stay good."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[int, Any] = {}  # Holding each object keeps its id from being reused.
        self._devices: set[torch.device] = set()
        self._packages: set[str] = set()

    def keep(self, *values: Any) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            if not isinstance(value, _ATOMS) and id(value) not in self._kept:
                self._kept[id(value)] = value
                pending.extend(self._keep_one(value))

    def _keep_one(self, value: Any) -> list[Any]:
        """Arrange for `value` itself to be put back, and return what it holds."""
        if isinstance(value, Tensor):
            return self._keep_tensor(value)
        if isinstance(value, nn.Module):
            return self._keep_module(value)
        if isinstance(value, dict):
            self.callback(_put_items, value, list(value.items()))
            return list(value.values())
        if isinstance(value, list | deque | set):
            self.callback(_put_members, value, list(value))
            return list(value)
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self.callback(np.copyto, value, value.copy())
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) is random.Random:
            self.callback(value.setstate, value.getstate())
        elif self._is_plain(value) and hasattr(value, "__dict__"):
            return [vars(value)]
        return []

    def _is_plain(self, value: Any) -> bool:
        """Records and the model's own helpers. Rewinding a logger or a file would break it."""
        return (
            dataclasses.is_dataclass(value)
            or isinstance(value, SimpleNamespace | UserDict)
            or _package(value) in self._packages
        )

    def _keep_module(self, module: nn.Module) -> list[Any]:
        if _package(module) != "torch":
            self._packages.add(_package(module))
        self.callback(_put_class, module, type(module))
        held: list[Any] = [vars(module)]
        if isinstance(module, torch.jit.ScriptModule):  # Its state lives in C++.
            names = [name for name, _ in module.named_buffers(recurse=False)]
            if concrete := getattr(module, "_concrete_type", None):
                names += concrete.get_attributes()
            for name in dict.fromkeys([*names, "training"]):
                held.append(getattr(module, name))
                self.callback(setattr, module, name, held[-1])
            held += [*module.parameters(recurse=False), *module.children()]
        return held

    def _keep_tensor(self, tensor: Tensor) -> list[Any]:
        if nn.parameter.is_lazy(tensor):
            self.callback(_put_lazy, tensor, type(tensor), tensor.data)
            return []
        if tensor.is_meta or tensor.is_nested:
            return []
        self._keep_generator_of(tensor.device)
        if tensor.layout == torch.strided:
            # Writes through `.data` bump no version counter, so only a copy can tell.
            self.callback(_put_values, tensor, tensor.data, tensor.detach().clone())
        elif not tensor.is_inference():
            self.callback(_put_sparse, tensor, tensor._version, tensor.detach().clone())
        if not tensor.is_leaf:
            return []
        self.callback(_put_gradient, tensor, tensor.requires_grad, tensor.grad)
        return [tensor.grad]

    def _keep_generator_of(self, device: torch.device) -> None:
        # Only devices in use: asking another for its state would start it up.
        if device.type != "cpu" and device not in self._devices:
            self._devices.add(device)
            backend = torch.get_device_module(device)
            self.callback(partial(backend.set_rng_state, backend.get_rng_state(device), device))


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _put_class(value: Any, original: type) -> None:
    if type(value) is not original:
        value.__class__ = original


def _put_lazy(tensor: Tensor, original: type, data: Tensor) -> None:
    tensor.grad = None
    tensor.data = data
    _put_class(tensor, original)


def _put_items(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if len(mapping) != len(items) or any(
        now[0] is not then[0] or now[1] is not then[1]
        for now, then in zip(mapping.items(), items, strict=True)
    ):
        mapping.clear()
        for key, value in items:
            mapping[key] = value


def _put_members(group: list[Any] | deque[Any] | set[Any], members: list[Any]) -> None:
    if list(map(id, group)) != list(map(id, members)):
        group.clear()
        (group.update if isinstance(group, set) else group.extend)(members)


def _put_values(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if _placement(tensor) != _placement(memory):
            tensor.data = memory
        if not torch.equal(memory, values):  # Unchanged memory may be read-only.
            # An expanded view can be written only once along each repeated dimension.
            once = tuple(slice(None if stride else 1) for stride in memory.stride())
            memory[once].copy_(values[once])


def _put_sparse(tensor: Tensor, version: int, values: Tensor) -> None:
    if tensor._version != version:
        with torch.no_grad():
            tensor.copy_(values)


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _put_gradient(tensor: Tensor, requires_grad: bool, gradient: Tensor | None) -> None:
    if not tensor.is_leaf:  # An in-place operator has drawn it into an autograd graph.
        if tensor._is_view():
            return
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not gradient:
        tensor.grad = gradient
