"""runner export --format hf and --adapter: a folder that transformers' `from_pretrained` opens."""

from __future__ import annotations

import copy
import gc
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from runner.common.files.json_files import FORMAT, to_json
from runner.common.files.paths import local_path, size_of
from runner.data.preprocessing import Description
from runner.display.board import settings_table
from runner.display.output import Output
from runner.errors import ConfigError, UserError, import_extra
from runner.experiment.assembly.frozen_base import FrozenBase
from runner.inference.export import ExportError
from runner.inference.exporters import Exporter, format_by_suffix
from runner.inference.load import load
from runner.inference.output_files import scratch_folder
from runner.inference.reopen import Reopened
from runner.integrations.hf.export_checks import (
    Opening,
    example_inputs,
    outputs_of,
    unadapted_outputs,
)
from runner.integrations.hf.generation import Generator
from runner.integrations.hf.hub import base_of, quietly
from runner.integrations.hf.lora import has_adapter, merged, unwrapped
from runner.integrations.hf.model import BASE_COPY, BASE_FILE, FIRST_ADAPTER
from runner.integrations.hf.model_card import model_card

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import GenerationConfig, PreTrainedModel

_CONFIG = "config.json"
_LABEL_SETTINGS = ("id2label", "label2id", "problem_type")
_AUTO_CLASSES = {
    "ForCausalLM": ("FOR_CAUSAL_LM_", "text-generation"),
    "ForSeq2SeqLM": ("FOR_SEQ_TO_SEQ_CAUSAL_LM_", "text-generation"),
    "ForSequenceClassification": ("FOR_SEQUENCE_CLASSIFICATION_", "text-classification"),
    "ForTokenClassification": ("FOR_TOKEN_CLASSIFICATION_", "token-classification"),
    "ForImageClassification": ("FOR_IMAGE_CLASSIFICATION_", "image-classification"),
    "": ("", "feature-extraction"),
}
"""For each `AutoModel`, the name of its mapping to models, and the hub's name for the task."""
_FROM_ROWS = ("system", "tools", "chat_template_kwargs")
"""Entries of the usage that come from the user's data, and so stay out of the model card."""


