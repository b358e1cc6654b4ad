"""The tensors that a stored run's model takes, and the preprocessing that makes them."""

from typing import NamedTuple, TypeGuard

from pydantic import ValidationError

from runner.common.failures import user_frames
from runner.data.arrays.preprocessing import ArrayPreprocessing, SeveralArrays
from runner.data.preprocessing import Preprocessing, load_preprocessing
from runner.errors import DataError
from runner.experiment.damage import damaged
from runner.experiment.model_files import TensorSpec
from runner.inference.load import Trained


class ModelInputs(NamedTuple):
    specs: dict[str, TensorSpec]
    """Each tensor, in order. A lone one is `x`; a tuple's are x0, x1 and so on."""
    by_keyword: bool


def model_inputs(trained: Trained, purpose: str) -> ModelInputs:
    """`purpose` names the command, for the error if the model takes anything but tensors."""
    stored: object = trained.inputs["inputs"]
    if isinstance(stored, list):
        named = {f"x{number}": spec for number, spec in enumerate(stored)}
    else:
        named = stored if isinstance(stored, dict) and not _is_spec(stored) else {"x": stored}
    if not named or not all(map(_is_spec, named.values())):
        raise DataError(
            f"{purpose} needs a model that takes a tensor, or a tuple or dict of tensors, and "
            "batches of (inputs, target). This run's are of another kind. Load its weights into "
            f"the model yourself: {trained.run.folder.weights(trained.weights)}"
        )
    return ModelInputs(named, by_keyword=named is stored)


def _is_spec(value: object) -> TypeGuard[TensorSpec]:
    spec = value if isinstance(value, dict) else {}
    return isinstance(spec.get("dtype"), str) and isinstance(spec.get("shape"), list)


def stored_preprocessing(trained: Trained) -> Preprocessing | None:
    """None for a run on a plain Dataset."""
    folder = trained.run.folder
    try:
        return load_preprocessing(trained.inputs, folder.pretrained)
    except (LookupError, TypeError, AttributeError, ValidationError) as error:
        if user_frames(error):
            raise
        raise damaged(folder.preprocessing, "'settings' is not what runner wrote") from None


def as_arrays(trained: Trained, purpose: str) -> Preprocessing:
    """For a run with no preprocessing, new samples are arrays as its Dataset would give them."""
    settings, inputs = trained.config.settings, model_inputs(trained, purpose)
    parts = {
        name: ArrayPreprocessing(
            # With a collate function, the first batch's lengths are no rule for the others.
            spec["shape"] if settings.loader.collate is None else [None] * len(spec["shape"]),
            spec["dtype"],
            trained.inputs["task"],
            settings.facts.outputs,
            trained.inputs["classes"],
        )
        for name, spec in inputs.specs.items()
    }
    is_lone = _is_spec(trained.inputs["inputs"])
    return parts["x"] if is_lone else SeveralArrays(parts, inputs.by_keyword)
