"""Batched text generation with a model of transformers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from runner.common.tensors.torch_compat import uncompiled
from runner.errors import ConfigError, did_you_mean, import_extra
from runner.integrations.hf.hub import quietly
from runner.integrations.hf.layouts import common_start
from runner.integrations.hf.lora import unwrapped
from runner.integrations.hf.packing import shares_prompts
from runner.integrations.hf.processors import load_tokenizer

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

_SET_BY_RUNNER = {
    "max_length": "Set task.generate.max_new_tokens.",
    "num_return_sequences": "Each row gets one text.",
    "return_dict_in_generate": "Only the text is used.",
}
_ONLY_IN_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_INHERITED = ("bos_token_id", "decoder_start_token_id")
_NOT_WITH_SHARED_START = ("cache_implementation", "no_repeat_ngram_size", "prefill_chunk_size")
"""Settings that need an empty cache, or that would read the padding after the shared tokens."""
_WORTH_SHARING = 32
"""Sharing takes a call of its own, so it must save this many tokens."""
_REPLY = "Reply0"
_CALL = {"id": "call00001", "type": "function", "function": {"name": _REPLY, "arguments": {}}}


Stream = Callable[[str], None]


class GeneratedText(NamedTuple):
    text: str
    has_ended: bool
    """False if the limit on new tokens cut the text off."""


class ReplyEnd(NamedTuple):
    """What a chat template closes a reply with. A base model's EOS may be another token."""

    tokens: list[int]
    text: str
    """Ordinary text between a reply and its closing token, or in place of one."""


def reply_end(tokenizer: PreTrainedTokenizerFast) -> ReplyEnd:
    added = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.content.strip()}

    def after(**reply: object) -> str:
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", **reply}]
        with suppress(Exception):  # There may be no template, or it may raise anything.
            text = str(tokenizer.apply_chat_template(chat, tokenize=False))
            return text.rpartition(_REPLY)[2].strip() if _REPLY in text else ""
        return ""

    text, call = after(content=_REPLY), after(content="", tool_calls=[_CALL])
    ids = tokenizer.encode(text, add_special_tokens=False)
    if not (first := next(([each] for each in ids if each in added), [])):
        return ReplyEnd([], text)
    # Some templates close a tool call with a token of its own.
    last = [each for each in tokenizer.encode(call, add_special_tokens=False)[-1:] if each in added]
    return ReplyEnd(first + last, text.partition(added[first[0]])[0].strip())


