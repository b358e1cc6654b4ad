"""Keeping frozen pretrained weights out of a run's files, which name their source instead."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypedDict, cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.common import findings, plugins
from runner.common.tensors import deferred, rng
from runner.common.tensors.memory_layout import as_integers
from runner.common.types import StateDict
from runner.errors import ConfigError
from runner.experiment.assembly.transforms import ModelContext, ModelTransform

KEY = "frozen_base"
"""The state dict's entry that names the base, in place of its weights."""
_LEAST_SHARE = 0.75
"""With fewer frozen weights, the space saved isn't worth depending on their source."""


class Source(TypedDict):
    """Where a model's factory took the weights from. It sets this as `model.weights_source`."""

    reader: str
    """An entry of `[weight_readers]`: a function of `name` and `kind` that returns the weights."""
    name: str
    """An absolute path, or a name on a hub, pinned to its commit if possible."""
    kind: str
    """Whatever else the reader needs, such as the model's class."""


class Reference(Source):
    weights: list[str]
    sha256: str


class ByReference(ModelTransform[Reference]):
    """Gives a `FrozenBase` to a model with frozen weights that its `weights_source` has too."""

    key = KEY
    depends_on = ("model", "freeze")

    def apply(self, context: ModelContext, stored: Reference | None) -> Reference | None:
        model, moved = context.model, context.config.settings.model.get("base")
        weights = dict(model.named_parameters(remove_duplicate=False))
        is_training = context.data is not None and not context.ranks.sharded
        if source := getattr(model, "weights_source", None):
            stays_frozen = is_training and context.config.settings.unfreeze_at is None
            stored = _reference_to(source, weights) if stays_frozen else None
        elif stored and (context.data or moved):  # The model was built without its weights.
            stored = stored | {"name": str(moved or stored["name"])}
            for name, values in _resolved(stored).items():
                weights[name].detach().copy_(values.detach())
        if stored and is_training:
            FrozenBase(stored["name"], reference=stored).attach(model, stored["weights"])
        return stored


def is_inside_run(name: str) -> bool:
    """Whether `name` is an absolute path that `runner rm` may delete with a run or a sweep."""
    folders = (place := Path(name).resolve(), *place.parents) if Path(name).is_absolute() else ()
    return any((each / file).exists() for each in folders for file in ("run.json", "sweep.json"))


def _reference_to(source: Source, weights: Mapping[str, Tensor]) -> Reference | None:
    frozen = [name for name, weight in weights.items() if not weight.requires_grad]
    size = sum(weight.numel() for weight in weights.values())
    if sum(weights[name].numel() for name in frozen) <= _LEAST_SHARE * size:
        return None
    if is_inside_run(place := source["name"]):
        findings.decide(f"The run stores its frozen weights, as `runner rm` may delete {place}.")
        return None
    found: Mapping[str, Tensor] = {}
    with suppress(Exception):  # Weights that can't be read again are stored.
        found = _read(source)
    names = [
        name
        for name in frozen
        if name in found and found[name].dtype == weights[name].dtype
        if torch.equal(as_integers(found[name]), as_integers(weights[name]).cpu())
    ]
    if not names:
        return None
    findings.decide(f"The frozen weights are stored as a reference to {source['name']}.")
    return {**source, "weights": names, "sha256": _digest(found[name] for name in names)}


def _read(source: Source) -> Mapping[str, Tensor]:
    reader = plugins.extensions("weight_readers")[source["reader"]].load()
    with rng.fork_rng(0):
        return cast("Callable[[str, str], StateDict]", reader)(source["name"], source["kind"])


def _resolved(reference: Reference) -> dict[str, Tensor]:
    """The weights that `reference` stands for. Raises unless they are the very same."""
    try:
        found = _read(reference)
        weights = {name: found[name] for name in reference["weights"]}
        if _digest(weights.values()) == reference["sha256"]:
            return weights
        problem = "which has other weights now"
    except Exception as error:  # Each library fails in its own way.
        problem = f"which can't be read ({str(error)[:200]})"
    raise ConfigError(
        f"The run's frozen weights are a reference to {reference['name']}, {problem}. Put it back; "
        "with model=hf, model.base can name a copy of it."
    )


