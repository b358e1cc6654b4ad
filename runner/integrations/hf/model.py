"""A Hugging Face model, with the head that the run's task needs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.arguments import one_of
from runner.common.files.json_files import FORMAT, read_json, write_json
from runner.common.types import Batch
from runner.common.words import counted
from runner.data.preprocessing import Arguments, KeptFiles
from runner.data.targets import Targets
from runner.errors import ConfigError, DataError, import_extra
from runner.integrations.hf.hub import loading_from, pinned, reading_lazily, resolve_source
from runner.integrations.hf.lora import Lora, add_adapter, unwrapped
from runner.integrations.hf.pooling import Pooling
from runner.integrations.hf.processors import has_processor, save_image_settings, save_tokenizer
from runner.integrations.hf.targets import TextTargets

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Args = tuple[Batch, ...]
Keywords = dict[str, Batch]
Call = tuple[Args, Keywords]
BASE_FILE = "base.json"
"""In a run's `pretrained/`: the exact base of its adapter."""
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Head:
    """What a kind of target needs of a model."""

    auto: str = "AutoModelForSequenceClassification"
    """The class of transformers that builds it."""
    gives: Literal["labels", "tokens", "states"] = "labels"
    """Scores for `model.outputs` labels, scores for the vocabulary, or the body's own output."""
    cuts_padding: bool = True
    """False where the labels are as long as the padded inputs."""
    problem_type: str | None = None


_CAUSAL = Head("AutoModelForCausalLM", "tokens", cuts_padding=False)
_HEADS: dict[str, Head] = {
    Targets.CLASS: Head(problem_type="single_label_classification"),
    Targets.LABELS: Head(problem_type="multi_label_classification"),
    Targets.NUMBERS: Head(problem_type="regression"),
    TextTargets.CONTINUATION: _CAUSAL,
    TextTargets.PREFERENCE: _CAUSAL,
    TextTargets.NEXT_TOKENS: Head("AutoModelForCausalLM", "tokens"),
    TextTargets.TEXT: Head("AutoModelForSeq2SeqLM", "tokens", cuts_padding=False),
    TextTargets.TAGS: Head("AutoModelForTokenClassification", cuts_padding=False),
    TextTargets.EMBEDDING: Head("AutoModel", "states"),
}


def _save(
    folder: Path, model: nn.Module, arguments: Arguments, classes: list[str], task: str
) -> None:
    """Write the model's config, with the labels, so that transformers can load its weights."""
    inner, head = unwrapped(model), _HEADS.get(task, Head())
    settings = copy.deepcopy(inner.config)
    settings.architectures = [type(inner).__name__]
    if inner.can_generate():
        with loading_from(str(arguments["name"]), "config"):
            inner.generation_config.to_json_file(folder / "generation_config.json")
    elif head.gives == "labels":
        if len(classes) == arguments["outputs"]:
            settings.id2label = dict(enumerate(classes))
            settings.label2id = {label: number for number, label in enumerate(classes)}
        if arguments["outputs"] != 1 or task != Targets.CLASS:
            settings.problem_type = head.problem_type
    settings.save_pretrained(folder)
    if pooling := Pooling.of(model):
        pooling.save(folder)
    if _needs_base(arguments):
        name = str(arguments["name"])
        exact = pinned(str(arguments.get("base") or name))
        write_json(folder / BASE_FILE, {"format": FORMAT, "name": name, "base": exact})
    if not has_processor(folder):
        # A user's own data may read ${model.name}, which leads to this folder in a resumed run.
        takes_images = inner.main_input_name == "pixel_values"
        save = save_image_settings if takes_images else save_tokenizer
        with suppress(ConfigError, OSError):
            save(str(arguments["name"]), folder)


def _needs_base(arguments: Arguments) -> bool:
    return arguments.get("lora") is not None and bool(arguments.get("pretrained", True))


