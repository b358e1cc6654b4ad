"""The base class of tasks, and what a task gives for one batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

import torch
from torch import Tensor, nn

from runner.common.targets import Targets
from runner.common.types import Batch, ModelOutput, StateDict
from runner.errors import ArgumentError, ConfigError
from runner.tasks import batches
from runner.tasks.decoders import DECODERS, Decoder
from runner.tasks.ema import EMA
from runner.tasks.losses import Count, Loss, check_loss, mean_loss

if TYPE_CHECKING:
    from runner.engine.counter import Counter


@dataclass(slots=True)
class BatchResult:
    """What a task computed for one batch.

    Args:
        loss: The mean over the batch's items.
        count: The number of those items: tokens, say, or a sum of weights. By default, the rows.
        output, target, weight: What the evaluators get.
        extras: Keywords for the evaluators that ask for them, such as `output_lengths`.
        values: More means to log beside the loss, such as its parts.
        summed: Whether to minimise the sum over the items, as for a loss with reduction="sum".
    """

    loss: Tensor
    count: Count = None  # type: ignore[assignment]  # `as_result` replaces the None.
    output: ModelOutput = None
    target: Batch = None
    weight: Tensor | None = None
    extras: dict[str, Batch] | None = None
    values: dict[str, Tensor | float] | None = None
    summed: bool = False


def as_result(returned: BatchResult | Tensor, rows: int) -> BatchResult:
    """What `fit_batch` or `evaluate_batch` returned, checked and with its `count` set."""
    result = returned if isinstance(returned, BatchResult) else BatchResult(returned)
    loss: object = result.loss
    if not isinstance(loss, Tensor) or loss.dim():
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ConfigError(
            f"A task must return a scalar loss tensor or a runner.BatchResult, but got {found}."
        )
    if result.count is None:
        result.count = rows
    return result


class ValidationModel(Protocol):
    """A second model that follows the trained one, and is evaluated and saved in its place."""

    module: nn.Module

    def start(self, model: nn.Module) -> None: ...
    def update(self, model: nn.Module) -> None: ...
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, state: StateDict) -> None: ...


class Task:
    """Applies `loss` to the model's output and the target. Override `fit_batch` for anything else.

    Args:
        loss: A function or module of (output, target). By default, that of `default_loss`.
        val_loss: The loss on held-out data, if it differs.
        evaluate_training: Whether the evaluators also score the training batches.
        ema: The decay of a moving average of the weights, which is evaluated and saved.
        val_model: Another model to evaluate and save in place of the trained one.
    """

    targets: ClassVar[Targets] = Targets.UNCHANGED
    """The form of target that readers prepare. It also chooses the default decoder."""
    kind: ClassVar[str] = targets.value
    """The value of `facts.task`: that of `targets`, unless a subclass has a name of its own."""
    output_meaning: ClassVar[str | None] = None
    """How an export describes the model's raw output, if the decoder's words would be wrong."""
    counter: Counter | None = None
    """The run's step and epoch. It is set before the first batch."""
    # Defaults for a subclass whose constructor doesn't call this one. `prepare` sets its loss.
    loss: Loss = None  # type: ignore[assignment]
    val_loss: Loss | None = None
    evaluate_training = False
    val_model: ValidationModel | None = None

    def __init__(
        self,
        loss: Loss | None = None,
        val_loss: Loss | None = None,
        evaluate_training: bool = False,
        ema: float | None = None,
        val_model: ValidationModel | None = None,
    ) -> None:
        check_loss("loss", loss)
        check_loss("val_loss", val_loss)
        if ema is not None and val_model is not None:
            raise ArgumentError("Give either ema or val_model, not both.")
        self.loss = self.default_loss() if loss is None else loss
        self.val_loss = val_loss
        self.evaluate_training = evaluate_training
        self.val_model = val_model if ema is None else EMA(ema)

    def __init_subclass__(cls, **options: object) -> None:
        """A subclass sets either `targets` or `kind`, and the other follows."""
        super().__init_subclass__(**options)
        if "kind" in vars(cls):
            if "targets" not in vars(cls):
                cls.targets = Targets(cls.kind) if cls.kind in list(Targets) else Targets.UNCHANGED
        elif vars(cls).get("targets") in list(Targets):
            cls.kind = str(cls.targets)

    @classmethod
    def stratifies(cls) -> bool:
        """Whether targets are class ids, whose shares each split should keep."""
        return cls.kind == Targets.CLASS

    @classmethod
    def outputs_for(cls, target: Tensor) -> int | None:
        """How many outputs a batch of targets implies. None means one for each class."""
        one_each = cls.kind in (Targets.NUMBERS, Targets.LABELS)
        return math.prod(target.shape[1:]) if one_each else None

    def default_loss(self) -> Loss:
        return nn.CrossEntropyLoss()

    def fit_batch(self, model: nn.Module, batch: Batch) -> BatchResult | Tensor:
        """The loss of a training batch. The trainer does the backward pass and the update."""
        return self.process(model, batch, self.loss)

    def evaluate_batch(self, model: nn.Module, batch: Batch) -> BatchResult | Tensor:
        """The loss and outputs of a held-out batch. The model is in evaluation mode."""
        if self.val_loss is None and type(self).fit_batch is not Task.fit_batch:
            return self.fit_batch(model, batch)  # A subclass's batches may suit only its own code.
        return self.process(model, batch, self.loss if self.val_loss is None else self.val_loss)

    def process(self, model: nn.Module, batch: Batch, loss: Loss) -> BatchResult:
        """Call the model on a batch's inputs, and `compare` its output with the target."""
        inputs, target, weight = batches.unpack(batch)
        if not isinstance(target, Tensor):
            raise batches.unfit_target(target)
        output = batches.main_output(batches.call(model, inputs))
        result = self.compare(output, target, weight, loss)
        result.summed = getattr(loss, "reduction", None) == "sum"
        return result

    def compare(
        self, output: Tensor, target: Tensor, weight: Tensor | None, loss: Loss
    ) -> BatchResult:
        return BatchResult(*mean_loss(loss, output, target, weight), output, target, weight)

    def scores(self, output: ModelOutput, needs: str) -> ModelOutput:
        """A result's output in the form that an evaluator `needs`."""
        return output

    def predict(self, output: ModelOutput) -> Tensor:
        """The model's own output as users want it: probabilities, or the target's units."""
        return batches.main_output(output)

    def make_decoder(
        self, classes: Sequence[str] | None = None, target_names: Sequence[str] | None = None
    ) -> Decoder:
        """What turns outputs into predicted columns, worst rows and an export's outputs."""
        return DECODERS.get(self.kind, Decoder)(self, classes, target_names)

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        """Called once, when the model is on its device."""
        if self.loss is None:
            self.loss = self.default_loss()
        for module in self._modules().values():
            module.to(device)
        if self.val_model is not None:
            self.val_model.start(model)

    def after_step(self, model: nn.Module) -> None:
        if self.val_model is not None:
            self.val_model.update(model)

    def validation_model(self, model: nn.Module) -> nn.Module:
        return model if self.val_model is None else self.val_model.module

    def state_dict(self) -> StateDict:
        return {name: state for name, part in self._parts().items() if (state := part.state_dict())}

    def load_state_dict(self, state: StateDict) -> None:
        for name, part in self._parts().items():
            if name in state:
                part.load_state_dict(state[name])

    def _modules(self) -> dict[str, nn.Module]:
        return {name: part for name, part in vars(self).items() if isinstance(part, nn.Module)}

    def _parts(self) -> dict[str, nn.Module | ValidationModel]:
        return self._modules() | ({} if self.val_model is None else {"val_model": self.val_model})
