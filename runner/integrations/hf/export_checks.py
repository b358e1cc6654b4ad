"""Opening an exported folder as its users would, and comparing what it gives with the run."""

from __future__ import annotations

import importlib
import importlib.util
import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from runner.common.signatures import signature
from runner.common.tensors import rng
from runner.common.types import Batch
from runner.errors import ConfigError, DataError, RunnerError, import_extra
from runner.inference.export import TOLERANCE, ExportError, first_line, random_input, silenced
from runner.inference.load import Trained
from runner.integrations.hf import processors
from runner.integrations.hf.lora import unwrapped
from runner.tasks import batches

TEXTS = ["Why?", "Grüße aus 東京, 12.5%!", "the card was charged twice, so please help me with it"]
"""What an export is tried on. The lengths differ, so that padding counts."""
_COARSE_TOLERANCE, _ROUNDING = 0.1, torch.finfo(torch.bfloat16).eps
_MOST_TOKENS = 24


@dataclass
class Opening:
    """One way to open an exported folder. A decoder's `complete_export` may add another."""

    module: str
    """What the code needs imported. If that isn't installed, the code is not tried."""
    code: Callable[[str], str]
    """The expression that opens the given folder. The same text is printed, and run."""
    wanted: Tensor
    """What the run gives."""
    outputs: Callable[[Batch], Tensor]
    """The same, from what the code has opened."""
    is_coarse: bool = False
    """Whether the weights have 16 bits or fewer, where the order of sums moves the outputs."""
    unadapted: Tensor | None = None
    """What the run gives without its adapter, whose effect may be within the tolerance."""

    def check(self, folder: Path) -> float | None:
        """The difference from the run. Raises if it is too large, or if the code fails."""
        top = self.module.partition(".")[0]
        if top != "__main__" and not importlib.util.find_spec(top):
            return None
        try:
            with silenced(), torch.no_grad():
                importlib.import_module(self.module)
                modules = {name: importlib.import_module(name) for name in (top, "transformers")}
                found = self.outputs(eval(self.code(str(folder)), modules))
        except RunnerError:
            raise
        except Exception as error:
            raise ExportError(f"{top} fails on the folder. {first_line(error)}") from error
        advice = "A folder holds the weights and the config, but no hook or layer that code adds."
        return self.compare(found, f"opened by {top}", advice)

    def compare(self, found: Tensor, when: str, advice: str) -> float:
        """The difference from the run. Raises if it is too large."""
        if found.shape != self.wanted.shape:
            shapes = f"{tuple(found.shape)}, not {tuple(self.wanted.shape)}"
            raise ExportError(f"{when}, its outputs have the shape {shapes}", advice)
        if self.wanted.isnan().any():
            raise ExportError("the run's own model gives NaN, so nothing can be compared with it")
        apart = _distance(found, self.wanted)
        if not apart <= (_COARSE_TOLERANCE if self.is_coarse else TOLERANCE):
            raise ExportError(f"{when}, its outputs are {apart:.2%} off the run's", advice)
        if self.unadapted is not None and apart > _ROUNDING + _distance(found, self.unadapted):
            raise ExportError(f"{when}, its outputs are nearer the base's than the run's", advice)
        return apart


def _distance(found: Tensor, wanted: Tensor) -> float:
    """The root mean square of the difference, relative to that of `wanted` if that is above 1."""
    finite = wanted.isfinite()  # Some models rule tokens out with -inf.
    wanted, found = wanted[finite].double(), found[finite].double()
    return float(((found - wanted).square().mean() / wanted.square().mean().clamp(1)).sqrt())


