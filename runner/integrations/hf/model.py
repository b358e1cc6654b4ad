"""A Hugging Face model, with the head that the run's task needs."""

from __future__ import annotations

import copy
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from runner.common import findings
from runner.common.arguments import one_of
from runner.common.files.json_files import FORMAT, read_json, write_json
from runner.common.types import Batch
from runner.common.words import counted
from runner.data.preprocessing import Arguments, KeptFiles, Preprocessing
from runner.data.targets import Targets
from runner.errors import ConfigError, DataError
from runner.experiment.assembly.frozen_base import FrozenBase, Source, is_inside_run
from runner.integrations.hf import heads, hub, processors
from runner.integrations.hf.heads import HEADS, Head, TrainedHead, last_layer
from runner.integrations.hf.hub import base_of, loading_from
from runner.integrations.hf.lora import PREFIX, Adapter, Lora, add_adapter, unwrapped
from runner.integrations.hf.pooling import Pooling
from runner.integrations.hf.targets import TextTargets

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from runner.config import Config
    from runner.data.splits import Splits

Args = tuple[Batch, ...]
Keywords = dict[str, Batch]
Call = tuple[Args, Keywords]
BASE_FILE = "base.json"
"""In a run's `pretrained/`: the exact base of its adapter."""
FIRST_ADAPTER = "first_adapter"
"""In a run's `pretrained/`: a copy of the adapter that its own began as, or on top of."""
BASE_COPY = "base"
"""In a run's `pretrained/`: a copy of a base that would be deleted with another run."""
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def _save(
    folder: Path, model: nn.Module, arguments: Arguments, classes: list[str], task: str
) -> None:
    """Write the model's config, with the labels, so that transformers can load its weights."""
    task = str(arguments.get("head") or task)
    inner, head = unwrapped(model), HEADS.get(task, Head())
    settings = copy.deepcopy(inner.config)
    settings.architectures = [type(inner).__name__]
    if inner.can_generate():
        with loading_from(str(arguments["name"]), "config"):
            inner.generation_config.to_json_file(folder / "generation_config.json")
    elif head.gives == "labels":
        # One logit for two classes stands for the second.
        if len(classes) == settings.num_labels or (len(classes), settings.num_labels) == (2, 1):
            settings.id2label = dict(enumerate(classes[-settings.num_labels :]))
            settings.label2id = {label: number for number, label in settings.id2label.items()}
        if settings.num_labels != 1 or task != Targets.CLASS:
            settings.problem_type = head.problem_type
    settings.save_pretrained(folder)
    if pooling := Pooling.of(model):
        pooling.save(folder)
    if _needs_base(arguments) and (frozen := FrozenBase.of(model)):
        name = str(arguments["name"])
        exact = hub.pinned(str(arguments.get("base") or base_of(name) or name))
        record = {"format": FORMAT, "name": name, "base": exact, "fresh": frozen.fresh}
        write_json(folder / BASE_FILE, record)
        if is_inside_run(exact) and not (folder / BASE_COPY).exists():
            findings.decide(f"The run copies its base, as `runner rm` may delete {exact}.")
            (folder / BASE_COPY).mkdir()
            for file in filter(Path.is_file, Path(exact).iterdir()):
                shutil.copy(file, folder / BASE_COPY)
        if base_of(name):
            adapter = Adapter.read(name)
            adapter.settings.save_pretrained(str(folder / FIRST_ADAPTER))
            save_file(adapter.weights, folder / FIRST_ADAPTER / "adapter_model.safetensors")
    if not processors.has_processor(folder):
        # A user's own data may read ${model.name}, which leads to this folder in a resumed run.
        takes_images = inner.main_input_name == "pixel_values"
        save = processors.save_image_settings if takes_images else processors.save_tokenizer
        with suppress(ConfigError, OSError):
            save(str(arguments["name"]), folder)


