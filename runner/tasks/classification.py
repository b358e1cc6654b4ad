"""Classifying rows or positions, with one class or several labels each. The model gives logits."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Size, Tensor, nn

from runner.common import findings
from runner.common.tensors.devices import has_float64
from runner.common.tensors.torch_compat import uncompiled
from runner.common.types import Batch, ModelOutput
from runner.data.targets import Targets
from runner.errors import ConfigError, DataError
from runner.tasks import losses
from runner.tasks.base import BatchResult, Task, ValidationModel
from runner.tasks.batches import can_read, main_output
from runner.tasks.losses import USUALLY_IGNORED, Count, Loss, ignored_by, ignored_label, mean_loss

_NO_AXIS = 0
"""Stands for an output with one logit at each position, and no axis for the classes."""
_LOSSES_OF_IDS = (nn.CrossEntropyLoss, nn.NLLLoss)


class Classification(Task):
    """Class ids, from logits shaped (N, C), or with positions: (N, T, C), (N, C, T), (N, C, H, W).

    A single logit for each row or position stands for two classes. The default loss is
    cross-entropy.

    Args:
        loss, val_loss, evaluate_training, ema, val_model, ignore_index, mixup, cutmix: See `Task`.
        class_axis: The output's axis that has the classes. By default, the one that the targets
            lack; where two would do, it must be given.
        shift_labels: Whether each position is scored on the next one's label. By default, only
            if a batch's `labels` are its `input_ids`, as causal models of transformers take them.
    """

    targets: ClassVar[str] = Targets.CLASS
    predicts_without_state = True
    assumes_classes_last: ClassVar[bool] = False
    """Whether an output that could have its classes on two axes passes without `class_axis`."""
    takes_logits = True
    _is_binary = False
    class_axis: int | None = None
    shift_labels: bool | None = None

    def __init__(
        self,
        loss: Loss | None = None,
        val_loss: Loss | None = None,
        evaluate_training: bool = False,
        ema: float | None = None,
        val_model: ValidationModel | None = None,
        ignore_index: int | None = None,
        class_axis: int | None = None,
        shift_labels: bool | None = None,
        mixup: float = 0.0,
        cutmix: float = 0.0,
    ) -> None:
        super().__init__(
            loss, val_loss, evaluate_training, ema, val_model, ignore_index, mixup, cutmix
        )
        if class_axis is not None:
            self.class_axis = class_axis
        if shift_labels is not None:
            self.shift_labels = shift_labels

    def _record_inferred(self, name: str, value: int) -> None:
        if self.conventions.get(name) != value:
            self.conventions = {**self.conventions, name: value}

    def _check_loss(self) -> None:
        _require_logits(self)

    def _align(
        self, model: nn.Module, batch: Batch, output: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        if output.dim() != 3 or target.dim() != 2:
            return output, target
        if self.shift_labels is None and "shift_labels" not in self.conventions:
            self._infer_shift(model, batch, target)
        if not (self.shift_labels or self.conventions.get("shift_labels")):
            return output, target
        # The last position has no next token. Ignoring it is cheaper than cutting the logits.
        return output, nn.functional.pad(target[:, 1:].long(), (0, 1), value=ignored_label(self))

    def _infer_shift(self, model: nn.Module, batch: Batch, target: Tensor) -> None:
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(ids, Tensor) or ids.shape != target.shape:
            self._record_inferred("shift_labels", False)
        elif (counted := target != ignored_label(self)).any():
            is_unshifted = bool((ids == target)[counted].all())
            self._record_inferred("shift_labels", is_unshifted)
            can_generate = getattr(uncompiled(model), "can_generate", bool)
            if is_unshifted and not can_generate():
                findings.decide(
                    "The labels are the input_ids, so each position is scored on the next token "
                    "(task.shift_labels)."
                )

    def compare(
        self, output: Tensor, target: Tensor, weight: Tensor | None, loss: Loss
    ) -> BatchResult:
        logits, labels, axis = output, target, -1
        usual = output.ndim == 2 and target.ndim == 1 and target.dtype is torch.int64
        if not usual or output.shape[1] == 1 or target.is_sparse:
            target = target.to_dense()
            axis = self._axis_against(output, target, loss)
            logits, labels = self._standard_form(output, target, axis)
        are_unread_ids = not (can_read(labels) or labels.is_floating_point())
        if are_unread_ids and isinstance(loss, _LOSSES_OF_IDS):
            labels = self._checked_on_device(labels, logits.shape[-1], ignored_by(loss))
        try:
            is_plain = usual and weight is None
            fast = losses.plain_cross_entropy(loss, logits, labels) if is_plain else None
            is_own_layout = axis != -1 or (output.dim() > 2 and output.shape[-1] == 1)
            if fast:
                value, count = fast
            elif is_own_layout and not (_ignores_layout(loss) or self._must_leave_out(loss)):
                value, count = mean_loss(loss, output, target, weight)  # As a plain loop would.
            else:
                value, count = self._class_mean(loss, logits, labels, weight)
        except (IndexError, RuntimeError, ValueError):
            _raise_if_data_is_at_fault(logits, labels, loss)
            raise
        if not usual and labels.is_floating_point():
            labels = labels.argmax(-1)  # Evaluators judge soft labels by their likeliest class.
        return BatchResult(value, count, logits, labels, weight)

    def _axis_against(self, output: Tensor, target: Tensor, loss: Loss) -> int:
        """The axis of the classes. If two would fit the targets, that of earlier batches."""
        shape, same_shape = output.shape, output.shape == target.shape
        if output.dim() < 2 or shape[1:] == (1,):
            return -1
        if self.class_axis is not None:
            return _checked_axis(self.class_axis, output)
        fitting = [axis for axis in (-1, 1) if _fits(shape, target.shape, axis)]
        if output.dim() == 2:
            is_one_logit_each = same_shape and self._is_binary and shape[1] != 2
            fitting = [_NO_AXIS] if is_one_logit_each else []
        elif same_shape and not fitting:
            is_binary = self._is_binary or _is_binary_loss(loss)
            if target.is_floating_point() and not is_binary:
                raise DataError(
                    f"The targets are floats shaped like the output, {tuple(shape)}. For one logit "
                    "at each position, use task=binary; for soft labels, set task.class_axis."
                )
            fitting = [_NO_AXIS]
        if not fitting:
            return -1
        if len(fitting) == 1:
            self._record_inferred("class_axis", fitting[0])
        elif "class_axis" not in self.conventions:
            self._record_inferred("class_axis", _usual_axis(output))
            if not self.assumes_classes_last and shape[1:].numel() > 1:
                findings.fail(
                    "class_axis",
                    f"Axes 1 and -1 of the model's output both have size {shape[1]}, so either "
                    "could be the classes. Set task.class_axis=1 for (N, classes, ...), or "
                    "task.class_axis=-1 for (N, ..., classes).",
                )
        return self.conventions["class_axis"]

    def _axis_of(self, output: Tensor) -> int:
        """The axis of the classes, with no targets to infer it from."""
        if self.class_axis is not None and output.dim() > 1:
            return _checked_axis(self.class_axis, output)
        if "class_axis" not in self.conventions and output.dim() > 2:
            self._record_inferred("class_axis", _usual_axis(output))
            if output.dim() == 3 and not self.assumes_classes_last:
                findings.fail(
                    "class_axis",
                    "The run didn't record which axis of the output has the classes. Add "
                    "task.class_axis=1 for (N, classes, T), or task.class_axis=-1.",
                )
        axis = self.conventions.get("class_axis", -1)
        return axis if output.dim() > 2 or (output.dim() == 2 and axis == _NO_AXIS) else -1

    def _standard_form(self, output: Tensor, target: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Logits with the classes last, and int64 labels, or soft labels shaped like those."""
        logits = _classes_last(output, axis)
        has_classes = output.dim() > 1 and axis != _NO_AXIS and output.shape[axis] > 1
        if has_classes and target.shape == output.shape:
            if not target.is_floating_point():
                raise DataError(
                    f"The targets have a column for each class, shape {tuple(target.shape)}. "
                    "Use task=multilabel, or give one class id a row."
                )
            return logits, target.movedim(axis, -1)
        if target.dim() == logits.dim() and axis != _NO_AXIS:
            target = target.squeeze(axis)
        if target.shape != logits.shape[:-1]:
            raise DataError(
                f"The model's output has shape {tuple(output.shape)} and the targets "
                f"{tuple(target.shape)}, but classification needs (N, classes) and (N,).\n"
                "For numbers to predict use task=regression; for several labels, task=multilabel."
            )
        if target.is_floating_point():
            fractional = target != target.round()
            advice = "To predict numbers, use task=regression."
            if not can_read(target):
                self._deferred_checks.refuse(fractional, f"The targets aren't class ids. {advice}")
            elif fractional.any():
                one = target[fractional][0]
                raise DataError(f"The targets aren't class ids: one is {one:g}. {advice}")
        return logits, target.long()

    def _checked_on_device(self, labels: Tensor, classes: int, ignored: int) -> Tensor:
        """Flag and zero the labels out of range, which on a GPU give a wrong loss or a crash."""
        outside = (labels.clamp(0, classes - 1) != labels) & (labels != ignored)
        message = f"A label is out of range, as {_range_advice(classes)}"
        self._deferred_checks.refuse(outside, message)
        return labels.masked_fill(outside, 0)

    def _must_leave_out(self, loss: Loss) -> bool:
        """Whether the task must drop the ignored labels, as the loss would not."""
        return self.ignore_index not in (None, ignored_by(loss)) or (
            self.ignore_index == USUALLY_IGNORED and not hasattr(loss, "ignore_index")
        )

    def _class_mean(
        self, loss: Loss, logits: Tensor, labels: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Count]:
        is_soft = labels.is_floating_point()
        is_binary = _is_binary_loss(loss) and logits.shape[-1] == 2
        if not is_soft and (self._must_leave_out(loss) or (is_binary and labels.dim() > 1)):
            kept = labels != ignored_label(self)
            each = kept if weight is None else kept * weight.reshape(-1, *[1] * (kept.dim() - 1))
            logits, labels, kept = logits.flatten(0, -2), labels.flatten(), kept.flatten()
            if not is_binary:  # This loss may mix rows, so it must not see the ignored ones.
                own = None if weight is None else each.flatten()[kept]
                nothing = (logits.sum() * 0, 0)
                return mean_loss(loss, logits[kept], labels[kept], own) if kept.any() else nothing
            labels, weight = labels * kept, each.flatten()
        if is_binary:
            return mean_loss(loss, logits[..., 1] - logits[..., 0], labels.to(logits.dtype), weight)
        if logits.dim() == 2:
            return mean_loss(loss, logits, labels, weight)
        if weight is None:  # Faster than moving the class axis to where torch wants it.
            return mean_loss(loss, logits.flatten(0, -2), labels.flatten(0, -1 - is_soft), None)
        labels = labels.movedim(-1, 1) if is_soft else labels
        return mean_loss(loss, logits.movedim(-1, 1), labels, weight)

    def scores(self, output: Tensor, needs: str) -> Tensor:
        if needs == "probabilities":
            return output.float().softmax(-1)
        if needs == "ranks":
            return _log_odds(output)
        return output

    def predict(self, output: ModelOutput) -> Tensor:
        """Probabilities, with the classes where the model has them, or else last."""
        logits = main_output(output).float()
        axis = self._axis_of(logits)
        if axis == _NO_AXIS or logits.dim() == 1 or logits.shape[axis] == 1:
            return _classes_last(logits, axis).softmax(-1).movedim(-1, axis or -1)
        return logits.softmax(axis)

    def predicted_class_axis(self, output: ModelOutput) -> int:
        """Where the classes are in what `predict` makes of this output. Decoders ask this."""
        return self._axis_of(main_output(output)) or -1


