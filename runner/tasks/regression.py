"""`task=regression`: predicting one or more numbers for each row."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

import torch
from torch import Tensor, nn

from runner.common.tensors.devices import has_float64
from runner.common.types import ModelOutput
from runner.data.targets import Targets, TransformName
from runner.errors import DataError
from runner.tasks.base import BatchResult, Task, ValidationModel
from runner.tasks.batches import main_output
from runner.tasks.losses import Loss, mean_loss


class _Options(TypedDict, total=False):
    val_loss: Loss | None
    evaluate_training: bool
    ema: float | None
    val_model: ValidationModel | None
    mixup: float
    cutmix: float


class Regression(Task):
    """One or more numbers for each row. Evaluators and predictions are in the target's own units.

    Args:
        loss: By default, the mean squared error.
        mean, std: Each target's statistics. With them, the model learns standardised targets.
        options: The other arguments of `Task`.
    """

    targets = Targets.NUMBERS
    predicts_without_state = True
    log_scale: TransformName | None = None
    """The value of `data.target_transform`. The model, loss, `mean` and `std` use that scale."""

    def __init__(
        self,
        loss: Loss | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(loss, **options)
        self.mean = None if mean is None else torch.tensor(mean, dtype=torch.float64)
        self.std = torch.tensor([1.0] if std is None else std, dtype=torch.float64)

    def default_loss(self) -> Loss:
        return nn.MSELoss()

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        super().prepare(model, device)
        if self.mean is not None:
            dtype = torch.float64 if has_float64(device) else torch.float32
            self.mean, self.std = self.mean.to(device, dtype), self.std.to(device, dtype)

    def compare(
        self, output: Tensor, target: Tensor, weight: Tensor | None, loss: Loss
    ) -> BatchResult:
        # (N,) against (N, 1) would broadcast to (N, N), and train on nonsense without an error.
        output = output.unsqueeze(1) if output.dim() == 1 else output
        target = target.unsqueeze(1) if target.dim() == 1 else target
        target = target.to_dense()
        if output.shape != target.shape:
            raise DataError(
                f"The model's output has shape {tuple(output.shape)} and the targets "
                f"{tuple(target.shape)}. For task=regression they must agree: give the model one "
                "output for each target."
            )
        if output.dtype in (torch.float16, torch.bfloat16):
            output = output.float()
        value, count = mean_loss(loss, output, self.scaled(target).to(output.dtype), weight)
        return BatchResult(value, count, output, target, weight)

    def scaled(self, target: Tensor) -> Tensor:
        """The targets on the scale of the model's output."""
        values = target if self.log_scale is None else getattr(torch, self.log_scale)(target)
        return values if self.mean is None else (values - self.mean) / self.std

    def scores(self, output: Tensor, needs: str) -> Tensor:
        values = output if self.mean is None else output * self.std + self.mean
        if self.log_scale == "log1p":
            return values.exp() - 1  # ONNX has no expm1.
        return values.exp() if self.log_scale else values

    def predict(self, output: ModelOutput) -> Tensor:
        values = main_output(output)
        return self.scores(values.unsqueeze(1) if values.dim() == 1 else values, "raw")