def _needs_base(arguments: Arguments) -> bool:
    return arguments.get("lora") is not None and bool(arguments.get("pretrained", True))


def from_folder(folder: Path, arguments: Arguments) -> Arguments:
    """The arguments that build the model from what `_save` wrote."""
    # A model's own code stays where it came from.
    place: dict[str, object] = {} if arguments.get("trust_remote_code") else {"name": str(folder)}
    place["kept"] = str(folder)
    with suppress(ConfigError):  # Loading the config reports any damage.
        if len(hub.json_of(str(folder), "config.json").get("id2label", ())) == 1:
            place["outputs"] = 1
    if not (_needs_base(arguments) and (folder / BASE_FILE).exists()):
        return place | {"pretrained": False}
    kept, name = read_json(folder / BASE_FILE), str(arguments["name"])
    if (folder / BASE_COPY).is_dir():
        return place | {"base": str(folder / BASE_COPY)}
    # A folder may have moved with the run. An adapter's isn't the base.
    is_same = name == kept["name"] and not Path(name).is_dir()
    is_same |= (folder / FIRST_ADAPTER).is_dir()
    return place | {"base": arguments.get("base") or (kept["base"] if is_same else name)}


def _labels(arguments: Arguments) -> list[str]:
    """The labels of the model's trained head, in whose order readers put the data's."""
    if not arguments.get("pretrained", True):
        return []
    changes = cast("dict[str, object]", arguments.get("config") or {})
    settings = _settings(str(arguments["name"]), changes, bool(arguments.get("trust_remote_code")))
    return _trained_labels(settings, "Classification")


def _scale(arguments: Arguments, outputs: int) -> tuple[list[float], list[float]] | None:
    """The mean and deviation under which a trained head for these numbers gives its own values."""
    name, labels = str(arguments["name"]), _labels(arguments)
    adapter = _first_adapter(name, None) if arguments.get("pretrained", True) else None
    count = len(adapter.head[0]) if adapter and adapter.head else len(labels)
    if count != outputs or (count > 1 and not heads.are_ids(labels)):
        return None
    scale = hub.json_of(name, "runner.json").get("constants", {})  # What an export is scaled by.
    if "transform" in scale:
        return None
    return scale.get("mean", [0.0] * count), scale.get("std", [1.0] * count)


def _trained_labels(settings: PreTrainedConfig, kind: str) -> list[str]:
    """The labels by id, if the model was saved with a head of that kind."""
    if not any(kind in name for name in settings.architectures or ()):
        return []
    return [str(settings.id2label[key]) for key in sorted(settings.id2label, key=int)]


def pad_id_of(splits: Splits, config: Config) -> object:
    """`facts.pad_id`: what the data pads texts with. For a user's own data, the tokenizer's."""
    if splits.preprocessing and splits.preprocessing.kind != Preprocessing.kind:
        return splits.preprocessing.describe().get("pad_id")
    with suppress(ConfigError):
        source = config.settings.model.get("hf_processor")
        return source and processors.load_tokenizer(str(source)).pad_token_id
    return None