def unadapted_outputs(model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor | None:
    """The outputs with the LoRA layers off, and a trained head on. None without such layers."""
    layers: list[Batch] = [each for each in model.modules() if hasattr(each, "lora_A")]
    with ExitStack() as stack:
        for layer in layers:
            layer.enable_adapters(False)
            stack.callback(layer.enable_adapters, True)
        return outputs_of(model, inputs) if layers else None


def outputs_of(model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
    """The logits, or else the last states, without those of the padding."""
    inner, given = unwrapped(model), dict(inputs)
    if inner.config.is_encoder_decoder and inner.can_generate() and "input_ids" in given:
        given["decoder_input_ids"] = given["input_ids"]
    with torch.no_grad():
        output = model(**given)
    values = getattr(output, "last_hidden_state", None)
    values = batches.main_output(output) if values is None else values
    mask = given.get("attention_mask")
    if mask is not None and values.shape[:-1] == mask.shape:
        values = values[mask.bool()]
    return values.float()


def example_inputs(trained: Trained, folder: Path) -> tuple[dict[str, Tensor], str | None]:
    """Inputs to compare on, and the Auto class that makes them, if `folder` has files for one.

    Those files are first given the run's own settings, and checked.
    """
    inner, reader = unwrapped(trained.model), trained.preprocessing
    if reader and reader.kind == "images" and (pixels := _fit_image_processor(trained, folder)):
        return pixels, "AutoImageProcessor"
    if reader:  # The base model's settings are not this run's.
        (folder / processors.IMAGE_SETTINGS).unlink(missing_ok=True)
    has_tokenizer = (folder / "tokenizer.json").exists() and inner.main_input_name == "input_ids"
    if has_tokenizer and (tokens := _fit_tokenizer(trained, folder)):
        return tokens, "AutoTokenizer"
    try:
        specs, by_keyword = trained.model_inputs("runner export")
    except DataError:  # Only the run's task can take its batches apart.
        return inner.dummy_inputs, None
    names = specs if by_keyword else signature(inner.forward).parameters
    named = zip(names, specs.values(), strict=False)
    with rng.fork_rng(0):
        inputs = {name: random_input(name, spec, 2, {}) for name, spec in named}
    if "pixel_values" in inputs and getattr(inner.config, "num_channels", None) == 3:
        inputs["pixel_values"] = inputs["pixel_values"].expand(-1, 3, -1, -1)  # It may be grey.
    return inputs, None


def _fit_tokenizer(trained: Trained, folder: Path) -> dict[str, Tensor] | None:
    inner, reader = unwrapped(trained.model), trained.preprocessing
    own = processors.load_tokenizer(str(trained.run.folder.pretrained))
    sides: dict[str, object] = {"padding_side": "right", "truncation_side": "right"}
    if not inner.can_generate():  # A plain call must then pad and cut as training did.
        file = folder / "tokenizer_config.json"
        length = reader and reader.describe().get("max_length")
        limit = {"model_max_length": length} if length else {}
        file.write_text(json.dumps(json.loads(file.read_bytes()) | sides | limit, indent=2))
    try:
        exported = processors.load_tokenizer(str(folder))
    except ConfigError as error:
        raise ExportError(f"its tokenizer fails to load. {first_line(error)}") from error
    if own.pad_token_id is None:
        return None
    vars(own).update(sides)
    vars(exported).update(sides if inner.can_generate() else {})
    positions = getattr(inner.config, "max_position_embeddings", None) or 0
    most = positions if 0 < positions < _MOST_TOKENS else _MOST_TOKENS
    options = {"padding": True, "truncation": True, "max_length": most, "return_tensors": "pt"}
    wanted, found = (dict(tokenizer(TEXTS, **options)) for tokenizer in (own, exported))
    is_same = all(name in found and found[name].equal(ids) for name, ids in wanted.items())
    if not is_same or exported.chat_template != own.chat_template:
        raise ExportError("its tokenizer, as AutoTokenizer opens it, differs from the run's")
    # A run on files of ids may have a smaller vocabulary than its architecture's tokenizer.
    return found if found["input_ids"].max() < inner.config.get_text_config().vocab_size else None


def _fit_image_processor(trained: Trained, folder: Path) -> dict[str, Tensor] | None:
    """A picture's pixels, if the base's processor or a plain one can prepare it as the run does."""
    assert trained.preprocessing
    shades = np.linspace(0, 120, 90)[:, None] + np.linspace(0, 130, 120)
    picture, file = Image.fromarray(shades.astype(np.uint8)).convert("RGB"), folder / "example.png"
    picture.save(file)
    wanted = next(trained.preprocessing.inputs(file, 1)).values
    file.unlink()
    own = cast("processors.ImageSettings", trained.preprocessing.describe())
    for is_rewritten in (False, True):
        if is_rewritten:
            (folder / processors.IMAGE_SETTINGS).write_text(json.dumps(_plain_processor(own)))
        with silenced(), suppress(OSError, ValueError, ImportError):
            auto = import_extra("transformers", "hf").AutoImageProcessor
            found = auto.from_pretrained(folder)(picture, return_tensors="pt")["pixel_values"]
            # Resizing before or after the crop moves the picture by a fraction of a pixel.
            limit = wanted.std() * (0.01 + 1 / min(own["size"]))
            if found.shape[2:] == wanted.shape[2:] and (found - wanted).abs().mean() < limit:
                return {"pixel_values": found}
    return None


def _plain_processor(own: processors.ImageSettings) -> dict[str, object]:
    size, crops = dict(zip(("height", "width"), own["size"], strict=True)), own["resize"] == "crop"
    shorter = round(min(own["size"]) / own["crop_fraction"])
    mean, std = (np.resize(own[key], 3).tolist() for key in ("mean", "std"))
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": shorter} if crops else size,
        "do_center_crop": crops,
        "crop_size": size,
        "resample": Image.Resampling[own["resample"].upper()].value,
        "image_mean": mean,
        "image_std": std,
    }
