"""Some rows of a data set as plain tensors, for what is fitted outside the training loop."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from runner.common.tensors import rng
from runner.common.types import Data
from runner.data.array_data import as_arrays
from runner.errors import DataError
from runner.loading import LoadOptions
from runner.loading.choose import first_batches
from runner.tasks import batches

_MOST_VALUES = 2**25
_BATCH = 256


class Rows(NamedTuple):
    inputs: Tensor
    """float32, shaped (N, features)."""
    targets: Tensor
    weights: Tensor | None


def sample_rows(data: Data, most: int) -> Rows | None:
    """Evenly spaced rows of arrays, or the first of other data. Wide data gives fewer than `most`.

    None if a sample isn't one tensor of features with a target.
    """
    with rng.fork_rng(0):
        arrays, options = as_arrays(data), LoadOptions(_BATCH)
        if arrays is not None and len(arrays):
            count = min(len(arrays), most, math.ceil(4 * _MOST_VALUES / arrays.row_bytes))
            found = [arrays.take(torch.arange(count) * len(arrays) // count)]
        else:
            found = [] if data is None else first_batches(data, options, -(-most // _BATCH))[0]
    try:
        parts = [batches.unpack(batch) for batch in found]
    except DataError:
        return None
    if not parts or not all(isinstance(each, Tensor) for part in parts for each in part[:2]):
        return None
    inputs, targets, weights = zip(*parts, strict=True)
    if len({each.shape[1:] for each in inputs}) > 1:
        return None
    return Rows(
        torch.cat([each.to_dense().reshape(len(each), -1).float() for each in inputs]).cpu(),
        torch.cat(targets).to_dense().cpu(),
        None if weights[0] is None else torch.cat(weights).cpu(),
    )