class Binary(Classification):
    """Classification that refuses more than two classes, as its evaluators assume two."""

    has_positive_class = True
    takes_logits = _is_binary = True

    def compare(
        self, output: Tensor, target: Tensor, weight: Tensor | None, loss: Loss
    ) -> BatchResult:
        result = super().compare(output, target, weight, loss)
        if (classes := result.output.shape[-1]) != 2:
            raise DataError(
                f"task=binary is for two classes, but there are {classes}. Use task=classification."
            )
        return result


class MultiLabel(Task):
    """Logits and 0/1 targets, both (N, C). The arguments are `Task`'s; the loss is BCE."""

    targets = Targets.LABELS
    predicts_without_state = True
    takes_logits = True

    def default_loss(self) -> Loss:
        return nn.BCEWithLogitsLoss()

    def _check_loss(self) -> None:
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
        if self.ignore_index is None:
            value, count = mean_loss(loss, output, target.to(output.dtype), weight)
        else:
            kept = target != self.ignore_index
            each = losses.unreduced(loss)(output, (target * kept).to(output.dtype))
            if each.shape != kept.shape:
                raise ConfigError("task.ignore_index needs a loss that takes reduction='none'.")
            is_sum = getattr(loss, "reduction", None) == "sum"
            items = 1 if is_sum else kept.sum(1)
            value, count = losses.weighted_mean((each * kept).sum(1), weight, items)
        return BatchResult(value, count, output, target, weight)

    def scores(self, output: Tensor, needs: str) -> Tensor:
        return output.float().sigmoid() if needs in ("decisions", "probabilities") else output

    def predict(self, output: ModelOutput) -> Tensor:
        logits = main_output(output)
        return logits.float().reshape(logits.shape[0], -1).sigmoid()


