"""Tasks whose targets are text, which a model of transformers learns to write."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.common import arguments, findings
from runner.common.artefacts import Artefact, Cell
from runner.common.types import Batch, ModelOutput
from runner.config import Config
from runner.data.preprocessing import KeptFiles
from runner.data.splits import Splits
from runner.domains.language.token_losses import LabelledTokens, labelled_tokens
from runner.errors import ConfigError, DataError, warn
from runner.integrations.hf.generation import GeneratedText, Generator
from runner.integrations.hf.processors import has_processor
from runner.integrations.hf.targets import TextTargets
from runner.tasks import batches
from runner.tasks.base import BatchResult, Compared, SplitEvents, Task, ValidationModel
from runner.tasks.decoders import Columns, Decoder, Names
from runner.tasks.inspection import has_own_batch_code
from runner.tasks.losses import (
    Count,
    Loss,
    ignored_label,
    mean_loss,
    plain_cross_entropy,
    unreduced,
    weighted_mean,
)

_DEFAULT_NEW_TOKENS = 128
_SAMPLES = 8
Rows = list[list[int]]


@dataclass(slots=True)
class HeldOutResult(BatchResult):
    """`output` holds only the logits of the labelled tokens, shaped (tokens, vocabulary)."""

    texts: Callable[[], Compared | None] | None = None
    """Generates the texts. That is slow, so it is called only if an evaluator asks."""
    later: Callable[[], Iterable[BatchResult]] = tuple
    """Computes the logits after the first chunk of them, which is `output`."""

    def parts(self) -> Iterable[BatchResult]:
        return chain([self], self.later())

    def for_evaluators(self, task: Task, needs: str) -> Compared | None:
        if needs != "text":
            return BatchResult.for_evaluators(self, task, needs)
        return self.texts() if self.texts else None


def _room_for(longest_answer: int | None) -> int:
    return longest_answer * 5 // 4 + 4 if longest_answer else _DEFAULT_NEW_TOKENS


def unknown_longest_answer(splits: Splits, config: object) -> None:
    """`facts.longest_answer` for data whose reader doesn't give it. The task then has a default."""


