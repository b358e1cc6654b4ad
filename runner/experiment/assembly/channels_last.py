"""`trainer.channels_last`: storing convolution weights in the faster memory format."""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn

from runner.common.tensors import rng, torch_compat
from runner.common.tensors.memory_layout import is_dense, overlap
from runner.common.types import Batch
from runner.config import Config
from runner.engine.evaluation import evaluating
from runner.engine.trial import fewer_if_large, keeping_attributes, try_batch
from runner.experiment.assembly.transforms import ModelContext, ModelTransform
from runner.graph import untouched
from runner.tasks import Task, as_result
from runner.tasks.batches import first_rows
from runner.tasks.inspection import overrides

_TRIAL_ROWS = 8
_VALUES_COMPARED = 2**17
"""About how many values of a gradient are compared."""
_ROUNDING = 0.01
"""A difference of more than this fraction of the gradients' norm is not just rounding."""


class ChannelsLast(ModelTransform[bool]):
    """Converts 4-D weights to channels-last. Its stored state is whether it did."""

    key = "channels_last"

    def apply(self, context: ModelContext, stored: bool | None) -> bool:
        model, setting = context.model, context.config.settings.trainer.channels_last
        if context.ranks.sharded or not any(isinstance(m, nn.Conv2d) for m in model.modules()):
            return False
        if setting == "auto" and stored is None and context.data is not None:
            return _may_gain(context) and _convert_if_harmless(context, context.data.sample)
        if is_wanted := bool(stored if setting == "auto" else setting):
            _convert(model)
        return is_wanted


def _may_gain(context: ModelContext) -> bool:
    """On a GPU, only tensor cores gain from channels-last. In true float32 it is slower."""
    if (device := context.device).type == "cpu":
        return True
    has_tf32 = getattr(torch.get_device_module(device), "is_tf32_supported", None)
    if context.config.settings.trainer.precision != "fp32":
        return has_tf32 is not None
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return bool(has_tf32 and has_tf32() and precision == "tf32")


def _convert(model: nn.Module) -> None:
    for weight in _filters(model):
        weight.data = weight.data.to(memory_format=torch.channels_last)


def _convert_if_harmless(context: ModelContext, batch: Batch) -> bool:
    """Convert if a trial batch gets the same gradients. `view` may fail, or dropout may differ."""
    model, task, device = context.model, context.task, context.device
    if _other_code_sees_weights(task, context.config):
        return False
    filters = _filters(model)
    if overlap([*model.parameters(), *model.buffers()]) or not all(map(is_dense, filters)):
        return False
    # Keep only the layout of a large filter, so that there is no second copy of the model.
    before = [(w, w.data.to("meta" if w.numel() > _VALUES_COMPARED else w.device)) for w in filters]
    trial = copy.copy(task)
    trial.val_model = None
    with suppress(Exception):  # If the plain layout fails too, the first step will say why.
        trial.prepare(model, device)
        batch = fewer_if_large(first_rows(batch, _TRIAL_ROWS))
        plain = _gradients(model, trial, batch, device)
        _convert(model)
        pairs = zip(plain, _gradients(model, trial, batch, device), strict=True)
        if _norm([a - b for a, b in pairs]) <= _ROUNDING * _norm(plain):
            return True
    for weight, data in before:
        if data.is_meta:
            data = torch.empty_like(data, device=weight.device).copy_(weight.data)
        weight.data = data
    return False


def _filters(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.dim() == 4]


def _other_code_sees_weights(task: Task, config: Config) -> bool:
    """Whether code that no trial can run might flatten a weight with `view`, as LBFGS does."""
    settings = config.settings
    nodes = (settings.optimizer, *settings.optimizers.values())
    targets = {str(node["_target_"]) for node in nodes if node} or {""}
    return (
        any(not target.startswith("torch.optim.") or "LBFGS" in target for target in targets)
        or overrides(task, "fit_step", "prepare", "after_step")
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
    """Evenly spaced rows of a large gradient, or all of a small one."""
    every = gradient.numel() // _VALUES_COMPARED
    return gradient[::every].clone() if every > 1 and not gradient.is_sparse else gradient


def _norm(tensors: list[Tensor]) -> Tensor:
    return nn.utils.get_total_norm([tensor.to_dense() for tensor in tensors])
