"""Any loss as a mean and the count behind it, so that batches of any size add up exactly."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from runner.common.signatures import signature
from runner.common.tensors.torch_compat import nll_loss_and_count
from runner.errors import ArgumentError, ConfigError

Loss = Callable[..., Tensor]
Count = Tensor | float
USUALLY_IGNORED = -100
_REDUCTIONS = ("mean", "sum", "none", "batchmean")


class HasLoss(Protocol):
    loss: Loss
    ignore_index: int | None


def check_loss(name: str, loss: object) -> None:
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        meant = f"{loss.__module__}.{loss.__name__}" if isinstance(loss, type) else None
        raise ArgumentError(
            f"{name} must be a loss object or function, not {loss!r}. "
            f"In a config: task.{name}._target_={meant or 'torch.nn.L1Loss'}"
        )
    # A loss that isn't derived from one of torch's may have reductions of its own.
    from_torch = any(base.__module__ == nn.L1Loss.__module__ for base in type(loss).__mro__)
    if from_torch and (reduction := getattr(loss, "reduction", "mean")) not in _REDUCTIONS:
        raise ArgumentError(f"{name}.reduction must be mean, sum or none, not {reduction!r}.")


def ignored_by(loss: Loss | None) -> int:
    """The label that a loss leaves out. Without such a setting, torch's usual one."""
    keywords = loss.keywords if isinstance(loss, partial) else {}
    own = keywords.get("ignore_index", getattr(loss, "ignore_index", None))
    return own if isinstance(own, int) else USUALLY_IGNORED


def ignored_label(task: HasLoss) -> int:
    """The label that this task leaves out of the loss and the metrics."""
    return ignored_by(task.loss) if task.ignore_index is None else task.ignore_index


def ignoring(loss: Loss, label: int) -> Loss:
    """The loss, set to leave out `label` if it has such a setting."""
    if ignored_by(loss) == label:
        return loss
    if ignored_by(loss) != USUALLY_IGNORED:
        raise ConfigError(
            f"task.ignore_index is {label}, but the loss ignores {ignored_by(loss)}. Set only one."
        )
    return _with_setting(loss, "ignore_index", label)


def mean_loss(
    loss: Loss, output: Tensor, target: Tensor, weight: Tensor | None
) -> tuple[Tensor, Count]:
    """The mean over items, and the total weight of those items."""
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and not target.is_floating_point():
        return _class_loss(loss, output, target, weight)
    reduction = getattr(loss, "reduction", "mean")
    if weight is None and reduction != "none":
        value = loss(output, target)
        if value.dim() == 0:
            # Sequences may be of another length in the next batch, so elements count, not rows.
            if reduction in ("sum", "batchmean"):
                return (value / len(target) if reduction == "sum" else value), len(target)
            return value, target.numel()
    else:
        value = unreduced(loss)(output, target)
    if value.dim() == 0:
        raise ConfigError(
            "Sample weights need a loss for each row. Give the loss a `reduction` attribute or "
            "argument that takes 'none', or have it return one value a row."
        )
    by_row = value.reshape(len(value), -1)
    items = 1 if reduction in ("sum", "batchmean") else by_row.shape[1]
    return weighted_mean(by_row.sum(1), weight, items)


def weighted_mean(
    sums: Tensor, weight: Tensor | None, items: Tensor | int = 1
) -> tuple[Tensor, Count]:
    """Σw·sum / Σw·items over the rows. Where nothing counts, the mean is 0."""
    if weight is None and isinstance(items, int):
        return sums.sum() / (len(sums) * items), len(sums) * items
    weight = torch.ones_like(sums) if weight is None else weight.to(sums.dtype)
    count = (weight * items).sum()
    return (weight * sums).sum() / (count + (count == 0)), count


def plain_cross_entropy(loss: Loss, logits: Tensor, labels: Tensor) -> tuple[Tensor, Count] | None:
    """A fast path for the default loss: torch's own two kernels, which also return the count."""
    if (
        type(loss) is nn.CrossEntropyLoss
        and loss.reduction == "mean"
        and not loss.label_smoothing
        and loss.weight is None
        and logits.dtype is torch.float32
    ):
        return nll_loss_and_count(logits.log_softmax(1), labels, loss.ignore_index)
    return None


def _class_loss(
    loss: nn.CrossEntropyLoss | nn.NLLLoss, output: Tensor, target: Tensor, weight: Tensor | None
) -> tuple[Tensor, Count]:
    """The mean and count for class ids. As in torch, the count sums the labels' class weights."""
    if weight is None and loss.weight is None and loss.reduction == "mean":
        # With every label ignored the loss is NaN, but its count and its gradient are 0.
        return loss(output, target), (target != loss.ignore_index).sum()
    values = unreduced(loss)(output, target).reshape(len(target), -1)
    if loss.reduction == "sum":
        return weighted_mean(values.sum(1), weight)
    counted = target != loss.ignore_index
    items = counted if loss.weight is None else loss.weight[target * counted] * counted
    return weighted_mean(values.sum(1), weight, items.reshape(len(target), -1).sum(1))


def unreduced(loss: Loss) -> Loss:
    return _with_setting(loss, "reduction", "none")


def _with_setting(loss: Loss, name: str, value: object) -> Loss:
    """The same loss with another value for an attribute or a keyword, if it has such a setting."""
    if hasattr(loss, name):
        loss = copy.copy(loss)
        setattr(loss, name, value)
    elif not isinstance(loss, nn.Module) and name in signature(loss).parameters:
        return partial(loss, **{name: value})
    return loss
