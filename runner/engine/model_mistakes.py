"""Finding the mistakes in a model that give wrong numbers and no error, on a few trial rows."""

import shlex
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate
from torch.utils.weak import WeakIdKeyDictionary

from runner.common import findings
from runner.common.tensors.deferred import is_deferred
from runner.common.tensors.devices import autocast, map_tensors
from runner.common.tensors.rng import fork_rng
from runner.common.tensors.torch_compat import Args, Kwargs, uncompiled
from runner.common.tensors.walk import Walk
from runner.common.types import Batch, ModelOutput
from runner.engine.evaluation import evaluating
from runner.engine.trial import keeping_attributes, try_batch
from runner.errors import DataError
from runner.graph import untouched
from runner.graph.operators import operator_name, tensors_in
from runner.loading import Loader
from runner.tasks import Task, as_result, inspection
from runner.tasks.base import held_by
from runner.tasks.batches import first_rows, main_output, unpack
from runner.tasks.inspection import deferred_checks, has_fit_step, has_own_batch_code

_TRIAL_ROWS = 5
_MOST_ITEMS_SEARCHED = 200
_NOT_SEARCHED = frozenset(vars(nn.Module())) | {"_flat_weights"}
"""nn.Module's own attributes, and an RNN's weight list, which a parametrization makes stale."""
_MANY_BATCHES = 10**6 + 3
_SQUASHING = {"softmax": "softmax", "sigmoid": "sigmoid", "expit": "sigmoid"}
_SQUASHING |= {"hardsigmoid": "sigmoid", "exp": "sigmoid or softmax"}
_CASTS, _ID_TYPES = ("long", "int", "to", "type"), (torch.int64, torch.int32)
_LOGIT_LOSSES = ("cross_entropy", "binary_cross_entropy_with_logits")
_LOGS = ("log", "log_softmax", "logsigmoid", "logsumexp")


class Scan(NamedTuple):
    """A call of a recurrence, an attention or a softmax."""

    layer: str
    kind: str
    length: int
    """The length of the axis that the call runs along."""


