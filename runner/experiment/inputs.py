"""preprocessing.json: what the model takes, and what its outputs stand for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from runner.common.devices import map_tensors
from runner.config.instantiate import locate
from runner.data.preprocessing import Preprocessing
from runner.errors import DataError
from runner.experiment.pretrained import pretrained_folder
from runner.tasks import batches

if TYPE_CHECKING:
    from runner.experiment.build.parts import Setup
    from runner.inference.load import Trained

_CLASSES = {
    "arrays": "runner.data.arrays.ArrayPreprocessing",
    "scaled_arrays": "runner.data.scaling.ScaledArrays",
    "images": "runner.data.images.ImagePreprocessing",
    "table": "runner.data.table.TablePreprocessing",
    "tokens": "runner.data.table.tokens.TokenPreprocessing",
    "text": "runner.data.text.TextPreprocessing",
}


def describe_inputs(setup: Setup) -> dict[str, Any]:
    splits = setup.splits
    known = splits.preprocessing
    described = {
        "task": setup.config["facts.task"],
        "classes": splits.classes,
        "inputs": _signature(setup.sample[0]),
        "kind": None if known is None else known.kind,
        "settings": None if known is None else known.describe(),
    }
    if known is not None and not type(known).__module__.startswith("runner."):
        described["_target_"] = f"{type(known).__module__}.{type(known).__qualname__}"
    return described


def _signature(batch: Any) -> Any:
    """One row's shape, the type and the values' range, nested as the model is called."""

    def describe(tensor: Tensor) -> dict[str, Any]:
        entry = {"shape": list(tensor.shape[1:]), "dtype": str(tensor.dtype).removeprefix("torch.")}
        if tensor.layout != torch.strided or tensor.is_complex():
            return entry
        values = tensor.detach().cpu().double()
        values = values[values.isfinite()]
        return entry | {"range": [v.item() for v in values.aminmax()]} if len(values) else entry

    try:
        return map_tensors(batches.unpack(batch)[0], describe)
    except DataError:
        return None


def named_inputs(trained: Trained, purpose: str) -> dict[str, dict[str, Any]]:
    """Each tensor that the model takes, in order. A lone one is `x`; a tuple's are x0, x1, ..."""
    signature = trained.inputs["inputs"]
    named = dict(_named(signature))
    if not named or not all(map(is_tensor_entry, named.values())):
        raise DataError(
            f"{purpose} needs a model that takes a tensor, or a tuple or dict of tensors, and "
            "batches of (inputs, target). This run's are of another kind. Load its weights into "
            f"the model yourself: {trained.run.folder.weights(trained.weights)}"
        )
    return named


def _named(signature: Any) -> Iterator[tuple[str, Any]]:
    if is_tensor_entry(signature):
        yield "x", signature
    elif isinstance(signature, dict):
        yield from signature.items()
    elif isinstance(signature, list):
        yield from ((f"x{number}", entry) for number, entry in enumerate(signature))


def is_tensor_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("dtype"), str)


def takes_keywords(trained: Trained) -> bool:
    signature = trained.inputs["inputs"]
    return isinstance(signature, dict) and not is_tensor_entry(signature)


def read_preprocessing(trained: Trained, purpose: str) -> Preprocessing:
    """The run's own. A user's Dataset has none, so new samples are arrays as it would give them."""
    described = trained.inputs
    if described["kind"] is not None:
        name = described.get("_target_") or _CLASSES.get(described["kind"])
        if name is None:
            raise DataError(f"This runner can't read '{described['kind']}' inputs. Upgrade it.")
        settings = described["settings"]
        if described["kind"] == "tokens":
            settings = settings | {"tokenizer": str(pretrained_folder(trained.run.folder))}
        return locate(name, "preprocessing.json's _target_").from_description(settings)
    from runner.data.arrays import ArrayPreprocessing
    from runner.data.arrays.several import SeveralArrays

    # With a collate function, the first batch's lengths are no rule for the others.
    padded = trained.config["loader.collate"] is not None
    task = described["task"] if described["task"] != "ctc" else "other"
    parts = {
        name: ArrayPreprocessing(
            [None] * len(entry["shape"]) if padded else entry["shape"],
            entry["dtype"],
            task,
            trained.config["facts.outputs"],
            described["classes"],
        )
        for name, entry in named_inputs(trained, purpose).items()
    }
    if is_tensor_entry(described["inputs"]):
        return parts["x"]
    return SeveralArrays(parts, takes_keywords(trained))