class FolderExporter(Exporter):
    """The whole model, with any adapter merged in. It is kept only if it gives the run's outputs.

    A decoder with `complete_export(trained, folder) -> Opening` may add another library's files.
    That is called once the tokenizer is in the folder, and before an adapter is merged.
    """

    keeps_adapter = False

    def export(self, opened: Reopened, output: Output) -> dict[str, object]:
        if self.options.predictions:
            raise ConfigError("--predictions needs --format pt2 or onnx.")
        path = local_path(self.options.file or "model", "-o")
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} exists already. Give -o a new or empty folder.")
        with scratch_folder(path, opened.run) as scratch:
            made, checked = scratch / "model", {}
            openings, about, usage = self._write(opened, made, path.absolute().name, output)
            for opening in openings:
                gc.collect()  # Only one model at a time is in memory.
                if (apart := opening.check(made)) is not None:
                    checked[opening.module] = apart
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():  # Keep the folder itself: someone may be working in it.
                for file in made.iterdir():
                    file.replace(path / file.name)
            else:
                made.replace(path)
        base, calls = about["base"], [each.code(str(path)) for each in openings]
        lines = {
            "weights": about.pop("title"),
            "holds": f"an adapter for {base}" if base else "the whole model",
            "open with": "\n".join(calls),
            **_usage_lines(usage),
            "checked": "\n".join(f"by {k}: within {v:.1e} of the run" for k, v in checked.items()),
            "folder": f"{path} ({size_of(path) / 1e6:,.2f} MB)",
        }
        output.show(settings_table("Export", lines))
        found = {"open_with": calls[0], "checked": checked, "output": str(path.absolute())}
        return about | usage | found

    def _write(
        self, opened: Reopened, folder: Path, name: str, output: Output
    ) -> tuple[list[Opening], Description, Description]:
        """Fill the folder. The openings, description and usage don't refer to the run's model."""
        trained = load(opened, {"loader.pack": False, "trainer.device": "cpu"})
        model, inner, base = trained.model, unwrapped(trained.model), self._base(trained.model)
        reader, decoder = trained.preprocessing, trained.make_decoder()
        if (kept := opened.run.folder.pretrained).is_dir():
            ignored = shutil.ignore_patterns(BASE_COPY, BASE_FILE, FIRST_ADAPTER, _CONFIG)
            shutil.copytree(kept, folder, ignore=ignored)
        folder.mkdir(exist_ok=True)
        if not base:  # The config tells AutoTokenizer which class to use.
            inner.config.to_json_file(folder / _CONFIG)
        inputs, preparer = example_inputs(trained, folder)
        # Without these settings, the weights give other results, and no error.
        usage = (reader.usage() if reader else {}) | decoder.usage(model)
        if reader and not preparer and inner.main_input_name == "pixel_values":
            usage["preprocessing"] = reader.describe()
        writer: Generator | None = getattr(decoder.task, "generator", None)
        generation = writer.settings(inner) if writer and "generate" in usage else None
        module, code, task = _loading_code(inner, is_adapter=bool(base))
        wanted, outputs = outputs_of(model, inputs), partial(_outputs, inputs, generation)
        is_coarse = any(weight.itemsize < 4 for weight in model.parameters())
        unadapted = unadapted_outputs(model, inputs) if is_coarse else None
        openings = [Opening(module, code, wanted, outputs, is_coarse, unadapted)]
        if complete := getattr(decoder, "complete_export", None):
            openings.append(replace(complete(trained, folder), is_coarse=is_coarse))

        with quietly():
            if (kept / _CONFIG).exists() and not inner.can_generate():
                labelled = type(inner.config).from_pretrained(kept)
                if labelled.num_labels == inner.config.num_labels:
                    inner.config.update({key: getattr(labelled, key) for key in _LABEL_SETTINGS})
            if base:
                _save_adapter(model, base, folder)
            else:
                if has_adapter(model):
                    inner = merged(model)
                    found, advice = outputs_of(inner, inputs), "Export it with --adapter."
                    openings[0].compare(found, "with its adapter merged", advice)
                _save_whole(inner, folder, generation)
        if base and inner.can_generate() and not generation:
            generation = inner.generation_config
        if generation:
            generation.stop_strings = None  # With these, `generate` would demand a tokenizer.
            generation.to_json_file(folder / "generation_config.json")
        if usage:
            text = to_json({"format": FORMAT, **usage}) + "\n"
            (folder / "runner.json").write_text(text, "utf-8")

        public = _usage_lines(usage | dict.fromkeys(usage.keys() & _FROM_ROWS, "see runner.json"))
        card = model_card(trained, name, openings[-1], preparer, task, bool(base), public)
        (folder / "README.md").write_text(output.hide(card), "utf-8")
        trained.show_notes(output)
        about: Description = {
            "format": FORMAT,
            "model_format": "hf",
            "run": trained.run.record["id"],
            "dir": str(opened.run.folder.path),
            "weights": trained.weights,
            "step": trained.step,
            "base": base,
        }
        return openings, about | {"title": trained.title}, usage

    def _base(self, model: nn.Module) -> str | None:
        """The base of the adapter to export, or None for a whole model."""
        if not isinstance(unwrapped(model), import_extra("transformers", "hf").PreTrainedModel):
            raise ConfigError(
                f"--format hf takes a model of transformers, and {type(model).__name__} is none. "
                "Use --format pt2 or onnx."
            )
        if not self.keeps_adapter:
            return None
        if not (has_adapter(model) and (base := FrozenBase.of(model))):
            raise ConfigError("--adapter needs a run that trained one, on a pretrained model.")
        if base_of(base.name) or not base.is_intact(model):
            raise ConfigError(
                "This adapter was trained on top of another, or of changed weights as with "
                "init_from, so it can't be used alone. Export the whole model, with --format hf."
            )
        return base.name


class AdapterExporter(FolderExporter):
    """The LoRA adapter alone, with the name of its base."""

    keeps_adapter = True

    def export(self, opened: Reopened, output: Output) -> dict[str, object]:
        if (self.options.format or format_by_suffix(self.options)) not in (None, "hf", self.name):
            raise ConfigError("--adapter needs --format hf, which writes a folder.")
        return super().export(opened, output)


def example_mask(shape: list[int]) -> Tensor | None:
    """An `attention_mask` to check an export on: each row has tokens first, and then padding."""
    if len(shape) != 2:
        return None
    rows, length = shape
    return torch.arange(length) < torch.linspace(length, 1, rows).unsqueeze(1)


