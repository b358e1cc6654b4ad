"""Writing a trained model in transformers' own form."""

import shutil
from pathlib import Path
from typing import NamedTuple

from torch import nn

from runner.errors import ConfigError, import_extra
from runner.integrations.hf.hub import quietly
from runner.integrations.hf.lora import FrozenBase, has_adapter, unwrapped

BASE_FILE = "base.json"
"""In a run's `pretrained/`: the exact base of its adapter."""
_CONFIG = "config.json"
_LABEL_SETTINGS = ("id2label", "label2id", "problem_type")


class Saved(NamedTuple):
    opener: str
    """The Python expression that opens it, with `{folder}` for its path."""
    base: str | None
    """What an adapter needs besides."""


def save_pretrained(model: nn.Module, folder: Path, kept: Path, adapter: bool) -> Saved:
    """`kept` is the run's `pretrained/`, with its labels, and its tokenizer or image settings."""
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
        opener = f"transformers.{type(inner).__name__}.from_pretrained({{folder}}"
        if not (has_adapter(model) and base and adapter):
            (model.merge_and_unload() if has_adapter(model) else inner).save_pretrained(folder)
            return Saved(f"{opener})", None)
        name, _, revision = (
            (base.name, "", "") if Path(base.name).is_dir() else base.name.partition("@")
        )
        for settings in model.peft_config.values():
            settings.base_model_name_or_path, settings.revision = name, revision or None
        state = dict(model.named_parameters(remove_duplicate=False))
        model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # A form with nothing filled in.
        # Beside the adapter, a config would make transformers look for the whole model there.
        inner.config.save_pretrained(folder / "config")
    labels = ", config=transformers.AutoConfig.from_pretrained({folder}, subfolder='config')"
    return Saved(f"{opener}{labels * (not inner.can_generate())})", base.name)
