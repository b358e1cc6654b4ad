"""The parts of a batch, the model's call on them, and checks that don't wait for the device."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.signatures import signature
from runner.common.tensors.containers import map_parts, moves_itself, parts_of
from runner.common.tensors.torch_compat import uncompiled
from runner.common.types import Batch, ModelOutput
from runner.errors import DataError

TARGET_KEYS = ("target", "targets", "label", "labels", "y")
_NOT_INPUTS = {*TARGET_KEYS, "weight", "target_lengths"}
# Hugging Face models take these by name even when they come alone.
_NAMED_INPUTS = {"input_ids", "pixel_values"}
Flags = dict[tuple[str, str], list[Tensor]]
"""Whether each check failed, by its name and its message."""
_JOIN_EVERY = 256


@dataclass
class MixedBatch:
    """A batch under `task.mixup` or `task.cutmix`, which `Task.process` scores on both targets."""

    batch: Batch
    other: Batch
    share: Tensor
    """How much `batch`'s target counts against `other`'s."""

    def __getitem__(self, _: object) -> Batch:
        raise DataError("Under mixup or CutMix, a task's own step must call `self.process`.")


def unpack(batch: Batch) -> tuple[Batch, Batch, Tensor | None]:
    """(inputs, target, weight) from a tuple in that order, or from a dict."""
    target = target_of(batch)
    if isinstance(batch, tuple | list):
        return batch[0], target, _row_weights(batch[2], target) if len(batch) == 3 else None
    weight = _row_weights(batch["weight"], target) if "weight" in batch else None
    return inputs_of(batch), target, weight


def target_of(batch: Batch) -> Batch:
    if isinstance(batch, tuple | list) and len(batch) in (2, 3):
        return batch[1]
    if isinstance(batch, Mapping):
        for key in TARGET_KEYS:
            if key in batch:
                return batch[key]
        raise DataError(
            f"The batch has the keys {list(batch)}, and none is a target. "
            f"Name the target one of: {', '.join(TARGET_KEYS)}."
        )
    found = f"{len(batch)} parts" if isinstance(batch, tuple | list) else type(batch).__name__
    raise DataError(
        f"A batch must be (inputs, target), (inputs, target, weight) or a dict, but got {found}. "
        "If the first N parts are inputs, set loader.inputs=N. Otherwise change what the data set "
        "returns, or write a runner.Task for such batches."
    )


def unfit_target(target: Batch) -> DataError:
    """The error for a target that isn't a tensor."""
    if isinstance(target, list | tuple | Mapping):
        return DataError(
            f"The targets must be numbers, but a batch has a {type(target).__name__} such as "
            f"{next(iter(target), None)!r}. Have the data set return class ids."
        )
    return DataError(
        f"A batch's target must be a tensor, not {type(target).__name__}. A plain list is read as "
        "a list of batches; for one of samples, give DataLoader(samples, batch_size=32)."
    )


def first_tensor(values: Batch) -> Tensor | None:
    if isinstance(values, Mapping | list | tuple):
        found = map(first_tensor, values.values() if isinstance(values, Mapping) else values)
        return next((tensor for tensor in found if tensor is not None), None)
    return values if isinstance(values, Tensor) and values.dim() else None


def first_rows(batch: Batch, count: int) -> Batch:
    """The first `count` rows, for a cheap trial. A batch not plainly made of rows stays whole."""
    if type(batch) not in (dict, list, tuple):
        return batch
    parts = list(batch.values()) if type(batch) is dict else batch
    dense = (type(part) is Tensor and part.dim() and part.layout == torch.strided for part in parts)
    is_flat = all(is_dense or is_text(part) for is_dense, part in zip(dense, parts, strict=True))
    if not is_flat or len({len(part) for part in parts}) != 1:
        return batch
    cut = [part[:count] for part in parts]
    return dict(zip(batch, cut, strict=True)) if type(batch) is dict else type(batch)(cut)


def take_rows(batch: Batch, rows: int, chosen: Sequence[int]) -> Batch:
    """The `chosen` ones of a batch's `rows`. Raises if one of its parts isn't made of those."""
    index = slice(chosen.start, chosen.stop) if isinstance(chosen, range) else chosen

    def is_by_row(field: Batch) -> bool:
        is_dense = isinstance(field, Tensor) and field.layout == torch.strided
        return (is_dense or isinstance(field, np.ndarray)) and field.shape[:1] == (rows,)

    def cut(field: Batch) -> Batch:
        if is_by_row(field):
            return field[index]
        is_list = type(field) in (list, tuple, range) and field is not batch and len(field) == rows
        # Texts, or samples of different shapes.
        if is_list and {is_by_row(each) for each in field if each is not None} != {True}:
            return (tuple if type(field) is tuple else list)(field[row] for row in chosen)
        if parts_of(field) is not None and not isinstance(field, nn.utils.rnn.PackedSequence):
            return map_parts(field, cut)
        if isinstance(field, str | int | float | None) or getattr(field, "shape", None) == ():
            return field
        kind = f"shape {(*field.shape,)}" if hasattr(field, "shape") else type(field).__name__
        raise DataError(
            f"The batch can't be cut into passes, as a part of it ({kind}) doesn't have its {rows} "
            "rows first. Lower loader.batch_size, and raise trainer.accumulate by the same factor."
        )

    return cut(batch)


