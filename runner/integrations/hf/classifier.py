"""A Hugging Face text or image model, with a head for the run's targets."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from runner.common.kept_files import Arguments, KeptFiles
from runner.common.targets import Targets
from runner.common.types import Batch
from runner.errors import ConfigError, DataError, import_extra, warn
from runner.integrations.hf.hub import loading_from, resolve_source
from runner.integrations.hf.processors import has_processor, save_image_settings, save_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Args = tuple[Batch, ...]
Keywords = dict[str, Batch]
_PROBLEM_TYPES: dict[str, str] = {
    Targets.CLASS: "single_label_classification",
    Targets.LABELS: "multi_label_classification",
    Targets.NUMBERS: "regression",
}


def _save(
    folder: Path, model: PreTrainedModel, arguments: Arguments, classes: list[str], task: str
) -> None:
    """With the labels, for those who load the run's weights with transformers."""
    settings = copy.deepcopy(model.config)
    settings.architectures = [type(model).__name__]
    if len(classes) == arguments["outputs"]:
        settings.id2label = dict(enumerate(classes))
        settings.label2id = {label: number for number, label in enumerate(classes)}
    if arguments["outputs"] != 1 or task != Targets.CLASS:
        settings.problem_type = _PROBLEM_TYPES.get(task)
    settings.save_pretrained(folder)
    if not has_processor(folder):
        # A user's own data may read ${model.name}, which leads to this folder in a resumed run.
        takes_images = model.main_input_name == "pixel_values"
        save = save_image_settings if takes_images else save_tokenizer
        with suppress(ConfigError, OSError):
            save(str(arguments["name"]), folder)


def _from_folder(folder: Path, arguments: Arguments) -> Arguments:
    if arguments.get("trust_remote_code"):  # The model's code stays where it came from.
        return {"pretrained": False}
    return {"pretrained": False, "name": str(folder)}


@KeptFiles(_from_folder, _save)
def load_classifier(
    name: str,
    outputs: int,
    input_shape: Sequence[int] | None = None,
    pretrained: bool = True,
    hf_processor: str | None = None,
    config: dict[str, object] | None = None,
    trust_remote_code: bool = False,
) -> nn.Module:
    """The library's own module, so that parameters keep their names.

    Args:
        name: A name on the hub, `name@revision`, or a folder made by `save_pretrained`.
        outputs: The size of the head.
        input_shape: Of one sample, which is checked against an image model.
        pretrained: False takes the architecture with random weights.
        hf_processor: Whose tokenizer or image settings to use. Only the data's config reads it.
        config: Changes to the model's config.json.
        trust_remote_code: Whether to run Python code that comes with the model.
    """
    transformers = import_extra("transformers", "hf")
    source, options = resolve_source(name)
    loading = options | {"trust_remote_code": trust_remote_code}
    with loading_from(name, "config"):
        settings = transformers.AutoConfig.from_pretrained(source, **loading)
    for key, value in (config or {}).items():
        if not hasattr(settings, key):
            raise ConfigError(f"model.config.{key} is no setting of {name}. See its config.json.")
        setattr(settings, key, value)
    if settings.num_labels != outputs:
        settings.num_labels = outputs
    # A model of both, such as CLIP, classifies images if it is given images.
    has_both = hasattr(settings, "vision_config") and len(input_shape or ()) == 3
    hook: Callable[[nn.Module, Args, Keywords], tuple[Args, Keywords]] = _cut_padding
    if channels := getattr(settings.vision_config if has_both else settings, "num_channels", None):
        auto, hook = transformers.AutoModelForImageClassification, partial(_fit_channels, channels)
        _check_images(name, channels, input_shape)
    else:
        auto = transformers.AutoModelForSequenceClassification
        if getattr(settings, "pad_token_id", None) is None:  # The data pads with the end token.
            end = getattr(settings, "eos_token_id", None)
            settings.pad_token_id = end[0] if isinstance(end, list) else end
        settings.use_cache = False
    with loading_from(name, "model"):
        if pretrained:
            model, report = auto.from_pretrained(
                source,
                config=settings,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=None if trust_remote_code else False,  # They are code from the hub.
                **loading,
            )
            # Copied out of the mapped file, where their alignment would change the last bits.
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
            fresh = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
            _warn_of_random_weights(name, fresh, f"{model.base_model_prefix}.")
        else:
            model = auto.from_config(
                settings, dtype=torch.float32, trust_remote_code=trust_remote_code
            )
    model.register_forward_pre_hook(hook, with_kwargs=True)
    return model.train()


def _warn_of_random_weights(name: str, fresh: list[str], body: str) -> None:
    if fresh := sorted(key for key in fresh if key.startswith(body) and "pooler" not in key):
        warn(
            f"{name} has no fitting weights for {len(fresh)} tensors besides the head, such as "
            f"{fresh[0]}. They start at random."
        )


def _check_images(name: str, channels: int, shape: Sequence[int] | None) -> None:
    if shape is not None and (len(shape) != 3 or shape[0] not in (1, channels)):
        raise ConfigError(
            f"model.name is {name}, which takes images shaped ({channels}, height, width), but a "
            f"sample has shape {tuple(shape)}. Use data=images, or a text model."
        )


def _fit_channels(
    channels: int, model: nn.Module, args: Args, kwargs: Keywords
) -> tuple[Args, Keywords]:
    """Grey images, such as MNIST's, are repeated in each channel."""
    if args and args[0].shape[1] == 1:
        args = (args[0].expand(-1, channels, -1, -1), *args[1:])
    return args, kwargs


def _cut_padding(model: nn.Module, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
    """Rows are stored at one length, but a batch costs only as much as its longest text."""
    if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
        raise DataError(
            "model.name is a text model, but the data gives numbers, not tokens. "
            "Use data=table with a column of text, or an image model."
        )
    mask = kwargs.get("attention_mask")
    if args or mask is None or mask.dim() != 2 or torch.compiler.is_compiling():
        return args, kwargs
    length = int((mask.any(0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).max())
    return args, {
        key: value[:, : max(1, length)].contiguous()
        if isinstance(value, Tensor) and value.shape == mask.shape
        else value
        for key, value in kwargs.items()
    }
