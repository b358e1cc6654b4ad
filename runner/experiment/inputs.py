"""preprocessing.json: what the model takes, and what its outputs stand for."""

from typing import Any

from torch import Tensor

from runner.engine.devices import map_tensors
from runner.errors import DataError
from runner.experiment.setup import Setup
from runner.tasks import batches


def describe_inputs(setup: Setup) -> dict[str, Any]:
    splits = setup.splits
    known = splits.preprocessing
    return {
        "task": setup.config["facts.task"],
        "classes": splits.classes,
        "inputs": _signature(setup.sample[0]),
        "kind": None if known is None else known.kind,
        "settings": None if known is None else known.describe(),
    }


def _signature(batch: Any) -> Any:
    """The shape of one row and the type of each input tensor, nested as the model is called."""

    def describe(tensor: Tensor) -> dict[str, Any]:
        return {"shape": list(tensor.shape[1:]), "dtype": str(tensor.dtype).removeprefix("torch.")}

    try:
        return map_tensors(batches.unpack(batch)[0], describe)
    except DataError:
        return None
