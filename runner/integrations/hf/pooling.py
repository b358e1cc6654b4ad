"""How a model turns a text into a vector, as sentence-transformers' files beside its weights say.

The files are read and written here, as that library takes seconds to import.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from runner.common import findings
from runner.common.types import Batch, ModelOutput
from runner.errors import ConfigError
from runner.integrations.hf.hub import file_of, json_of, loading_from

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

EMBEDDING = "sentence_embedding"
"""The key of the vectors in a model's output."""
Settings = dict[str, Batch]
"""The content of one of the library's JSON files."""
_MODULES, _TEXT = "modules.json", "sentence_bert_config.json"
_MODEL = "config_sentence_transformers.json"
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each way to pool, and its key in older files, which join several ways in this order."""
_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}
_DEFAULTS = {"transformer_task": "feature-extraction", "module_input_name": EMBEDDING}


@dataclass
class TextSettings:
    """What happens to a text before the model gets its tokens."""

    max_length: int | None
    lower_case: bool
    chat: bool
    """Whether a text goes through the chat template, with its prompt as the system's message."""
    prompts: dict[str, str]
    """What goes before a `query` and before a `document`, and the model's other prompts."""
    default_prompt: str | None
    """The name of the prompt that the library's `encode` uses."""

    @classmethod
    def of(cls, source: str, has_chat_template: bool, chosen: Mapping[str, str | None]) -> Self:
        """`chosen` has the user's `query` and `document` prompts, or None for the model's own."""
        modules, text = _modules(source), json_of(source, _TEXT)
        model = json_of(source, _MODEL) if text or modules else {}
        known = ("max_seq_length", "do_lower_case", "modality_config", "unpad_inputs")
        _refuse_others(source, text, known, "token_embeddings")
        modalities = text.get("modality_config", {})
        if not _STATES.items() <= modalities.get("text", _STATES).items():
            raise _unsupported(source, f"the output {modalities['text']}")
        chat = "message" in modalities if text or modules else has_chat_template
        named = {name: prompt for name, prompt in (model.get("prompts") or {}).items() if prompt}
        document = next(filter(None, map(named.get, ("document", "passage", "corpus"))), "")
        own = {"query": named.get("query", ""), "document": document}
        default = model.get("default_prompt_name")
        if not any(own.values()):
            own = dict.fromkeys(own, named.get(default, ""))
        own |= {role: prompt for role, prompt in chosen.items() if prompt is not None}
        if own["query"] == own["document"]:
            default = "query" if own["query"] else None
        needs_pooling = len(modules) > 1 and any(own.values()) and not chat
        pooling = json_of(source, f"{modules[1]['path']}/config.json") if needs_pooling else {}
        if not pooling.get("include_prompt", True):
            raise _unsupported(source, "a pooling that leaves out the prompt")
        length, lower_case = text.get("max_seq_length"), bool(text.get("do_lower_case"))
        named |= own
        return cls(length, lower_case, chat, named, default if default in named else None)

    def save(self, folder: Path) -> None:
        text: Settings = {"max_seq_length": self.max_length, "do_lower_case": self.lower_case}
        if self.chat:
            text["modality_config"] = {"text": _STATES, "message": _STATES}
            text["module_output_name"] = "token_embeddings"
        _update(folder / _TEXT, text)
        prompts = {"prompts": self.prompts, "default_prompt_name": self.default_prompt}
        _update(folder / _MODEL, prompts)


