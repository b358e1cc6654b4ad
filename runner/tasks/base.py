"""The base class of tasks, what a task gives for one batch, and what it gets for a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import ClassVar, Protocol, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.common.artefacts import Artefact
from runner.common.counter import Counter
from runner.common.tensors.devices import map_tensors
from runner.common.tensors.rng import set_generator_state
from runner.common.tensors.walk import has_state_dict
from runner.common.types import Batch, ModelOutput, StateDict
from runner.data.targets import Targets
from runner.errors import ArgumentError, ConfigError
from runner.optim.scheduled import ScheduledOptimizer
from runner.tasks import batches
from runner.tasks.batches import DeferredChecks
from runner.tasks.decoders import DECODERS, Decoder, Names
from runner.tasks.ema import EMA
from runner.tasks.losses import Count, Loss, check_loss, ignoring, mean_loss

Compared = tuple[ModelOutput, Batch, Tensor | None]
"""An output, its target and the weights of its rows."""
NamedTensors = dict[str, Tensor]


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

    def for_evaluators(self, task: Task, needs: str) -> Compared | None:
        """The (output, target, weight) for evaluators with these `needs`. None skips the batch."""
        return task.scores(self.output, needs), self.target, self.weight

    def parts(self) -> Iterable[BatchResult]:
        """What the evaluators get, one after another. An output too large to hold has several."""
        return (self,)


LossOf = Callable[[Batch], BatchResult | Tensor]


class Stateful(Protocol):
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, state: StateDict, /) -> object: ...


class ValidationModel(Stateful, Protocol):
    """A second model that follows the trained one, and is evaluated and saved in its place."""

    module: nn.Module

    def start(self, model: nn.Module) -> None: ...
    def update(self, model: nn.Module) -> None: ...


class Step(Protocol):
    """The `step` argument of `Task.fit_step`."""

    @property
    def batches(self) -> list[Batch]:
        """The step's batches. There are several only under accumulation."""

    @property
    def optimizers(self) -> Mapping[str, ScheduledOptimizer]: ...

    def update(self, name: str, loss_of: LossOf) -> Tensor:
        """Update the parameters of one optimizer, and no others, on a loss of this step's batches.

        `loss_of(batch)` returns what `fit_batch` may. The result is the detached mean, which is
        logged as `train/<name>_loss`. The step's last one is also `train/loss`.
        """