class PassWatcher(TorchFunctionMode):
    """A context that watches the operators of one trial batch for signs of mistakes.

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
        if made.requires_grad and torch.is_grad_enabled():
            for each in given:
                if each.is_leaf and each.requires_grad and each not in self._known:
                    # A forward may well differentiate by a plain tensor of its own.
                    caller = layer if isinstance(each, nn.Parameter) else None
                    self.unregistered.setdefault(each, caller)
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
        floats = [each for each in given if each.is_floating_point() and each.dim()]
        kinds = [self._squashed.get(each) for each in floats]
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


class ModelTrial:
    """Runs a task on the first rows of `loader`, and leaves no trace."""

    def __init__(
        self, model: nn.Module, task: Task, loader: Loader, precision: str = "fp32"
    ) -> None:
        self._model, self._task, self._precision = model, task, precision
        self._device = loader.options.compute_device
        self._whole, rows = loader.sample()
        self._has_rows = _has_rows_first(self._whole, rows, loader)
        self._batch = first_rows(self._whole, _TRIAL_ROWS) if self._has_rows else self._whole
        self._drops_activations = True
        self._of_task = inspection.task_parameters(task, model).values()
        self._known: set[Tensor] = {*model.parameters(), *self._of_task}
        self._inner = uncompiled(model)
        self._paths = {layer: path for path, layer in self._inner.named_modules(prefix="model")}
        self._is_scaled = loader.is_scaled
        self._inputs_read: dict[nn.Module, list[Tensor]] = {}
        """The inputs that the model, and each network of the task, got in the training pass."""
        self.conventions = task.conventions
        """What the task has inferred from the trial batch, such as the class axis."""

    def check(self, evaluates: bool) -> None:
        """Run every check. `evaluates` is whether training will score held-out data."""
        seen = self._run(self._batch)
        if seen is None:  # The model may need a whole batch, or differentiate in its forward.
            self._batch, self._drops_activations = self._whole, False
            seen = self._run(self._batch)
        if seen is None:
            return  # The first step meets the same error, and reports it.
        self._check_logits(seen)
        if seen.is_bounded:
            self._check_range()
        self._check_registered(seen)
        if has_own_batch_code(self._task) and not has_fit_step(self._task):
            self._check_teacher()
        if evaluates and inspection.evaluates_by_fit_batch(self._task):
            self._check_evaluation()
        if self._has_rows and (problem := self._rows_mixed(seen)):
            findings.fail("mixed_rows", problem)

    def overflows(self, scale: float) -> bool:
        """Whether a finite loss, times `scale`, has gradients that aren't finite."""
        model, batch = self._model, self._whole
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        with suppress(Exception), self._leaving_no_trace(batch), torch.enable_grad():
            with autocast(self._precision, self._device):
                loss = as_result(self._task.fit_batch(model, batch), 1).loss
            found = torch.autograd.grad(loss * scale, weights, allow_unused=True)
            are_finite = (each.to_dense().isfinite().all() for each in found if each is not None)
            return bool(loss.isfinite()) and not all(are_finite)
        return False

    @contextmanager
    def _leaving_no_trace(self, batch: Batch) -> Iterator[None]:
        with (
            untouched(self._model, batch, large_frozen=False),
            keeping_attributes(self._task),
            warnings.catch_warnings(action="ignore"),  # Training will give the warnings that apply.
        ):
            try:
                yield
            finally:
                deferred_checks(self._task).take()

    def _run(
        self, batch: Batch, training: bool = False, only_output: bool = False
    ) -> PassWatcher | None:
        """Watch one forward pass; None if it fails. `only_output` watches no operators."""
        model, task, inner = self._model, self._task, self._inner
        seen = PassWatcher(self._known, batch[0] if self._is_scaled else None)
        with self._leaving_no_trace(batch), ExitStack() as stack:
            if self._drops_activations:  # No backward pass follows.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_drop, _drop))
            torch.backends.mha.set_fastpath_enabled(False)
            seen.watch(inner, {inner: "model"} if only_output else self._paths)
            try:
                if not training:
                    stack.enter_context(evaluating(model, gradients=True))
                watching = nullcontext() if only_output else seen
                with autocast(self._precision, self._device), watching:
                    if training:
                        task.fit_batch(model, batch)
                    else:
                        try_batch(task, model, batch)
                deferred_checks(task).raise_failed()
            except Exception:
                if seen.output is None:  # An error after the model's call spoils no check.
                    return None
            self.conventions = task.conventions
            if seen.output is not None:
                seen.output = seen.output.detach().clone() if has_values(seen.output) else None
        return seen

    def _check_logits(self, seen: PassWatcher) -> None:
        last, output = seen.squashed_for_loss, seen.output
        if output is not None and inspection.takes_logits(self._task) and are_probabilities(output):
            last = seen.ends_in or ("softmax" if sums_to_one(output) else last)
        if last:
            findings.fail(
                "not_logits",
                f"The model ends in a {last}, but its output is taken as logits, so the loss and "
                f"the predictions would be wrong. Take the last {last} out of the model, and keep "
                "to a loss that takes logits.",
            )
        elif seen.lacks_logs:
            findings.fail(
                "not_log_probabilities",
                "The loss takes log-probabilities, but the model gives other values. End it in "
                "log_softmax, or use torch.nn.CrossEntropyLoss.",
            )

    def _check_range(self) -> None:
        task = self._task
        if not (hasattr(task, "scaled") and hasattr(task, "mean")) or has_own_batch_code(task):
            return
        target = unpack(self._whole)[1]
        # Noisy targets may stray a little from the range that the model is meant to have.
        if isinstance(target, Tensor) and (task.scaled(target.to_dense()) - 0.5).abs().max() > 1:
            scaled = task.mean is not None
            findings.fail(
                "bounded_output",
                f"The model ends in a sigmoid, but the {'standardised ' if scaled else ''}targets "
                "go far outside 0 to 1. Take the last sigmoid out of the model.",
            )

    def _check_registered(self, seen: PassWatcher) -> None:
        hidden, used = dict(_hidden_parameters(self._inner)), seen.unregistered
        if hidden and hidden.keys().isdisjoint(used) and not has_fit_step(self._task):
            used = (self._training_pass or seen).unregistered | used
        if path := next((hidden[each] for each in used if each in hidden), None):
            findings.fail(
                "unregistered_layer",
                f"{path} is {'in a plain container' if path.endswith(']') else 'a plain tensor'}, "
                "so it is neither trained nor saved. Use nn.ModuleList, nn.ModuleDict, "
                "nn.ParameterList or nn.Parameter. If it is meant to stay fixed, call "
                "requires_grad_(False) on it.",
            )
        # A parameter of zeros, such as a recurrence's first state, is just a constant.
        elif layer := next((layer for each, layer in used.items() if layer and each.any()), None):
            findings.fail(
                "unregistered_layer",
                f"The forward of {layer} uses a layer or a parameter that the model didn't have "
                "before, so it is neither trained nor saved. Make it an attribute in __init__; "
                "nn.LazyLinear finds its own size. If it is meant to stay fixed, call "
                "requires_grad_(False) on it.",
            )

    @cached_property
    def _task_networks(self) -> dict[nn.Module, str]:
        """The task's modules that would be trained, and their names."""
        trained = {each for each in self._of_task if each.requires_grad}
        return {
            part: name
            for name, part in held_by(self._task).items()
            if isinstance(part, nn.Module) and not trained.isdisjoint(part.parameters())
        }

    @cached_property
    def _training_pass(self) -> PassWatcher | None:
        """The one pass in training mode. It also fills `_inputs_read`."""

        def note(part: nn.Module, args: Args, kwargs: Kwargs, output: ModelOutput) -> None:
            given = list(tensors_in([args, kwargs]))
            learns = any(each.requires_grad for each in tensors_in(output))
            if part is self._inner or (learns and not any(each.requires_grad for each in given)):
                self._inputs_read.setdefault(part, []).extend(given)

        with ExitStack() as stack:
            for part in (self._inner, *self._task_networks):
                stack.enter_context(nn.Module.register_forward_hook(part, note, with_kwargs=True))
            return self._run(self._batch, training=True)

    def _check_teacher(self) -> None:
        """Fail if a trainable network of the task reads the model's inputs, as a teacher does."""
        if not self._task_networks or self._training_pass is None:
            return
        inputs = self._inputs_read.pop(self._inner, [])
        for part, given in self._inputs_read.items():
            if any(is_view_of(one, other) for one in given for other in inputs):
                name = f"task.{self._task_networks[part]}"
                findings.fail(
                    "trained_teacher",
                    f"{name} reads the model's inputs, as a teacher does, but would be trained "
                    f"too. To keep it fixed, add {shlex.quote(f'freeze=[{name}]')} or call its "
                    "eval(). To train it, make it a part of the model.",
                )

    def _check_evaluation(self) -> None:
        """Fail if a held-out batch, which goes through `fit_batch`, changes the next loss."""
        model, task, batch = self._model, self._task, self._batch
        changed: list[str] = []

        def loss_after(held_out_batches: int) -> Tensor | None:
            """The training loss after that many held-out batches. None if they change nothing."""
            with self._leaving_no_trace(batch), autocast(self._precision, self._device):
                numbers = {name: getattr(task, name, 0) for name in changed}
                if held_out_batches:
                    state = summarise_state(task)
                    with fork_rng(device=self._device), evaluating(model):
                        try_batch(task, model, batch)
                    after = summarise_state(task).items()
                    changed[:] = [name for name, value in after if value != state.get(name)]
                    if not changed:
                        return None
                for name in changed if held_out_batches > 1 else ():
                    # A count may matter only once it has passed a threshold.
                    first, last = numbers.get(name), getattr(task, name, None)
                    if type(first) is int and type(last) is int:
                        setattr(task, name, first + (last - first) * held_out_batches)
                return as_result(task.fit_batch(model, batch), 1).loss.detach()

        differs = False
        with suppress(Exception):  # The first step meets the same error, and reports it.
            if (after_one := loss_after(1)) is None:
                return
            plain = loss_after(0)
            if _close(plain, loss_after(0)):  # A loss that is random by itself tells nothing.
                differs = not _close(plain, after_one) or not _close(
                    plain, loss_after(_MANY_BATCHES)
                )
        if differs:
            findings.fail(
                "evaluation_changes_task",
                f"{type(task).__name__} has no evaluate_batch, so evaluation calls its fit_batch, "
                f"which changes {', '.join(f'self.{name}' for name in changed)}, and with that "
                "the training loss. Change such state only `if model.training`, or write an "
                "evaluate_batch.",
            )

    def _rows_mixed(self, seen: PassWatcher) -> str | None:
        rows = len(next(tensors_in(self._batch)))
        # With a task's own loss, a softmax over the batch may be its in-batch negatives.
        is_by_row = not (has_own_batch_code(self._task) or has_fit_step(self._task))
        suspects = [
            (number, scan)
            for number, scan in enumerate(seen.scans)
            if scan.length == rows > 1 and (is_by_row or scan.kind != "softmax")
        ]
        if not (suspects or is_by_row):
            return None
        fewer = self._run(first_rows(self._batch, rows - 1)) if suspects else None
        for number, scan in suspects:
            if fewer and fewer.scans[number : number + 1] == [scan._replace(length=rows - 1)]:
                return _along_the_batch(scan)
        if not is_by_row or seen.output is None or seen.output.shape[:1] != (rows,):
            return None
        output, order = seen.output, torch.arange(rows)
        tensors = (output, *self._model.parameters())
        is_narrow = self._precision != "fp32" or any(each.element_size() < 4 for each in tensors)
        rounding = 0.1 if is_narrow else 2e-3  # Enough for TF32.

        def changes(taken: Tensor, compared: slice) -> bool:
            batch = map_tensors(self._batch, lambda part: part[taken.to(part.device)])
            again = self._run(batch, only_output=True)
            if again is None or again.output is None or again.output.shape != output.shape:
                return False
            difference = again.output[compared] - output[taken.to(output.device)][compared]
            return bool(difference.abs().max() > rounding * output.abs().max())

        # Every other row is replaced; then the same rows again, in case the model is random.
        if not changes(order - order % 2, slice(None, None, 2)) or changes(order, slice(None)):
            return None
        if suspects and fewer is None:
            return _along_the_batch(suspects[0][1])
        if not changes(order.roll(1), slice(None)):
            return None  # Statistics of the batch are no mistake, and ignore the rows' order.
        return (
            "A row's output depends on the rows beside it in the batch. Look for a loop over the "
            "first axis, a recurrence without batch_first=True, or a view or reshape that should "
            "be a transpose."
        )