def completed(state: StateDict, model: nn.Module) -> StateDict:
    """Put the weights in place of their reference, so that `state` suits a model without it."""
    if "reader" in state.get(KEY, {}):
        reference: Reference = state.pop(KEY)
        names, own = reference["weights"], dict(model.named_parameters(remove_duplicate=False))
        if missing := [name for name in names if name not in state]:
            is_here = own.keys() >= set(names)
            is_here = is_here and _digest(own[name] for name in names) == reference["sha256"]
            found = own if is_here else _resolved(reference)
            state.update({name: found[name].detach() for name in missing})
    return state


class FrozenBase:
    """Keeps pretrained weights out of the state dict, and names their source there.

    A weight is left out for as long as it is frozen and has the values that it came with.
    """

    def __init__(
        self, name: str, fresh: Sequence[str] = (), reference: Reference | None = None
    ) -> None:
        self.name, self.fresh, self.digest = name, fresh, ""
        self.reference = reference
        """How to read the weights again. None if the model is always built with them."""
        self._sums: dict[str, int] = {}

    @staticmethod
    def of(model: nn.Module) -> FrozenBase | None:
        return vars(model).get(KEY)

    def attach(self, model: nn.Module, names: list[str]) -> None:
        weights = dict(model.named_parameters(remove_duplicate=False))
        sums = {weight: bit_sum(weight) for weight in dict.fromkeys(weights[n] for n in names)}
        self.digest = self.reference["sha256"] if self.reference else _digest(sums)
        self._sums = {name: sums[weights[name]] for name in names}
        vars(model)[KEY] = self
        model.register_state_dict_post_hook(_leave_out)
        model.register_load_state_dict_pre_hook(_fill_in)

    def is_intact(self, model: nn.Module) -> bool:
        return len(self.unchanged(model)) == len(self._sums)

    def unchanged(self, model: nn.Module) -> dict[str, Tensor]:
        """The weights to leave out, by name."""
        return {
            name: weight
            for name, weight in model.named_parameters(remove_duplicate=False)
            if name in self._sums and not weight.requires_grad
            # The sum of a shard says nothing of the whole.
            if hasattr(weight, "to_local") or bit_sum(weight) == self._sums[name]
        }


def _digest(weights: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        with deferred.ordinary():
            values = deferred.value_of(weight).detach().cpu().contiguous()
            digest.update(values.view(-1).view(torch.uint8).numpy().data)
        if scales := getattr(weight, "quant_state", None):
            digest.update(scales.absmax.cpu().numpy().data)
    return digest.hexdigest()


def bit_sum(weight: Tensor) -> int:
    """A quick checksum, on the weight's own device, that its memory layout doesn't affect.

    It must not wrap around: halving or negating 512 floats leaves their 32-bit sum as it is.
    """
    bits = as_integers(weight)
    if bits.is_cpu and type(bits) is Tensor:  # torch would first make a widened copy.
        return int(bits.numpy().sum(dtype=np.int64))
    return int(bits.sum())


def _leave_out(model: nn.Module, state: StateDict, prefix: str, metadata: object) -> None:
    base: FrozenBase = vars(model)[KEY]
    names = {prefix + name for name in base.unchanged(model)}
    # A 4-bit weight's scales are entries under its name, such as `weight.absmax`.
    for key in list(state):
        if key in names or key.split(".weight.")[0] + ".weight" in names:
            del state[key]
    state[prefix + KEY] = {"name": base.name, "sha256": base.digest, **(base.reference or {})}


def _fill_in(model: nn.Module, state: StateDict, prefix: str, *_: object) -> None:
    base: FrozenBase = vars(model)[KEY]
    if (wanted := state.pop(prefix + KEY, None)) is None:
        return
    if wanted["sha256"] != base.digest:
        now = "that has" if wanted["name"] == base.name else f"{base.name} has"
        raise ConfigError(
            f"The {'model' if base.reference else 'adapter'} was trained on the base "
            f"{wanted['name']}, and {now} other weights now "
            f"(SHA-256 {base.digest[:12]}, not {wanted['sha256'][:12]}). Put the base back; with "
            "model=hf, model.base can name a copy of it, and model.dtype must be as in training."
        )
    for name, weight in base.unchanged(model).items():
        state.setdefault(prefix + name, weight)
    # The state may be from before the weights were unfrozen.
    if base.reference and any(prefix + name not in state for name in base.reference["weights"]):
        for name, values in _resolved(base.reference).items():
            state.setdefault(prefix + name, values)