class Dense(nn.Module):
    def __init__(self, source: str, settings: Settings) -> None:
        super().__init__()
        known = ("in_features", "out_features", "bias", "activation_function")
        _refuse_others(source, settings, known, EMBEDDING)
        path = settings.get("activation_function", "torch.nn.Tanh")
        kind = getattr(nn, path.rpartition(".")[2], None)
        if not (path.startswith("torch.nn.") and isinstance(kind, type)):
            raise _unsupported(source, f"the activation {path}")
        sizes = settings["in_features"], settings["out_features"]
        self.settings, self.linear = settings, nn.Linear(*sizes, settings.get("bias", True))
        self.activation_function: nn.Module = kind()

    def forward(self, vectors: Tensor) -> Tensor:
        return self.activation_function(self.linear(vectors))


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class Pooling(nn.Module):
    """Turns the states of a text's tokens into one vector, and applies the modules that follow.

    `config` chooses the pooling if `source` names none. `pretrained` reads the `Dense` weights.
    """

    def __init__(self, source: str, config: PreTrainedConfig, pretrained: bool) -> None:
        super().__init__()
        self.width, self.steps = config.get_text_config().hidden_size, nn.Sequential()
        is_causal = (config.architectures or [""])[0].endswith("ForCausalLM")
        self.modes = ["lasttoken" if is_causal and getattr(config, "is_causal", True) else "mean"]
        self.no_prompt, model = False, Settings()
        if modules := _modules(source):
            with loading_from(source, _MODULES):
                self._read_modules(source, modules, pretrained)
            model = json_of(source, _MODEL)
        self.similarity: str = model.get("similarity_fn_name") or "cosine"
        self.kept: int | None = model.get("truncate_dim")
        """How many of the first dimensions are kept, if not all."""

    def _read_modules(self, source: str, modules: list[dict[str, str]], pretrained: bool) -> None:
        for place, module in enumerate(modules):
            name, path = module["type"], module["path"]
            kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
            if (place, kind, path) == (0, "Transformer", "") and len(modules) > 1:
                continue
            if (place, kind) == (1, "Pooling"):
                settings = json_of(source, f"{path}/config.json")
                flagged = [mode for mode, key in _FLAGS.items() if settings.get(key)]
                modes = settings.get("pooling_mode") or flagged or "mean"
                self.modes = [modes] if isinstance(modes, str) else modes
                self.no_prompt = not settings.get("include_prompt", True)
                if not _FLAGS.keys() >= set(self.modes):
                    raise _unsupported(source, f"the pooling {modes}")
            elif place > 1 and kind == "Dense":
                self.steps.append(dense := Dense(source, json_of(source, f"{path}/config.json")))
                if pretrained:
                    dense.load_state_dict(_weights(source, path))
            elif place > 1 and kind == "Normalize":
                self.steps.append(Normalize())
            else:
                raise _unsupported(source, f"the module {name}")

    @staticmethod
    def of(model: nn.Module) -> Pooling | None:
        return next((each for each in model.modules() if isinstance(each, Pooling)), None)

    def attach(self, model: nn.Module) -> None:
        """Make a transformers model, with or without an adapter, give `sentence_embedding` too."""
        model.add_module("pooling", self)
        model.register_forward_hook(_add_embedding, with_kwargs=True)
        # These weights have files of their own, so `save_pretrained` must leave them out.
        vars(model)["_keys_to_ignore_on_save"] = {f"pooling.{name}" for name in self.state_dict()}

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        pooled = [_pool(mode, states.float(), mask[:, :, None] != 0) for mode in self.modes]
        return self.steps(torch.cat(pooled, dim=1))[:, : self.kept]

    def save(self, folder: Path, with_weights: bool = False) -> None:
        """Write the library's files, in the older form that all of its versions open."""
        settings: Settings = {key: mode in self.modes for mode, key in _FLAGS.items()}
        if self.modes != [mode for mode in _FLAGS if mode in self.modes]:
            settings = {"pooling_mode": self.modes}
        settings |= {"word_embedding_dimension": self.width, "include_prompt": not self.no_prompt}
        kinds = ["Transformer", "Pooling", *(type(step).__name__ for step in self.steps)]
        paths = [f"{place}_{kind}" if place else "" for place, kind in enumerate(kinds)]
        _update(folder / paths[1] / "config.json", settings)
        for path, step in zip(paths[2:], self.steps, strict=True):
            if isinstance(step, Dense):
                _update(folder / path / "config.json", step.settings)
                if with_weights:
                    save_file(step.state_dict(), folder / path / "model.safetensors")
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(zip(paths, kinds, strict=True))
        ]
        (folder / _MODULES).write_text(json.dumps(modules, indent=2))
        _update(folder / _MODEL, {"similarity_fn_name": self.similarity, "truncate_dim": self.kept})


def _add_embedding(
    model: nn.Module, args: tuple[Tensor, ...], kwargs: Mapping[str, Tensor], output: ModelOutput
) -> None:
    states = output["last_hidden_state"]
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    mask = states.new_ones(states.shape[:2]) if mask is None else mask
    output[EMBEDDING] = model.get_submodule("pooling")(states, mask)


def _pool(mode: str, states: Tensor, real: Tensor) -> Tensor:
    """`real` marks the tokens that aren't padding, and is shaped (rows, length, 1)."""
    if mode == "max":
        return states.masked_fill(~real, -torch.inf).max(1).values
    places, count = real.long().cumsum(1) * real, real.sum(1, keepdim=True)
    special = {"cls": places == 1, "lasttoken": places == count, "weightedmean": places}
    weights = special.get(mode, real)
    total = weights.sum(1).clamp(min=1).float()
    summed = (states.masked_fill(~real, 0) * weights).sum(1)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _refuse_others(source: str, settings: Settings, known: Collection[str], output: str) -> None:
    """Refuse a setting that isn't `known`, unless it is empty or has its default."""
    defaults = _DEFAULTS | {"module_output_name": output}
    for key, value in settings.items():
        if key not in known and value and value != defaults.get(key):
            raise _unsupported(source, f"the setting {key}={value}")


def _unsupported(source: str, what: str) -> ConfigError:
    return ConfigError(
        f"{source} makes its vectors with {what}, which runner can't reproduce. Choose another "
        "model, or wrap this one in a module of your own that returns the vectors."
    )


def _weights(source: str, path: str) -> dict[str, Tensor]:
    if file := file_of(source, f"{path}/model.safetensors"):
        return load_file(file)
    if file := file_of(source, f"{path}/pytorch_model.bin"):
        return torch.load(file, "cpu", weights_only=True)
    raise ConfigError(f"{source} has no weights for its module {path}.")


def _modules(source: str) -> list[dict[str, str]]:
    message = (
        f"Offline, it can't be told whether {source} has a {_MODULES}, which says how it makes "
        "its vectors. Train once with a connection, or set model.name to a folder."
    )
    return json_of(source, _MODULES, lambda: findings.fail("unknown_pooling", message))


def _update(file: Path, settings: Settings) -> None:
    file.parent.mkdir(exist_ok=True)
    earlier = json.loads(file.read_bytes()) if file.exists() else {}
    file.write_text(json.dumps(earlier | settings, indent=2))