class Generator:
    """Generates greedily unless `options` say otherwise. The model's settings give only token ids.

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
        """The texts with their added tokens, such as <think>, but for those that frame a text."""
        kept = [[token for token in row if token not in self._framing] for row in rows]
        return list(self.tokenizer.backend_tokenizer.decode_batch(kept, skip_special_tokens=False))

    @cached_property
    def _reply_end(self) -> ReplyEnd:
        return reply_end(self.tokenizer)

    @cached_property
    def _around_answer(self) -> list[int]:
        """The ids of an empty answer. A translation model's have the code of its language."""
        with suppress(KeyError):  # Its target language may not be set.
            return list(self.tokenizer(text_target="")["input_ids"])
        return []

    @cached_property
    def _framing(self) -> set[int]:
        roles = ("bos", "eos", "pad", "unk", "sep", "cls")
        named = (getattr(self.tokenizer, f"{role}_token_id") for role in roles)
        return {*named, *self._around_answer, *self._reply_end.tokens}

    def __call__(
        self, model: nn.Module, prompts: Sequence[Sequence[int]], stream: Stream | None = None
    ) -> list[GeneratedText]:
        """For a single prompt, `stream` is called with the text so far, as it grows."""
        inner = _require_generate(unwrapped(uncompiled(model)))
        settings = self.settings(inner)
        positions = getattr(inner.config, "max_position_embeddings", None) or 2**30
        # A prompt near the model's last position must not shorten the others' answers.
        by_room: dict[int, list[int]] = defaultdict(list)
        for row, prompt in enumerate(prompts):
            used = 1 if inner.config.is_encoder_decoder else len(prompt)
            by_room[max(1, min(settings.max_new_tokens, positions - used))].append(row)
        texts: dict[int, GeneratedText] = {}
        for room, rows in by_room.items():
            settings.max_new_tokens = room
            found = self._generate(inner, [prompts[row] for row in rows], settings, stream)
            texts |= zip(rows, found, strict=True)
        return [texts[row] for row in range(len(prompts))]

    def arguments(self, model: nn.Module) -> dict[str, object]:
        """What `generate` must be given to write the same text, on a model with no settings."""
        own = unwrapped(model).generation_config.eos_token_id
        ends = [*(own if isinstance(own, list) else [own]), self.tokenizer.eos_token_id]
        ends = [end for end in dict.fromkeys([*ends, *self._reply_end.tokens]) if end is not None]
        found: dict[str, object] = {"eos_token_id": ends or None}
        if self._reply_end.text and not self._reply_end.tokens:
            found["stop_strings"] = [self._reply_end.text]
        return found | self.options

    def settings(self, model: PreTrainedModel) -> GenerationConfig:
        own = model.generation_config
        settings = import_extra("transformers", "hf").GenerationConfig()
        ids = {name: getattr(own, name) for name in _INHERITED}
        if [own.forced_bos_token_id] == self._around_answer[:1]:  # Answers were trained with it.
            ids["forced_bos_token_id"] = own.forced_bos_token_id
        vars(settings).update(ids, use_cache=True, pad_token_id=self.tokenizer.pad_token_id or 0)
        vars(settings).update(self.arguments(model))
        return settings

    def _generate(
        self,
        model: PreTrainedModel,
        prompts: list[Sequence[int]],
        settings: GenerationConfig,
        stream: Stream | None,
    ) -> list[GeneratedText]:
        has_encoder = model.config.is_encoder_decoder
        common = _shared_length(model, prompts, settings)
        # A decoder's padding goes before each row's own tokens, and so after the shared ones.
        rows = [torch.tensor(prompt[common:]) for prompt in prompts]
        side, pad = "right" if has_encoder else "left", nn.utils.rnn.pad_sequence
        ids = pad(rows, True, settings.pad_token_id, side).to(model.device)
        mask = pad(list(map(torch.ones_like, rows)), True, 0, side).to(model.device)
        more = {"tokenizer": self.tokenizer} if settings.stop_strings else {}
        if stream and (settings.num_beams or 1) == 1 and not self._reply_end.text:
            more["streamer"] = _Streamer(lambda new: stream(self.decode([new])[0].rstrip("\ufffd")))
        if common:
            start = ids.new_tensor([prompts[0][:common]])
            with torch.no_grad():
                more["cache"] = model.base_model(start, use_cache=True).cache
            more["cache"].batch_repeat_interleave(len(rows) * (settings.num_beams or 1))
            ids = torch.cat([start.expand(len(rows), -1), ids], 1)
            mask = nn.functional.pad(mask, (common, 0), value=1)
        # `generate` fills every setting that is None from the model's own.
        own, model.generation_config = model.generation_config, settings
        try:
            with quietly():
                whole = model.generate(ids, settings, attention_mask=mask, **more)
        finally:
            model.generation_config = own
        new = whole[:, 1 if has_encoder else ids.shape[1] :].tolist()
        given = settings.eos_token_id or []
        ends = set(given if isinstance(given, list) else [given])
        kept = [list(takewhile(lambda token: token not in ends, row)) for row in new]
        most, padding = settings.max_new_tokens, settings.pad_token_id
        have_ended = [len(tokens) < most or tokens[-1] == padding for tokens in kept]
        texts = self._decode_exactly(kept)
        if closing := self._reply_end.text:
            texts = [text.rpartition(closing)[0] if closing in text else text for text in texts]
        return list(map(GeneratedText, texts, have_ended))


class _Streamer:
    """Takes the tokens from `generate`, which begins with the prompt's."""

    def __init__(self, show: Callable[[list[int]], None]) -> None:
        self.show, self.steps = show, list[int]()

    def put(self, ids: torch.Tensor) -> None:
        self.steps.append(int(ids.flatten()[-1]))
        self.show(self.steps[1:])

    def end(self) -> None: ...


def _shared_length(
    model: PreTrainedModel, prompts: list[Sequence[int]], settings: GenerationConfig
) -> int:
    """How many tokens that all the prompts begin with can be computed once for all."""
    width = max(map(len, prompts)) + settings.max_new_tokens
    has_own_way = any(getattr(settings, name) for name in _NOT_WITH_SHARED_START)
    if has_own_way or model.config.is_encoder_decoder or not shares_prompts(model, width):
        return 0
    common = common_start([prompt[:-1] for prompt in prompts])  # `generate` needs a new token.
    return common if common * (len(prompts) - 1) >= _WORTH_SHARING else 0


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
