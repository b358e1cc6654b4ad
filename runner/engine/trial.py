"""Running a task on one batch without training, to size lazy modules or to watch the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from runner.common import findings
from runner.common.tensors.attributes import generator_states, is_plain, summary
from runner.common.tensors.deferred import is_deferred
from runner.common.tensors.torch_compat import Args, Kwargs
from runner.common.types import Batch, ModelOutput
from runner.errors import DataError
from runner.graph.operators import operator_name, tensors_in
from runner.graph.snapshot import Snapshot
from runner.tasks import Task, as_result
from runner.tasks.base import LossOf, stateful_parts
from runner.tasks.batches import main_output
from runner.tasks.inspection import can_evaluate

_SQUASHING = {"softmax": "softmax", "sigmoid": "sigmoid", "expit": "sigmoid"}
_SQUASHING |= {"hardsigmoid": "sigmoid", "exp": "sigmoid or softmax"}
_CASTS, _ID_TYPES = ("long", "int", "to", "type"), (torch.int64, torch.int32)
_LOGIT_LOSSES = ("cross_entropy", "binary_cross_entropy_with_logits")
_LOGS = ("log", "log_softmax", "logsigmoid", "logsumexp")


def try_batch(task: Task, model: nn.Module, batch: Batch) -> None:
    """Run the task on `batch` as evaluation would, or as a step without updates."""
    needs_gradients = batch is None or task.evaluate_with_gradients or not can_evaluate(task)
    with torch.set_grad_enabled(needs_gradients or torch.is_grad_enabled()):
        if can_evaluate(task):
            task.evaluate_batch(model, batch)
        else:
            task.fit_step(model, _WithoutUpdates(batch))  # type: ignore[arg-type]


@contextmanager
def keeping_attributes(task: Task) -> Iterator[None]:
    """Restore the task's attributes on leaving, so that a trial batch changes no count, say."""
    attributes = dict(vars(task))
    # The task's modules may be large, so only their buffers are copied.
    held = [value for value in attributes.values() if not isinstance(value, nn.Module)]
    parts = [part for part in stateful_parts(task).values() if part is not task.val_model]
    held += [getattr(part, "__dict__", None) for part in parts if not isinstance(part, nn.Module)]
    layers = (each for part in parts if isinstance(part, nn.Module) for each in part.modules())
    buffers = [(each, *named) for each in layers for named in each.named_buffers(recurse=False)]
    with Snapshot() as snapshot:
        snapshot.keep(*held, *(buffer for _, _, buffer in buffers))
        try:
            yield
        finally:
            vars(task).clear()
            vars(task).update(attributes)
            for layer, name, buffer in buffers:
                if getattr(layer, name) is not buffer:
                    setattr(layer, name, buffer)


def summarise_state(task: Task) -> dict[str, object]:
    """A comparable summary of each attribute that a batch could change."""
    found = {name: value for name, value in vars(task).items() if is_plain(value)}
    found |= generator_states(task)
    for name, part in stateful_parts(task).items():
        state = part.named_buffers() if isinstance(part, nn.Module) else part.state_dict().items()
        found[name] = dict(state)
    runners = {"carried", "held_out_rows", "conventions", "val_model"}
    return {name: summary(value, tuple) for name, value in found.items() if name not in runners}


class _WithoutUpdates:
    """Replaces the `step` that a task's `fit_step` gets."""

    def __init__(self, batch: Batch) -> None:
        self.batches = [batch]
        self._losses: dict[str, Tensor] = {}

    def update(self, name: str, loss_of: LossOf) -> Tensor:
        if name not in self._losses:  # A second update would show the same calls again.
            self._losses[name] = as_result(loss_of(self.batches[0]), 1).loss.detach()
        return self._losses[name]


class Scan(NamedTuple):
    """A call of a recurrence, an attention or a softmax."""

    layer: str
    kind: str
    length: int
    """The length of the axis that the call runs along."""


