"""The batch processor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from runner.common.targets import Targets
from runner.errors import ConfigError
from runner.tasks import batches
from runner.tasks.ema import EMA
from runner.tasks.losses import Loss, mean_loss

if TYPE_CHECKING:
    from runner.engine.counter import Counter

_REDUCTIONS = ("mean", "sum", "none", "batchmean")


@dataclass(slots=True)
class BatchResult:
    loss: Tensor
    """The mean over the batch's items."""
    count: Any = None
    """How many items that is: tokens, say, or a sum of weights. By default, the batch's rows."""
    output: Any = None
    target: Any = None
    weight: Tensor | None = None
    extras: dict[str, Any] | None = None
    """Keywords for the evaluators that ask for them, such as `output_lengths`."""
    values: dict[str, Any] | None = None
    """More means to log beside the loss, such as its parts."""
    summed: bool = False
    """Whether to descend on the sum over the items, as for a loss with reduction="sum"."""


def as_result(returned: BatchResult | Tensor, rows: int) -> BatchResult:
    """What `fit_batch` or `evaluate_batch` returned, in full."""
    result = returned if isinstance(returned, BatchResult) else BatchResult(returned)
    loss: Any = result.loss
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
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Task:
    """Applies `loss` to the model's output and the target. Override `fit_batch` for anything else.

    While training, `self.counter` is the run's clock.
    """

    targets: ClassVar[Targets] = Targets.UNCHANGED
    """The form of target that readers prepare for this task."""
    kind: ClassVar[str] = targets.value
    """The value of `facts.task`: that of `targets`, unless a subclass has a name of its own."""
    counter: Counter | None = None
    # Defaults for a subclass whose constructor doesn't call this one.
    loss: Any = None
    val_loss: Any = None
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
        for name, given in (("loss", loss), ("val_loss", val_loss)):
            if given is not None and (not callable(given) or isinstance(given, type)):
                raise ConfigError(
                    f"{name} must be a loss object or function, not {given!r}. "
                    f"In a config: task.{name}._target_=torch.nn.L1Loss"
                )
            if isinstance(given, nn.modules.loss._Loss) and given.reduction not in _REDUCTIONS:
                raise ConfigError(
                    f"{name}.reduction must be mean, sum or none, not {given.reduction!r}."
                )
        if ema is not None and val_model is not None:
            raise ConfigError("Give either ema or val_model, not both.")
        self.loss = self.default_loss() if loss is None else loss
        self.val_loss = val_loss
        self.evaluate_training = evaluate_training
        self.val_model = val_model if ema is None else EMA(ema)

    def __init_subclass__(cls, **options: object) -> None:
        """A subclass sets either `targets` or `kind`, and the other follows."""
        super().__init_subclass__(**options)
        if isinstance(targets := vars(cls).get("targets"), Targets):
            cls.kind = vars(cls).get("kind", targets.value)
        elif "kind" in vars(cls) and targets is None:
            cls.targets = Targets(cls.kind) if cls.kind in list(Targets) else Targets.UNCHANGED

    @classmethod
    def stratifies(cls) -> bool:
        """Whether targets are class ids, whose shares each split should keep."""
        return cls.targets is Targets.CLASS

    @classmethod
    def outputs_for(cls, target: Tensor) -> int | None:
        """How many outputs a batch of targets implies. None means one for each class."""
        one_each = cls.targets in (Targets.NUMBERS, Targets.LABELS)
        return math.prod(target.shape[1:]) if one_each else None

    def default_loss(self) -> Loss:
        return nn.CrossEntropyLoss()

    def fit_batch(self, model: nn.Module, batch: Any) -> BatchResult | Tensor:
        """The loss of a training batch. The trainer does the backward pass and the update."""
        return self.process(model, batch, self.loss)

    def evaluate_batch(self, model: nn.Module, batch: Any) -> BatchResult | Tensor:
        """The loss and outputs of a held-out batch. The model is in evaluation mode."""
        if self.val_loss is None and type(self).fit_batch is not Task.fit_batch:
            return self.fit_batch(model, batch)  # A subclass's batches may suit only its own code.
        return self.process(model, batch, self.loss if self.val_loss is None else self.val_loss)

    def process(self, model: nn.Module, batch: Any, loss: Loss) -> BatchResult:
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

    def scores(self, output: Any, needs: str) -> Any:
        """A result's output in the form that an evaluator `needs`."""
        return output

    def predict(self, output: Any) -> Tensor:
        """The model's own output as users want it: probabilities, or the target's units."""
        return batches.main_output(output)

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

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name, part in self._parts().items() if (state := part.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            if name in state:
                part.load_state_dict(state[name])

    def _modules(self) -> dict[str, nn.Module]:
        return {name: part for name, part in vars(self).items() if isinstance(part, nn.Module)}

    def _parts(self) -> dict[str, Any]:
        return self._modules() | ({} if self.val_model is None else {"val_model": self.val_model})
