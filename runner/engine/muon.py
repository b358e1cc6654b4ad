"""Muon for a model's hidden matrices, with AdamW for the rest."""

from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.common.types import StateDict


class MuonWithAdamW(Optimizer):
    """Muon gets the weights of linear layers other than the last, and AdamW all else.

    Muon's updates are scaled to the size of AdamW's, so that one learning rate suits both.

    Args:
        params: Parameters, or groups of them.
        model: The module that they belong to, which tells what each one is for.
        momentum: Muon's.
        betas, eps: AdamW's.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[StateDict],
        model: nn.Module,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        muon, adamw = split_groups(params, model)
        self.parts: list[Optimizer] = []
        if muon:
            scaling = "match_rms_adamw"
            self.parts.append(
                torch.optim.Muon(muon, lr, weight_decay, momentum, adjust_lr_fn=scaling)
            )
        if adamw:
            self.parts.append(torch.optim.AdamW(adamw, lr, betas, eps, weight_decay))
        super().__init__([*muon, *adamw], {"lr": lr})
        for part in self.parts:
            part.state = self.state

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for part in self.parts:
            is_muon = isinstance(part, torch.optim.Muon)
            # Loading a state dict replaces these.
            part.param_groups = [group for group in self.param_groups if group["muon"] == is_muon]
            part.state = self.state
            part.step()
        return loss


def split_groups(
    params: Iterable[Tensor] | Iterable[StateDict], model: nn.Module
) -> tuple[list[StateDict], list[StateDict]]:
    """Each group's hidden matrices, for Muon, and its other parameters, for AdamW."""
    listed, hidden = list(params), _hidden_matrices(model)
    given = cast(list[StateDict], listed if isinstance(listed[0], dict) else [{"params": listed}])
    muon, adamw = (
        [
            {**group, "params": own, "muon": is_muon}
            for group in given
            if (own := [param for param in group["params"] if (param in hidden) == is_muon])
        ]
        for is_muon in (True, False)
    )
    return muon, adamw


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    modules = list(model.modules())
    linear = [module.weight for module in modules if isinstance(module, nn.Linear)]
    attention = [
        weight
        for module in modules
        if isinstance(module, nn.MultiheadAttention)
        for weight in module.parameters(recurse=False)
        if weight.dim() == 2
    ]
    embeddings = {module.weight for module in modules if isinstance(module, nn.Embedding)}
    return {*linear, *attention} - embeddings - set(linear[-1:])
