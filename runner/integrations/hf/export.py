"""runner export --format hf and --adapter: a folder that transformers' `from_pretrained` opens."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from runner.common.files.json_files import FORMAT, to_json
from runner.common.files.paths import local_path, size_of
from runner.display.board import settings_table
from runner.display.output import Output
from runner.errors import ConfigError, UserError, import_extra
from runner.inference.exporters import Exporter, format_by_suffix
from runner.inference.load import load
from runner.inference.output_files import scratch_folder
from runner.inference.reopen import Reopened
from runner.integrations.hf.hub import quietly
from runner.integrations.hf.lora import FrozenBase, has_adapter, unwrapped
from runner.integrations.hf.model import BASE_FILE

_CONFIG = "config.json"
_LABEL_SETTINGS = ("id2label", "label2id", "problem_type")


class FolderExporter(Exporter):
    """The whole model, with any adapter merged in."""

    keeps_adapter = False

    def export(self, opened: Reopened, output: Output) -> dict[str, object]:
        if self.options.predictions:
            raise ConfigError("--predictions needs --format pt2 or onnx.")
        path = local_path(self.options.file or "model", "-o")
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} exists already. Give -o a new or empty folder.")
        trained = load(opened, {"loader.pack": False, "trainer.device": "cpu"})
        # Without these settings, the weights give other results, and no error.
        usage = trained.preprocessing.usage() if trained.preprocessing else {}
        usage |= trained.make_decoder().usage(trained.model)
        writer = unwrapped(trained.model)
        if "generate" in usage:
            settings = trained.task.generator.settings(writer)
            settings.stop_strings = None  # With these, `generate` would demand a tokenizer.
            writer.generation_config = type(settings)()  # Saving refuses settings that are unused.
        with scratch_folder(path, opened.run) as scratch:
            made, kept = scratch / "model", opened.run.folder.pretrained
            base = _save_pretrained(trained.model, made, kept, self.keeps_adapter)
            if "generate" in usage:
                settings.to_json_file(made / "generation_config.json")
            if usage:
                text = to_json({"format": FORMAT, **usage}) + "\n"
                (made / "runner.json").write_text(text, "utf-8")
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():  # Keep the folder itself: someone may be working in it.
                for file in made.iterdir():
                    file.replace(path / file.name)
            else:
                made.replace(path)
        trained.show_notes(output)
        inner, arguments = unwrapped(trained.model), repr(str(path))
        if base and not inner.can_generate():  # A classifier's labels are in the config.
            config = f"transformers.AutoConfig.from_pretrained({arguments}, subfolder='config')"
            arguments += f", config={config}"
        elif base:  # transformers would read the base's settings.
            own = f"transformers.GenerationConfig.from_pretrained({arguments})"
            arguments += f", generation_config={own}"
        opener = f"transformers.{type(inner).__name__}.from_pretrained({arguments})"
        lines = {
            "weights": trained.title,
            "holds": f"an adapter for {base}" if base else "the whole model",
            "open with": opener,
            **_usage_lines(usage),
            "folder": f"{path} ({size_of(path) / 1e6:,.2f} MB)",
        }
        output.show(settings_table("Export", lines))
        return {
            "format": FORMAT,
            "model_format": "hf",
            "run": trained.run.record["id"],
            "dir": str(opened.run.folder.path),
            "weights": trained.weights,
            "step": trained.step,
            "base": base,
            "open_with": opener,
            **usage,
            "output": str(path.absolute()),
        }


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


def _save_pretrained(model: nn.Module, folder: Path, kept: Path, adapter: bool) -> str | None:
    """Save the model, and return an adapter's base. `kept` is the run's `pretrained/`."""
    transformers, inner = import_extra("transformers", "hf"), unwrapped(model)
    if not isinstance(inner, transformers.PreTrainedModel):
        raise ConfigError(
            f"--format hf takes a model of transformers, and {type(model).__name__} is none. "
            "Use --format pt2 or onnx."
        )
    base = FrozenBase.of(model)
    if adapter and not (has_adapter(model) and base):
        raise ConfigError("--adapter needs a run that trained one, on a pretrained model.")
    if kept.is_dir():
        shutil.copytree(kept, folder, ignore=shutil.ignore_patterns(BASE_FILE, _CONFIG))
    with quietly():
        if (kept / _CONFIG).exists() and not inner.can_generate():
            labelled = type(inner.config).from_pretrained(kept)
            if labelled.num_labels == inner.config.num_labels:
                inner.config.update({name: getattr(labelled, name) for name in _LABEL_SETTINGS})
        if not (has_adapter(model) and base and adapter):
            (model.merge_and_unload() if has_adapter(model) else inner).save_pretrained(folder)
            return None
        is_folder = Path(base.name).is_dir()
        name, _, revision = (base.name, "", "") if is_folder else base.name.partition("@")
        for settings in model.peft_config.values():
            settings.base_model_name_or_path, settings.revision = name, revision or None
        state = dict(model.named_parameters(remove_duplicate=False))
        model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # peft's model card is an empty template.
        # Beside the adapter, a config would make transformers look for the whole model there.
        inner.config.save_pretrained(folder / "config")
    return base.name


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
