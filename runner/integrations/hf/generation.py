"""Batched text generation with a model of transformers."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from runner.common.tensors.torch_compat import uncompiled
from runner.errors import ConfigError, did_you_mean, import_extra
from runner.integrations.hf.hub import quietly
from runner.integrations.hf.lora import unwrapped
from runner.integrations.hf.processors import load_tokenizer

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

_SET_BY_RUNNER = {
    "max_length": "Set task.generate.max_new_tokens.",
    "num_return_sequences": "Each row gets one text.",
    "return_dict_in_generate": "Only the text is used.",
}
_ONLY_IN_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")


class GeneratedText(NamedTuple):
    text: str
    has_ended: bool
    """False if the limit on new tokens cut the text off."""


class Generator:
    """Generates greedily unless `options` ask for sampling, whatever the model's settings say.

    `options` are for its `generate`. `source` has the tokenizer, and is by default the model's own.
    """

    def __init__(self, source: str | None, options: Mapping[str, object]) -> None:
        self.source, self.options = source, dict(options)
        if reserved := _SET_BY_RUNNER.keys() & options.keys():
            name = min(reserved)
            raise ConfigError(f"task.generate.{name} can't be set. {_SET_BY_RUNNER[name]}")
        self.options.setdefault("do_sample", bool(options.keys() & set(_ONLY_IN_SAMPLING)))
        known = vars(import_extra("transformers", "hf").GenerationConfig())
        if unknown := options.keys() - known.keys():
            name = min(unknown)
            raise ConfigError(
                f"task.generate.{name} is no setting of generate. {did_you_mean(name, known)}"
            )

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        if not self.source:
            raise ConfigError(
                "Generating text takes a tokenizer. Set task.tokenizer to its name or folder, or "
                "do without: 'evaluators=[perplexity]'."
            )
        return load_tokenizer(self.source)

    def find_tokenizer(self, model: nn.Module) -> None:
        self.source = self.source or getattr(model, "name_or_path", None)

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        return [text.strip() for text in self._decode_exactly(rows)]

    def _decode_exactly(self, rows: Sequence[Sequence[int]]) -> list[str]:
        backend = self.tokenizer.backend_tokenizer
        return list(backend.decode_batch([list(row) for row in rows], skip_special_tokens=True))

    def __call__(self, model: nn.Module, prompts: Sequence[Sequence[int]]) -> list[GeneratedText]:
        inner = _require_generate(unwrapped(uncompiled(model)))
        settings = self._settings(inner)
        positions = getattr(inner.config, "max_position_embeddings", None) or 2**30
        # A prompt near the model's last position must not shorten the others' answers.
        by_room: dict[int, list[int]] = defaultdict(list)
        for row, prompt in enumerate(prompts):
            used = 1 if inner.config.is_encoder_decoder else len(prompt)
            by_room[max(1, min(settings.max_new_tokens, positions - used))].append(row)
        texts: dict[int, GeneratedText] = {}
        for room, rows in by_room.items():
            settings.max_new_tokens = room
            found = self._generate(inner, [prompts[row] for row in rows], settings)
            texts |= zip(rows, found, strict=True)
        return [texts[row] for row in range(len(prompts))]

    def arguments(self, model: nn.Module) -> dict[str, object]:
        """What the model's own `generate` must be given to write the same text."""
        own = unwrapped(model).generation_config.eos_token_id
        ends = self._end_tokens(own)
        return self.options if ends in (own, [own]) else {"eos_token_id": ends} | self.options

    def _end_tokens(self, own: int | list[int] | None) -> list[int] | None:
        """The model's `own` end tokens, and the tokenizer's, with which answers were trained."""
        ends = [*(own if isinstance(own, list) else [own]), self.tokenizer.eos_token_id]
        return [end for end in dict.fromkeys(ends) if end is not None] or None

    def _settings(self, model: PreTrainedModel) -> GenerationConfig:
        settings = copy.deepcopy(model.generation_config)
        ends, pad = self._end_tokens(settings.eos_token_id), self.tokenizer.pad_token_id or 0
        vars(settings).update(use_cache=True, max_length=None, eos_token_id=ends, pad_token_id=pad)
        vars(settings).update(self.options)
        return settings

    def _generate(
        self, model: PreTrainedModel, prompts: list[Sequence[int]], settings: GenerationConfig
    ) -> list[GeneratedText]:
        has_encoder, rows = model.config.is_encoder_decoder, list(map(torch.tensor, prompts))
        side, pad = "right" if has_encoder else "left", nn.utils.rnn.pad_sequence
        ids = pad(rows, True, settings.pad_token_id, side).to(model.device)
        mask = pad(list(map(torch.ones_like, rows)), True, 0, side).to(model.device)
        more = {"tokenizer": self.tokenizer} if settings.stop_strings else {}
        with quietly():
            whole = model.generate(ids, settings, attention_mask=mask, **more)
        new = whole[:, 1 if has_encoder else ids.shape[1] :].tolist()
        given = settings.eos_token_id or []
        ends = set(given if isinstance(given, list) else [given])
        kept = [list(takewhile(lambda token: token not in ends, row)) for row in new]
        most, padding = settings.max_new_tokens, settings.pad_token_id
        have_ended = [len(tokens) < most or tokens[-1] == padding for tokens in kept]
        return list(map(GeneratedText, self._decode_exactly(kept), have_ended))


def _require_generate(model: PreTrainedModel) -> PreTrainedModel:
    without = "To validate without generating, set 'evaluators=[perplexity]'."
    if not getattr(model, "can_generate", bool)():
        raise ConfigError(
            f"{type(model).__name__} is no model of transformers that can generate. {without}"
        )
    if any(hasattr(weight, "to_local") for weight in model.parameters()):
        raise ConfigError(
            "Under trainer.strategy=fsdp, processes can't each generate text of their own length. "
            f"{without} `runner eval RUN 'evaluators=[text_match]'` scores the text afterwards."
        )
    return model