def inputs_of(batch: Mapping[str, Batch]) -> Batch:
    """A dict's inputs: a single one is passed by position, several by name."""
    inputs = {key: value for key, value in batch.items() if key not in _NOT_INPUTS}
    # Strings, such as file names and ids, may be part of a batch but aren't for the model.
    tensors = {key: value for key, value in inputs.items() if not is_text(value)} or inputs
    if len(tensors) == 1 and not tensors.keys() & _NAMED_INPUTS:
        return next(iter(tensors.values()))
    return tensors


def is_text(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str)


def _row_weights(weight: object, target: Batch) -> Tensor:
    rows = len(target)
    if not isinstance(weight, Tensor) or weight.shape not in ((rows,), (rows, 1)):
        found = tuple(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
        raise DataError(
            "A batch's third part, or its `weight` key, is the sample weight: one number a row, "
            f"shaped ({rows},) or ({rows}, 1). Got {found}. "
            "For (a, b, target), set loader.inputs=2."
        )
    return weight.reshape(rows)


def call(model: nn.Module, inputs: Batch) -> ModelOutput:
    if isinstance(inputs, Tensor):
        return model(inputs)
    if type(inputs) not in (tuple, list, dict) and _is_one_argument(model, inputs):
        return model(inputs)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    if isinstance(inputs, tuple | list) and not is_text(inputs):
        return model(*inputs)
    return model(inputs)


def _is_one_argument(model: nn.Module, inputs: Batch) -> bool:
    """Whether a custom container is passed as one argument, as `forward` can't take its parts."""
    if not isinstance(inputs, Mapping) and (
        moves_itself(inputs) or not isinstance(inputs, tuple | list)
    ):
        return True
    try:
        forward = signature(uncompiled(model).forward)
    except ValueError:  # TorchScript has no signature.
        return False
    bind, declared = forward.bind, [each.annotation for each in forward.parameters.values()]
    if declared[:1] in ([type(inputs)], [type(inputs).__name__]):
        return True
    try:
        bind(**inputs) if isinstance(inputs, Mapping) else bind(*inputs)
    except TypeError:
        with suppress(TypeError):
            return bool(bind(inputs))
    return False


def main_output(output: ModelOutput) -> Tensor:
    """The scores in a model's output: itself, its `logits`, or the first of several."""
    if isinstance(output, Tensor):
        return output
    if isinstance(getattr(output, "logits", None), Tensor):
        return output.logits
    if isinstance(output, Mapping):
        named = [output[key] for key in ("logits", "output", "out") if key in output]
        if named or len(output) == 1:
            return main_output((named or list(output.values()))[0])
    elif isinstance(output, tuple | list) and output:
        return main_output(output[0])
    found = f"the keys {list(output)}" if isinstance(output, Mapping) else type(output).__name__
    raise DataError(
        "The model must return a tensor, a tuple that starts with one, or a dict with `logits` "
        f"or `output`, but returned {found}."
    )


class DeferredChecks:
    """Keeps a flag on the device for each check, until the losses are fetched anyway."""

    def __init__(self) -> None:
        self._failed: Flags = {}

    def refuse(self, wrong: Tensor, message: str, check: str = "") -> None:
        """If any of `wrong` is true, `raise_failed` reports it. A named `check` can be allowed."""
        self.add({(check, message): [wrong.any()]})

    def add(self, flags: Flags) -> None:
        """Add flags, such as those from `take`. Their lists are modified and kept."""
        for key, failed in flags.items():
            failed += self._failed.get(key, [])
            self._failed[key] = [_any(failed)] if len(failed) >= _JOIN_EVERY else failed

    def take(self) -> Flags:
        pending, self._failed = self._failed, {}
        return pending

    def raise_failed(self) -> None:
        for (check, message), failed in self.take().items():
            if not _any(failed):
                continue
            if not check:
                raise DataError(message)
            findings.fail(check, message)


def _any(flags: list[Tensor]) -> Tensor:
    return torch.stack(flags).any()


def can_read(tensor: Tensor) -> bool:
    """Whether the tensor's values can be looked at now, at no cost."""
    return tensor.is_cpu and not torch.compiler.is_compiling()
