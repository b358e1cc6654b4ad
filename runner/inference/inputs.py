"""The tensors that a stored run's model takes, and the preprocessing that makes them."""

from collections.abc import Iterator
from typing import Any

from runner.config.instantiate import locate
from runner.data.preprocessing import Preprocessing
from runner.errors import DataError
from runner.experiment.pretrained import pretrained_folder
from runner.inference.load import Trained

_CLASSES = {
    "arrays": "runner.data.arrays.ArrayPreprocessing",
    "scaled_arrays": "runner.data.scaling.ScaledArrays",
    "images": "runner.data.images.ImagePreprocessing",
    "table": "runner.data.table.TablePreprocessing",
    "tokens": "runner.data.table.tokens.TokenPreprocessing",
    "text": "runner.data.text.TextPreprocessing",
}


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