def _require_logits(task: Task) -> None:
    """Refuse a loss that takes probabilities: read as logits, they make every metric wrong."""
    takes_probabilities = _is_either(task.loss, nn.BCELoss, nn.functional.binary_cross_entropy)
    if takes_probabilities and type(task).fit_batch is Task.fit_batch:
        raise ConfigError(
            "This loss takes probabilities, but the evaluators and predictions need logits. Take "
            "the last sigmoid out of the model, and use torch.nn.BCEWithLogitsLoss."
        )


def _checked_axis(axis: int, output: Tensor) -> int:
    """`task.class_axis` for this output. The last axis is -1, whatever it was called."""
    if not -output.dim() < axis < output.dim() or axis == 0:
        raise ConfigError(
            f"task.class_axis is {axis}, but the model's output has shape {tuple(output.shape)}. "
            "Use 1 for (N, classes, ...), or -1 for (N, ..., classes)."
        )
    return -1 if axis % output.dim() == output.dim() - 1 else axis % output.dim()


def _without_axis(shape: Size, axis: int) -> Size:
    axis %= len(shape)
    return shape[:axis] + shape[axis + 1 :]


def _fits(output: Size, target: Size, axis: int) -> bool:
    """Whether the targets have a class id for each position, perhaps in an axis of one."""
    if len(target) == len(output) and target[axis] == 1:
        target = _without_axis(target, axis)
    return target == _without_axis(output, axis)


