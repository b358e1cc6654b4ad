"""Building a model for FSDP, so that no process holds more of it than one block."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from runner.common.tensors import deferred
from runner.errors import warn

_NEEDS_ROOM = "Each process needs the memory for that until the model is sharded."


def build_deferred(build: Callable[[], nn.Module]) -> nn.Module:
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
            f"built whole. {_NEEDS_ROOM} Lazy modules do that, and weights from NumPy or "
            "torch.load; init_from reads a file one tensor at a time."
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
