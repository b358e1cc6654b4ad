"""The adapter that makes a torchmetrics `Metric` an evaluator."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor

from runner.common.signatures import signature
from runner.common.status import Direction
from runner.common.tensors.devices import map_tensors
from runner.common.types import Batch, ModelOutput, StateDict
from runner.errors import ArgumentError, ConfigError, did_you_mean, import_extra
from runner.evaluators.base import Evaluator, Needs, snake_case
from runner.evaluators.tensors import as_tensor, host_copy, is_plain, repeat_for_tokens

if TYPE_CHECKING:
    from torchmetrics import Metric

WEIGHT_ARGUMENTS = ("weight", "weights", "sample_weight", "sample_weights")
# The subpackages that are searched for a class; the last wins, and "" is the top level. Its text
# and image metrics are deprecated, but the image metrics have defaults that configs may rely on.
PACKAGES = (
    *("classification", "regression", "aggregation", "image", "audio", "segmentation"),
    *("", "text", "detection"),
)
NEED_TORCHVISION = ("MeanAveragePrecision", "IntersectionOverUnion")

State = list[StateDict]  # the states of a metric and of the metrics inside it
Inputs = tuple[list[Batch], Tensor | None]  # the arguments of `update`, and the weights


class TorchMetric(Evaluator):
    """Any metric of torchmetrics.

    `metric` is a `Metric`, which is copied, or the name of a class to build from `arguments`.
    docs/evaluators.md describes the other options.
    """

    type = "torchmetrics"

    def __init__(
        self,
        metric: Metric | str,
        name: str | None = None,
        needs: Needs = "probabilities",
        direction: Direction | Literal["auto"] | None = "auto",
        values: Sequence[str] | None = None,
        prefix: str = "",
        **arguments: object,
    ) -> None:
        self.needs = self._choice("needs", needs, get_args(Needs))
        direction = self._choice("direction", direction, ("auto", "min", "max", None))
        if isinstance(values, str):
            values = [values]
        self.values = None if values is None else [str(value) for value in values]
        with torch.inference_mode(False):
            self.metric = _build(metric, arguments)
            for part in _metrics_in(self.metric):
                _make_local_and_float64(part)
        self._options = {
            key: value
            for key, value in vars(self.metric).items()
            if not key.startswith("_") and key not in self.metric.metric_state and is_plain(value)
        }
        self._parameters = list(signature(self.metric.update).parameters)
        if direction == "auto":
            higher = self.metric.higher_is_better
            direction = None if higher is None else "max" if higher else "min"
        self._name = name or snake_case(type(self.metric).__name__.lstrip("_"))
        self._items = self.values or _class_numbers(self.metric)
        self._names = [f"{self._name}_{item}" for item in self._items] or [self._name]
        self.names = dict.fromkeys(self._names, direction)
        self._updated = False
        self._merged: list[State] = []  # The states of other evaluators.
        super().__init__(prefix)
        self.reset()

    def ignore_label(self, label: int) -> None:
        for part in _metrics_in(self.metric):
            if vars(part).get("ignore_index", label) is None:
                vars(part)["ignore_index"] = label

    def reset(self) -> None:
        super().reset()
        with torch.inference_mode(False):
            self.metric.reset()
        self._updated, self._merged = False, []

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        # Metrics change their states in place and may keep their inputs, so they get ordinary
        # tensors of their own.
        with torch.inference_mode(False), torch.no_grad():
            takes_target = any(name not in WEIGHT_ARGUMENTS for name in self._parameters[1:])
            inputs = [output, target] if takes_target else [output]
            read = self._read_items if any(map(_has_items, inputs)) else self._read_tensors
            if (batch := read(inputs, weight)) is None:
                return
            inputs, weight = batch
            keywords = {} if weight is None else {self._weight_argument(): weight.clone()}
            tensors: list[Tensor] = []
            map_tensors(inputs, tensors.append)
            if tensors and self.metric.device != tensors[0].device:
                self.metric.to(tensors[0].device)
            try:
                self.metric.update(*inputs, **keywords)
            except (ValueError, RuntimeError, LookupError, TypeError, AttributeError) as error:
                if not type(self.metric).__module__.startswith("torchmetrics."):
                    raise  # Users want the traceback of their own metric.
                shapes = " and ".join(map(_shape, inputs))
                raise self._error(
                    f"{type(self.metric).__name__} refused a batch shaped {shapes}: {error}"
                ) from error
        self._updated = True

    def _read_tensors(self, inputs: list[Batch], weight: Batch) -> Inputs | None:
        output = _own_copy(as_tensor(inputs[0], "output"))
        if output.numel() == 0:
            return None
        if output.ndim == 0 and output.is_floating_point():
            raise self._error("expected an output with one row a sample, but got a single number.")
        weight = self._weights(weight, output)
        if len(inputs) == 1:
            return [output], weight
        target = as_tensor(inputs[1], "target", output).clone()
        output, target, weight = self._fit_shapes(output, target, weight)
        return [output, target], weight

    def _read_items(self, inputs: list[Batch], weight: Batch) -> Inputs | None:
        """Read inputs that are lists of strings or dicts, one for each row."""
        inputs = [map_tensors(_as_list(each), _own_copy) for each in inputs]
        lengths = [len(each) for each in inputs if isinstance(each, list | Tensor)]
        if len(set(lengths)) > 1:  # The text metrics would drop the rest without a word.
            raise self._error(
                f"expected a target for each of the {lengths[0]} outputs, but got {lengths[1]}."
            )
        if 0 in lengths:
            return None
        # BLEU takes several references a row, and would read a lone string as one for each letter.
        if len(inputs) == 2 and any(kind.__name__ == "BLEUScore" for kind in _classes(self.metric)):
            inputs[1] = [[each] if isinstance(each, str) else each for each in inputs[1]]
        if weight is not None:
            weight = as_tensor(weight, "weight")
            weight = self._weights(weight, weight.new_empty(lengths[:1] or weight.shape[:1]))
        return inputs, weight

    def _fit_shapes(
        self, output: Tensor, target: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Reshape from runner's layouts to those that torchmetrics expects."""
        kind = _classifier_kind(self.metric)
        if kind and target.dtype is not torch.int64:
            self._require(target.long() == target, target, "whole numbers as labels")
            target = target.long()
        if target.ndim == output.ndim > 1 and target.shape[-1] == 1 and kind != "Multilabel":
            target = target[..., 0] if kind or output.shape[-1] == 1 else target
            output = output[..., 0] if output.shape[-1] == 1 and not kind else output
        if target.shape == (*output.shape, 1):
            target = target[..., 0]
        if output.ndim > 1 and output.shape[:-1] == target.shape:
            columns = output.shape[-1]
            if kind == "Multiclass":
                if columns == 1:
                    other = 1 - output if self.needs == "probabilities" else -output
                    output = torch.cat((other, output), -1)
                if getattr(self.metric, "multidim_average", "global") != "global":
                    return output.movedim(-1, 1), target, weight
                weight = repeat_for_tokens(weight, target.shape)
                return output.flatten(0, -2), target.flatten(), weight
            if columns == 1 or (kind == "Binary" and columns == 2):
                output = output[..., -1]
        elif kind == "Multilabel" and output.ndim > 2:
            return output.movedim(-1, 1), target.movedim(-1, 1), weight
        return output, target, weight

    def _weight_argument(self) -> str:
        for name in WEIGHT_ARGUMENTS:
            if name in self._parameters:
                return name
        raise self._error(
            f"the batch has sample weights, but {type(self.metric).__name__}.update takes none. "
            "Use a built-in evaluator, or data without weights."
        )

    def compute(self) -> dict[str, float]:
        if not self._updated and not self._merged:
            return dict.fromkeys(self._names, math.nan)
        with torch.inference_mode(False), torch.no_grad():
            metric = self.metric
            if self._merged:
                metric = copy.deepcopy(metric).cpu()
                _load_states(metric, _reduce(metric, host_copy(self._get_state())["states"]))
            return dict(zip(self._names, self._numbers(metric.compute()), strict=True))

    def _numbers(self, result: object) -> list[float]:
        if isinstance(result, Mapping):
            chosen = [result[key] for key in self._items if key in result]
            got, fix = f"the keys {list(result)}", "Set values to a list of those to log"
        else:
            chosen = list(result) if isinstance(result, list | tuple) else [result]
            got, fix = None, "Set values to a list with a name for each"
        numbers = [x for item in chosen for x in torch.as_tensor(item).flatten().tolist()]
        if len(numbers) != len(self._names):
            raise ConfigError(
                f"{self.type}: {type(self.metric).__name__} gives "
                f"{got or f'{len(numbers)} numbers'}, which can't be logged as {self._names}. "
                f"{fix}, or choose a metric that gives one number."
            )
        return numbers

    def _settings(self) -> dict[str, object]:
        metric = type(self.metric).__name__
        return {**self._options, "metric": metric, "needs": self.needs, "values": self.values}

    def _get_state(self) -> StateDict:
        own = [[part.metric_state for part in _metrics_in(self.metric)]] if self._updated else []
        return {"updated": self._updated, "states": [*own, *self._merged]}

    def _set_state(self, state: StateDict) -> None:
        with torch.inference_mode(False):
            self.metric.reset()
            self.metric.cpu()
        self._updated, self._merged = state["updated"], state["states"]
        if self._updated:
            _load_states(self.metric, self._merged.pop(0))

    def _merge_state(self, other: Self) -> None:
        # Reduce only in `compute`: metrics such as Pearson's can't update a reduced state.
        self._merged = self._merged + host_copy(other._get_state())["states"]