def _usual_axis(output: Tensor) -> int:
    """The conventional class axis: last for sequence models, and second for images."""
    return 1 if output.dim() > 3 else -1


def _is_either(loss: Loss, module: type, function: Loss) -> bool:
    """Whether the loss is such a module, or that function, perhaps inside a `partial`."""
    plain = getattr(loss, "func", loss)
    return isinstance(plain, module) or plain is function


def _is_binary_loss(loss: Loss) -> bool:
    return _is_either(loss, nn.BCEWithLogitsLoss, nn.functional.binary_cross_entropy_with_logits)


def _ignores_layout(loss: Loss) -> bool:
    """Whether the loss treats each position by itself, so that the layout makes no difference."""
    return type(loss) in _LOSSES_OF_IDS or _is_binary_loss(loss)


def _classes_last(output: Tensor, axis: int) -> Tensor:
    """Move the class axis last. A single logit becomes two, of which the first is 0."""
    has_axis = output.dim() > 1 and axis != _NO_AXIS
    logits = output.movedim(axis, -1) if has_axis else output.unsqueeze(-1)
    return torch.cat([torch.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits


def _range_advice(classes: int) -> str:
    return (
        f"the model has {classes} outputs, for labels 0 to {classes - 1}. Number the classes from "
        "0, and give the model one output each.\nIf the target is a quantity, use task=regression. "
        "For a label that marks padding or void, set task.ignore_index."
    )


def _raise_if_data_is_at_fault(logits: Tensor, labels: Tensor, loss: Loss) -> None:
    classes = logits.shape[-1]
    if len(logits) != len(labels):
        raise DataError(
            f"The model gave {len(logits)} rows of output for {len(labels)} targets. "
            "Check how it reshapes its input."
        ) from None
    if not labels.is_floating_point():
        ignored = labels == ignored_by(loss)
        outside = labels[((labels < 0) | (labels >= classes)) & ~ignored]
        if len(outside):
            raise DataError(f"A label is {int(outside[0])}, but {_range_advice(classes)}") from None
    weights = getattr(loss, "weight", None)
    if isinstance(weights, Tensor) and weights.numel() != classes:
        raise DataError(
            f"task.loss.weight has {weights.numel()} values, but there are {classes} classes."
        ) from None


def _log_odds(logits: Tensor) -> Tensor:
    """log(p / (1 - p)) of each class. This orders rows as p does, also where p rounds to 0 or 1."""
    logits = logits.double() if has_float64(logits.device) else logits.float()
    if logits.shape[-1] == 2:
        return logits - logits.flip(-1)
    nothing = torch.full_like(logits[..., :1], -torch.inf)
    before = torch.cat([nothing, logits.logcumsumexp(-1)[..., :-1]], -1)
    after = torch.cat([logits.flip(-1).logcumsumexp(-1).flip(-1)[..., 1:], nothing], -1)
    return logits - torch.logaddexp(before, after)
