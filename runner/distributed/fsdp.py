"""Several processes that each hold a part of the weights, gradients and optimizer state."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, empty

from runner.distributed.collectives import Around, Group, fit_through
from runner.errors import ConfigError

T = TypeVar("T")
_SMALLEST_BLOCK = 250_000
_SAME_BLOCKS = (
    "With trainer.strategy=fsdp, every process must call the model's large blocks in the same "
    "order. If the data or chance decides that, use trainer.strategy=ddp."
)


class Sharded(Group):
    """FSDP2. Large blocks are made whole one at a time, and the rest for the task's call."""

    sharded = True

    def __init__(self, group: Group, device: torch.device) -> None:
        vars(self).update(vars(group))
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        self._aside = self._new_group()
        self._roots: dict[nn.Module, Any] = {}
        self._watched: dict[str, Tensor] = {}
        self._used: set[str] = set()

    def gather_aside(self, value: T) -> list[T]:
        return self._gather(value, self._aside)

    def shard(self, model: nn.Module) -> None:
        for name, weight in model.named_parameters():
            if not weight.dim():
                raise ConfigError(
                    f"trainer.strategy=fsdp can't shard '{name}', a parameter without dimensions. "
                    "Give it the shape (1,), or use trainer.strategy=ddp."
                )
        owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        for name, block in _blocks(model, "", owners):
            fully_shard(block, mesh=self._mesh)
            # First, or blocks of one size would silently be made up of each other's shards.
            block.register_forward_pre_hook(partial(self._meet_at, name), prepend=True)
            block.register_forward_pre_hook(partial(self._watch, name))
        root: Any = fully_shard(Around(model), mesh=self._mesh)
        self._roots[model] = root
        root.register_forward_pre_hook(lambda *_: self._watch("", model))
        if hasattr(root, "set_reduce_scatter_unused_params"):
            root.set_reduce_scatter_unused_params(True)  # One process's rows may skip a weight.
        model.register_load_state_dict_pre_hook(_cut_to_fit)

    def _meet_at(self, block: str, *_: object) -> None:
        self.meet(f"block {block}", advice=_SAME_BLOCKS)

    def _watch(self, prefix: str, module: nn.Module, *_: object) -> None:
        """Have the whole weights, which exist only now, tell when they get a gradient."""
        for name, weight in module.named_parameters(prefix):
            is_whole = not isinstance(weight, DTensor)
            if is_whole and weight.requires_grad and self._watched.get(name) is not weight:
                self._watched[name] = weight
                weight.register_post_accumulate_grad_hook(partial(self._note_use, name))

    def _note_use(self, name: str, _weight: Tensor) -> None:
        self._used.add(name)

    def synchronised(self, model: nn.Module, fit: Callable[..., T]) -> Callable[..., T]:
        self._model = model

        def fit_shards(*arguments: Any) -> T:
            result = fit_through(self._roots[model], fit, *arguments)
            self.meet("backward", advice=_SAME_BLOCKS)
            return result

        return fit_shards

    @contextmanager
    def batch_of_step(self, number: int, batches: int) -> Iterator[None]:
        if number == 1:
            self._used.clear()
            self._broadcast_buffers(self._model)  # As DDP does, and for the same reason.
        yield
        if number == batches:
            # A weight that no process used has no gradient, not one of 0: it must not decay.
            weights = dict(self._model.named_parameters())
            used = torch.tensor([name in self._used for name in weights], dtype=torch.uint8)
            dist.all_reduce(used, dist.ReduceOp.MAX, self._control)
            for weight, was_used in zip(weights.values(), used.tolist(), strict=True):
                if not was_used:
                    weight.grad = None

    def with_weights(self, model: nn.Module, work: Callable[[], T]) -> T:
        self.meet("weights")
        root, results = self._roots[model], []
        try:
            with torch.no_grad():
                root(lambda: results.append(work()))
        finally:
            root.reshard()
        return results[0]

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def blank(self, shape: list[int], dtype: torch.dtype, dim: int | None) -> Tensor:
        placement = Replicate() if dim is None else Shard(dim)
        return empty(shape, dtype=dtype, device_mesh=self._mesh, placements=[placement])

    def whole(self, state: dict[str, Any]) -> dict[str, Any]:
        self.meet("whole")
        return {
            name: value.full_tensor().cpu() if isinstance(value, DTensor) else value
            for name, value in state.items()
        }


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


def _cut_to_fit(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Lets a sharded model load a plain state dict."""
    for name, weight in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        if isinstance(weight, DTensor) and type(state.get(name)) is Tensor:
            state[name] = distribute_tensor(
                state[name], weight.device_mesh, weight.placements, src_data_rank=None
            )
