"""Several processes that each hold a part of the weights, gradients and optimizer state."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, empty

from runner.common.processes.settings import return_freed_memory
from runner.common.tensors import deferred
from runner.common.tensors.devices import PRECISIONS, autocast
from runner.common.tensors.torch_compat import broadcast_all
from runner.common.types import StateDict
from runner.distributed.collectives import Channels, Group, TaskWrapper, all_gather
from runner.errors import ConfigError, warn

T = TypeVar("T")
_SMALLEST_BLOCK = 250_000
_SAME_BLOCKS = (
    "With trainer.strategy=fsdp, every process must call the model's large blocks in the same "
    "order. If the data or chance decides that, use trainer.strategy=ddp."
)
_CAST_BY_AUTOCAST = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class Sharded(Group):
    """FSDP2. Large blocks are gathered one at a time, and the rest for the task's whole call."""

    sharded = True

    def __init__(self, channels: Channels, device: torch.device, precision: str = "fp32") -> None:
        super().__init__(channels)
        self._device, self._precision, self._gathers_narrow = device, precision, False
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        self._background = channels.open()
        self._roots: dict[nn.Module, nn.Module] = {}
        self._watched: dict[str, Tensor] = {}
        self._used: set[str] = set()

    def gather_in_background(self, value: T) -> list[T]:
        return all_gather(value, self._background)

    def build(self, build: Callable[[], nn.Module]) -> nn.Module:
        return_freed_memory()
        return build_deferred(build)

    def shard(self, models: Sequence[nn.Module], trial: Callable[[], None]) -> None:
        narrow: set[str] = set()
        if self._precision != "fp32":
            with autocast(self._precision, self._device):
                own = _autocast_layers(models[0], trial, self._device)
            narrow = set.intersection(*self.gather(own))
        warn_if_held_whole(models[0])
        for model in models:
            self._shard(model, narrow if type(model) is type(models[0]) else set())
        deferred.stop_deferring()

    def _shard(self, model: nn.Module, narrow: set[str]) -> None:
        """Shard one model. `narrow` names the layers whose weights may be gathered in 16 bits."""
        for name, weight in model.named_parameters():
            if not weight.dim():
                raise ConfigError(
                    f"trainer.strategy=fsdp can't shard '{name}', a parameter without dimensions. "
                    "Give it the shape (1,), or use trainer.strategy=ddp."
                )
        owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        root = self._roots[model] = TaskWrapper(model)
        root.wide = left_to_root = nn.ModuleList()  # Layers that the blocks leave to the root.
        for name, block in list(_blocks(model, "", owners)):
            make_real(block.modules())
            wide = _full_precision_layers(block, name, narrow) if narrow else None
            policy = MixedPrecisionPolicy()
            if wide is not None:
                dtype = PRECISIONS[self._precision]
                policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
                left_to_root.extend(wide)
                self._gathers_narrow = True
            ignored = {weight for layer in wide or () for weight in layer.parameters()}
            fully_shard(block, mesh=self._mesh, mp_policy=policy, ignored_params=ignored)
            # Check before FSDP's hook: processes at different blocks would mix their shards.
            block.register_forward_pre_hook(partial(self._check_block, name), prepend=True)
            block.register_forward_pre_hook(partial(self._watch, name))
        make_real(model.modules())
        fully_shard(root, mesh=self._mesh)
        root.register_forward_pre_hook(lambda *_: self._watch("", model))
        if reduce_unused := getattr(root, "set_reduce_scatter_unused_params", None):
            reduce_unused(True)  # One process's rows may skip a weight.
        model.register_load_state_dict_pre_hook(_shard_while_loading)

    def _check_block(self, block: str, *_: object) -> None:
        self.checked_barrier(f"block {block}", advice=_SAME_BLOCKS)

    def _watch(self, prefix: str, module: nn.Module, *_: object) -> None:
        """Note which weights get a gradient. Their gathered copies exist only during a call."""
        for name, weight in module.named_parameters(prefix):
            is_whole = not isinstance(weight, DTensor)
            if is_whole and weight.requires_grad and self._watched.get(name) is not weight:
                self._watched[name] = weight
                weight.register_post_accumulate_grad_hook(partial(self._note_use, name))

    def _note_use(self, name: str, _weight: Tensor) -> None:
        self._used.add(name)

    def forward(self, model: nn.Module, compute_loss: Callable[[], Tensor]) -> Tensor:
        loss = self._roots[model](compute_loss)
        self.checked_barrier("backward", advice=_SAME_BLOCKS)
        return loss

    @contextmanager
    def micro_batch(self, model: nn.Module, number: int, of: int) -> Iterator[None]:
        if number == 1:
            self._used.clear()
            broadcast_all(list(model.buffers()))  # DDP also broadcasts buffers at each step.
        yield
        if number == of:
            # A weight that no process used has no gradient, not one of 0: it must not decay.
            weights = dict(model.named_parameters())
            used = torch.tensor([name in self._used for name in weights], dtype=torch.uint8)
            dist.all_reduce(used, dist.ReduceOp.MAX, self.channels.control)
            for weight, was_used in zip(weights.values(), used.tolist(), strict=True):
                if not was_used:
                    weight.grad = None

    def with_weights(self, model: nn.Module, work: Callable[[], T], *, casts: bool = False) -> T:
        self.checked_barrier("weights")
        root, results = self._roots[model], []
        precision = self._precision if self._gathers_narrow and not casts else "fp32"
        try:
            with torch.no_grad(), autocast(precision, self._device):
                root(lambda: results.append(work()))
        finally:
            cast(FSDPModule, root).reshard()
        return results[0]

    def full_tensor(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        self.checked_barrier("full tensor")
        # A copy that was taken for a checkpoint is on the host.
        return cast(DTensor, tensor.to(self._device)).full_tensor()

    @staticmethod
    def shard_like(tensor: Tensor, weight: Tensor) -> Tensor:
        if not isinstance(weight, DTensor) or type(tensor) is not Tensor:
            return tensor
        place = weight.device_mesh, weight.placements
        return distribute_tensor(tensor.contiguous(), *place, src_data_rank=None)

    def local_shard(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def empty_shard(self, shape: list[int], dtype: torch.dtype, dim: int | None) -> Tensor:
        placement = Replicate() if dim is None else Shard(dim)
        return empty(shape, dtype=dtype, device_mesh=self._mesh, placements=[placement])


def build_deferred(build: Callable[[], nn.Module]) -> nn.Module:
    """Build a model whose weights take no memory, so that no process holds more than a block."""
    try:
        with deferred.deferring():
            return build()
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    model = build()  # A mistake of the model's own is raised here.
    warn(f"The model can't be built without its weights ({reason}), so it is built whole.")
    return model


def warn_if_held_whole(model: nn.Module) -> None:
    weights = dict(model.named_parameters())
    large = {name: each for name, each in weights.items() if each.numel() >= deferred.SMALLEST}
    whole = {name: each.numel() for name, each in large.items() if not deferred.is_deferred(each)}
    if 4 * sum(whole.values()) > sum(each.numel() for each in weights.values()):
        warn(
            f"{sum(whole.values()):,} of the model's parameters, such as {next(iter(whole))}, are "
            "built whole. Each process needs the memory for that until the model is sharded. Lazy "
            "modules do that, and weights from NumPy or torch.load; init_from reads a file one "
            "tensor at a time."
        )


def make_real(modules: Iterable[nn.Module]) -> None:
    """Give these modules ordinary tensors in place of their deferred ones. Tied ones stay tied."""
    made: dict[Tensor, Tensor] = {}
    for module in modules:
        held = (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
            *vars(module).items(),
        )
        for name, old in held:
            if not isinstance(old, deferred.Deferred):
                continue
            if old not in made:
                made[old] = deferred.value_of(old)
                if isinstance(old, nn.Parameter):
                    made[old] = nn.Parameter(made[old], old.requires_grad)
            setattr(module, name, made[old])


def _blocks(module: nn.Module, path: str, owners: Counter[int]) -> Iterator[tuple[str, nn.Module]]:
    """The large members of the outermost lists of layers, unless they share a weight."""
    for name, child in module.named_children():
        name = f"{path}.{name}" if path else name
        listed = isinstance(module, nn.ModuleList | nn.Sequential)
        if not listed or type(child).forward is nn.Module.forward:
            yield from _blocks(child, name, owners)
            continue
        own = Counter(id(weight) for _, weight in child.named_parameters(remove_duplicate=False))
        is_large = sum(weight.numel() for weight in child.parameters()) >= _SMALLEST_BLOCK
        if is_large and all(owners[key] == count for key, count in own.items()):
            yield name, child


def _shard_while_loading(model: nn.Module, state: StateDict, prefix: str, *_: object) -> None:
    """Lets a sharded model load a plain state dict."""
    for name, weight in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        if name in state:
            state[name] = Sharded.shard_like(state[name], weight)


def _autocast_layers(model: nn.Module, trial: Callable[[], None], device: torch.device) -> set[str]:
    """The names of the layers whose weights autocast narrows in `trial`, a call of the model.

    A model may switch autocast off around a layer, or use its weight without calling it.
    """
    seen: dict[bool, set[str]] = {True: set(), False: set()}

    def note(name: str, layer: nn.Module, _: object) -> None:
        inner = ["", ".out_proj"] if isinstance(layer, nn.MultiheadAttention) else [""]
        seen[torch.is_autocast_enabled(device.type)].update(name + each for each in inner)

    with ExitStack() as hooks, suppress(Exception):  # The first step will say what is wrong.
        for name, layer in model.named_modules():
            if _is_matrix_product(layer):
                hooks.callback(layer.register_forward_pre_hook(partial(note, name)).remove)
        trial()
    return seen[True] - seen[False]


def _is_matrix_product(layer: nn.Module) -> bool:
    kind = type(layer)
    is_gpt2_linear = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    usual = is_gpt2_linear or any(kind.forward is each.forward for each in _CAST_BY_AUTOCAST)
    # With `weight_norm` or the like, the parameters are only what the weight is computed from.
    is_computed = "weight" in vars(layer) or nn.utils.parametrize.is_parametrized(layer)
    is_double = any(weight.dtype is torch.float64 for weight in layer.parameters())
    return usual and not (is_computed or is_double)


def _full_precision_layers(block: nn.Module, path: str, narrow: set[str]) -> list[nn.Module] | None:
    """The block's layers that autocast leaves alone, such as norms, which keep their precision.

    None if they can't be gathered separately: they are as large as a block, or aren't leaves.
    """
    layers = [
        layer
        for name, layer in block.named_modules(prefix=path)
        if list(layer.parameters(recurse=False)) and name not in narrow
    ]
    are_leaves = all(layer is not block and not list(layer.children()) for layer in layers)
    size = sum(weight.numel() for layer in layers for weight in layer.parameters())
    return layers if are_leaves and size < _SMALLEST_BLOCK else None
