"""LoRA adapters through peft, and keeping the frozen weights under them out of a run's files."""

from __future__ import annotations

import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeGuard, cast

from torch import Tensor, nn

from runner.common import arguments, findings
from runner.common.tensors import deferred
from runner.errors import ConfigError, did_you_mean, import_extra
from runner.experiment.assembly.frozen_base import FrozenBase
from runner.experiment.assembly.transforms import ModelContext, ModelTransform
from runner.integrations.hf.hub import import_peft, loading_from, pinned, quietly, resolve_source

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from transformers import PreTrainedModel

PREFIX = "base_model.model."
"""What peft puts before the model's own names."""
_TASK_TYPES = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
}
_ALL, USUAL_ALPHA = "all-linear", 8


@dataclass
class Lora:
    """`model.lora`: as in peft, whose choice of `targets` for the architecture is the default."""

    r: int = 8
    alpha: float | None = None
    """By default 8, or that of the adapter that is trained further."""
    dropout: float = 0.0
    targets: str | list[str] | None = None
    """The last parts of the names of the layers to adapt, or `all-linear`."""

    def __post_init__(self) -> None:
        arguments.whole_number("model.lora.r", self.r)
        arguments.share("model.lora.dropout", self.dropout)
        if self.alpha is not None and not self.alpha > 0:
            raise ConfigError(f"model.lora.alpha must be above 0, but is {self.alpha}.")

    @property
    def layers(self) -> list[str] | None:
        return [self.targets] if isinstance(self.targets, str) else self.targets


@dataclass
class Adapter:
    """The saved adapter that `model.name` names."""

    source: str
    settings: PeftConfig
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, source: str) -> Adapter:
        peft, (name, pin) = import_peft(), resolve_source(source)
        with loading_from(source, "adapter"):
            settings = peft.PeftConfig.from_pretrained(name, **pin)
            return cls(source, settings, peft.load_peft_weights(name, "cpu", **pin))

    @property
    def head(self) -> list[Tensor]:
        """The weight and bias of the last layer, if the adapter has a classifier."""
        pattern = re.compile(r"\.(classifier|score)(\.(out_proj|\d))?\.(weight|bias)")
        return [self.weights[name] for name in sorted(filter(pattern.search, self.weights))[::-1]]

    def suits(self, model: PreTrainedModel, lora: Lora, head: str) -> bool:
        """Whether training it further gives what `model.lora` asks for."""
        own, asked = self.settings, lora.layers
        if asked == [_ALL]:  # peft has saved the layers' names in its place.
            kinds = {name: type(each).__name__ for name, each in model.base_model.named_modules()}
            asked = [name for name, kind in kinds.items() if kind.startswith(("Linear", "Conv1D"))]
        return (
            own.peft_type == "LORA"
            and (own.task_type in (None, _TASK_TYPES.get(head)) and own.r == lora.r)
            and lora.alpha in (None, own.lora_alpha)
            and (asked is None or _last_parts(asked) == _last_parts(own.target_modules))
        )

    def merged_into(self, model: PreTrainedModel) -> PreTrainedModel:
        if self.settings.is_prompt_learning:
            raise ConfigError(f"{self.source} is a learnt prompt, which no model can take in.")
        whole = merged(self.load_into(_wrapped(model, replace(self.settings, task_type=None))))
        return whole.requires_grad_()

    def load_into(self, adapted: PeftModel) -> PeftModel:
        """Load the weights. A head that the adapter lacks stays as it is."""
        peft = import_peft()
        own = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        heads = {name: weight for name, weight in own.items() if "lora_" not in name}
        with loading_from(self.source, "adapter"):
            missing, unknown = peft.set_peft_model_state_dict(adapted, heads | self.weights)
        if misfits := unknown or [name for name in missing if "lora_" in name]:
            raise ConfigError(
                f"The adapter {self.source} doesn't fit {type(unwrapped(adapted)).__name__}, as in "
                f"{misfits[0]}. Choose the task that it was trained for, or merge it into its base."
            )
        return adapted


def add_adapter(
    model: PreTrainedModel,
    lora: Lora,
    head: str,
    fresh: list[str],
    base: str | None,
    start: Adapter | None = None,
) -> PeftModel:
    """Freeze the model, but for a new head and the other `fresh` tensors, which start at random.

    `base` names where the frozen weights came from. With None they are stored like any others.
    The adapter `start` is trained further if it suits `lora`, and is otherwise merged in.
    """
    whole = {name.rpartition(".")[0] for name in fresh}
    if head == "ImageClassification":
        whole.add("classifier")
    if start and start.suits(model, lora, head):
        whole.update(start.settings.modules_to_save or ())
        settings = replace(start.settings, inference_mode=False)
    else:
        if start:
            findings.decide("The adapter differs from model.lora, so a new one trains on top.")
            model, base, start = start.merged_into(model), base and pinned(start.source), None
        targets, alpha = _targets(model, lora), lora.alpha or USUAL_ALPHA
        settings = import_peft().LoraConfig(target_modules=targets, r=lora.r, lora_alpha=alpha)
    settings.task_type, settings.lora_dropout = _TASK_TYPES.get(head), lora.dropout
    settings.modules_to_save = _outermost(whole) or None
    adapted = _wrapped(model, settings)
    if start:
        start.load_into(adapted)
    for name, module in adapted.named_modules():
        if name.endswith("modules_to_save.default") and model.dtype.itemsize < 4:
            module.float().register_forward_pre_hook(_widen_inputs)
            if name.startswith(f"{PREFIX}{model.base_model_prefix}.") and "pooler" not in name:
                module.register_forward_hook(lambda _, __, output: output.to(model.dtype))
    if base is not None:
        FrozenBase(base, fresh).attach(adapted, _base_weights(adapted, fresh))
    return adapted