def _from_folder(folder: Path, arguments: Arguments) -> Arguments:
    """The arguments that build the model from what `_save` wrote."""
    # A model's own code stays where it came from.
    place = {} if arguments.get("trust_remote_code") else {"name": str(folder)}
    if not (_needs_base(arguments) and (folder / BASE_FILE).exists()):
        return place | {"pretrained": False}
    kept, name = read_json(folder / BASE_FILE), str(arguments["name"])
    is_same = name == kept["name"] and not Path(name).is_dir()
    return place | {"base": arguments.get("base") or (kept["base"] if is_same else name)}


@KeptFiles(_from_folder, _save)
def load_model(
    name: str,
    task: Targets | str,
    outputs: int | None = None,
    input_shape: Sequence[int] | None = None,
    pretrained: bool = True,
    hf_processor: str | None = None,
    config: dict[str, object] | None = None,
    trust_remote_code: bool = False,
    lora: Lora | None = None,
    dtype: str | None = None,
    base: str | None = None,
) -> nn.Module:
    """Load a transformers model as the library's own module, so parameters keep their names.

    conf/model/hf.yaml describes the arguments. `task` chooses the head, `input_shape` is only
    checked, and only the data and the task read `hf_processor`.
    """
    precision = _DTYPES[one_of("model.dtype", dtype or "fp32", _DTYPES)]
    if precision is not torch.float32 and lora is None:
        raise ConfigError(
            "model.dtype=bf16 is for the frozen weights under model.lora: weights that train "
            "would lose most updates to rounding. To compute in bf16, set trainer.precision=bf16."
        )
    transformers = import_extra("transformers", "hf")
    settings = _settings(name, config or {}, trust_remote_code)
    head = _HEADS.get(task, Head())
    writes = head.gives == "tokens"
    if head.gives == "labels" and outputs is None:
        raise ConfigError("model.outputs can't be told from this data. Set it.")
    if head.gives == "labels" and settings.num_labels != outputs:
        settings.num_labels = outputs
    # A model of text and images, such as CLIP, classifies images if it is given images.
    is_multimodal = hasattr(settings, "vision_config") and len(input_shape or ()) == 3
    hook: Callable[[nn.Module, Args, Keywords], Call] = _cut_padding
    if channels := getattr(
        settings.vision_config if is_multimodal else settings, "num_channels", None
    ):
        head = replace(head, auto="AutoModelForImageClassification")
        hook = partial(_fit_channels, channels)
        _check_images(name, channels, input_shape)
    elif writes:
        _check_generator(name, task, settings)
    else:
        if getattr(settings, "pad_token_id", None) is None:  # The data pads with the end token.
            end = getattr(settings, "eos_token_id", None)
            settings.pad_token_id = end[0] if isinstance(end, list) else end
        settings.use_cache = False
    pooling = None
    if head.gives == "states":  # With a `base`, the run's own weights are loaded afterwards.
        pooling = Pooling(name, settings, pretrained and base is None)
        if type(settings) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            head = replace(head, auto="AutoModelForTextEncoding")
    auto, fresh = getattr(transformers, head.auto), list[str]()
    options = {"config": settings, "dtype": precision, "trust_remote_code": trust_remote_code}
    if pretrained:
        model, fresh = _read(auto, base or name, options, is_base=base is not None)
        body = f"{model.base_model_prefix}." if head.gives == "labels" else ""
        _check_random_weights(name, fresh, body)
    else:
        with loading_from(name, "model"):
            model = auto.from_config(**options)
    if writes and (kept := Path(name, "generation_config.json")).is_file():
        with loading_from(name, "config"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(kept.parent)
    if lora is not None:
        exact = pinned(base or name) if pretrained else None
        model = add_adapter(model, lora, head.auto.removeprefix("AutoModelFor"), fresh, exact)
    if pooling:
        pooling.attach(model)
    if head.cuts_padding:
        model.register_forward_pre_hook(hook, with_kwargs=True)
    model.packs_by_default = True  # For `loader.pack=auto`.
    return model.train()


def _settings(name: str, changes: dict[str, object], trust_remote_code: bool) -> PreTrainedConfig:
    source, options = resolve_source(name)
    with loading_from(name, "config"):
        auto = import_extra("transformers", "hf").AutoConfig
        settings = auto.from_pretrained(source, trust_remote_code=trust_remote_code, **options)
    for key, value in changes.items():
        if not hasattr(settings, key):
            raise ConfigError(f"model.config.{key} is no setting of {name}. See its config.json.")
        setattr(settings, key, value)
    return settings


def _read(
    auto: type[PreTrainedModel], name: str, options: Keywords, is_base: bool
) -> tuple[PreTrainedModel, list[str]]:
    """The model, and the tensors for which the files have nothing that fits."""
    try:
        source, revision = resolve_source(name)
        with loading_from(name, "model"), reading_lazily():
            model, report = auto.from_pretrained(
                source,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                # Kernels are code from the hub.
                use_kernels=None if options["trust_remote_code"] else False,
                **options | revision,
            )
    except ConfigError as error:
        if not is_base:
            raise
        raise ConfigError(
            f"The run holds only an adapter, and its base, {name}, can't be loaded. If that has "
            "moved, set model.base to its new name or folder."
        ) from error
    # Copied out of the mapped file, where their alignment would change the last bits.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    return model, [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]


def _check_generator(name: str, task: str, settings: PreTrainedConfig) -> None:
    """Refuse a model that transformers would build half of, or that sees the token to predict."""
    has_encoder = bool(getattr(settings, "is_encoder_decoder", False))
    masked = import_extra("transformers", "hf").MODEL_FOR_MASKED_LM_MAPPING
    if not has_encoder and type(settings) in masked and not getattr(settings, "is_decoder", False):
        raise ConfigError(
            f"{name} is an encoder: it reads text and can't write it. Choose a model that "
            "generates, or task=classification or task=tagging."
        )
    if has_encoder and task != TextTargets.TEXT:
        raise ConfigError(f"{name} has an encoder, so it needs task={TextTargets.TEXT}.")
    if not has_encoder and task == TextTargets.TEXT:
        raise ConfigError(f"{name} has no encoder, so it needs task={TextTargets.CONTINUATION}.")


def _check_random_weights(name: str, fresh: list[str], body: str) -> None:
    """Fail if a tensor whose name starts with `body` is not pretrained. A head needn't be."""
    if fresh := sorted(key for key in fresh if key.startswith(body) and "pooler" not in key):
        findings.fail(
            "random_weights",
            f"{name} has no fitting weights for {counted(len(fresh), 'tensor')} that this task "
            f"needs, such as {fresh[0]}, which would start at random. Check model.name and "
            "model.config, or train from scratch with model.pretrained=false.",
        )


def _check_images(name: str, channels: int, shape: Sequence[int] | None) -> None:
    if shape is not None and (len(shape) != 3 or shape[0] not in (1, channels)):
        raise ConfigError(
            f"model.name is {name}, which takes images shaped ({channels}, height, width), but a "
            f"sample has shape {tuple(shape)}. Use data=images, or a text model."
        )


def _fit_channels(channels: int, model: nn.Module, args: Args, kwargs: Keywords) -> Call:
    """Repeat a grey image, such as MNIST's, in each of the model's channels."""
    if args and args[0].shape[1] == 1:
        args = (args[0].expand(-1, channels, -1, -1), *args[1:])
    return args, kwargs


def _cut_padding(model: nn.Module, args: Args, kwargs: Keywords) -> Call:
    """Cut a batch to its longest text, as all rows are stored at one length."""
    if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
        raise DataError(
            "model.name is a text model, but the data gives numbers, not tokens. "
            "Use data=table with a column of text, or an image model."
        )
    mask = kwargs.get("attention_mask")
    if args or mask is None or mask.dim() != 2 or torch.compiler.is_compiling():
        return args, kwargs
    length = int((mask.any(0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).max())
    padded = [k for k, v in kwargs.items() if isinstance(v, Tensor) and v.shape == mask.shape]
    return args, kwargs | {key: kwargs[key][:, : max(1, length)].contiguous() for key in padded}