class PassWatcher(TorchFunctionMode):
    """Notes what the operators of one trial batch show, while it is entered as a context.

    Args:
        known: The parameters of the model and the task.
        scaled: The batch's inputs, if a reader has standardised them.
    """

    def __init__(self, known: set[Tensor], scaled: Tensor | None) -> None:
        super().__init__()
        self._known, self._scaled = known, scaled
        self.output: Tensor | None = None
        self.ends_in: str | None = None
        """The sigmoid or softmax that the output comes from, if any."""
        self.is_bounded = False
        """Whether the output is a sigmoid's own result, not stretched to another range."""
        self._sigmoid: Tensor | None = None
        self.squashed_for_loss: str | None = None
        """The sigmoid or softmax whose result went into a loss that takes logits."""
        self.lacks_logs = False
        """Whether the negative log-likelihood was taken of what can't be log-probabilities."""
        self._has_log = False
        self.scans: list[Scan] = []
        self.unregistered: dict[Tensor, str | None] = {}
        """Parameters that take part in the loss and aren't the model's, with the calling layer."""
        self._squashed = WeakIdKeyDictionary()
        """Tensors that come from a sigmoid or a softmax alone, with no weight applied since."""
        self._layers: list[str] = []

    def watch(self, model: nn.Module, paths: Mapping[nn.Module, str]) -> None:
        """Hook the layers in `paths`. Call this inside `untouched`, which takes the hooks off."""

        def enter(layer: nn.Module, _: Args) -> None:
            if layer in paths:  # A copy that is made during the pass has these hooks too.
                self._layers.append(paths[layer])

        def leave(layer: nn.Module, _: Args, output: ModelOutput) -> None:
            if layer in paths:
                self._layers.pop()
            if layer is model:
                with suppress(DataError):
                    self.output = main_output(output)
                    self.ends_in = self._squashed.get(self.output)
                    self.is_bounded = bool(self.ends_in) and is_view_of(self.output, self._sigmoid)

        for layer in paths:  # Through the base class, as a scripted module refuses hooks.
            nn.Module.register_forward_pre_hook(layer, enter, prepend=True)
            nn.Module.register_forward_hook(layer, leave)

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        result = function(*args, **(kwargs := kwargs or {}))
        made = next(tensors_in(result), None)
        if made is None or made.is_nested or not (name := operator_name(function)):
            return result
        given = list(tensors_in([args, kwargs]))
        layer = self._layers[-1] if self._layers else None
        if name in _CASTS and made.dtype in _ID_TYPES and is_view_of(given[0], self._scaled):
            # Report now, as such ids are likely to end the pass with an error.
            findings.fail(
                "scaled_ids",
                f"{layer or 'The task'} turns its inputs into integers, but they are scaled. If "
                "all are ids, set data.dtype=int64. If some are, set data.scale=targets.",
            )
        is_differentiated = made.requires_grad and torch.is_grad_enabled()
        for each in given:
            if (
                is_differentiated
                and each.is_leaf
                and each.requires_grad
                and each not in self._known
            ):
                # A forward may well differentiate by a plain tensor of its own.
                self.unregistered.setdefault(
                    each, layer if isinstance(each, nn.Parameter) else None
                )
        if name == "sigmoid":
            self._sigmoid = made
        self._has_log |= name in _LOGS
        if name in _LOGIT_LOSSES and (last := self._squashed.get(given[0])):
            self.squashed_for_loss = last if are_probabilities(given[0]) else None
        if name == "nll_loss" and has_values(given[0]):
            is_plausible = self._has_log and not (given[0] > 1e-3).any()
            self.lacks_logs |= not (is_plausible or sums_to_one(given[0].float().exp()))
        if layer and (scan := _scanned(name, given, args, kwargs)):
            self.scans.append(Scan(layer, *scan))
        kinds = [
            self._squashed.get(each) for each in given if each.is_floating_point() and each.dim()
        ]
        is_kept = bool(kinds) and all(kinds)
        self._squashed[made] = _SQUASHING.get(name) or (kinds[0] if is_kept else None)
        return result


def is_view_of(tensor: Tensor, other: Tensor | None) -> bool:
    if other is None or not tensor.layout == other.layout == torch.strided:
        return False
    return tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _scanned(name: str, given: list[Tensor], args: Args, kwargs: Kwargs) -> tuple[str, int] | None:
    if name in ("lstm", "gru", "rnn") and given[0].dim() == 3:
        return "recurrence", given[0].shape[1 if kwargs.get("batch_first", args[-1]) else 0]
    if name == "multi_head_attention_forward":
        return "attention", given[1].shape[0]
    if name == "scaled_dot_product_attention":
        return "attention", given[1].shape[-2]
    if name in ("softmax", "log_softmax") and given[0].dim():
        axis = args[1] if args[1:] else kwargs.get("dim")
        return ("softmax", given[0].shape[axis]) if isinstance(axis, int) else None
    return None


def has_values(tensor: Tensor) -> bool:
    is_real = not (tensor.is_meta or tensor.is_nested or is_deferred(tensor))
    return is_real and tensor.is_floating_point() and tensor.numel() > 0


def are_probabilities(values: Tensor) -> bool:
    return has_values(values) and bool(((values >= 0) & (values <= 1)).all())


def sums_to_one(values: Tensor) -> bool:
    rounding = 0.05 if values.element_size() < 4 else 0.01
    return any(
        size > 1 and bool(((values.sum(axis, dtype=torch.float32) - 1).abs() < rounding).all())
        for axis, size in enumerate(values.shape)
        if axis
    )
