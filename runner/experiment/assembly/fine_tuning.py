"""`optimizer.layer_decay` and `unfreeze_at`: training a model's early layers less, or later."""

from collections.abc import Callable, Collection

from torch import Tensor, nn, numel
from torch.overrides import TorchFunctionMode

from runner.common.tensors.devices import map_tensors
from runner.common.types import Batch
from runner.engine.evaluation import evaluating
from runner.engine.hook import Hook
from runner.engine.passes import in_halves
from runner.engine.trainer import Trainer
from runner.engine.trial import keeping_attributes, try_batch
from runner.graph import untouched
from runner.tasks import Task
from runner.tasks.batches import first_tensor


class Unfreeze(Hook):
    """After `epochs`, trains the weights of these names, and the frozen normalisation layers."""

    shares_steps = True

    def __init__(self, epochs: int, names: Collection[str]) -> None:
        self.epochs, self.names = epochs, names

    def on_epoch_start(self, trainer: Trainer) -> None:
        if trainer.counter.epoch == self.epochs:
            for name in self.names:
                trainer.model.get_parameter(name).requires_grad_(True)
            for layer in trainer.frozen:
                layer.train()


def layer_ids(model: nn.Module, task: Task, batch: Batch) -> dict[str, int]:
    """Each parameter's layer, in the order of a forward pass: stem, each repeated block, head.

    Without blocks, each module with a matrix starts a layer.
    """
    with untouched(model, batch), keeping_attributes(task), evaluating(model), _Uses() as uses:
        next(in_halves(lambda part: try_batch(task, model, part), batch))
    blocks = {weight: block for block in _blocks(model) for weight in block.parameters()}
    names = {weight: name for name, weight in model.named_parameters()}
    end = max((uses.places.get(weight, 0) for weight in blocks), default=-1)
    layers: dict[object, int] = {"stem": 0} if blocks else {}
    ids, number = {}, 0
    for place, weight in enumerate(uses.places | names):
        if weight in blocks or (weight in names and place > end and weight.dim() > 1):
            layer = blocks.get(weight, "head") if blocks else names[weight].rpartition(".")[0]
            number = layers.setdefault(layer, len(layers))
        ids[names.get(weight, "")] = number
    return ids


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated blocks. Those that all differ in size are stages, and may hold blocks."""
    sizes = {part: n for part in module.children() if (n := sum(map(numel, part.parameters())))}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len({*map(type, sizes)}) == 1
    if not is_list or not all(list(part.children()) for part in sizes):
        return [block for part in sizes for block in _blocks(part)]
    are_stages = len({*sizes.values()}) == len(sizes)
    return [block for part in sizes for block in (_blocks(part) if are_stages else []) or [part]]


class _Uses(TorchFunctionMode):
    """Numbers the parameters in the order in which anything is first computed from them."""

    def __init__(self) -> None:
        self.places: dict[Tensor, int] = {}

    def __torch_function__(
        self, call: Callable[..., object], _: object, args: Batch = (), kwargs: Batch = None
    ) -> object:
        if first_tensor(result := call(*args, **(kwargs or {}))) is not None:
            map_tensors((args, kwargs), self._note)
        return result

    def _note(self, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            self.places.setdefault(tensor, len(self.places))