@KeptFiles(lambda folder, _: {"tokenizer": str(folder)} if has_processor(folder) else {})
class Generative(Task, SplitEvents, ABC):
    """Cross-entropy, as a mean over the tokens that have a label.

    A batch is a dict of the model's arguments with `labels`, in which -100 is no label. It may
    have each row's `answer` as text, and its `weight`.

    Args:
        loss, val_loss, ema, val_model: As in `Task`.
        tokenizer: A name or folder, to decode generated text with. By default, the model's.
        generate: Settings of the model's `generate`.
        longest_answer: In tokens. `generate.max_new_tokens` is by default a little more.
    """

    counts_outputs = False
    predicts_without_state = True
    standard_batches = True
    _export_problem: str | None = None

    def __init__(
        self,
        loss: Loss | None = None,
        val_loss: Loss | None = None,
        ema: float | None = None,
        val_model: ValidationModel | None = None,
        tokenizer: str | None = None,
        generate: dict[str, object] | None = None,
        longest_answer: int | None = None,
    ) -> None:
        super().__init__(loss, val_loss, ema=ema, val_model=val_model)
        options = {name: value for name, value in (generate or {}).items() if value is not None}
        self._has_own_limit = "max_new_tokens" in options
        most = options.setdefault("max_new_tokens", _room_for(longest_answer))
        self.most_new_tokens = arguments.whole_number("task.generate.max_new_tokens", most)
        self.generator, self.longest_answer = Generator(tokenizer, options), longest_answer
        self._samples: list[list[Cell]] = []

    def fill_defaults(self, config: Config) -> None:
        if isinstance(source := config.settings.model.get("hf_processor"), str):
            self.generator.source = self.generator.source or source
        if self.longest_answer is None and "longest_answer" not in config.settings.task:
            self.longest_answer = cast("int | None", config.facts.get("longest_answer"))
            if not self._has_own_limit:
                self.most_new_tokens = _room_for(self.longest_answer)
                self.generator.options["max_new_tokens"] = self.most_new_tokens

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        super().prepare(model, device)
        self.generator.find_tokenizer(model)

    @abstractmethod
    def _aligned(self, model: nn.Module, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        """The model's inputs, and the label for each position of its output."""

    @abstractmethod
    def _prompts_and_answers(self, batch: Batch, labels: Tensor) -> tuple[Rows, Rows]:
        """The tokens of each row's prompt and answer. A row may have no prompt."""

    def process(self, model: nn.Module, batch: Batch, loss: Loss) -> BatchResult:
        inputs, labels, weight = batches.unpack(batch)
        if not (isinstance(labels, Tensor) and labels.dim() == 2):
            raise DataError(
                f"task={self.targets} needs a label for each token, shaped (rows, tokens). With "
                "data=table, set data.prompt and data.target to columns of text."
            )
        given, targets = inputs, labels.long()
        if isinstance(inputs, Mapping):
            given, targets = self._aligned(model, inputs, targets)
            if hasattr(getattr(model, "config", None), "use_cache"):
                given = {"use_cache": False, **given}
        # Only cross-entropy is known to be a sum over tokens, and a subclass may read the logits.
        in_chunks = type(loss) is nn.CrossEntropyLoss and not has_own_batch_code(self)
        tokens = labelled_tokens(model, given, targets, ignored_label(self), in_chunks)
        by_token = None if weight is None else weight[tokens.rows]
        value, count = _mean_over_tokens(loss, tokens, by_token)
        value = with_routing_loss(value, model, tokens.output)
        summed = getattr(loss, "reduction", None) == "sum"
        first = slice(len(tokens.logits))
        scored = tokens.logits, tokens.labels[first], None if by_token is None else by_token[first]
        result = HeldOutResult(value, count, *scored, summed=summed)
        if not model.training:
            precision = current_autocast(labels)
            if tokens.later:
                result.later = partial(_later_chunks, result.loss, tokens, by_token, precision)
            if isinstance(inputs, Mapping):
                result.texts = partial(self._texts, model, batch, labels, weight, precision)
        return result

    def _texts(
        self,
        model: nn.Module,
        batch: Mapping[str, Batch],
        labels: Tensor,
        weight: Tensor | None,
        precision: torch.autocast,
    ) -> Compared | None:
        prompts, answers = self._prompts_and_answers(batch, labels)
        if not (rows := [row for row, prompt in enumerate(prompts) if prompt and answers[row]]):
            return None
        prompts, answers = ([each[row] for row in rows] for each in (prompts, answers))
        if (longest := max(map(len, answers))) > self.most_new_tokens + 2:
            findings.fail(
                "answers_cut_off",
                f"Some answers are longer than the {self.most_new_tokens} tokens that are "
                "generated, which lowers the scores. Set "
                f"task.generate.max_new_tokens={max(longest, self.longest_answer or 0)}.",
            )
        with precision:
            texts = [each.text.strip() for each in self.generator(model, prompts)]
        # A tokenizer may lose characters, so the text as it was given is the better reference.
        wanted = learnt = self.generator.decode(answers)
        if given := batch.get("answer"):
            wanted = [given[row] or own for row, own in zip(rows, learnt, strict=True)]
            texts = list(map(_answer_in, texts, learnt, wanted))
        shown = self.generator.decode(prompts[: _SAMPLES - len(self._samples)])
        samples: list[list[Cell]] = [list(row) for row in zip(shown, wanted, texts, strict=False)]
        self._samples = self._samples + samples
        return texts, wanted, None if weight is None else weight[rows]

    def take_artefacts(self) -> dict[str, Artefact]:
        samples, self._samples = self._samples, []
        prompts = _without_shared_lines([str(each[0]) for each in samples])
        rows = [[prompt, *each[1:]] for prompt, each in zip(prompts, samples, strict=True)]
        table: Artefact = {"kind": "table", "columns": ["prompt", "answer", "generated"]}
        return {"samples": table | {"rows": rows, "has_rows": True}} if rows else {}

    def finish_split(self, metrics: dict[str, float]) -> dict[str, float]:
        """Drop the text metrics that are NaN: plain text has no prompts to generate from."""
        text_metrics = ("exact_match", "chrf", "bleu")
        return {
            k: v for k, v in metrics.items() if not (k.endswith(text_metrics) and math.isnan(v))
        }

    def predict(self, output: ModelOutput) -> Tensor:
        return batches.main_output(output).float().softmax(-1)

    def make_decoder(self, classes: Names = None, target_names: Names = None) -> Decoder:
        decoder = TextDecoder(self, classes, target_names)
        decoder.export_problem = self._export_problem
        return decoder


class CausalLM(Generative):
    """A prompt and its answer in one row. Each position is scored on the next one's label.

    A batch may also be (tokens, next tokens). The arguments are those of `Generative`.
    """

    targets = TextTargets.CONTINUATION

    def _aligned(self, model: nn.Module, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        return inputs, nn.functional.pad(labels[:, 1:], (0, 1), value=ignored_label(self))

    def _prompts_and_answers(self, batch: Batch, labels: Tensor) -> tuple[Rows, Rows]:
        """Each row's prompt and answer. The answer is the last run of labels, or last reply."""
        prompts, answers = [], []
        tokens = _real_tokens(batch, batch["input_ids"])
        for ids, row in zip(tokens, _real_tokens(batch, labels), strict=True):
            counted = np.array(row) != ignored_label(self)
            edges = np.flatnonzero(np.diff(counted, prepend=False, append=False)).tolist()
            # Plain text may leave its first token, which nothing predicts, without a label.
            start, end = edges[-2:] if edges and edges[-2] > 1 else (0, 0)
            prompts.append(ids[:start])
            answers.append(ids[start:end])
        return prompts, answers


class Seq2Seq(Generative):
    """An encoder reads the prompt, and a decoder writes the answer."""

    targets = TextTargets.TEXT
    _export_problem = "An encoder and a decoder are not one graph. Use --format hf."

    def _aligned(self, model: nn.Module, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        # A mask lets the decoder skip its padding, which changes no earlier position.
        is_real = (labels != ignored_label(self)).flip(1).cummax(1).values.flip(1)
        is_real[:, 0] = True
        given = {"decoder_attention_mask": is_real.long(), **inputs}
        if "decoder_input_ids" in inputs:
            return given, labels
        if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
            return given | {"decoder_input_ids": shift(labels)}, labels
        return given | {"labels": labels}, labels

    def _prompts_and_answers(self, batch: Batch, labels: Tensor) -> tuple[Rows, Rows]:
        answers = [[each for each in row if each != ignored_label(self)] for row in labels.tolist()]
        return _real_tokens(batch, batch["input_ids"]), answers


def _answer_in(text: str, learnt: str, answer: str) -> str:
    """The generated text without what a template puts around `answer`, such as a <think> block."""
    before, found, after = learnt.rpartition(answer)
    if found and before.strip():
        text = text.split(before.split()[-1], 1)[-1]
    return text.removesuffix(after).strip() if found else text


def _without_shared_lines(prompts: list[str]) -> list[str]:
    """Drop the lines that all prompts start with, such as a chat's system message."""
    lines = [prompt.split("\n") for prompt in prompts]
    differ = (len(set(each)) > 1 for each in zip(*lines, strict=False))
    shared = next((number for number, differs in enumerate(differ) if differs), 0)
    ellipsis = "... " if shared else ""
    return [ellipsis + "\n".join(each[shared:]) for each in lines]


def _real_tokens(inputs: Mapping[str, Batch], values: Tensor) -> Rows:
    """Each row's `values` at the positions that aren't padding."""
    mask = inputs.get("attention_mask", torch.ones_like(values)).cpu().bool()
    return [row[real].tolist() for row, real in zip(values.cpu(), mask, strict=True)]


def current_autocast(tensor: Tensor) -> torch.autocast:
    """The autocast that is in force, for work that is done later."""
    kind = tensor.device.type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))


def with_routing_loss(loss: Tensor, model: nn.Module, output: ModelOutput) -> Tensor:
    """Add the loss that balances a mixture of experts, if the model gives one."""
    routing = getattr(output, "aux_loss", None)
    return loss if routing is None else loss + getattr(model, "router_aux_loss_coef", 0.0) * routing


def _mean_over_tokens(
    loss: Loss, tokens: LabelledTokens, weight: Tensor | None
) -> tuple[Tensor, Count]:
    if not tokens.later:
        fast = plain_cross_entropy(loss, tokens.logits, tokens.labels) if weight is None else None
        return fast or mean_loss(loss, tokens.logits, tokens.labels, weight)
    assert isinstance(loss, nn.CrossEntropyLoss)
    by_class = None if loss.reduction == "sum" else loss.weight
    items = 1 if by_class is None else by_class[tokens.labels]
    return weighted_mean(tokens.losses(unreduced(loss)), weight, items)


def _later_chunks(
    loss: Tensor, tokens: LabelledTokens, weight: Tensor | None, precision: torch.autocast
) -> Iterator[BatchResult]:
    """What the evaluators get of each chunk after the first."""
    start = len(tokens.logits)
    for states in tokens.later:
        with precision:
            logits = tokens.to_logits(states).float()
        own = slice(start, start := start + len(states))
        weights = None if weight is None else weight[own]
        yield HeldOutResult(loss, len(states), logits, tokens.labels[own], weights)


class TextDecoder(Decoder):
    task: Generative
    output_is = "logits (batch, length, vocabulary) of the token after each position"
    prediction_is = output_is.replace("logits", "probabilities")
    gives_sequences = True
    continues_prompts = True
    _unfinished = 0

    def run_model(self, model: nn.Module, inputs: Batch) -> list[GeneratedText]:
        if not isinstance(inputs, Mapping):
            inputs = {"input_ids": inputs, "attention_mask": inputs >= 0}
        return self.task.generator(model, _real_tokens(inputs, inputs["input_ids"]))

    def values(self, output: list[GeneratedText]) -> np.ndarray:
        return np.array([each.has_ended for each in output])

    def columns(self, values: np.ndarray, output: list[GeneratedText]) -> Columns:
        self._unfinished += int((~values).sum())
        # The continuation of a plain text may well begin with a space.
        trims = self.task.longest_answer is not None
        return {"prediction": [each.text.strip() if trims else each.text for each in output]}

    def usage(self, model: nn.Module) -> dict[str, object]:
        if getattr(model, "generation_config", None):
            with suppress(ConfigError):  # A model of one's own may come without a tokenizer.
                return {"generate": self.task.generator.arguments(model)}
        return {}

    def finish(self) -> None:
        count, self._unfinished = self._unfinished, 0
        if count:
            warn(
                f"{count:,} of the texts reached the limit of {self.task.most_new_tokens} new "
                "tokens, or the model's own, and are cut off. Raise task.generate.max_new_tokens."
            )
