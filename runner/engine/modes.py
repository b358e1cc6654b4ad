"""Putting a model into training mode, except for the modules that must stay out of it."""

from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from runner.common import findings


def start_training(model: nn.Module, frozen: Sequence[nn.Module] = ()) -> dict[str, nn.Module]:
    """`model.train()`, except for `frozen` and for frozen modules that are in evaluation mode.

    Returns the normalisation layers that the user had put in evaluation mode, and that now train.
    """
    singled_out = {
        f"{path}.{name}": child
        for path, module in model.named_modules(prefix="model")
        for name, child in module.named_children()
        if module.training and not child.training and getattr(child, "track_running_stats", False)
    }
    staying = list(_left_in_evaluation(model, parent_trains=False))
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
    """Report a layer that `start_training` returned, unless it is `frozen`."""
    if path := next((path for path, layer in layers.items() if layer not in frozen), None):
        findings.fail(
            "evaluation_mode",
            f"{path} was put in evaluation mode, but has parameters to train, so training would "
            "switch it back and update its statistics. To keep them, add it to `freeze`, or call "
            "its eval() in the model's train().",
        )


def _left_in_evaluation(module: nn.Module, parent_trains: bool) -> Iterator[nn.Module]:
    """The frozen modules that were put in evaluation mode on purpose.

    A pretrained model comes in evaluation mode as a whole, which says nothing about the frozen
    layers inside it, such as those around an adapter.
    """
    has_statistics = getattr(module, "track_running_stats", False)
    if not module.training and (parent_trains or has_statistics):
        weights = list(module.parameters())
        if (parent_trains or weights) and not any(weight.requires_grad for weight in weights):
            yield module
            return
    for child in module.children():
        yield from _left_in_evaluation(child, module.training)
