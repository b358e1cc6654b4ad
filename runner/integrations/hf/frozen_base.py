"""Keeps the frozen weights under an adapter out of the state dict, and names them there instead."""

import hashlib

import torch
from torch import Tensor, nn

from runner.common.tensors import deferred
from runner.common.tensors.memory_layout import as_integers
from runner.common.types import StateDict
from runner.errors import ConfigError

KEY = "frozen_base"


class FrozenBase:
    """A weight is left out for as long as it is frozen and has the values that it came with.

    Args:
        name: Where the weights came from.
    """

    def __init__(self, name: str) -> None:
        self.name, self.digest = name, ""
        self._sums: dict[str, int] = {}

    @staticmethod
    def of(model: nn.Module) -> "FrozenBase | None":
        return vars(model).get(KEY)

    def attach(self, model: nn.Module, names: list[str]) -> None:
        weights = dict(model.named_parameters(remove_duplicate=False))
        distinct = dict.fromkeys(weights[name] for name in names)
        digest = hashlib.sha256()
        for weight in distinct:
            with deferred.ordinary():
                values = deferred.value_of(weight).detach().cpu().contiguous()
                digest.update(values.view(-1).view(torch.uint8).numpy().data)
        sums = {weight: _bit_sum(weight) for weight in distinct}
        self.digest, self._sums = digest.hexdigest(), {name: sums[weights[name]] for name in names}
        vars(model)[KEY] = self
        model.register_state_dict_post_hook(_leave_out)
        model.register_load_state_dict_pre_hook(_fill_in)

    def unchanged(self, model: nn.Module) -> dict[str, Tensor]:
        return {
            name: weight
            for name, weight in model.named_parameters(remove_duplicate=False)
            if name in self._sums and not weight.requires_grad
            # The sum of a shard says nothing of the whole.
            if hasattr(weight, "to_local") or _bit_sum(weight) == self._sums[name]
        }


def _bit_sum(weight: Tensor) -> int:
    """Notices a change at the speed of memory, on the weight's own device."""
    bits = as_integers(weight)
    return int(bits.sum(dtype=bits.dtype))


def _leave_out(model: nn.Module, state: StateDict, prefix: str, metadata: object) -> None:
    base: FrozenBase = vars(model)[KEY]
    for name in base.unchanged(model):
        state.pop(prefix + name, None)
    state[prefix + KEY] = {"name": base.name, "sha256": base.digest}


def _fill_in(model: nn.Module, state: StateDict, prefix: str, *_: object) -> None:
    base: FrozenBase = vars(model)[KEY]
    if (wanted := state.pop(prefix + KEY, None)) is None:
        return
    if wanted["sha256"] != base.digest:
        now = "that has" if wanted["name"] == base.name else f"{base.name} has"
        raise ConfigError(
            f"The adapter was trained on the base {wanted['name']}, and {now} other weights now "
            f"(SHA-256 {base.digest[:12]}, not {wanted['sha256'][:12]}). Put the base back; with "
            "model=hf, model.base can name a copy of it, and model.dtype must be as in training."
        )
    for name, weight in base.unchanged(model).items():
        state.setdefault(prefix + name, weight)