def _wrapped(model: PreTrainedModel, settings: PeftConfig) -> PeftModel:
    with warnings.catch_warnings():
        # peft corrects fan_in_fan_out by itself, and `merged` takes care of tied weights.
        warnings.filterwarnings("ignore", "fan_in_fan_out|.*tie_word_embeddings|The PEFT config's")
        return cast("PeftModel", import_peft().get_peft_model(model, settings))


def merged(model: nn.Module) -> PreTrainedModel:
    """The plain transformers model that computes what `model` does. It uses `model` up."""
    if not has_adapter(model):
        return unwrapped(model)
    peft, inner = import_peft(), unwrapped(model)
    if getattr(inner, "is_quantized", False):  # Quantising the sum would round the adapter away.
        settings = model.active_peft_config
        state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        with quietly():
            inner = cast("PreTrainedModel", model.unload())
            inner.dequantize()
            model = _wrapped(inner, settings)
        peft.set_peft_model_state_dict(model, state)
    weights = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(weights.values())
    for name, weight in weights.items():
        # A tied weight would take the adapter's change to its other layers too.
        if uses[weight] > 1 and name.endswith((".base_layer.weight", ".original_module.weight")):
            model.get_submodule(name.rpartition(".")[0]).weight = nn.Parameter(weight.data.clone())
            for config in (inner.config, inner.config.get_text_config()):
                config.tie_word_embeddings = False
    return cast("PreTrainedModel", model.merge_and_unload())  # type: ignore[operator]


def plain_name(name: str) -> str:
    """What a tensor of a peft model is called in the model without the adapter."""
    wrappers = r"\.(base_layer|original_module|modules_to_save\.default)(?=\.)"
    return re.sub(wrappers, "", name.removeprefix(PREFIX))


def has_adapter(model: nn.Module) -> TypeGuard[PeftModel]:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def unwrapped(model: nn.Module) -> PreTrainedModel:
    """The transformers model, without peft's wrapper if it has one."""
    return cast("PreTrainedModel", model.get_base_model() if has_adapter(model) else model)


class PeftSupport(ModelTransform[None]):
    """Keeps the frozen base out of checkpoints, for peft models that the user's code builds."""

    def while_building(self) -> AbstractContextManager[None]:
        import_peft()
        return super().while_building()

    def set_up(self, context: ModelContext) -> None:
        context.wrapper_prefix = PREFIX
        for adapted in filter(has_adapter, context.model.modules()):
            # Other ways to start an adapter, such as PiSSA, rewrite the base.
            configs = adapted.peft_config.values()
            starts = [getattr(each, "init_lora_weights", True) for each in configs]
            name = getattr(unwrapped(adapted), "name_or_path", "")
            is_plain = all(start in (True, False, "gaussian") for start in starts)
            if name and is_plain and not FrozenBase.of(adapted):
                # A pooler that the files lack starts at random.
                weights = [each for each in _base_weights(adapted, []) if ".pooler." not in each]
                FrozenBase(name).attach(adapted, weights)


def _last_parts(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}


def _outermost(names: set[str]) -> list[str]:
    """The modules to train whole. peft takes a head only by its outermost name."""
    heads = {name.partition(".")[0] for name in names} & {"classifier", "score"}
    return sorted(heads | {name for name in names if name.partition(".")[0] not in heads})


def _widen_inputs(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.float() if each.is_floating_point() else each for each in args)


def _targets(model: PreTrainedModel, lora: Lora) -> str | list[str]:
    if (wanted := lora.layers) is None:
        usual = import_extra("peft.utils", "hf").TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        return cast("str | list[str]", usual.get(model.config.model_type, _ALL))
    if wanted == [_ALL]:
        return _ALL
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(weight := getattr(module, "weight", None), Tensor) and weight.dim() > 1
    ]
    for target in wanted or [""]:  # peft passes over a misspelt one, if another is found.
        if not any(name == target or name.endswith(f".{target}") for name in layers):
            known = dict.fromkeys([*(name.rpartition(".")[2] for name in layers), _ALL])
            raise ConfigError(
                f"model.lora.targets has '{target}', which names no layer. "
                + did_you_mean(target, known)
            )
    return wanted


def _base_weights(model: nn.Module, fresh: list[str]) -> list[str]:
    """The frozen weights from the base's files. A head that peft copies may be new instead."""
    return [
        name
        for name, weight in model.named_parameters(remove_duplicate=False)
        if type(weight) in (nn.Parameter, deferred.Deferred) or _is_4_bit(weight)
        if not weight.requires_grad and (weight.is_floating_point() or _is_4_bit(weight))
        if ".original_module." not in name
        if plain_name(name) not in fresh
    ]


def _is_4_bit(weight: Tensor) -> bool:
    return hasattr(weight, "quant_state")