@KeptFiles(from_folder, _save, _labels, _scale)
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
    head: str | None = None,
    pad_id: int | None = None,
    kept: str | None = None,
) -> nn.Module:
    """Load a transformers model as the library's own module, so parameters keep their names.

    conf/model/hf.yaml describes the arguments. `head`, or else `task`, chooses the head.
    `input_shape` is only checked, and only the data and the task read `hf_processor`. `kept` is the
    `pretrained/` of a run whose own weights are loaded afterwards.
    """
    precision = _DTYPES[one_of("model.dtype", dtype or "fp32", _DTYPES)]
    if precision is not torch.float32 and lora is None:
        raise ConfigError(
            "model.dtype=bf16 is for the frozen weights under model.lora: weights that train "
            "would lose most updates to rounding. To compute in bf16, set trainer.precision=bf16."
        )
    transformers = hub.import_transformers()
    if lora is not None:
        hub.import_peft()  # Before a quantised base imports bitsandbytes.
    settings = _settings(name, config or {}, trust_remote_code)
    if getattr(settings, "quantization_config", None) and (lora is None or not pretrained):
        raise ConfigError(f"{name} is quantised, so only an adapter can train. Set model.lora.r=8.")
    task, pad_id = head or task, None if "pad_token_id" in (config or {}) else pad_id
    needs, hook = _prepare(name, task, settings, input_shape, pad_id)
    auto, kind = getattr(transformers, needs.auto), needs.auto.removeprefix("AutoModelFor")
    options = {"config": settings, "dtype": precision, "trust_remote_code": trust_remote_code}
    adapter = _first_adapter(name, kept) if pretrained else None
    source, trained, fresh = base or (adapter and base_of(name)) or name, None, list[str]()
    if needs.gives == "labels":
        if pretrained and not kept:
            trained = _trained_head(auto, source, options, kind, adapter)
        _set_outputs(settings, task, outputs, trained)

    if not pretrained:
        with loading_from(name, "model"):
            model = auto.from_config(**options)
    else:
        model, fresh = _read(auto, source, options, is_base=base is not None)
        body = f"{model.base_model_prefix}." if needs.gives == "labels" else ""
        _check_random_weights(name, fresh, body)
        if needs.gives == "labels":
            fresh = _set_head_aside(model, fresh, trained, adapter)
    if needs.gives == "tokens" and Path(name, "generation_config.json").is_file():
        with loading_from(name, "config"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)

    if lora is not None:
        fresh = hub.json_of(kept, BASE_FILE).get("fresh", fresh) if kept else fresh
        exact = hub.pinned(source) if pretrained else None
        model = add_adapter(model, lora, kind, fresh, exact, adapter)
    elif adapter:
        model = adapter.merged_into(model)
    elif pretrained and not trust_remote_code:
        origin = Source(reader="hf", name=hub.pinned(source), kind=type(model).__name__)
        vars(model)["weights_source"] = origin
    if needs.gives == "states":
        place = name if kept else hub.holder_of(name, "modules.json")
        Pooling(place, settings, pretrained and not kept).attach(model)
    if trained:
        vars(model)[heads.KEY] = trained
    if needs.cuts_padding:
        model.register_forward_pre_hook(hook, with_kwargs=True)
    model.packs_by_default = True  # For `loader.pack=auto`.
    return model.train()


def _prepare(
    name: str, task: str, settings: PreTrainedConfig, shape: Sequence[int] | None, pad: int | None
) -> tuple[Head, Callable[[nn.Module, Args, Keywords], Call]]:
    """Check and adjust the settings. Returns the head, and the hook that fits a batch to it."""
    head = HEADS.get(task, Head())
    # A model of text and images, such as CLIP, classifies images if it is given images.
    is_multimodal = hasattr(settings, "vision_config") and len(shape or ()) == 3
    own = settings.vision_config if is_multimodal else settings
    if channels := getattr(own, "num_channels", None):
        _check_images(name, channels, shape)
        hook = partial(_fit_channels, channels)
        return replace(head, auto="AutoModelForImageClassification"), hook
    if head.gives == "tokens":
        _check_generator(name, task, settings)
        return head, _cut_padding
    text = settings.get_text_config()  # A decoder classifies by the last token that isn't padding.
    if pad is None and (pad := getattr(text, "pad_token_id", None)) is None:
        end = getattr(text, "eos_token_id", None)  # The data pads with the end token.
        pad = end[0] if isinstance(end, list) else end
    settings.pad_token_id = text.pad_token_id = pad
    settings.use_cache = False
    with_decoder = hub.import_transformers().MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if head.gives == "states" and type(settings) in with_decoder:
        head = replace(head, auto="AutoModelForTextEncoding")
    return head, _cut_padding


