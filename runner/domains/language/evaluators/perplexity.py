"""Perplexity over all tokens."""

import torch
from torch import Tensor

from runner.common.types import Batch, ModelOutput
from runner.evaluators.labels import LabelEvaluator
from runner.evaluators.tensors import ratio, total_weight, weighted_sum


class Perplexity(LabelEvaluator):
    """e to the weighted mean of the tokens' negative log-likelihood, from logits.

    Args:
        prefix, ignore_index: As in `LabelEvaluator`.
    """

    type = "perplexity"
    sums = ("surprise", "weight")  # a NaN logit shows in the sum itself
    surprise: Tensor | float
    weight: Tensor | float

    def __init__(self, prefix: str = "", ignore_index: int | None = -100) -> None:
        self.names = {"perplexity": "min"}
        super().__init__(prefix, ignore_index)

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        if (rows := self._read(output, target, weight)) is None:
            return
        if rows.multilabel or rows.scores.shape[1] == 1:
            raise self._error(
                "expected logits shaped (N, C) or (N, T, C), with C of 2 or more, and class ids "
                "shaped (N,) or (N, T), but got one score for each target."
            )
        surprise = torch.nn.functional.cross_entropy(rows.scores, rows.labels, reduction="none")
        self.add(
            surprise=weighted_sum(surprise, rows.weight),
            weight=total_weight(rows.weight, len(surprise)),
        )

    def compute(self) -> dict[str, float]:
        mean = torch.tensor(ratio(self.surprise, self.weight), dtype=torch.float64)
        return {"perplexity": mean.exp().item()}  # overflows to inf, where math.exp would raise
