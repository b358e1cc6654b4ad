"""What a run keeps so that its model can be used without the training data or the network.

preprocessing.json says what the model takes and what its outputs stand for. `pretrained/` has the
files that the model and the data would otherwise download again.
"""

from typing import NotRequired, TypedDict, cast

import torch
from torch import Tensor, nn

from runner.common.files.atomic import writing
from runner.common.files.json_files import read_json
from runner.common.tensors.containers import outline
from runner.common.trees import escaped
from runner.common.types import Batch
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.imports import locate
from runner.config.instantiate import Builder
from runner.config.settings import Node
from runner.data.preprocessing import KeptFiles, StoredPreprocessing, store_preprocessing
from runner.data.splits import Splits
from runner.errors import DataError
from runner.store.run_folder import RunFolder
from runner.tasks import Task, batches


class TensorSpec(TypedDict):
    shape: list[int]
    """The shape of one row."""
    dtype: str
    range: NotRequired[list[float]]


class InputsRecord(StoredPreprocessing):
    task: str
    classes: list[str] | None
    inputs: TensorSpec | list[TensorSpec] | dict[str, TensorSpec] | None
    """The inputs, nested like the model's arguments. None if only the task can unpack a batch."""


def describe_inputs(config: Config, splits: Splits, task: Task, batch: Batch) -> InputsRecord:
    """The content of preprocessing.json. `batch` is the first training batch."""
    own = getattr(task, "model_inputs", None)
    try:
        inputs = outline(own(batch) if own else batches.unpack(batch)[0], _tensor_spec)
    except DataError:
        inputs = None
    kind, stored = str(config.settings.facts.task), store_preprocessing(splits.preprocessing)
    return {"task": kind, "classes": splits.classes, "inputs": inputs, **stored}


def keep_pretrained(config: Config, splits: Splits, model: nn.Module, folder: RunFolder) -> None:
    """Let the preprocessing and the model's factory save their files, as a run starts."""
    place, settings = folder.pretrained, config.settings
    with writing(place):
        place.mkdir(exist_ok=True)
        if splits.preprocessing is not None:
            splits.preprocessing.save(place)
        if (kept := _kept_files(settings.model)) and kept.save_model:
            classes = splits.classes or []
            kept.save_model(place, model, settings.model, classes, str(settings.facts.task))
        if not any(place.iterdir()):
            place.rmdir()


def from_run_folder(config: Config, folder: RunFolder) -> Config:
    """The config that reads the kept files, for a model about to get the run's own weights."""
    place, changes = folder.pretrained, dict[str, object]()
    if not place.is_dir():
        return config
    for section in ("model", "data", "task"):
        node = getattr(config.settings, section)
        if kept := _kept_files(node):
            arguments = kept.arguments(place, node)
            # A subclass inherits `kept_files`, but may have a constructor of its own.
            parameters, takes_any = parameters_of(Builder(config).target(section, node))
            taken = (name for name in arguments if takes_any or name in parameters)
            changes |= {f"{section}.{name}": escaped(arguments[name]) for name in taken}
    return config.changed(changes)


def trained_labels(config: Config) -> list[str]:
    """The labels of the head that the model comes with. Once a run exists, they are its own."""
    kept = _kept_files(config.settings.model)
    if not (kept and kept.labels):
        return []
    if config.folder and (file := RunFolder(config.folder).preprocessing).exists():
        return cast("list[str]", read_json(file).get("classes") or [])
    return kept.labels(config.settings.model)


def trained_scale(config: Config, targets: int) -> dict[str, list[float]]:
    """The facts with which a trained regression head predicts what it did before, if any."""
    kept = _kept_files(config.settings.model)
    scale = kept and kept.scale and kept.scale(config.settings.model, targets)
    return {"target_mean": scale[0], "target_std": scale[1]} if scale else {}


def _kept_files(node: Node) -> KeptFiles | None:
    try:
        target = locate(node["_target_"], "_target_")
    except Exception:  # Building it reports the error, and predict never builds the data.
        return None
    return getattr(target, "kept_files", None)


def _tensor_spec(tensor: Tensor) -> TensorSpec:
    spec = TensorSpec(shape=list(tensor.shape[1:]), dtype=str(tensor.dtype).removeprefix("torch."))
    if tensor.layout == torch.strided and not tensor.is_complex():
        values = tensor.detach().cpu().double()
        if len(finite := values[values.isfinite()]):
            spec["range"] = [limit.item() for limit in finite.aminmax()]
    return spec
