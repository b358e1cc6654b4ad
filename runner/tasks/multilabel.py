"""Several labels a row. The model gives a logit for each."""

from torch import Tensor, nn

from runner.common.types import ModelOutput
from runner.data.targets import Targets
from runner.errors import ConfigError, DataError
from runner.tasks.base import BatchResult, Task
from runner.tasks.batches import main_output
from runner.tasks.classification import require_logits
from runner.tasks.losses import Loss, mean_loss, unreduced, weighted_mean


class MultiLabel(Task):
    """Logits and 0/1 targets, both (N, C). It takes `Task`'s arguments; the loss is BCE."""

    targets = Targets.LABELS
    predicts_without_state = True
    takes_logits = True

    def default_loss(self) -> Loss:
        return nn.BCEWithLogitsLoss()

    def _check_loss(self) -> None:
        require_logits(self)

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
            each = unreduced(loss)(output, (target * kept).to(output.dtype))
            if each.shape != kept.shape:
                raise ConfigError("task.ignore_index needs a loss that takes reduction='none'.")
            is_sum = getattr(loss, "reduction", None) == "sum"
            value, count = weighted_mean((each * kept).sum(1), weight, 1 if is_sum else kept.sum(1))
        return BatchResult(value, count, output, target, weight)

    def scores(self, output: Tensor, needs: str) -> Tensor:
        return output.float().sigmoid() if needs in ("decisions", "probabilities") else output

    def predict(self, output: ModelOutput) -> Tensor:
        logits = main_output(output)
        return logits.float().reshape(logits.shape[0], -1).sigmoid()
