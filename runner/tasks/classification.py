"""One class a row, or several labels a row. The model gives logits."""

import torch
from torch import Tensor, nn

from runner.common.targets import Targets
from runner.common.types import ModelOutput
from runner.errors import ConfigError, DataError
from runner.tasks.base import BatchResult, Task
from runner.tasks.batches import main_output
from runner.tasks.losses import Count, Loss, mean_loss, plain_cross_entropy


class Classification(Task):
    """Class ids, from logits shaped (N, C), (N, T, C) or (N, C, H, W).

    A single logit for each row stands for two classes. The arguments are those of `Task`, and the
    default loss is cross-entropy.
    """

    targets = Targets.CLASS

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        super().prepare(model, device)
        _require_logits(self)

    def compare(
        self, output: Tensor, target: Tensor, weight: Tensor | None, loss: Loss
    ) -> BatchResult:
        logits, labels = output, target
        usual = output.ndim == 2 and target.ndim == 1 and target.dtype is torch.int64
        if not usual or output.shape[1] == 1:
            logits, labels = _standard_form(output, target)
        try:
            fast = plain_cross_entropy(loss, logits, labels) if usual and weight is None else None
            value, count = fast or _class_mean(loss, logits, labels, weight)
        except (IndexError, RuntimeError, ValueError):
            _raise_if_data_is_at_fault(logits, labels, loss)
            raise
        if not usual and labels.is_floating_point():
            labels = labels.argmax(-1)  # Evaluators judge soft labels by their likeliest class.
        return BatchResult(value, count, logits, labels, weight)

    def scores(self, output: Tensor, needs: str) -> Tensor:
        if needs == "probabilities":
            return output.float().softmax(-1)
        if needs == "ranks":
            return _log_odds(output)
        return output

    def predict(self, output: ModelOutput) -> Tensor:
        logits = main_output(output).float()
        if logits.dim() == 1 or logits.shape[1:] == (1,):
            logits = _two_columns(logits)
        return logits.softmax(1 if logits.dim() > 3 else -1)


def _require_logits(task: Task) -> None:
    """Read as logits, probabilities are all above the threshold, and every metric is wrong."""
    plain = getattr(task.loss, "func", task.loss)
    if type(task).fit_batch is Task.fit_batch and (
        isinstance(plain, nn.BCELoss) or plain is nn.functional.binary_cross_entropy
    ):
        raise ConfigError(
            "This loss takes probabilities, but the evaluators and predictions need logits. Take "
            "the last sigmoid out of the model, and use torch.nn.BCEWithLogitsLoss."
        )


class Binary(Classification):
    """Classification that refuses more than two classes, as its evaluators assume two."""

    def compare(
        self, output: Tensor, target: Tensor, weight: Tensor | None, loss: Loss
    ) -> BatchResult:
        result = super().compare(output, target, weight, loss)
        if (classes := result.output.shape[-1]) != 2:
            raise DataError(
                f"task=binary is for two classes, but there are {classes}. Use task=classification."
            )
        return result


def _class_mean(
    loss: Loss, logits: Tensor, labels: Tensor, weight: Tensor | None
) -> tuple[Tensor, Count]:
    if isinstance(loss, nn.BCEWithLogitsLoss) and logits.shape[-1] == 2:
        return mean_loss(loss, logits[..., 1] - logits[..., 0], labels.to(logits.dtype), weight)
    if logits.dim() == 2:
        return mean_loss(loss, logits, labels, weight)
    if weight is None:  # Faster than moving the class axis to where torch wants it.
        return mean_loss(loss, logits.flatten(0, -2), labels.flatten(), None)
    return mean_loss(loss, logits.movedim(-1, 1), labels, weight)


def _two_columns(logit: Tensor) -> Tensor:
    logit = logit.reshape(-1, 1)
    return torch.cat([torch.zeros_like(logit), logit], dim=1)