class Task:
    """Applies `loss` to the model's output and the target. Override `fit_batch` for anything else.

    By default `fit_batch` and `evaluate_batch` call `process`, which calls the model and then
    `compare`. Each argument is kept as an attribute, `ema` as `val_model`.

    Args:
        loss: A function or module of (output, target). By default, that of `default_loss`.
        val_loss: The loss on held-out data, if it differs.
        evaluate_training: Whether the evaluators also score the training batches.
        ema: The decay of a moving average of the weights, which is evaluated and saved.
        val_model: Another model to evaluate and save in place of the trained one.
        ignore_index: A label that is left out of the loss, the evaluators and the number of
            classes. By default, the loss's own `ignore_index`.
        mixup, cutmix: The alpha of each, or 0. With both, each training batch gets one of them.
    """

    targets: ClassVar[str] = Targets.UNCHANGED
    """The kind of target that readers prepare: one of `Targets`, which also chooses the default
    decoder, or any other string that a reader knows."""
    output_meaning: ClassVar[str | None] = None
    """How an export describes the model's raw output, if the decoder's words would be wrong."""
    counter: Counter | None = None
    """The run's step and epoch. It is set before the first batch."""
    carried: Batch = None
    """What one batch leaves for the next, such as an RNN's hidden state. It is detached after each
    batch, and is None at the start of each epoch and of each evaluation."""
    evaluate_with_gradients = False
    """Whether `evaluate_batch` may differentiate, as it always may without data."""
    conventions: Mapping[str, int] = MappingProxyType({})
    """What the task has inferred from batches, such as the axis of the classes. It is stored with
    the weights, so that a resume, predict and export agree. To add to it, assign a new mapping."""

    not_saved: Sequence[str] = ("counter", "_deferred_checks", "_join_parts", "_on_model_output")
    """Attributes that a checkpoint leaves out. A subclass's names add to these."""

    # Defaults for a subclass whose constructor doesn't call this one. `prepare` sets its loss.
    loss: Loss = None  # type: ignore[assignment]
    val_loss: Loss | None = None
    evaluate_training = False
    val_model: ValidationModel | None = None
    ignore_index: int | None = None
    mixup = cutmix = 0.0
    _on_model_output: Callable[[ModelOutput, Tensor], None] | None = None
    _join_parts: Callable[[NamedTensors], NamedTensors] | None = None

    def __init__(
        self,
        loss: Loss | None = None,
        val_loss: Loss | None = None,
        evaluate_training: bool = False,
        ema: float | None = None,
        val_model: ValidationModel | None = None,
        ignore_index: int | None = None,
        mixup: float = 0.0,
        cutmix: float = 0.0,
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
        if any(a and not (type(a) in (int, float) and a > 0) for a in (mixup, cutmix)):
            raise ConfigError("task.mixup and task.cutmix are alphas above 0, such as 0.8.")
        if mixup or cutmix:
            self.mixup, self.cutmix = mixup, cutmix

    # Setting up

    def default_loss(self) -> Loss:
        return nn.CrossEntropyLoss()

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        """Called before the first batch, when the model is on its device."""
        if self.loss is None:
            self.loss = self.default_loss()
        self._check_loss()
        if self.ignore_index is not None:
            self.loss = ignoring(self.loss, self.ignore_index)
            if self.val_loss is not None:
                self.val_loss = ignoring(self.val_loss, self.ignore_index)
        for part in vars(self).values():
            if isinstance(part, nn.Module):
                part.to(device)
        if self.val_model is not None:
            self.val_model.start(model)

    def own_optimizers(
        self, model: nn.Module
    ) -> Mapping[str, Optimizer | ScheduledOptimizer] | None:
        """Optimizers by name, for a config that has none. It is called after `prepare`."""
        return None

    def own_hooks(self) -> Sequence[object]:
        """The `runner.Hook`s that the task needs, besides the trainer's."""
        return ()

    # Training

    def fit_batch(self, model: nn.Module, batch: Batch) -> BatchResult | Tensor:
        """The loss of a training batch. The trainer does the backward pass and the update."""
        return self.process(model, batch, self.loss)

    def process(self, model: nn.Module, batch: Batch, loss: Loss) -> BatchResult:
        """Call the model on a batch's inputs, and `compare` its output with the target."""
        mixed = batch if isinstance(batch, batches.MixedBatch) else None
        inputs, target, weight = batches.unpack(mixed.batch if mixed else batch)
        if not isinstance(target, Tensor):
            raise batches.unfit_target(target)
        returned = batches.call(model, inputs)
        if self._on_model_output is not None:
            self._on_model_output(returned, target)
        output, target = self._align(model, batch, batches.main_output(returned), target)
        result = self.compare(output, target, weight, loss)
        if mixed:
            other = self.compare(output, *batches.unpack(mixed.other)[1:], loss)
            first, second = mixed.share * result.count, (1 - mixed.share) * other.count
            result.count = count = first + second
            result.loss = (first * result.loss + second * other.loss) / (count + (count == 0))
        result.summed = getattr(loss, "reduction", None) == "sum"
        return result

    def compare(
        self, output: Tensor, target: Tensor, weight: Tensor | None, loss: Loss
    ) -> BatchResult:
        """Apply `loss` to the model's output and the target."""
        return BatchResult(*mean_loss(loss, output, target, weight), output, target, weight)

    def whole_batch(self, own: NamedTensors) -> NamedTensors:
        """These tensors, joined along axis 0 with those of all the other parts of the step's batch.

        Call it for a loss in which rows meet, such as a contrastive one, and return the loss of the
        whole batch, without a `count`. Processes and accumulation then leave the gradient as it is.
        Under accumulation, `fit_batch` runs twice for most parts, with the same random draws.
        In an evaluation it joins what the processes give, and one with only filler should give {}.
        """
        return own if self._join_parts is None else self._join_parts(own)

    def fit_step(self, model: nn.Module, step: Step) -> None:
        """Override this to make a step's updates yourself, each by `step.update(name, loss_of)`."""
        for name in step.optimizers:
            step.update(name, lambda batch: self.fit_batch(model, batch))

    def after_step(self, model: nn.Module) -> None:
        """Called when all of a step's updates are done."""
        if self.val_model is not None:
            self.val_model.update(model)

    # Evaluating

    def start_evaluation(self, name: str) -> None:
        """Called before each held-out set: `val`, `test`, or one of several, like `val/noisy`."""

    def evaluate_batch(self, model: nn.Module, batch: Batch) -> BatchResult | Tensor:
        """The loss and outputs of a held-out batch. The model is in evaluation mode."""
        if self.val_loss is None and type(self).fit_batch is not Task.fit_batch:
            return self.fit_batch(model, batch)  # A subclass's batches may suit only its own code.
        return self.process(model, batch, self.loss if self.val_loss is None else self.val_loss)

    def scores(self, output: ModelOutput, needs: str) -> ModelOutput:
        """A result's output in the form that an evaluator `needs`."""
        return output

    def finish_evaluation(self) -> dict[str, float]:
        """Called after a set's last batch. Returns metrics of the whole set; rank 0's are used."""
        return {}

    # Predicting

    def predict(self, output: ModelOutput) -> Tensor:
        """The model's own output as users want it: probabilities, or the target's units."""
        return batches.main_output(output)

    def make_decoder(self, classes: Names = None, target_names: Names = None) -> Decoder:
        """The decoder that turns outputs into predicted columns, worst rows and exports."""
        return DECODERS.get(self.targets, Decoder)(self, classes, target_names)

    # Saving

    def state_dict(self) -> StateDict:
        parts = stateful_parts(self).items()
        return {name: state for name, part in parts if (state := part.state_dict())}

    def load_state_dict(self, state: StateDict) -> None:
        for name, part in stateful_parts(self).items():
            if name in state:
                part.load_state_dict(state[name])

    # For subclasses in this package

    def _check_loss(self) -> None:
        """Refuse a loss that can't be right for this task."""

    def _align(
        self, model: nn.Module, batch: Batch, output: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The output and the target, shifted so that their positions correspond."""
        return output, target

    @cached_property
    def _deferred_checks(self) -> DeferredChecks:
        return DeferredChecks()


class SplitEvents:
    """Mix this into a task that must follow the evaluation of a whole split, such as `val`."""

    held_out_rows = 0
    """The number of rows in the current held-out pass. 0 marks padding that must not count."""
    held_out_index = 0
    """The number of its batch in the set."""
    pass_rows = (1, 1)
    """The rows of the current pass and of its whole batch, which `trainer.micro_batch` may cut."""
    SET_FOR_A_PASS = ("held_out_rows", "held_out_index", "pass_rows")

    def can_evaluate(self, split: str | None = None) -> bool:
        """Whether the task can score `val` or `test`, or with None, either of them."""
        return True

    def start_split(self, sets: Sequence[str]) -> None:
        """Called before the first of a split's held-out sets, with the names of all of them."""

    def take_artefacts(self) -> dict[str, Artefact]:
        """Called after each set. Returns its artefacts, such as samples of generated text."""
        return {}

    def finish_split(self, metrics: dict[str, float]) -> dict[str, float]:
        """Called after the last set. Returns the final metrics, under names like `val/loss`."""
        return metrics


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


def held_by(owner: object) -> dict[str, object]:
    """A task's attributes, and the members of those that are lists or dicts."""
    held = dict(vars(owner))
    for name, value in vars(owner).items():
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            held |= {f"{name}.{key}": item for key, item in items}
    return held


def stateful_parts(owner: object) -> dict[str, Stateful]:
    """The objects that a task holds and that have a state dict."""
    return {
        name: cast(Stateful, part)
        for name, part in held_by(owner).items()
        if has_state_dict(part) and not isinstance(part, type)
        # The counter, and a trainer that the task holds, are saved separately.
        if name != "counter" and getattr(part, "task", None) is not owner
    }


def restore_old_attributes(owner: object, saved: StateDict, device: torch.device) -> None:
    """Until checkpoints had `held`, they kept only an object's own attributes, each kind apart."""
    held = held_by(owner)
    for name in saved.get("parts", {}).keys() & held.keys():
        cast(Stateful, held[name]).load_state_dict(saved["parts"][name])
    for name, value in (saved["attributes"] | saved.get("parameters", {})).items():
        if name in saved.get("on_device", ()):
            value = map_tensors(value, lambda tensor: tensor.to(device))
        old: ModelOutput = held.get(name)
        are_tensors = isinstance(old, Tensor) and isinstance(value, Tensor)
        if are_tensors and (old.shape, old.dtype) == (value.shape, value.dtype):
            old.detach().copy_(value)  # Something else may refer to this very tensor.
        else:
            vars(owner)[name] = value
    for name, state in saved["generators"].items():
        set_generator_state(held.get(name), state)
