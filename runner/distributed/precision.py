"""Which weights FSDP may gather in 16 bits, with the result that autocast alone would give."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import nn

_CAST_BY_AUTOCAST = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def layers_cast(model: nn.Module, trial: Callable[[], None], device: torch.device) -> set[str]:
    """The names of the layers whose weights autocast narrows in `trial`, a call of the model.

    A model may switch autocast off around a layer, or use its weight without calling it.
    """
    seen: dict[bool, set[str]] = {True: set(), False: set()}

    def note(name: str, layer: nn.Module, _: object) -> None:
        inner = ["", ".out_proj"] if isinstance(layer, nn.MultiheadAttention) else [""]
        seen[torch.is_autocast_enabled(device.type)].update(name + each for each in inner)

    with ExitStack() as hooks, suppress(Exception):  # The first step will say what is wrong.
        for name, layer in model.named_modules():
            if _is_product(layer):
                hooks.callback(layer.register_forward_pre_hook(partial(note, name)).remove)
        trial()
    return seen[True] - seen[False]


def _is_product(layer: nn.Module) -> bool:
    kind = type(layer)
    is_gpt2_linear = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    usual = is_gpt2_linear or any(kind.forward is each.forward for each in _CAST_BY_AUTOCAST)
    # With `weight_norm` or the like, the parameters are only what the weight is computed from.
    is_computed = "weight" in vars(layer) or nn.utils.parametrize.is_parametrized(layer)
    is_double = any(weight.dtype is torch.float64 for weight in layer.parameters())
    return usual and not (is_computed or is_double)


def wide_layers(
    block: nn.Module, path: str, cast: Collection[str], most: int
) -> list[nn.Module] | None:
    """The block's other layers, such as norms, whose weights must stay as they are.

    None if they can't be gathered apart from it: they have `most` values or more, or aren't leaves.
    """
    layers = [
        layer
        for name, layer in block.named_modules(prefix=path)
        if list(layer.parameters(recurse=False)) and name not in cast
    ]
    are_leaves = all(layer is not block and not list(layer.children()) for layer in layers)
    size = sum(weight.numel() for layer in layers for weight in layer.parameters())
    return layers if are_leaves and size < most else None
