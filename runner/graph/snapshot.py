"""Running a model, then restoring everything that the run changed."""

from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.tensors.deferred import is_deferred
from runner.common.tensors.rng import fork_rng, generator_state, set_generator_state
from runner.common.tensors.torch_compat import may_have_compiled, script_attributes

T = TypeVar("T")
_LARGE = 2**18
_IMMUTABLE = (type(None), bool, int, float, str, bytes, type)


@contextmanager
def untouched(model: nn.Module, *others: object, large_frozen: bool = True) -> Iterator[None]:
    """On leaving, even by an exception, `model` and the process are as they were on entering.

    That covers parameters, gradients, buffers, modes, hooks and plain attributes, the global
    random generators and torch's global flags. Lazy modules are uninitialised again. `others`,
    such as a batch, are put back too. Inside, compiled code runs eagerly; the model's mode and
    the grad mode are the caller's to choose. One copy of the model's tensors is held meanwhile,
    on the host. With `large_frozen=False`, large frozen parameters are neither copied nor restored.
    """
    frozen = set() if large_frozen else {p for p in model.parameters() if not p.requires_grad}
    # An embedding with `max_norm` rescales its rows in place, even if they are frozen.
    frozen -= {getattr(m, "weight", None) for m in model.modules() if vars(m).get("max_norm")}
    with Snapshot(left_out=[p for p in frozen if p.numel() > _LARGE]) as snapshot:
        snapshot.enter_context(fork_rng())
        keep_flag, mha, cuda = snapshot.keep_flag, torch.backends.mha, torch.backends.cuda
        keep_flag(torch.is_grad_enabled, torch.set_grad_enabled)
        keep_flag(torch.get_default_dtype, torch.set_default_dtype)
        keep_flag(torch.get_num_threads, torch.set_num_threads)
        keep_flag(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode)
        keep_flag(mha.get_fastpath_enabled, mha.set_fastpath_enabled)
        keep_flag(cuda.flash_sdp_enabled, cuda.enable_flash_sdp)
        keep_flag(cuda.math_sdp_enabled, cuda.enable_math_sdp)
        snapshot.keep(model, *others)
        # Casts cached without a gradient would otherwise serve the next training step.
        torch.clear_autocast_cache()
        snapshot.callback(torch.clear_autocast_cache)
        # TorchScript counts its runs, and changes kernels after the first few.
        snapshot.enter_context(torch.jit.optimized_execution(False))
        if may_have_compiled():
            snapshot.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class Snapshot(ExitStack):
    """Restores objects in place on exit, so that references to them stay valid."""

    def __init__(self, left_out: Iterable[object] = ()) -> None:
        super().__init__()
        # Holding each object keeps its id from being reused.
        self._seen = {id(value): value for value in left_out}
        self._devices: set[torch.device] = set()
        self._packages: set[str] = set()

    def keep_flag(self, read: Callable[[], T], write: Callable[[T], object]) -> None:
        value = read()
        self.callback(lambda: read() == value or write(value))

    def keep(self, *values: object) -> None:
        """Record these values, and all that they hold, to be restored on exit."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if not isinstance(value, _IMMUTABLE) and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending.extend(self._keep_one(value))

    def _keep_one(self, value: object) -> Iterable[object]:
        """Arrange for `value` itself to be put back, and return what it holds."""
        if isinstance(value, Tensor):
            return self._keep_tensor(value)
        if isinstance(value, nn.Module):
            return self._keep_module(value)
        if isinstance(value, dict):
            self.callback(_restore_items, value, list(value.items()))
            return value.values()
        if isinstance(value, list | deque | set):
            self.callback(_restore_members, value, list(value))
        if isinstance(value, list | deque | set | tuple):
            return value
        if isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self.callback(np.copyto, value, value.copy())
        elif (state := generator_state(value)) is not None:
            self.callback(set_generator_state, value, state)
        elif self._is_restorable(value) and hasattr(value, "__dict__"):
            return [vars(value)]
        return []

    def _is_restorable(self, value: object) -> bool:
        """Whether `value` is a data holder or of the model's own package, unlike a logger."""
        holds_data = is_dataclass(value) or isinstance(value, SimpleNamespace | UserDict)
        return holds_data or _package(value) in self._packages

    def _keep_module(self, module: nn.Module) -> Iterable[object]:
        if _package(module) != "torch":
            self._packages.add(_package(module))
        self.callback(_restore_class, module, type(module))
        held: list[object] = [vars(module)]
        if isinstance(module, torch.jit.ScriptModule):  # A scripted module's state is in C++.
            buffers = [name for name, _ in module.named_buffers(recurse=False)]
            for name in dict.fromkeys([*buffers, *script_attributes(module)]):
                held.append(getattr(module, name))
                self.callback(setattr, module, name, held[-1])
            held += [*module.parameters(recurse=False), *module.children()]
        return held

    def _keep_tensor(self, tensor: Tensor) -> Iterable[object]:
        if nn.parameter.is_lazy(tensor):
            self.callback(_restore_lazy, tensor, type(tensor), tensor.data)
            return []
        if tensor.is_meta or tensor.is_nested:
            return []
        # Fork only devices in use: asking another for its random state would initialise it.
        if not tensor.is_cpu and tensor.device not in self._devices:
            self._devices.add(tensor.device)
            self.enter_context(fork_rng(device=tensor.device))
        if is_deferred(tensor):
            self.callback(setattr, tensor.memory, "content", tensor.memory.content)
        elif tensor.layout == torch.strided:
            # Writes through `.data` bump no version counter, so only a copy can tell.
            self.callback(_restore_values, tensor, tensor.data, _backup(tensor.detach()))
        elif not tensor.is_inference():
            self.callback(_restore_sparse, tensor, tensor.detach().clone())
        if not tensor.is_leaf:
            return []
        self.callback(_restore_gradient, tensor, tensor.requires_grad, tensor.grad)
        return [tensor.grad]


