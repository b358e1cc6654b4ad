"""Evaluators of language: perplexity, preferences, tagged spans, and generated text."""

import math
import re
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from runner.common import findings
from runner.common.types import Batch, ModelOutput
from runner.errors import ArgumentError, ConfigError, import_extra
from runner.evaluators.base import Evaluator
from runner.evaluators.labels import LabelEvaluator
from runner.evaluators.tensors import as_scores, as_tensor, ratio, total_weight, weighted_sum

_OPENING, _CLOSING, _INSIDE = ("B", "S", "U"), ("E", "S", "L", "U"), ("I", "M")
_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
# Thai, Lao, Tibetan, Burmese, Khmer and Japanese kana.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3041-\u30fa\uff66-\uff9f"
_UNITS = (f"[^\\W\\d{_HAN}{_UNSPACED}]+", f"[{_HAN}]", f"[{_UNSPACED}]")
_AUTOMATIC = ("13a", "zh", "char")


class Perplexity(LabelEvaluator):
    """e to the weighted mean of the tokens' negative log-likelihood, from logits."""

    type = "perplexity"
    names = {"perplexity": "min"}
    sums = ("surprise", "weight")  # A NaN logit shows in the sum itself.
    surprise: Tensor | float
    weight: Tensor | float

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        if (rows := self._read(output, target, weight)) is None:
            return
        if rows.multilabel or rows.scores.shape[1] == 1:
            raise self._error(
                "expected logits shaped (N, C) or (N, T, C), with C of 2 or more, and class ids "
                "shaped (N,) or (N, T), but got one score for each target."
            )
        surprise = torch.nn.functional.cross_entropy(rows.scores, rows.labels, reduction="none")
        total = total_weight(rows.weight, len(surprise))
        self.add(surprise=weighted_sum(surprise, rows.weight), weight=total)

    def compute(self) -> dict[str, float]:
        mean = torch.tensor(ratio(self.surprise, self.weight), dtype=torch.float64)
        return {"perplexity": mean.exp().item()}  # overflows to inf, where math.exp would raise


class PreferenceAccuracy(Evaluator):
    """How often the chosen answer has the higher reward, and by how much on average.

    It takes rewards shaped (pairs, 2), with the chosen answer's first. A tie counts as a miss.
    """

    type = "preference"
    names = {"preference_accuracy": "max", "reward_margin": None}
    sums = ("hits", "margin", "weight")
    hits: Tensor | float
    margin: Tensor | float
    weight: Tensor | float

    def update(self, output: ModelOutput, target: Batch = None, weight: Batch = None) -> None:
        if not isinstance(output, Tensor) or output.shape[1:] != (2,):
            raise self._error("expected the rewards of task=preference, shaped (pairs, 2).")
        margins, weight = (output[:, 0] - output[:, 1]).double(), self._weights(weight, output)
        self.add(hits=weighted_sum((margins > 0).double(), weight))
        self.add(margin=weighted_sum(margins, weight), weight=total_weight(weight, len(margins)))

    def compute(self) -> dict[str, float]:
        accuracy, margin = ratio(self.hits, self.weight), ratio(self.margin, self.weight)
        return {"preference_accuracy": accuracy, "reward_margin": margin}


