"""The base class of evaluators. A subclass that declares its sums gets merging and state."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from runner.common.artefacts import Artefact
from runner.common.signatures import signature
from runner.common.status import Direction
from runner.common.types import Batch, ModelOutput, StateDict
from runner.errors import ArgumentError, ConfigError, DataError
from runner.evaluators.tensors import as_tensor, host_copy, is_plain, on_host, to_device_of

Needs = Literal["raw", "decisions", "ranks", "probabilities", "text"]
"""The forms in which a task can hand over the model's output. See docs/evaluators.md."""
Values = Mapping[str, Tensor | float]
T = TypeVar("T")


class BatchError(DataError):
    """A batch that an evaluator can't use. `reason` is the message without the evaluator's type."""

    def __init__(self, evaluator_type: str, reason: str) -> None:
        super().__init__(evaluator_type, reason)
        self.reason = reason

    def __str__(self) -> str:
        return ": ".join(self.args)


class Evaluator:
    """Turns batches into values of the whole set.

    A subclass gives `names`, `update` and `compute`. If it lists its state in `sums` and grows it
    with `add`, then `reset`, `merge` and the state dict need no code. It writes its names without
    the prefix, which is added for it. Calling `super().__init__` is needed only for a prefix.

    Args:
        prefix: Put before each value's name: "strict" gives `strict_accuracy`.
    """

    type: str = "evaluator"
    """The config option's name. By default, the class's name in snake case."""
    names: Mapping[str, Direction | None] = {}
    """Each value's name, and whether "min" or "max" is better, or None for neither."""
    needs: Needs = "raw"
    """What the task hands over as `output`."""
    keywords: tuple[str, ...] = ()
    """The extra keywords that `update` takes."""
    sums: tuple[str, ...] = ()
    """Attributes that start at 0, and that add up when two evaluators merge."""
    prefix: str = ""

    # Instances replace these two and never change them in place, so they can share the defaults.
    _deferred_errors: Mapping[str, Tensor] = {}  # Message -> a flag that is still on the device.
    _layout: str | None = None

    def __init__(self, prefix: str = "") -> None:
        prefix = "" if prefix is None else str(prefix)
        self.prefix = prefix + "_" if prefix[-1:].isalnum() else prefix
        self.names = {self.prefix + name: better for name, better in self.names.items()}

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.type == Evaluator.type:
            cls.type = snake_case(cls.__name__)
        for name in cls.sums:
            if not hasattr(cls, name):
                setattr(cls, name, 0.0)
        if "compute" in vars(cls):
            cls.compute = _checked(cls.compute)  # type: ignore[method-assign,assignment]

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        """Count one batch. `weight` is one number a row."""
        raise NotImplementedError(f"{type(self).__name__} must define update().")

    def compute(self) -> dict[str, float]:
        """The values over all rows since `reset`, under `names`. An undefined one is NaN."""
        raise NotImplementedError(f"{type(self).__name__} must define compute().")

    def artefacts(self) -> dict[str, Artefact]:
        """Results that aren't single numbers, as plain JSON of kind "matrix" or "table"."""
        return {}

    def ignore_label(self, label: int) -> None:
        """Ignore `label` in place of -100, as the task does. Called before any batch."""

    def name_classes(self, classes: Sequence[str] | None) -> None:
        """Take the names that the data gives its class ids. Called before any batch."""

    def reported_class(self) -> int | None:
        """The class whose values are reported in place of an average, if there is one."""
        return None

    def set_positive_class(self, label: int) -> None:
        """Apply a two-class threshold to `label` in place of 1. Called before any batch."""

    def reset(self) -> None:
        for name in self.sums:
            setattr(self, name, 0.0)
        self._deferred_errors, self._layout = {}, None

    def add(self, **amounts: Tensor | float) -> None:
        """Add to the named sums, in float64 and without waiting for the device."""
        for name, amount in amounts.items():
            total = getattr(self, name)
            if not isinstance(amount, int | float):
                amount = as_tensor(amount, name)
                if amount.ndim == 0 and on_host(amount):
                    amount = amount.item()
                else:
                    amount = amount.double()
                    total = to_device_of(total, amount) if isinstance(total, Tensor) else total
            # Not in place: the total may have been made under inference_mode.
            setattr(self, name, total + amount)

    def merge(self, other: Self) -> None:
        """Add the rows that `other` has seen, without changing `other`."""
        if type(other) is not type(self):
            raise ConfigError(f"Can't merge {type(other).__name__} into {type(self).__name__}.")
        self._require_settings(other._settings(), "merge an evaluator")
        other._flush()
        if other._layout is not None:
            self._require_layout(other._layout)
        self._merge_state(other)
        for message, failed in other._deferred_errors.items():
            self._defer_error(message, failed)

    def state_dict(self) -> StateDict:
        """A copy of the state, made of CPU tensors and plain values."""
        self._flush()
        checks = {"layout": self._layout, "faults": self._deferred_errors}
        return host_copy({"settings": self._settings(), **checks, "state": self._get_state()})

    def load_state_dict(self, state: StateDict) -> None:
        self._require_settings(state["settings"], "load a state")
        state = host_copy(state)
        self._layout, self._deferred_errors = state["layout"], state["faults"]
        self._set_state(state["state"])

    def _flush(self) -> None:
        """Finish any work that `update` has queued, before the state is read."""

    def _get_state(self) -> StateDict:
        if self.sums:
            return {name: getattr(self, name) for name in self.sums}
        # Without declared sums, keep every attribute that a checkpoint can hold.
        skipped = {"names", "prefix", "_deferred_errors", "_layout"}
        return {k: v for k, v in vars(self).items() if k not in skipped and _is_storable(v)}

    def _set_state(self, state: StateDict) -> None:
        for name, value in state.items():
            # A state holds plain dicts and tensors, where a subclass may have used other types.
            current = vars(self).get(name)
            if isinstance(current, dict) and isinstance(value, dict):
                current.clear()
                dict.update(current, value)
            elif isinstance(current, np.ndarray) and isinstance(value, Tensor):
                setattr(self, name, value.numpy())
            elif isinstance(current, set):
                setattr(self, name, set(value))
            else:
                setattr(self, name, value)

    def _merge_state(self, other: Self) -> None:
        if not self.sums:
            raise ConfigError(
                f"{type(self).__name__} can't be merged, which evaluation in several processes "
                "needs. List the attributes that add up, as in sums = ('hits', 'rows'), "
                "or define merge(other)."
            )
        self.add(**{name: getattr(other, name) for name in self.sums})

    def _settings(self) -> dict[str, object]:
        """The constructor's arguments that are kept as attributes of the same name."""
        arguments = signature(type(self)).parameters.keys() - {"prefix", *self.sums}
        return {k: v for k, v in vars(self).items() if k in arguments and is_plain(v)}

    def _require_settings(self, theirs: Mapping[str, object], action: str) -> None:
        ours = self._settings()
        for key in sorted(ours.keys() | theirs.keys()):
            if repr(ours.get(key)) != repr(theirs.get(key)) and ours.get(key) != theirs.get(key):
                raise ConfigError(
                    f"{self.type}: can't {action} with {key}={theirs.get(key)!r} "
                    f"into one with {key}={ours.get(key)!r}."
                )

    def _require_layout(self, layout: str) -> None:
        """Require that all batches have one layout, such as "10 classes"."""
        if self._layout not in (None, layout):
            raise self._error(f"expected {self._layout}, as in earlier batches, but got {layout}.")
        self._layout = layout

    def _error(self, reason: str) -> BatchError:
        return BatchError(self.type, reason)

    def _require(self, valid: Tensor, values: Tensor, expected: str) -> None:
        """Raise unless all are `valid`: at once on the CPU, and in `compute` on other devices."""
        if not on_host(valid):
            message = f"expected {expected}, but a batch held something else."
            self._defer_error(message, ~valid.all())
        elif not valid.all():
            raise self._error(f"expected {expected}, but got {values[~valid][0].item():g}.")

    def _defer_error(self, message: str, failed: Tensor) -> None:
        if message in self._deferred_errors:
            failed = failed | to_device_of(self._deferred_errors[message], failed)
        self._deferred_errors = {**self._deferred_errors, message: failed}

    def _finish_batches(self) -> None:
        """Count what is queued, and raise the deferred errors, before results are read."""
        self._flush()
        for message, failed in self._deferred_errors.items():
            if failed:
                raise self._error(message)

    def _weights(self, weight: object, output: Tensor) -> Tensor | None:
        """Checked weights, as (N,) float64."""
        if weight is None:
            return None
        weight, rows = as_tensor(weight, "weight", output), len(output)
        if weight.shape not in ((rows,), (rows, 1)):
            raise self._error(
                f"expected one weight a row, shaped ({rows},) or ({rows}, 1), "
                f"but got {tuple(weight.shape)}."
            )
        weight = weight.reshape(rows).double()
        self._require((weight >= 0) & (weight < torch.inf), weight, "finite weights of 0 or more")
        return weight

    def _whole_number(self, key: str, value: object, least: int) -> int:
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
            raise ArgumentError(
                f"{self.type}: {key} must be a whole number, {least} or more, but is {value!r}."
            )
        return int(value)

    def _choice(self, key: str, value: T, options: tuple[object, ...]) -> T:
        if value not in options:
            listed = ", ".join("null" if option is None else str(option) for option in options)
            raise ArgumentError(f"{self.type}: {key} must be one of {listed}, but is {value!r}.")
        return value


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _is_storable(value: object) -> bool:
    if isinstance(value, dict):
        return is_plain(list(value)) and _is_storable(list(value.values()))
    if type(value) is list or type(value) is tuple or type(value) is set:
        return all(map(_is_storable, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor) or is_plain(value)


def _checked(compute: Callable[[Evaluator], Values]) -> Callable[[Evaluator], Values]:
    """Make a subclass's `compute` raise the deferred errors, and give floats under `names`."""

    @functools.wraps(compute)
    def checked(self: Evaluator) -> Values:
        self._finish_batches()
        values = compute(self)
        if type(self).compute is not checked:  # A subclass called it through super().
            return values
        prefix = "" if values.keys() == set(self.names) else self.prefix
        values = {prefix + name: value for name, value in values.items()}
        if values.keys() != set(self.names):
            raise ConfigError(
                f"{type(self).__name__}.compute() gave {list(values)}, but its names are "
                f"{list(self.names)}. List each value, as in names = {{'score': 'max'}}."
            )
        return {k: float(v.detach() if isinstance(v, Tensor) else v) for k, v in values.items()}

    return checked