def _has_items(value: object) -> bool:
    """Whether `value` is made of strings or dicts, and so can't become a tensor."""
    if isinstance(value, list | tuple):
        return len(value) > 0 and _has_items(value[0])
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "UO"
    return isinstance(value, str | Mapping)


def _as_list(value: Batch) -> Batch:
    if isinstance(value, np.ndarray):
        return value.tolist() if _has_items(value) else as_tensor(value, "output")
    return [value] if isinstance(value, str) else list(value) if type(value) is tuple else value


def _own_copy(tensor: Tensor) -> Tensor:
    tensor = as_tensor(tensor, "output")
    is_half = tensor.is_floating_point() and tensor.itemsize < 4
    return tensor.float() if is_half else tensor.clone()


def _shape(value: Batch) -> str:
    if isinstance(value, list) and value:
        return f"[{len(value)} × {type(value[0]).__name__}]"
    return str(tuple(value.shape)) if isinstance(value, Tensor) else type(value).__name__


def _build(metric: Metric | str, arguments: dict[str, object]) -> Metric:
    library = import_extra("torchmetrics", "torchmetrics")
    if isinstance(metric, str):
        classes = {
            name: value
            for package in (getattr(library, name, library) for name in PACKAGES)
            for name, value in vars(package).items()
            if isinstance(value, type) and issubclass(value, library.Metric)
        }
        if metric not in classes and metric.endswith(NEED_TORCHVISION):
            raise ArgumentError(f"torchmetrics has {metric} only if torchvision is installed.")
        if metric not in classes:
            raise ArgumentError(f"torchmetrics has no '{metric}'. {did_you_mean(metric, classes)}")
        try:
            return classes[metric](**arguments)
        except (TypeError, ValueError, AssertionError, ModuleNotFoundError) as error:
            raise ArgumentError(
                f"torchmetrics: can't build {metric} from {arguments}: {error}\n"
                "Its arguments go beside `metric`, as in +evaluators.torchmetrics.num_classes=10."
            ) from error
    if not isinstance(metric, library.Metric):
        raise ArgumentError(
            "torchmetrics: metric must be one Metric, or a class name such as MulticlassAUROC, "
            f"but is a {type(metric).__name__}."
        )
    if arguments:
        raise ArgumentError(
            f"torchmetrics: the metric is built already, so it can't take {', '.join(arguments)}. "
            "Give its arguments inside `metric`."
        )
    return copy.deepcopy(metric)