class Chunk(LabelEvaluator):
    """Precision, recall and F1 of spans. A span is right if its ends and its type all are.

    Args:
        labels: The tag of each id, as in [O, B-PER, I-PER]. None takes the data's classes.
    """

    type = "chunk"
    sums = ("hits", "predicted", "wanted", "weight", "nan_rows")
    hits: float
    predicted: float
    wanted: float
    weight: float

    def __init__(
        self, labels: Sequence[str] | None = None, prefix: str = "", ignore_index: int | None = -100
    ) -> None:
        self.names = dict.fromkeys(("chunk_precision", "chunk_recall", "chunk_f1"), "max")
        super().__init__(prefix, ignore_index)
        if labels is not None and (isinstance(labels, str) or len(labels) < 2):
            raise ArgumentError("must list each id's tag, as in [O,B-PER,I-PER].", "labels")
        self.labels: list[str] | None = None
        self.name_classes(labels)

    def name_classes(self, classes: Sequence[str] | None) -> None:
        if self.labels is None and classes is not None:
            self.labels = [str(name) for name in classes]
            self._types, self._opens, self._closes = _parse_tags(self.labels)

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        if self.labels is None:
            raise ConfigError(
                "chunk needs the tag of each id, and the data names no classes. "
                "Set them, as in evaluators.chunk.labels=[O,B-PER,I-PER]."
            )
        target = as_tensor(target, "target").cpu()
        if target.numel() == 0:
            return
        if target.ndim != 2:
            raise self._error(
                f"expected tag ids shaped (rows, positions), but got {tuple(target.shape)}."
            )
        wanted, kept = self._class_ids(target, len(self.labels))
        row, position = np.nonzero(np.ones(target.shape) if kept is None else kept.numpy())
        weights = self._weights(weight, target)
        weights_of = np.ones(len(row)) if weights is None else weights.numpy()[row]
        predicted, is_nan = self._decisions(as_tensor(output, "output"), target, row, position)
        found, true = self._spans(predicted, row), self._spans(wanted.numpy()[row, position], row)
        self.add(
            hits=float(weights_of[(found >= 0) & (found == true)].sum()),
            predicted=float(weights_of[found >= 0].sum()),
            wanted=float(weights_of[true >= 0].sum()),
            weight=float(weights_of.sum()),
            nan_rows=float(weights_of[is_nan].sum()),
        )

    def _decisions(
        self, output: Tensor, target: Tensor, row: np.ndarray, position: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The predicted id of each position that counts, and whether its scores held NaN."""
        tags = len(self._types)
        if output.shape == (*target.shape, tags):
            best = as_scores(output).max(-1)  # NaN is the maximum of any scores that hold it.
            ids, is_nan = best.indices.cpu().numpy(), best.values.isnan().cpu().numpy()
            return ids[row, position], is_nan[row, position]
        if output.shape != target.shape:
            raise self._error(
                f"for {tags} labels, expected scores shaped {(*target.shape, tags)} or ids "
                f"shaped {tuple(target.shape)}, but got {tuple(output.shape)}."
            )
        given = output.cpu()[row, position].double()
        valid = (given >= 0) & (given < tags) & (given % 1 == 0)
        self._require(valid, given, f"predicted ids from 0 to {tags - 1}")
        return given.long().numpy(), np.zeros(len(row), bool)

    def _spans(self, ids: np.ndarray, row: np.ndarray) -> np.ndarray:
        """At a span's first position, a number made of its end and its type; elsewhere -1."""
        types = self._types[ids]
        is_cut = np.ones(len(ids) + 1, bool)  # Before each position, and after the last.
        is_cut[1:-1] = (row[1:] != row[:-1]) | (types[1:] != types[:-1])
        is_cut[:-1] |= self._opens[ids]
        is_cut[1:] |= self._closes[ids]
        firsts, lasts = (np.flatnonzero(side & (types >= 0)) for side in (is_cut[:-1], is_cut[1:]))
        spans = np.full(len(ids), -1)
        spans[firsts] = lasts * len(self._types) + types[firsts]
        return spans

    def compute(self) -> dict[str, float]:
        if self.nan_rows or not self.weight:
            return self._undefined()
        totals = (self.predicted, self.wanted, (self.predicted + self.wanted) / 2)
        values = (self.hits / total if total else 0.0 for total in totals)
        return dict(zip(("chunk_precision", "chunk_recall", "chunk_f1"), values, strict=True))


class TextMatch(Evaluator):
    """Exact match, chrF and BLEU of the whole corpus, from sums of each row's n-gram counts.

    Args:
        tokenize: sacrebleu's tokenizer for BLEU. "auto" takes "zh" if the references are mostly
            Chinese, "char" for other scripts without spaces, and else "13a".
    """

    type = "text_match"
    needs = "text"
    sums = ("matches", "weight", "chrf_counts", "bleu_counts", "units")
    matches: float
    weight: float
    chrf_counts: Tensor
    bleu_counts: Tensor
    """For each tokenizer in turn, as only the whole corpus tells which one suits."""
    units: Tensor
    """The references' spaced words, Chinese characters and other unspaced characters."""

    def __init__(self, tokenize: str = "auto", prefix: str = "") -> None:
        self.names = dict.fromkeys(("exact_match", "chrf", "bleu"), "max")
        super().__init__(prefix)
        self.tokenize = self._choice("tokenize", tokenize, ("auto", *_AUTOMATIC, "intl", "none"))
        metrics = import_extra("sacrebleu.metrics", "hf")
        names = _AUTOMATIC if tokenize == "auto" else (tokenize,)
        self._chrf = metrics.CHRF()
        self._bleus = [metrics.BLEU(tokenize=name, force=True) for name in names]

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        """`output` has a string for each row, and `target` a string or a list of them."""
        texts = self._strings(output, "a generated string for each row")
        if not isinstance(target, list | tuple) or len(target) != len(texts):
            raise self._error(f"expected a list of {len(texts)} references, one for each row.")
        references = [
            self._strings([each] if isinstance(each, str) else each, "references as strings")
            for each in target
        ]
        if not all(references):
            raise self._error("expected a reference for each row, but one has an empty list.")
        if not texts:
            return
        ones = torch.ones(len(texts), dtype=torch.float64)
        weights = ones if weight is None else self._weights(weight, ones)
        assert weights is not None
        matches = [
            text.strip() in map(str.strip, options)
            for text, options in zip(texts, references, strict=True)
        ]
        streams = list(zip_longest(*references))
        # sacrebleu has no public way to chrF's counts.
        bleu_counts = [bleu._extract_corpus_statistics(texts, streams) for bleu in self._bleus]
        rows = {
            "matches": matches,
            "chrf_counts": self._chrf._extract_corpus_statistics(texts, streams),
            "bleu_counts": np.hstack(bleu_counts),
            "units": [[len(re.findall(u, " ".join(each))) for u in _UNITS] for each in references],
        }
        sums = {name: weights @ ones.new_tensor(values) for name, values in rows.items()}
        self.add(weight=weights.sum(), **sums)

    def _strings(self, given: Batch, expected: str) -> list[str]:
        is_list = isinstance(given, list | tuple)
        wrong = [item for item in given if not isinstance(item, str)] if is_list else [given]
        if wrong:
            raise self._error(
                f"expected a list with {expected}, but got {type(wrong[0]).__name__}. "
                "It suits a task that generates text."
            )
        return list(map(str, given))

    def compute(self) -> dict[str, float]:
        if not self.weight:
            return dict.fromkeys(("exact_match", "chrf", "bleu"), math.nan)
        chosen = self._suitable_tokenizer() if self.tokenize == "auto" else 0
        length, wanted, *counts = self.bleu_counts.view(len(self._bleus), -1)[chosen].tolist()
        # sacrebleu wants whole lengths, but weighted ones have fractions. Only their ratio counts.
        length, wanted = round(length * 2**40), round(wanted * 2**40)
        order = len(counts) // 2
        bleu = self._bleus[0].compute_bleu(counts[:order], counts[order:], length, wanted, "exp")
        return {
            "exact_match": self.matches / self.weight,
            "chrf": self._chrf._compute_score_from_stats(self.chrf_counts.tolist()).score,
            "bleu": bleu.score,
        }

    def _suitable_tokenizer(self) -> int:
        """Its place in `_AUTOMATIC`."""
        words, han, unspaced = self.units.tolist()
        if han + unspaced <= words:
            return 0
        name = "char" if unspaced > han / 10 else "zh"
        findings.decide(f"The references have few spaces, so BLEU uses the tokenizer '{name}'.")
        return _AUTOMATIC.index(name)


def _parse_tags(labels: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each tag's type as a number, -1 for O; whether it opens a span; whether it closes one."""
    marks, types, unmarked = [], [], []
    for label in labels:
        mark, _, name = label.partition("-")
        if label != "O" and mark not in (*_OPENING, *_CLOSING, *_INSIDE):
            mark, name = "I", label
            unmarked.append(label)
        marks.append(mark)
        types.append(name)
    if unmarked:
        findings.decide(
            f"Tags such as '{unmarked[0]}' have no B- or I-, so chunk counts each run as a span."
        )
    numbers = [-1 if m == "O" else types.index(t) for m, t in zip(marks, types, strict=True)]
    return np.array(numbers), np.isin(marks, _OPENING), np.isin(marks, _CLOSING)
