"""preprocessing.json: what the model takes, and what its outputs stand for."""

from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from runner.common.devices import map_tensors
from runner.common.types import Batch, Json
from runner.config import Config
from runner.data.splits import Splits
from runner.errors import DataError
from runner.tasks import batches


class TensorSpec(TypedDict):
    shape: list[int]
    """Of one row."""
    dtype: str
    range: NotRequired[list[float]]


class InputsRecord(TypedDict):
    task: str
    classes: list[str] | None
    inputs: TensorSpec | list[TensorSpec] | dict[str, TensorSpec] | None
    """Nested as the model is called. None if only the user's own task can read a batch."""
    kind: str | None
    settings: dict[str, Json] | None
    _target_: NotRequired[str]


def describe_inputs(
    config: Config, splits: Splits | None = None, batch: Batch = None
) -> InputsRecord:
    """The content of preprocessing.json. `batch` is the first training batch."""
    if splits is None:  # TRANSITIONAL: describe_inputs(setup)
        setup: Any = config
        return describe_inputs(setup.config, setup.splits, setup.sample[0])
    try:
        inputs = map_tensors(batches.unpack(batch)[0], _tensor_spec)
    except DataError:
        inputs = None
    known = splits.preprocessing
    described: InputsRecord = {
        "task": config["facts.task"],
        "classes": splits.classes,
        "inputs": inputs,
        "kind": None if known is None else known.kind,
        "settings": None if known is None else known.describe(),
    }
    if known is not None and not type(known).__module__.startswith("runner."):
        described["_target_"] = f"{type(known).__module__}.{type(known).__qualname__}"
    return described


def _tensor_spec(tensor: Tensor) -> TensorSpec:
    spec = TensorSpec(shape=list(tensor.shape[1:]), dtype=str(tensor.dtype).removeprefix("torch."))
    if tensor.layout == torch.strided and not tensor.is_complex():
        values = tensor.detach().cpu().double()
        if len(finite := values[values.isfinite()]):
            spec["range"] = [limit.item() for limit in finite.aminmax()]
    return spec