def _package(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _restore_class(value: object, original: type) -> None:
    if type(value) is not original:
        value.__class__ = original


def _restore_lazy(tensor: Tensor, original: type, data: Tensor) -> None:
    tensor.grad = None
    tensor.data = data
    _restore_class(tensor, original)


def _restore_items(mapping: dict[object, object], items: list[tuple[object, object]]) -> None:
    if len(mapping) != len(items) or any(
        now[0] is not then[0] or now[1] is not then[1]
        for now, then in zip(mapping.items(), items, strict=True)
    ):
        mapping.clear()
        for key, value in items:  # Not update(), which a Counter or a model's output redefines.
            mapping[key] = value


def _restore_members(group: list[T] | deque[T] | set[T], members: list[T]) -> None:
    if list(map(id, group)) != list(map(id, members)):
        group.clear()
        (group.update if isinstance(group, set) else group.extend)(members)


def _backup(values: Tensor) -> Tensor:
    """A copy. A large one is kept on the host, as the model may nearly fill its device."""
    is_large = type(values) is Tensor and values.numel() > _LARGE
    return values.to("cpu", copy=True) if is_large else values.clone()


def _restore_values(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        values = values if values.device == memory.device else values.to(memory.device)
        if _placement(tensor) != _placement(memory):
            tensor.data = memory
        if not torch.equal(memory, values):  # Unchanged memory may be read-only.
            # An expanded view can be written only once along each repeated dimension.
            once = tuple(slice(None if stride else 1) for stride in memory.stride())
            memory[once].copy_(values[once])


def _restore_sparse(tensor: Tensor, values: Tensor) -> None:
    # A needless write would make a pending backward pass fail.
    if not all(map(torch.equal, _dense_parts(tensor), _dense_parts(values))):
        with torch.no_grad():
            tensor.copy_(values)


def _dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.is_sparse:
        return (tensor := tensor.coalesce()).indices(), tensor.values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return (tensor.to_dense(),)


def _placement(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _restore_gradient(tensor: Tensor, requires_grad: bool, gradient: Tensor | None) -> None:
    if not tensor.is_leaf:  # An in-place operator has drawn it into an autograd graph.
        try:
            tensor.detach_()
        except RuntimeError:  # A view can't be detached in place.
            return
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not gradient:
        tensor.grad = gradient