def _standard_form(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Logits with the classes last, and int64 labels (or soft labels, which stay as they are)."""
    if output.dim() == 1 or output.shape[1:] == (1,):
        output = _two_columns(output)
    elif output.dim() == 2 and target.shape == output.shape:
        if not target.is_floating_point():
            raise DataError(
                f"The targets have a column for each class, shape {tuple(target.shape)}. "
                "Use task=multilabel, or give one class id a row."
            )
        return output, target
    if output.dim() == 2 and target.shape[1:] == (1,):
        target = target.reshape(-1)
    channels_first = target.shape == output.shape[:1] + output.shape[2:]
    if channels_first and (output.dim() > 3 or target.shape != output.shape[:-1]):
        output = output.movedim(1, -1)
    if target.shape != output.shape[:-1]:
        raise DataError(
            f"The model's output has shape {tuple(output.shape)} and the targets "
            f"{tuple(target.shape)}, but classification needs (N, classes) and (N,).\n"
            "For numbers to predict use task=regression; for several labels, task=multilabel."
        )
    if target.is_floating_point() and target.is_cpu and (target != target.round()).any():
        raise DataError(
            f"The targets aren't class ids: one is {target[target != target.round()][0]:g}. "
            "To predict numbers, use task=regression."
        )
    return output, target.long()


def _raise_if_data_is_at_fault(logits: Tensor, labels: Tensor, loss: Loss) -> None:
    classes = logits.shape[-1]
    if len(logits) != len(labels):
        raise DataError(
            f"The model gave {len(logits)} rows of output for {len(labels)} targets. "
            "Check how it reshapes its input."
        ) from None
    if not labels.is_floating_point():
        ignored = labels == getattr(loss, "ignore_index", -100)
        outside = labels[((labels < 0) | (labels >= classes)) & ~ignored]
        if len(outside):
            raise DataError(
                f"A label is {int(outside[0])}, but the model has {classes} outputs, for labels 0 "
                f"to {classes - 1}. Number the classes from 0, and give the model one output each."
                "\nIf the target is a quantity, use task=regression."
            ) from None
    weights = getattr(loss, "weight", None)
    if isinstance(weights, Tensor) and weights.numel() != classes:
        raise DataError(
            f"task.loss.weight has {weights.numel()} values, but there are {classes} classes."
        ) from None


def _log_odds(logits: Tensor) -> Tensor:
    """log(p / (1 - p)) of each class. It orders rows as p does, also where p rounds to 0 or 1."""
    logits = logits.float() if logits.is_mps else logits.double()
    if logits.shape[-1] == 2:
        return logits - logits.flip(-1)
    nothing = torch.full_like(logits[..., :1], -torch.inf)
    before = torch.cat([nothing, logits.logcumsumexp(-1)[..., :-1]], -1)
    after = torch.cat([logits.flip(-1).logcumsumexp(-1).flip(-1)[..., 1:], nothing], -1)
    return logits - torch.logaddexp(before, after)


class MultiLabel(Task):
    """Logits and 0/1 targets, both (N, C). It takes `Task`'s arguments; the loss is BCE."""

    targets = Targets.LABELS

    def default_loss(self) -> Loss:
        return nn.BCEWithLogitsLoss()

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        super().prepare(model, device)
        _require_logits(self)

    def compare(
        self, output: Tensor, target: Tensor, weight: Tensor | None, loss: Loss
    ) -> BatchResult:
        output = output.reshape(len(output), -1)
        target = target.to_dense().reshape(len(target), -1)
        if output.shape != target.shape:
            raise DataError(
                f"The model's output has shape {tuple(output.shape)}, so task=multilabel needs "
                f"0/1 targets of that shape, but they are {tuple(target.shape)}.\n"
                "For one class id a row, use task=classification."
            )
        value, count = mean_loss(loss, output, target.to(output.dtype), weight)
        return BatchResult(value, count, output, target, weight)

    def scores(self, output: Tensor, needs: str) -> Tensor:
        return output.float().sigmoid() if needs in ("decisions", "probabilities") else output

    def predict(self, output: ModelOutput) -> Tensor:
        logits = main_output(output)
        return logits.float().reshape(logits.shape[0], -1).sigmoid()
