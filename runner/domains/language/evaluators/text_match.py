"""Generated text against its references: exact matches, and sacrebleu's chrF and BLEU."""

import math
from itertools import zip_longest

import torch
from torch import Tensor

from runner.common.types import Batch, ModelOutput
from runner.errors import import_extra
from runner.evaluators.base import Evaluator


class TextMatch(Evaluator):
    """Scores of the whole corpus, from sums of each row's n-gram counts.

    Args:
        tokenize: sacrebleu's tokenizer for BLEU. "zh" and "char" suit text without spaces.
    """

    type = "text_match"
    needs = "text"
    sums = ("matches", "weight", "chrf_counts", "bleu_counts")
    matches: float
    weight: float
    chrf_counts: Tensor
    bleu_counts: Tensor

    def __init__(self, tokenize: str = "13a", prefix: str = "") -> None:
        self.names = dict.fromkeys(("exact_match", "chrf", "bleu"), "max")
        super().__init__(prefix)
        self.tokenize = self._choice("tokenize", tokenize, ("13a", "intl", "zh", "char", "none"))
        metrics = import_extra("sacrebleu.metrics", "hf")
        self._chrf, self._bleu = metrics.CHRF(), metrics.BLEU(tokenize=tokenize, force=True)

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
        rows = {
            "matches": matches,
            "chrf_counts": self._chrf._extract_corpus_statistics(texts, streams),
            "bleu_counts": self._bleu._extract_corpus_statistics(texts, streams),
        }
        sums = {name: weights @ ones.new_tensor(values) for name, values in rows.items()}
        self.add(weight=weights.sum(), **sums)

    def _strings(self, given: object, expected: str) -> list[str]:
        is_list = isinstance(given, list | tuple)
        items = list(given) if isinstance(given, list | tuple) else [given]
        wrong = [item for item in items if not (is_list and isinstance(item, str))]
        if wrong:
            raise self._error(
                f"expected a list with {expected}, but got {type(wrong[0]).__name__}. "
                "It suits a task that generates text."
            )
        return list(map(str, items))

    def compute(self) -> dict[str, float]:
        if not self.weight:
            return dict.fromkeys(("exact_match", "chrf", "bleu"), math.nan)
        length, wanted, *counts = self.bleu_counts.tolist()
        # Only their ratio counts, and sacrebleu wants whole numbers, which weights don't give.
        length, wanted = round(length * 2**40), round(wanted * 2**40)
        order = self._bleu.max_ngram_order
        bleu = self._bleu.compute_bleu(counts[:order], counts[order:], length, wanted, "exp")
        return {
            "exact_match": self.matches / self.weight,
            "chrf": self._chrf._compute_score_from_stats(self.chrf_counts.tolist()).score,
            "bleu": bleu.score,
        }
