"""Every private API of torch that runner uses, except those of `trainer.compile=step`.

Each is tried out when it is first wanted. If it is gone, or gives another answer than the public
way, the public way is used: a new torch may cost speed, or detail in the graph summary, but
not a result. With the environment variable RUNNER_PUBLIC_TORCH=1, none is used for speed.
"""

from __future__ import annotations

import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from importlib.util import find_spec
from types import FunctionType
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import has_torch_function_unary
from torch.utils.data import DataLoader

if TYPE_CHECKING:
    from torch._ops import OpOverload

T = TypeVar("T")
SubTensor = TypeVar("SubTensor", bound=Tensor)
Args = Sequence[object]
Kwargs = Mapping[str, object]
Report = Callable[[object, Args, Kwargs, object], None]
"""Takes an operator, its positional and keyword arguments, and its output."""
Replacement = Callable[["OpOverload", Args, Kwargs], object]
_BUCKET_BYTES = 2**25
STATE_DICT_VERSIONS = "_metadata"
"""The attribute of a module's state dict that tells each submodule which layout it is loading."""


def versioned(state: Mapping[str, T], *sources: object) -> dict[str, T]:
    """A copy of `state`, with the versions of the first of these state dicts that has any."""
    copy = OrderedDict(state)
    found = (getattr(source, STATE_DICT_VERSIONS, None) for source in sources)
    setattr(copy, STATE_DICT_VERSIONS, next(filter(None, found), None))
    return copy


def public_only() -> bool:
    return os.environ.get("RUNNER_PUBLIC_TORCH") == "1"


def _private(check: Callable[[], T | None]) -> Callable[[], T | None]:
    """Run `check` once, on the CPU, to get the API. None or an exception means it is unusable."""

    @cache
    def checked() -> T | None:
        if not public_only():
            with suppress(Exception), torch.device("cpu"), torch.no_grad():
                return check()
        return None

    return checked


