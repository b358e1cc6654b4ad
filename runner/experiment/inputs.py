"""preprocessing.json: what the model takes, and what its outputs stand for."""

from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from runner.common.tensors.containers import outline
from runner.common.types import Batch
from runner.config import Config
from runner.data.preprocessing import StoredPreprocessing, store_preprocessing
from runner.data.splits import Splits
from runner.errors import DataError
from runner.tasks import batches


class TensorSpec(TypedDict):
    shape: list[int]
    """Of one row."""
    dtype: str
    range: NotRequired[list[float]]


class InputsRecord(StoredPreprocessing):
    task: str
    classes: list[str] | None
    inputs: TensorSpec | list[TensorSpec] | dict[str, TensorSpec] | None
    """Nested as the model is called. None if only the user's own task can read a batch."""


def describe_inputs(config: Config, splits: Splits, batch: Batch) -> InputsRecord:
    """The content of preprocessing.json. `batch` is the first training batch."""
    try:
        inputs = outline(batches.unpack(batch)[0], _tensor_spec)
    except DataError:
        inputs = None
    task, stored = str(config.settings.facts.task), store_preprocessing(splits.preprocessing)
    return {"task": task, "classes": splits.classes, "inputs": inputs, **stored}


def _tensor_spec(tensor: Tensor) -> TensorSpec:
    spec = TensorSpec(shape=list(tensor.shape[1:]), dtype=str(tensor.dtype).removeprefix("torch."))
    if tensor.layout == torch.strided and not tensor.is_complex():
        values = tensor.detach().cpu().double()
        if len(finite := values[values.isfinite()]):
            spec["range"] = [limit.item() for limit in finite.aminmax()]
    return spec
