"""Which modules are in evaluation mode, and which parameters train."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

from torch import nn

from runner.common import findings


def start_training(model: nn.Module, frozen: Sequence[nn.Module] = ()) -> dict[str, nn.Module]:
    """`model.train()`, but for `frozen`, and for the frozen modules that are in evaluation mode.

    Returns the normalisation layers that were singled out for evaluation mode, and have left it.
    """
    singled_out = {
        f"{path}.{name}": child
        for path, module in model.named_modules(prefix="model")
        for name, child in module.named_children()
        if module.training and not child.training and getattr(child, "track_running_stats", False)
    }
    staying = list(_left_in_evaluation(model, is_part=False))
    modes = [(each, each.training) for module in staying for each in module.modules()]
    model.train()
    for module in staying:
        module.eval()
    for module, training in modes:
        module.training = training
    for module in frozen:
        module.eval()
    return {path: layer for path, layer in singled_out.items() if layer.training}


def check_switched(layers: Mapping[str, nn.Module], frozen: Sequence[nn.Module] = ()) -> None:
    """`layers` are those that `start_training` returned."""
    if path := next((path for path, layer in layers.items() if layer not in frozen), None):
        findings.fail(
            "evaluation_mode",
            f"{path} was put in evaluation mode, but has parameters to train, so training would "
            "switch it back and update its statistics. To keep them, add it to `freeze`, or call "
            "its eval() in the model's train().",
        )


def _left_in_evaluation(module: nn.Module, is_part: bool) -> Iterator[nn.Module]:
    """`is_part` says that its parent trains. A pretrained model comes in evaluation mode as a
    whole, which says nothing of the frozen layers inside it, such as those around an adapter."""
    has_statistics = getattr(module, "track_running_stats", False)
    if not module.training and (is_part or has_statistics):
        weights = list(module.parameters())
        if (is_part or weights) and not any(weight.requires_grad for weight in weights):
            yield module
            return
    for child in module.children():
        yield from _left_in_evaluation(child, module.training)


class Flags(TypedDict):
    training: dict[str, bool]
    requires_grad: dict[str, bool]


class ChangedFlags:
    """What hooks have frozen or thawed since training began. No state dict holds that."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial = self._present()

    def _present(self) -> Flags:
        weights = self._model.named_parameters()
        return {
            "training": {name: module.training for name, module in self._model.named_modules()},
            "requires_grad": {name: weight.requires_grad for name, weight in weights},
        }

    def state_dict(self) -> Flags:
        now, then = self._present(), self._initial
        # After training, the whole model may have been put into evaluation mode.
        modes = now["training"].items() - then["training"].items() if self._model.training else ()
        thawed = now["requires_grad"].items() - then["requires_grad"].items()
        return {"training": dict(sorted(modes)), "requires_grad": dict(sorted(thawed))}

    def load_state_dict(self, state: Flags) -> None:
        for name, module in self._model.named_modules():
            module.training = state["training"].get(name, module.training)
        for name, weight in self._model.named_parameters():
            weight.requires_grad = state["requires_grad"].get(name, weight.requires_grad)