def _metrics_in(metric: Metric) -> list[Metric]:
    base = import_extra("torchmetrics", "torchmetrics").Metric
    return [module for module in metric.modules() if isinstance(module, base)]


def _make_local_and_float64(metric: Metric) -> None:
    """Switch off the metric's own distributed sync and its cache, and make its sums float64."""
    metric.sync_on_compute = metric._to_sync = metric.dist_sync_on_step = False
    metric.compute_with_cache = False
    for key, default in metric._defaults.items():
        if isinstance(default, Tensor) and default.is_floating_point():
            metric._defaults[key] = default.cpu().double()


def _classes(metric: Metric) -> list[type]:
    """The classes of the metric and of those inside it, with their bases."""
    return [base for part in _metrics_in(metric) for base in type(part).__mro__]


def _classifier_kind(metric: Metric) -> Literal["Binary", "Multiclass", "Multilabel"] | None:
    for base in _classes(metric):
        for kind in ("Binary", "Multiclass", "Multilabel"):
            if base.__module__.startswith("torchmetrics.") and base.__name__.startswith(kind):
                return kind
    return None


def _class_numbers(metric: Metric) -> list[str]:
    if getattr(metric, "average", "") not in (None, "none"):
        return []
    classes = getattr(metric, "num_classes", None) or getattr(metric, "num_labels", None) or 0
    return [str(index) for index in range(classes)]


def _load_states(metric: Metric, state: State) -> None:
    for part, values in zip(_metrics_in(metric), state, strict=True):
        for key, value in values.items():
            setattr(part, key, value)
        part._update_count = 1  # Otherwise `compute` warns that there was no update.


def _reduce(metric: Metric, states: list[State]) -> State:
    """Combine states as torchmetrics does across processes, by each one's `dist_reduce_fx`."""
    if len(states) == 1:
        return states[0]
    reduced: State = []
    for index, part in enumerate(_metrics_in(metric)):
        reduced.append({})
        for key, reduction in part._reductions.items():
            values = [state[index][key] for state in states]
            if isinstance(values[0], list):
                reduced[-1][key] = [item for value in values for item in value]
            else:
                stacked = torch.stack(torch.broadcast_tensors(*values))
                reduced[-1][key] = reduction(stacked) if callable(reduction) else stacked
    return reduced