def _floats(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


class FusedKernels(NamedTuple):
    adam: Callable[..., None]
    adamw: Callable[..., None]
    sgd: Callable[..., None]
    has_step_hooks: Callable[[Optimizer], bool]
    """Whether torch would call a hook around this optimizer's step."""


@_private
def fused_kernels() -> FusedKernels | None:
    """The kernels behind `torch.optim`'s `fused=True`, which is the fallback without them."""
    module = sys.modules[Optimizer.__module__]
    before, after = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks

    def has_step_hooks(optimizer: Optimizer) -> bool:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        return bool(own or before or after)

    kernels = FusedKernels(
        torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_, has_step_hooks
    )
    # The constructor would import torch._dynamo.
    bare: Optimizer = object.__new__(type("Bare", (Optimizer,), {}))
    bare.__setstate__({"defaults": {}})
    has_step_hooks(bare)
    # One step from the weight 1 with the gradient 2, against the textbook's result.
    weights = [_floats(1), _floats(1), _floats(1)]
    shared = {"lr": 0.5, "weight_decay": 0.5, "maximize": False}
    for weight, adam in zip(weights, (kernels.adam, kernels.adamw), strict=False):
        moments: list[list[Tensor]] = [[_floats(0)], [_floats(0)], [], [_floats(1)[0]]]
        adam([weight], [_floats(2)], *moments, beta1=0.5, beta2=0.9, eps=2, amsgrad=False, **shared)
    plain = {"momentum": 0.5, "dampening": 0, "nesterov": False, "is_first_step": False}
    kernels.sgd(weights[2:], [_floats(2)], [_floats(1)], **plain, **shared)
    expected = _floats(1 - 0.5 * 2.5 / 4.5, 0.75 - 0.5 * 2 / 4, 1 - 0.5 * 3)
    return kernels if torch.allclose(torch.cat(weights), expected) else None


def has_global_step_hooks() -> bool:
    """Whether every optimizer's step is known to call hooks. No public API lists them."""
    module = sys.modules[Optimizer.__module__]
    names = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
    return not public_only() and any(getattr(module, name, None) for name in names)


def has_tensor_hooks(tensors: Sequence[Tensor]) -> bool:
    """Whether any tensor is known to have a hook on its gradient. No public API lists them."""
    return any(
        getattr(each, "_backward_hooks", None) or getattr(each, "_post_accumulate_grad_hooks", None)
        for each in tensors
    )


def forward_hooks(module: nn.Module) -> list[dict[int, Callable[..., object]]]:
    """The module's own registers of hooks before and after `forward`. No public API lists them."""
    return [getattr(module, name, {}) for name in ("_forward_pre_hooks", "_forward_hooks")]


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a call of the module is known to run hooks, its own or those of all modules."""
    names = ("_global_forward_pre_hooks", "_global_forward_hooks")
    return any(forward_hooks(module)) or any(getattr(nn.modules.module, n, None) for n in names)


def writes_to(tensor: Tensor) -> int:
    """How often the tensor is known to have been changed in place."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def skip_step_wrapper(step: Callable[..., object]) -> None:
    """Keep `Optimizer` from wrapping a subclass's `step` in a profiler scope and hook calls."""
    vars(step)["hooked"] = True


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that it was stepped before its optimizer."""
    vars(optimizer)["_opt_called"] = True


@_private
def _nll_loss_kernel() -> Callable[..., tuple[Tensor, Tensor]] | None:
    kernel = torch.ops.aten.nll_loss_forward.default
    loss, count = kernel(_floats(-1, -2, -4).unsqueeze(1), torch.tensor([0, 7, 0]), None, 1, 7)
    return kernel if (loss.item(), count.item()) == (2.5, 2) else None


def nll_loss_and_count(scores: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The mean loss, and how many labels it is over, which the kernel counts anyway."""
    if not torch.compiler.is_compiling() and (kernel := _nll_loss_kernel()):
        return kernel(scores, labels, None, 1, ignore_index)
    loss = nn.functional.nll_loss(scores, labels, ignore_index=ignore_index)
    return loss, (labels != ignore_index).sum(dtype=loss.dtype)


@_private
def _backward_engine() -> Callable[[Tensor], object] | None:
    run = torch.autograd.graph._engine_run_backward

    def engine(loss: Tensor) -> object:
        seeds = (torch.ones_like(loss),)
        return run((loss,), seeds, False, False, (), allow_unreachable=True, accumulate_grad=True)

    weight = _floats(3).requires_grad_()
    with torch.inference_mode(False), torch.enable_grad():
        for _ in range(2):
            engine(weight.square().sum())
    return engine if weight.grad is not None and weight.grad.item() == 12 else None


def backward(loss: Tensor, inputs: list[Tensor] | None) -> None:
    """`loss.backward`, whose checks of its arguments cost a small model 4% of a step."""
    is_usual = inputs is None and not has_torch_function_unary(loss) and not loss.ndim
    if is_usual and loss.is_floating_point() and (engine := _backward_engine()):
        engine(loss)
    else:
        loss.backward(inputs=inputs)


@_private
def _foreach_lerp() -> Callable[..., object] | None:
    torch._foreach_lerp_([start := _floats(2)], [_floats(16)], 0.25)
    return torch._foreach_lerp_ if start.item() == 5.5 else None


def lerp_all(starts: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    """`start.lerp_(end, weight)` for each pair."""
    if kernel := _foreach_lerp():
        kernel(starts, ends, weight)
        return
    for start, end in zip(starts, ends, strict=True):
        start.lerp_(end, weight)


@_private
def _broadcast_coalesced() -> Callable[..., None]:
    # With no tensors, nothing is sent: this only checks the arguments that it takes.
    broadcast: Callable[..., None] = dist._broadcast_coalesced
    broadcast(dist.group.WORLD, [], _BUCKET_BYTES, 0)
    return broadcast


def broadcast_all(tensors: list[Tensor]) -> None:
    """Give every process rank 0's values of these tensors."""
    if tensors and (broadcast := _broadcast_coalesced()):
        broadcast(dist.group.WORLD, tensors, _BUCKET_BYTES, 0)
        return
    for tensor in tensors:
        dist.broadcast(sent := tensor.detach().contiguous(), 0)
        tensor.detach().copy_(sent)


@_private
def _shutdown_workers() -> tuple[type, Callable[..., None]]:
    iterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    return iterator, iterator._shutdown_workers


def stop_workers(iterator: Iterator[object] | None) -> None:
    """End a DataLoader's workers now. Otherwise they end when the iterator is collected."""
    if (found := _shutdown_workers()) and isinstance(iterator, found[0]):
        found[1](iterator)
        for worker in getattr(iterator, "_workers", ()):
            worker.kill()  # torch only asks, and at exit Python would wait for a hung one.
            worker.join()


def stop_kept_workers(loader: object) -> None:
    """End a loader's persistent workers. The loader starts others when it is next read."""
    if _shutdown_workers() and isinstance(loader, DataLoader) and loader.persistent_workers:
        stop_workers(getattr(loader, "_iterator", None))
        loader._iterator = None


@_private
def _aten() -> object:
    aten = torch.ops.aten
    return aten if _has_pointwise_tag(aten.add) and not _has_pointwise_tag(aten.mm) else None


def _has_pointwise_tag(operator: object) -> bool:
    overloads: Callable[[], list[str]] = getattr(operator, "overloads", list)
    return any(torch.Tag.pointwise in getattr(operator, name).tags for name in overloads())


def is_pointwise(name: str) -> bool:
    """Whether the operator of this name is known to work on each element by itself."""
    return any(_has_pointwise_tag(getattr(_aten(), n, None)) for n in (name, f"special_{name}"))


@_private
def operator_watcher() -> Callable[[Report], AbstractContextManager[None]] | None:
    """Makes a context in which each operator is reported, also one that C++ calls."""
    from torch.utils._python_dispatch import TorchDispatchMode

    @contextmanager
    def watching(report: Report) -> Iterator[None]:
        class Mode(TorchDispatchMode):
            @classmethod
            def _should_skip_dynamo(cls) -> bool:
                return False  # Skipping Dynamo imports it, which takes seconds.

            def __torch_dispatch__(
                self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
            ) -> object:
                report(func, args, kwargs or {}, output := func(*args, **(kwargs or {})))
                return output

        # Below autograd, `linear` arrives as itself rather than as `t` and `addmm`.
        level = nullcontext if torch.is_grad_enabled() else torch._C._AutoDispatchBelowAutograd
        with torch._C.DisableTorchFunction(), level(), Mode():
            yield

    two, seen = _floats(2).double(), list[str]()  # Autocast leaves float64 alone.
    with watching(lambda function, *_: seen.append(str(function))):
        product = nn.functional.linear(two, two)
    return watching if (product.item(), seen) == (4, ["aten.linear.default"]) else None


@_private
def operator_replacer() -> Callable[[Replacement], AbstractContextManager[None]] | None:
    """Makes a context in which a function is called in place of each operator.

    Use the three functions below only if this works. Without it, FSDP builds a model whole.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __init__(self, run: Replacement) -> None:
            super().__init__()
            self.run = run

        def __torch_dispatch__(
            self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
        ) -> object:
            return self.run(func, args, kwargs or {})

    seen: list[object] = []

    def note(func: OpOverload, args: Args, kwargs: Kwargs) -> object:
        seen.append((func.overloadpacket.__name__, draws(func), len(written(func, args, kwargs))))
        return args[0]

    one = _floats(1)
    with Mode(note):
        one.normal_().neg()
    return Mode if seen == [("normal_", True, 1), ("neg", False, 0)] else None


def without_storage(kind: type[SubTensor], like: Tensor, device: torch.device) -> SubTensor:
    """An instance of a subclass, laid out like a tensor, that claims to be on a device."""
    place = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(kind, *place, dtype=like.dtype, device=device)


def written(func: OpOverload, args: Args, kwargs: Kwargs) -> list[object]:
    """The arguments that an operator changes."""
    return [
        args[place] if place < len(args) else kwargs.get(each.name)
        for place, each in enumerate(func._schema.arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]


def draws(func: OpOverload) -> bool:
    """Whether an operator draws random numbers."""
    return torch.Tag.nondeterministic_seeded in func.tags


@_private
def stepwise_attention() -> Callable[..., object] | None:
    """`multi_head_attention_forward` such that a `TorchFunctionMode` sees each call inside it."""
    function = nn.functional.multi_head_attention_forward
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    stepwise = FunctionType(function.__code__, names, argdefs=function.__defaults__)
    stepwise.__kwdefaults__ = function.__kwdefaults__
    tests = [name for name in function.__code__.co_names if name.startswith("has_torch_function")]
    return stepwise if tests == ["has_torch_function"] else None


@_private
def _compiler_module() -> str | None:
    return "torch._dynamo" if find_spec("torch._dynamo") else None


def may_have_compiled() -> bool:
    """Whether `torch.compile` may have been called. Asking torch would import it, in seconds."""
    return (name := _compiler_module()) is None or name in sys.modules


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper. Any other wrapper counts as a layer."""
    while type(module).__name__ == "OptimizedModule":
        module = next(module.children())
    return module


def script_attributes(module: torch.jit.ScriptModule) -> list[str]:
    """The names of a scripted module's attributes. No public API lists them."""
    with suppress(AttributeError, TypeError):
        names = list(module._concrete_type.get_attributes())
        if "training" in names and not public_only():
            return names
    raise NotImplementedError("This torch can't list the state of a TorchScript module")
