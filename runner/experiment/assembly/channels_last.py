"""Whether convolutions get their weights in the channels-last layout, which is faster."""

import copy

import torch
from torch import Tensor, nn

from runner.common.tensors import rng, torch_compat
from runner.common.tensors.memory_layout import is_dense, overlap
from runner.common.types import Batch
from runner.config import Config
from runner.engine.evaluation import evaluating
from runner.engine.trial import keeping_attributes, try_batch
from runner.graph import untouched
from runner.tasks import Task, as_result
from runner.tasks.batches import first_rows

_TRIAL_ROWS = 8
_COMPARED = 2**17
_ROUNDING = 0.01
"""Gradients that differ by more than this share of their norm come from another computation."""


def convert(model: nn.Module) -> bool:
    """Returns whether there was anything to convert."""
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return False
    for weight in _filters(model):
        weight.data = weight.data.to(memory_format=torch.channels_last)
    return True


def convert_if_harmless(
    model: nn.Module, task: Task, batch: Batch, config: Config, device: torch.device
) -> bool:
    """Only if a trial batch gets the same gradients: `view` may fail, or dropout draw otherwise."""
    tensors = [*model.parameters(), *model.buffers()]
    if (
        not any(isinstance(module, nn.Conv2d) for module in model.modules())
        or _other_code_sees_weights(task, config)
        or overlap(tensors)
        or not all(map(is_dense, _filters(model)))
    ):
        return False
    # Of a large filter only the layout is kept, so that there is no second copy of the model.
    before = [
        (w, w.data.to("meta" if w.numel() > _COMPARED else w.device)) for w in _filters(model)
    ]
    trial = copy.copy(task)
    trial.val_model = None
    try:
        trial.prepare(model, device)
        batch = first_rows(batch, _TRIAL_ROWS)
        plain = _gradients(model, trial, batch, device)
        convert(model)
        pairs = zip(plain, _gradients(model, trial, batch, device), strict=True)
        same = bool(_norm([a - b for a, b in pairs]) <= _ROUNDING * _norm(plain))
    except Exception:  # If the plain layout fails too, the first step will say why.
        same = False
    for weight, data in () if same else before:
        if data.is_meta:
            weight.data = torch.empty_like(data, device=weight.device).copy_(weight.data)
        else:
            weight.data = data
    return same


def _filters(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.dim() == 4]


def _other_code_sees_weights(task: Task, config: Config) -> bool:
    """No trial can run that code, and it may flatten a weight with `view`, as LBFGS does."""
    settings = config.settings
    nodes = (settings.optimizer, *settings.optimizers.values())
    targets = {str(node["_target_"]) for node in nodes if node} or {""}
    methods = ("fit_step", "prepare", "after_step")
    return (
        any(not target.startswith("torch.optim.") or "LBFGS" in target for target in targets)
        or any(getattr(type(task), name) is not getattr(Task, name) for name in methods)
        or settings.hooks.has_own
        or bool(settings.task.get("val_model"))
        or torch_compat.has_global_step_hooks()
    )


def _gradients(model: nn.Module, task: Task, batch: Batch, device: torch.device) -> list[Tensor]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with untouched(model, batch), keeping_attributes(task), rng.fork_rng(0, device):
        with evaluating(model):
            try_batch(task, model, batch)
        with torch.enable_grad():
            loss = as_result(task.fit_batch(model, batch), 1).loss
            return list(map(_sample, torch.autograd.grad(loss, weights, materialize_grads=True)))


def _sample(gradient: Tensor) -> Tensor:
    """Of a large gradient, evenly spaced rows."""
    every = gradient.numel() // _COMPARED
    return gradient[::every].clone() if every > 1 and not gradient.is_sparse else gradient


def _norm(tensors: list[Tensor]) -> Tensor:
    return nn.utils.get_total_norm([tensor.to_dense() for tensor in tensors])