def _save_whole(model: PreTrainedModel, folder: Path, generation: GenerationConfig | None) -> None:
    if generation:  # Saving refuses a base's unused settings, and the run's are written later.
        model.generation_config = type(generation)()
    model.save_pretrained(folder)


def _save_adapter(model: PeftModel, base: str, folder: Path) -> None:
    name, _, revision = (base, "", "") if Path(base).is_dir() else base.partition("@")
    for settings in model.peft_config.values():
        settings.base_model_name_or_path, settings.revision = name, revision or None
    state = dict(model.named_parameters(remove_duplicate=False))
    model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
    # Beside the adapter, a config would make transformers look for the whole model there.
    config = copy.deepcopy(unwrapped(model).config)
    if _is_quantised_on_loading(unwrapped(model)):
        del config.quantization_config  # It would say that the base's files are so.
    config.save_pretrained(folder / "config")


def _is_quantised_on_loading(model: PreTrainedModel) -> bool:
    return getattr(model, "is_quantized", False) and not model.hf_quantizer.pre_quantized


def _loading_code(
    model: PreTrainedModel, is_adapter: bool
) -> tuple[str, Callable[[str], str], str | None]:
    """The module to import, the call that opens a folder with this model, and the hub's task."""
    transformers, kind = import_extra("transformers", "hf"), type(model)
    remote = getattr(model.config, "auto_map", None) or {}
    is_remote = kind.__module__.startswith("transformers_modules.")
    module = "transformers" if hasattr(transformers, kind.__name__) else kind.__module__
    opener, task, trust = kind.__name__, None, ", trust_remote_code=True" if is_remote else ""
    for ending, (mapping, tag) in _AUTO_CLASSES.items():
        auto = f"AutoModel{ending}"
        own = getattr(transformers, f"MODEL_{mapping}MAPPING").get(type(model.config), ())
        is_named = is_remote and str(remote.get(auto)).endswith(f".{kind.__name__}")
        if not task and (is_named or kind in (own if isinstance(own, tuple) else (own,))):
            module, opener, task = "transformers", auto, tag
    more = trust
    if is_adapter:  # All of these would otherwise come from the base's files.
        more += f", dtype='{str(model.dtype).removeprefix('torch.')}'"
        config = f"transformers.AutoConfig.from_pretrained(FOLDER, subfolder='config'{trust})"
        more += f", config={config}"
        if _is_quantised_on_loading(model):
            own = model.config.quantization_config
            plain = json.loads(own.to_json_string(use_diff=False))
            more += f", quantization_config=transformers.{type(own).__name__}.from_dict({plain})"
        if model.can_generate():
            more += ", generation_config=transformers.GenerationConfig.from_pretrained(FOLDER)"
    call = f"{module}.{opener}.from_pretrained(FOLDER{more})"
    return module, lambda folder: call.replace("FOLDER", repr(folder)), task


def _outputs(
    inputs: Mapping[str, Tensor], generation: GenerationConfig | None, model: PreTrainedModel
) -> Tensor:
    """What the model that was opened gives, once its generation settings are seen to be right."""
    wanted = generation.to_dict() if generation else {}
    for key, value in wanted.items():
        is_setting = not key.startswith(("_", "transformers"))
        if is_setting and getattr(model.generation_config, key) != value:
            raise ExportError(f"transformers would generate with another {key} than {value}")
    return outputs_of(model, inputs)


def _usage_lines(usage: Mapping[str, object]) -> dict[str, object]:
    """The lines of the export's summary. Unknown entries are shown as they are."""
    rest, lines = dict(usage), dict[str, object]()
    is_chat = rest.pop("chat", False)
    if "prompt" in rest:
        lines["prompt"] = repr(rest.pop("prompt")) + (", as the user's message" if is_chat else "")
    if is_chat:
        lines["tokenize with"] = "apply_chat_template(messages, add_generation_prompt=True)"
    if isinstance(generate := rest.pop("generate", None), dict):
        lines["generate with"] = ", ".join(f"{key}={value!r}" for key, value in generate.items())
    if "output_is" in rest and isinstance(constants := rest.pop("constants", {}), dict):
        values = (f"{name}: {value}" for name, value in constants.items())
        lines["gives"] = "\n".join([str(rest.pop("output_is")), *values])
    return lines | rest
