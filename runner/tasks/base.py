"""The base class of tasks, and what a task gives for one batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar, Protocol, cast

import torch
from torch import Tensor, nn

from runner.common.artefacts import Artefact
from runner.common.types import Batch, ModelOutput, StateDict
from runner.data.targets import Targets
from runner.errors import ArgumentError, ConfigError
from runner.tasks import batches
from runner.tasks.decoders import DECODERS, Decoder
from runner.tasks.deferred import DeferredChecks
from runner.tasks.ema import EMA
from runner.tasks.losses import Count, Loss, check_loss, ignored_by, ignoring, mean_loss

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from runner.engine.counter import Counter
    from runner.engine.hook import Hook
    from runner.engine.optimizers import ScheduledOptimizer
    from runner.engine.step import TrainStep

Compared = tuple[ModelOutput, Batch, Tensor | None]
"""An output, its target and the weights of its rows."""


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


def held_by(task: Task) -> dict[str, object]:
    """Its attributes, and the members of those that are lists or dicts."""
    held = dict(vars(task))
    for name, value in vars(task).items():
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            held |= {f"{name}.{key}": item for key, item in items}
    return held


class Stateful(Protocol):
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, state: StateDict, /) -> object: ...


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
        ignore_index: A label that counts nowhere: in the loss, the evaluators or the number of
            classes. By default, the loss's own `ignore_index`.
    """

    targets: ClassVar[str] = Targets.UNCHANGED
    """The kind of target that readers prepare: one of `Targets`, which also chooses the default
    decoder, or any other string that a reader knows."""
    counts_outputs: ClassVar[bool] = True
    """Whether the labels may be counted for `facts.outputs`. Not if the model has a vocabulary."""
    output_meaning: ClassVar[str | None] = None
    """How an export describes the model's raw output, if the decoder's words would be wrong."""
    counter: Counter | None = None
    """The run's step and epoch. It is set before the first batch."""
    carried: Batch = None
    """What one batch leaves for the next, such as an RNN's hidden state. It is detached after each
    batch, and is None at the start of each epoch and of each evaluation."""
    on_model_output: Callable[[ModelOutput, Tensor], None] | None = None
    """If a hook sets this, `process` calls it with the model's output and the batch's target."""
    held_out_rows = 0
    """The rows of the held-out batch in progress. With 0, it is filler that must not count."""
    evaluate_with_gradients = False
    """Whether `evaluate_batch` may differentiate, as it always may without data."""
    # Defaults for a subclass whose constructor doesn't call this one. `prepare` sets its loss.
    loss: Loss = None  # type: ignore[assignment]
    val_loss: Loss | None = None
    evaluate_training = False
    val_model: ValidationModel | None = None
    ignore_index: int | None = None
    conventions: Mapping[str, int] = MappingProxyType({})
    """What `settle` has learnt from the batches. It is stored with checkpoints and weights."""

    def __init__(
        self,
        loss: Loss | None = None,
        val_loss: Loss | None = None,
        evaluate_training: bool = False,
        ema: float | None = None,
        val_model: ValidationModel | None = None,
        ignore_index: int | None = None,
    ) -> None:
        check_loss("loss", loss)
        check_loss("val_loss", val_loss)
        if ema is not None and val_model is not None:
            raise ArgumentError("Give either ema or val_model, not both.")
        self.loss = self.default_loss() if loss is None else loss
        self.val_loss = val_loss
        self.evaluate_training = evaluate_training
        self.val_model = val_model if ema is None else EMA(ema)
        if ignore_index is not None:
            self.ignore_index = ignore_index

    @classmethod
    def stratifies(cls) -> bool:
        """Whether targets are class ids, whose shares each split should keep."""
        return cls.targets == Targets.CLASS

    @classmethod
    def has_class_ids(cls) -> bool:
        """Whether targets index the data's `classes`, and inputs don't, so that other data's
        targets can be renumbered to the run's."""
        return cls.targets == Targets.CLASS

    @classmethod
    def outputs_for(cls, target: Tensor) -> int | None:
        """How many outputs a batch of targets implies. None means one for each class."""
        one_each = cls.targets in (Targets.NUMBERS, Targets.LABELS)
        return math.prod(target.shape[1:]) if one_each else None

    @property
    def ignored_label(self) -> int:
        return ignored_by(self.loss) if self.ignore_index is None else self.ignore_index

    @cached_property
    def deferred_checks(self) -> DeferredChecks:
        return DeferredChecks()

    def settle(self, name: str, value: int) -> None:
        """Note what the batches have shown, so that a resume, predict and export agree with it."""
        if self.conventions.get(name) != value:
            self.conventions = {**self.conventions, name: value}

    def default_loss(self) -> Loss:
        return nn.CrossEntropyLoss()

    def fit_batch(self, model: nn.Module, batch: Batch) -> BatchResult | Tensor:
        """The loss of a training batch. The trainer does the backward pass and the update."""
        return self.process(model, batch, self.loss)

    def fit_step(self, model: nn.Module, step: TrainStep) -> None:
        """Override this to make a step's updates yourself, each by `step.update(name, loss_of)`."""
        for name in step.optimizers:
            step.update(name, lambda batch: self.fit_batch(model, batch))

    def has_fit_step(self) -> bool:
        return type(self).fit_step is not Task.fit_step

    def can_evaluate(self, split: str | None = None) -> bool:
        """A task that has only a `fit_step` doesn't say what its loss on held-out data would be."""
        methods = ("fit_batch", "evaluate_batch", "process", "compare")
        has_own = any(getattr(type(self), name) is not getattr(Task, name) for name in methods)
        return has_own or not self.has_fit_step()

    def evaluates_by_fit_batch(self) -> bool:
        """Whether held-out batches go through a subclass's `fit_batch`."""
        kind = type(self)
        has_own = kind.evaluate_batch is not Task.evaluate_batch or self.val_loss is not None
        return kind.fit_batch is not Task.fit_batch and not has_own

    def own_optimizers(
        self, model: nn.Module
    ) -> Mapping[str, Optimizer | ScheduledOptimizer] | None:
        """Optimizers by name, for a config that has none. It is called after `prepare`."""
        return None

    def own_hooks(self) -> Sequence[Hook]:
        """Hooks that the task needs, besides the trainer's."""
        return ()

    def start_split(self, sets: Sequence[str]) -> None:
        """Before the first of a split's held-out sets, with the names of all."""

    def finish_split(self, metrics: dict[str, float]) -> dict[str, float]:
        """After the last of them. It may change the values, which have their full names."""
        return metrics

    def start_evaluation(self, name: str) -> None:
        """Before each held-out set: `val` or `test`, or one of several, such as `val/noisy`."""

    def finish_evaluation(self) -> dict[str, float]:
        """After its last batch. Returns values of the whole set, as the first process has them."""
        return {}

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
        returned = batches.call(model, inputs)
        if self.on_model_output is not None:
            self.on_model_output(returned, target)
        output, target = self._align(model, batch, batches.main_output(returned), target)
        result = self.compare(output, target, weight, loss)
        result.summed = getattr(loss, "reduction", None) == "sum"
        return result

    def _align(
        self, model: nn.Module, batch: Batch, output: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The output and the target, such that each position of one is for that of the other."""
        return output, target

    def compare(
        self, output: Tensor, target: Tensor, weight: Tensor | None, loss: Loss
    ) -> BatchResult:
        return BatchResult(*mean_loss(loss, output, target, weight), output, target, weight)

    def scores(self, output: ModelOutput, needs: str) -> ModelOutput:
        """A result's output in the form that an evaluator `needs`."""
        return output

    def for_evaluators(self, result: BatchResult, needs: str) -> Compared | None:
        """What the evaluators with this need get of a batch. With None, they pass it over."""
        return self.scores(result.output, needs), result.target, result.weight

    def take_artefacts(self) -> dict[str, Artefact]:
        """After a held-out set: what to show of it, such as samples of generated text."""
        return {}

    def predict(self, output: ModelOutput) -> Tensor:
        """The model's own output as users want it: probabilities, or the target's units."""
        return batches.main_output(output)

    def predicted_class_axis(self, output: ModelOutput) -> int:
        """Where the classes are in what `predict` makes of this output."""
        return -1 if batches.main_output(output).dim() < 4 else 1

    def make_decoder(
        self, classes: Sequence[str] | None = None, target_names: Sequence[str] | None = None
    ) -> Decoder:
        """What turns outputs into predicted columns, worst rows and an export's outputs."""
        return DECODERS.get(self.targets, Decoder)(self, classes, target_names)

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        """Called once, when the model is on its device."""
        if self.loss is None:
            self.loss = self.default_loss()
        self._check_loss()
        if self.ignore_index is not None:
            self.loss = ignoring(self.loss, self.ignore_index)
            if self.val_loss is not None:
                self.val_loss = ignoring(self.val_loss, self.ignore_index)
        for module in self._modules().values():
            module.to(device)
        if self.val_model is not None:
            self.val_model.start(model)

    def _check_loss(self) -> None:
        """Refuse a loss that can't be right for this task."""

    def after_step(self, model: nn.Module) -> None:
        if self.val_model is not None:
            self.val_model.update(model)

    def validation_model(self, model: nn.Module) -> nn.Module:
        return model if self.val_model is None else self.val_model.module

    def state_dict(self) -> StateDict:
        return {
            name: state
            for name, part in self.stateful_parts().items()
            if (state := part.state_dict())
        }

    def load_state_dict(self, state: StateDict) -> None:
        for name, part in self.stateful_parts().items():
            if name in state:
                part.load_state_dict(state[name])

    def restore_model(self, hooks_state: Callable[[], StateDict]) -> bool:
        """Outside training, give the model what `own_hooks` saved of it besides its weights.

        Returns whether there is any such state. `hooks_state` reads the latest checkpoint.
        """
        return False

    def _modules(self) -> dict[str, nn.Module]:
        return {name: part for name, part in vars(self).items() if isinstance(part, nn.Module)}

    def stateful_parts(self) -> dict[str, Stateful]:
        """What it holds that has a state dict."""
        return {
            name: cast(Stateful, part)
            for name, part in held_by(self).items()
            if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
            if not isinstance(part, type)
            # The counter, and a trainer, are saved in their own right.
            if name != "counter" and getattr(part, "task", None) is not self
        }
