"""`init_from` where one run has a LoRA adapter, and the other has none or another."""

import shlex
from pathlib import Path

from torch import nn

from runner.common import findings
from runner.common.signatures import signature
from runner.common.tensors import rng
from runner.common.trees import lookup
from runner.common.types import Batch, StateDict
from runner.config import Config
from runner.errors import ConfigError
from runner.experiment.assembly.frozen_base import KEY, FrozenBase
from runner.experiment.assembly.transforms import ModelTransform
from runner.experiment.assembly.warm_start import WarmStart, load_weights
from runner.integrations.hf import lora
from runner.integrations.hf.hub import base_of
from runner.integrations.hf.model import FIRST_ADAPTER, from_folder, load_model
from runner.store.run_folder import RunFolder

_TARGET = f"{load_model.__module__}.load_model"


class AcrossAdapters(ModelTransform[None]):
    """An adapter that the model doesn't have is merged, and whole weights go under the model's.

    Weights that differ from the base's files are stored with the run, so it needs no other run.
    """

    def translate(
        self, weights: StateDict, file: Path, model: nn.Module, config: Config
    ) -> StateDict:
        own, old = model.state_dict(), WarmStart(RunFolder(file.absolute().parent.parent))
        theirs, ours = _adapter_shapes(weights), _adapter_shapes(own)
        if not (lora.has_adapter(model) or (theirs and not ours and hasattr(model, "base_model"))):
            return weights
        is_built_here = lookup(old.config, "model._target_", None) == _TARGET
        is_same = theirs == ours and (not is_built_here or _has_same_scale(old, config))
        left_out = base.unchanged(model) if (base := FrozenBase.of(model)) else {}
        if is_same and left_out.keys().isdisjoint(weights):
            return weights
        if config.settings.trainer.strategy == "fsdp" or getattr(model, "is_quantized", False):
            raise _refusal(old, "FSDP and a quantised model read their base only from model.name")
        if is_same or (theirs and not is_built_here):
            return weights
        if theirs:
            weights = _merged(old, file, config)
            findings.decide("The adapter of init_from is merged into the weights.")
        if ours:
            findings.decide("A new adapter trains on top of init_from, which this run stores too.")
        _check_ties(old, model, weights)
        names = {key: lora.plain_name(key) for key in own | left_out}
        taken = {key: weights[name] for key, name in names.items() if name in weights}
        unused = {key: weights[key] for key in weights.keys() - names.values()}
        # With the base's entry, the base's own weights would fill any gap unnoticed.
        new = [*ours, KEY] if base and left_out.keys() <= taken.keys() else ours
        return {key: own[key] for key in new} | taken | unused


def _has_same_scale(old: WarmStart, config: Config) -> bool:
    """Whether the adapters have one `alpha`. That of an adapter in `model.name` is its own."""
    trees = old.config, config.shown
    before, name = (str(lookup(each, "model.name", "")) for each in trees)
    alphas = {lookup(each, "model.lora.alpha", None) or lora.USUAL_ALPHA for each in trees}
    if name != before and ((old.folder.pretrained / FIRST_ADAPTER).is_dir() or base_of(name)):
        return False
    return len(alphas) == 1


def _adapter_shapes(weights: StateDict) -> dict[str, tuple[int, ...]]:
    return {key: tuple(weights[key].shape) for key in weights if ".lora_" in str(key)}


def _merged(old: WarmStart, file: Path, config: Config) -> StateDict:
    """The old run's weights with its adapter merged in, under a plain model's names."""
    stored: Batch = lookup(old.config, "model", None)
    given = {key: stored[key] for key in stored.keys() & signature(load_model).parameters}
    given["trust_remote_code"] = config.settings.model.get("trust_remote_code", False)
    given["base"] = config.settings.model.get("base") or given.get("base")
    given |= from_folder(old.folder.pretrained, given)
    given["task"], given["lora"] = old.fact("task"), lora.Lora(**stored["lora"])
    with rng.fork_rng(0):
        model = load_model(**given)
    load_weights(model, file)
    pooling = {key: each for key, each in model.state_dict().items() if key.startswith("pooling.")}
    # Merging in 16 bits would round much of the adapter away.
    whole = lora.merged(model if getattr(model, "is_quantized", False) else model.float())
    return whole.state_dict() | pooling


def _check_ties(old: WarmStart, model: nn.Module, weights: StateDict) -> None:
    firsts: dict[nn.Parameter, str] = {}
    for key, weight in model.named_parameters(remove_duplicate=False):
        if (name := lora.plain_name(key)) in weights:
            first = firsts.setdefault(weight, name)
            if first != name and not weights[first].equal(weights[name]):
                raise _refusal(old, f"its {first} and {name} differ, and here they are tied")


def _refusal(old: WarmStart, cause: str) -> ConfigError:
    run = shlex.quote(str(old.folder.path)) if old.folder.is_run else "RUN"
    return ConfigError(
        f"This model can't start from init_from: {cause}. Run `runner export {run} --format hf -o "
        "first`, and set model.name=first in place of init_from."
    )
