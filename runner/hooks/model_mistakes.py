"""Mistakes in a model that give wrong numbers and no error, as the summary's pass shows them."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from runner.common.deferred import is_deferred
from runner.common.torch_compat import Args, Kwargs, uncompiled
from runner.common.types import ModelOutput
from runner.errors import DataError
from runner.loading import Loader
from runner.loading.indexed import IndexedLoader
from runner.loading.ready_made import BatchLoader
from runner.loading.streamed import StreamLoader
from runner.tasks import Binary, Classification, MultiLabel, Task
from runner.tasks.batches import main_output

_SQUASHING = ("softmax", "sigmoid")
_KEEPING_VALUES = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "getitem"),
    *("contiguous", "clone", "to", "float"),
}


class ModelMistakes:
    """Watches one pass of `model` over a batch of `loader` that has `rows` rows."""

    def __init__(self, model: nn.Module, task: Task, loader: Loader, rows: int) -> None:
        self._model, self._task = uncompiled(model), task
        self._rows = rows if _stacks_rows(loader) else None
        self._squashed: tuple[str, Tensor] | None = None
        """The latest softmax or sigmoid, with its result as that has since been reshaped."""
        self._output: Tensor | None = None
        self._ends_in: str | None = None
        self._time_first: dict[nn.Module, tuple[int, ...]] = {}

    def attach(self) -> None:
        """Call this inside `untouched`, which takes the hooks off again."""
        if not isinstance(self._model, torch.jit.ScriptModule):
            self._model.register_forward_hook(self._on_output)
        for layer in self._model.modules():
            if isinstance(layer, nn.RNNBase | nn.MultiheadAttention) and not layer.batch_first:
                layer.register_forward_pre_hook(self._on_sequence, with_kwargs=True)

    def on_operator(self, name: str, args: Args, result: Tensor) -> None:
        if name in _SQUASHING:
            self._squashed = name, result
        elif self._squashed and args and args[0] is self._squashed[1]:
            if name in _KEEPING_VALUES:
                self._squashed = self._squashed[0], result
            elif result is args[0]:  # Changed in place, as by `log_`.
                self._squashed = None

    def _on_output(self, model: nn.Module, args: Args, output: ModelOutput) -> None:
        with suppress(DataError):
            self._output = main_output(output)
            if self._squashed and self._squashed[1] is self._output:
                self._ends_in = self._squashed[0]

    def _on_sequence(self, layer: nn.Module, args: Args, kwargs: Kwargs) -> None:
        given = args[0] if args else kwargs.get("query", kwargs.get("input"))
        shape = tuple(given.shape) if isinstance(given, Tensor) and not given.is_nested else ()
        # If the second axis could be the rows, or several sequences of each, all may be well.
        if len(shape) == 3 and shape[0] == self._rows and shape[1] % shape[0]:
            self._time_first[layer] = shape

    def messages(self) -> Iterator[str]:
        """Once the pass is over."""
        yield from self._not_logits()
        for path, layer in self._model.named_modules(prefix="model"):
            if shape := self._time_first.get(layer):
                yield (
                    f"{path} has batch_first=False, so it reads its input {shape} as {shape[0]} "
                    f"time steps. But {shape[0]} is the batch size, so samples would be mixed with "
                    "one another. Build it with batch_first=True, or transpose its input."
                )
                break
        if path := next(_unregistered(self._model), None):
            yield (
                f"{path} is in a plain list or dict, so it is neither trained nor saved. Use "
                "nn.ModuleList, nn.ModuleDict or nn.ParameterList. If it is meant to stay fixed, "
                "call requires_grad_(False) on it."
            )

    def _not_logits(self) -> Iterator[str]:
        if not _takes_logits(self._task):
            return
        loss = getattr(self._task.loss, "func", self._task.loss)
        if self._ends_in:
            fix = f"Take the last {self._ends_in} out of the model"
            if not isinstance(loss, nn.CrossEntropyLoss | nn.BCEWithLogitsLoss):
                fix += ", and use a loss that takes logits"
            yield (
                f"The model ends in a {self._ends_in}, but the task takes its output as logits and "
                f"applies its own, so metrics and predictions will be wrong. {fix}."
            )
        elif isinstance(loss, nn.NLLLoss) or loss is nn.functional.nll_loss:
            output = self._output
            if (
                output is not None
                and not (output.is_meta or is_deferred(output))
                and bool((output > 1e-3).any())
            ):
                yield (
                    "The loss takes log-probabilities, but the model's output has values above 0. "
                    "End the model in log_softmax, or use torch.nn.CrossEntropyLoss."
                )


def _takes_logits(task: Task) -> bool:
    """A subclass with its own way to the loss or the metrics may take anything."""
    methods = ("fit_batch", "fit_step", "evaluate_batch", "process", "compare", "scores")
    return any(
        isinstance(task, kind)
        and all(getattr(type(task), name) is getattr(kind, name) for name in methods)
        for kind in (Classification, Binary, MultiLabel)
    )


def _stacks_rows(loader: Loader) -> bool:
    """Whether the first axis of a batch is known to be its samples."""
    if isinstance(loader, BatchLoader):
        return getattr(loader.source, "collate_fn", None) is default_collate
    return isinstance(loader, IndexedLoader | StreamLoader) and loader.options.collate is None


def _unregistered(model: nn.Module) -> Iterator[str]:
    """The paths of trainable layers and parameters that `model.parameters()` misses."""
    known = set(map(id, model.parameters()))
    for path, module in model.named_modules(prefix="model"):
        for name, held in vars(module).items():
            # An RNN's own list goes out of date when its weights are parametrized.
            if not isinstance(held, list | tuple | dict) or name == "_flat_weights":
                continue
            for key, item in held.items() if isinstance(held, dict) else enumerate(held):
                if isinstance(item, nn.Module | nn.Parameter):
                    weights = item.parameters() if isinstance(item, nn.Module) else [item]
                    if any(each.requires_grad and id(each) not in known for each in weights):
                        yield f"{path}.{name}[{key!r}]"