def _set_outputs(
    settings: PreTrainedConfig, task: str, outputs: int | None, trained: TrainedHead | None
) -> None:
    if outputs is None:
        raise ConfigError("model.outputs can't be told from this data. Set it.")
    if trained and len(trained.labels) == 1 and (task, outputs) == (Targets.CLASS, 2):
        outputs = 1
    if trained or settings.num_labels != outputs:
        settings.id2label = {number: f"LABEL_{number}" for number in range(outputs)}
        settings.label2id = {label: number for number, label in settings.id2label.items()}


def _set_head_aside(
    model: nn.Module, fresh: list[str], trained: TrainedHead | None, adapter: Adapter | None
) -> list[str]:
    """Leave the last layer's weights for `trained` to fill in. Returns `fresh`, with that layer."""
    place, layer = last_layer(model)
    if adapter:
        adapter.weights.pop(f"{PREFIX}{place}.weight", None)
        adapter.weights.pop(f"{PREFIX}{place}.bias", None)
    elif trained and f"{place}.weight" not in fresh:
        own = [each.detach().clone() for each in layer.parameters()]
        trained.read = lambda: own
    return sorted({*fresh, f"{place}.weight"}) if trained else fresh


def _first_adapter(name: str, kept: str | None) -> Adapter | None:
    if kept:
        return Adapter.read(str(own)) if (own := Path(kept, FIRST_ADAPTER)).is_dir() else None
    return Adapter.read(name) if base_of(name) else None


def _trained_head(
    auto: type[PreTrainedModel], source: str, options: Keywords, kind: str, adapter: Adapter | None
) -> TrainedHead | None:
    """The head of the adapter, or else of the model. `options` still have the saved labels."""
    settings = copy.deepcopy(options["config"])
    labels = _trained_labels(settings, kind)
    if adapter and (own := adapter.head):
        if len(labels) != len(own[0]):
            labels = [f"LABEL_{number}" for number in range(len(own[0]))]
        return TrainedHead(labels, lambda: own)

    def read() -> list[Tensor]:
        model, _ = _read(auto, source, options | {"config": settings}, is_base=False)
        return list(last_layer(model)[1].parameters())

    return TrainedHead(labels, cache(read)) if _trained_labels(settings, "Classification") else None


def _settings(name: str, changes: dict[str, object], trust_remote_code: bool) -> PreTrainedConfig:
    auto = hub.import_transformers().AutoConfig
    with loading_from(name, "config"):
        source, options = hub.resolve_source(processors.config_source(name))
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
    asked: Keywords = {"ignore_mismatched_sizes": True, "output_loading_info": True}
    asked["use_kernels"] = None if options["trust_remote_code"] else False  # Code from the hub.
    try:
        source, revision = hub.resolve_source(name)
        with loading_from(name, "model"), hub.reading_lazily():
            model, report = auto.from_pretrained(source, **options | asked | revision)
    except ConfigError as error:
        if not is_base:
            raise
        raise ConfigError(
            f"The run holds only an adapter, and its base, {name}, can't be loaded. If that has "
            f"moved, set model.base to its new name or folder.\n{error}"
        ) from error
    # Copied out of the mapped file, where their alignment would change the last bits.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    return model, [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]


def read_pretrained(name: str, kind: str) -> dict[str, Tensor]:
    """The weights in a model's files, under the names that the class `kind` gives them."""
    model_class = getattr(hub.import_transformers(), kind)
    source, revision = hub.resolve_source(name)
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with loading_from(name, "model"):
        model, report = model_class.from_pretrained(source, **options | revision)
    fresh = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    return {k: v for k, v in model.named_parameters(remove_duplicate=False) if k not in fresh}


def _check_generator(name: str, task: str, settings: PreTrainedConfig) -> None:
    """Refuse a model that transformers would build half of, or that sees the token to predict."""
    has_encoder = bool(getattr(settings, "is_encoder_decoder", False))
    masked = hub.import_transformers().MODEL_FOR_MASKED_LM_MAPPING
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
