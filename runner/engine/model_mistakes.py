"""Finding the mistakes in a model that give wrong numbers and no error, on a few trial rows."""

import shlex
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import islice
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from runner.common import findings
from runner.common.tensors.devices import autocast, map_tensors
from runner.common.tensors.rng import fork_rng
from runner.common.tensors.torch_compat import Args, Kwargs, uncompiled
from runner.common.types import Batch, ModelOutput
from runner.engine.evaluation import evaluating
from runner.engine.trial import (
    PassWatcher,
    Scan,
    are_probabilities,
    has_values,
    is_view_of,
    keeping_attributes,
    summarise_state,
    sums_to_one,
    try_batch,
)
from runner.graph import untouched
from runner.graph.operators import tensors_in
from runner.loading import Loader
from runner.tasks import Task, as_result
from runner.tasks.base import held_by
from runner.tasks.batches import first_rows, unpack
from runner.tasks.inspection import (
    deferred_checks,
    evaluates_by_fit_batch,
    has_fit_step,
    has_own_batch_code,
    takes_logits,
    task_parameters,
)

_TRIAL_ROWS = 5
_MOST_ITEMS_SEARCHED = 200
_NOT_SEARCHED = frozenset(vars(nn.Module())) | {"_flat_weights"}
"""What every module has, and an RNN's list, which goes out of date under a parametrization."""
_MANY_BATCHES = 10**6 + 3


@runtime_checkable
class ScalesTargets(Protocol):
    """A task whose model is to give `scaled(target)`, as with `Regression`."""

    mean: Tensor | None

    def scaled(self, target: Tensor) -> Tensor: ...


class ModelTrial:
    """Runs a task on the first rows of `loader`, and leaves no trace."""

    def __init__(
        self, model: nn.Module, task: Task, loader: Loader, precision: str = "fp32"
    ) -> None:
        self._model, self._task, self._precision = model, task, precision
        self._device = loader.options.device
        self._whole, rows = loader.sample()
        self._has_rows = _has_rows_first(self._whole, rows, loader)
        self._batch = first_rows(self._whole, _TRIAL_ROWS) if self._has_rows else self._whole
        self._drops_activations = True
        self._known: set[Tensor] = {*model.parameters(), *task_parameters(task, model).values()}
        self._paths = {
            layer: path for path, layer in uncompiled(model).named_modules(prefix="model")
        }
        self._is_scaled = loader.is_scaled
        self._inputs_read: dict[nn.Module, list[Tensor]] = {}
        """The inputs that the model, and each network of the task, got in the training pass."""
        self.conventions = task.conventions
        """What the task has learnt from the batch."""

    def check(self, evaluates: bool) -> None:
        """`evaluates` is whether training will be interrupted to score held-out data."""
        seen = self._run(self._batch)
        if seen is None:  # The model may need a whole batch, or differentiate in its forward.
            self._batch, self._drops_activations = self._whole, False
            seen = self._run(self._batch)
        if seen is None:
            return  # The first step meets the same error, and reports it.
        self._check_logits(seen)
        self._check_range(seen)
        self._check_registered(seen)
        if has_own_batch_code(self._task) and not has_fit_step(self._task):
            self._check_teacher()
        if evaluates and evaluates_by_fit_batch(self._task):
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
        """One pass, or None if the model fails. With `only_output`, no operator is watched."""
        model, task, inner = self._model, self._task, uncompiled(self._model)
        seen = PassWatcher(self._known, batch[0] if self._is_scaled else None)
        with self._leaving_no_trace(batch), ExitStack() as stack:
            if self._drops_activations:  # No backward pass follows.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_drop, _drop))
            torch.backends.mha.set_fastpath_enabled(False)
            seen.watch(inner, {inner: "model"} if only_output else self._paths)
            try:
                if not training:
                    stack.enter_context(evaluating(model, gradients=True))
                with (
                    autocast(self._precision, self._device),
                    nullcontext() if only_output else seen,
                ):
                    if training:
                        task.fit_batch(model, batch)
                    else:
                        try_batch(task, model, batch)
                deferred_checks(task).raise_failed()
            except Exception:
                if seen.output is None:  # Past the model's call, the pass has shown enough.
                    return None
            self.conventions = task.conventions
            if seen.output is not None:
                seen.output = seen.output.detach().clone() if has_values(seen.output) else None
        return seen

    def _check_logits(self, seen: PassWatcher) -> None:
        last, output = seen.squashed_for_loss, seen.output
        if output is not None and takes_logits(self._task) and are_probabilities(output):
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

    def _check_range(self, seen: PassWatcher) -> None:
        task = self._task
        if not (seen.is_bounded and isinstance(task, ScalesTargets)) or has_own_batch_code(task):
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
        hidden, used = dict(_hidden_parameters(uncompiled(self._model))), seen.unregistered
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
        own = task_parameters(self._task, uncompiled(self._model)).values()
        trained = {each for each in own if each.requires_grad}
        return {
            part: name
            for name, part in held_by(self._task).items()
            if isinstance(part, nn.Module) and not trained.isdisjoint(part.parameters())
        }

    @cached_property
    def _training_pass(self) -> PassWatcher | None:
        """The one pass in training mode. It also fills `_inputs_read`."""
        model = uncompiled(self._model)

        def note(part: nn.Module, args: Args, kwargs: Kwargs, output: ModelOutput) -> None:
            given = list(tensors_in([args, kwargs]))
            learns = any(each.requires_grad for each in tensors_in(output))
            if part is model or (learns and not any(each.requires_grad for each in given)):
                self._inputs_read.setdefault(part, []).extend(given)

        with ExitStack() as stack:
            for part in (model, *self._task_networks):
                stack.enter_context(nn.Module.register_forward_hook(part, note, with_kwargs=True))
            return self._run(self._batch, training=True)

    def _check_teacher(self) -> None:
        """A task's network that reads the model's inputs may be a teacher, or a second tower."""
        if not self._task_networks or self._training_pass is None:
            return
        inputs = self._inputs_read.pop(uncompiled(self._model), [])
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
        """Whether a held-out batch, which goes through `fit_batch`, changes the next loss."""
        model, task, batch = self._model, self._task, self._batch
        changed: list[str] = []

        def loss_after(held_out_batches: int) -> Tensor | None:
            """None if a held-out batch changes nothing, which settles the check."""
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
            if (after_one := loss_after(1)) is not None and _close(
                plain := loss_after(0), loss_after(0)
            ):
                differs = not (
                    _close(plain, after_one) and _close(plain, loss_after(_MANY_BATCHES))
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