def summarise_state(task: Task) -> dict[str, object]:
    """A comparable summary of each attribute that a batch could change."""
    set_by_runner = {"carried", "held_out_rows", "conventions", "val_model", *Task.not_saved}
    (walk := Walk()).close(task, *inspection.task_parameters(task, nn.Module()).values())
    return {name: walk.digest(vars(task)[name]) for name in vars(task) if name not in set_by_runner}


def _along_the_batch(scan: Scan) -> str:
    fix = "Build it with batch_first=True, and give it (rows, steps, features)."
    return (
        f"The {scan.kind} in {scan.layer} runs along the batch, so the rows are mixed with one "
        f"another. {'Give it another dim.' if scan.kind == 'softmax' else fix}"
    )


def _close(loss: Tensor | None, other: Tensor | None) -> bool:
    return loss is None or other is None or torch.allclose(loss, other)


def _drop(_: object) -> Tensor:
    return None  # type: ignore[return-value]


def _has_rows_first(batch: Batch, rows: int, loader: Loader) -> bool:
    """Whether the first axis of each tensor is known to be the samples, and not time."""
    parts = list(tensors_in(batch))
    if not parts or any(part.is_nested or part.shape[:1] != (rows,) for part in parts):
        return False
    if any(part.layout != torch.strided for part in parts):  # Sparse rows can't be indexed.
        return False
    if loader.source is not None:  # A ready-made batch's rows are its first axis, whatever that is.
        if getattr(loader.source, "collate_fn", None) is default_collate:
            return True
        if all(part.dim() > 1 for part in parts):
            return False
    elif loader.options.collate is None:
        return True
    return not any(rows in part.shape[1:2] for part in parts)


def _hidden_parameters(model: nn.Module) -> Iterator[tuple[Tensor, str]]:
    """The trainable parameters that `model.parameters()` misses, and the paths that hold them."""
    known = set(model.parameters())

    def search(held: object, path: str, levels: int) -> Iterator[tuple[Tensor, str]]:
        if isinstance(held, nn.Module) or (isinstance(held, Tensor) and held.is_leaf):
            weights = held.parameters() if isinstance(held, nn.Module) else [held]
            yield from ((w, path) for w in weights if w.requires_grad and w not in known)
        elif levels and isinstance(held, list | tuple | set | Mapping):
            items = held.items() if isinstance(held, Mapping) else enumerate(held)
            for key, item in islice(items, _MOST_ITEMS_SEARCHED):
                yield from search(item, f"{path}[{key!r}]", levels - 1)

    for path, module in model.named_modules(prefix="model"):
        for name, held in vars(module).items():
            if name not in _NOT_SEARCHED:
                yield from search(held, f"{path}.{name}", 3)
