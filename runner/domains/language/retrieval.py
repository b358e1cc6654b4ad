"""Queries against a set of documents: their similarities, and the `retrieval` evaluator."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import torch
from torch import Tensor, nn

from runner.common.types import Batch, ModelOutput, StateDict
from runner.evaluators import Evaluator
from runner.tasks.base import NamedTensors

NO_TEXT = 0
"""The label in the place of a negative that a row lacks."""
_TOP = 10
_SCORES_AT_A_TIME = 2**23
_EXACT = "donot_use_mm_for_euclid_dist"
SIMILARITIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cosine": lambda a, b: nn.functional.normalize(a) @ nn.functional.normalize(b).T,
    "dot": lambda a, b: a @ b.T,
    "euclidean": lambda a, b: -torch.cdist(a, b, 2, _EXACT),
    "manhattan": lambda a, b: -torch.cdist(a, b, 1),
}
"""From queries (Q, size) and documents (D, size) to scores (Q, D)."""


class Corpus:
    """The distinct queries and documents of some rows, and which belong together.

    Args:
        rows: Has `labels`, with a number for each row's query, document and any negatives, and the
            `vectors` of the texts whose numbers are `known`. Of a repeated text, the first counts.
    """

    def __init__(self, rows: Mapping[str, Tensor]) -> None:
        labels, (known, order) = rows["labels"], rows["known"].sort(stable=True)
        queries, query_of = labels[:, 0].unique(return_inverse=True)
        documents, self.copies = labels[:, 1:][labels[:, 1:] != NO_TEXT].unique(return_counts=True)
        self.queries = rows["vectors"][order[torch.searchsorted(known, queries)]]
        self.documents = rows["vectors"][order[torch.searchsorted(known, documents)]]
        self._query_of, by_query = query_of.sort(stable=True)
        self._document_of = torch.searchsorted(documents, labels[by_query, 1])

    def by_row(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Blocks of rows: their queries, their documents' indices, and the `relevant` mask."""
        for block in self._blocks(len(self._query_of)):
            queries = self._query_of[block]
            first, last = queries[[0, -1]].tolist()
            relevant = self._relevant(slice(first, last + 1))[queries - first]
            yield self.queries[queries], self._document_of[block], relevant

    def by_query(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Blocks of distinct queries, each with a mask of the documents that any row gives it."""
        for block in self._blocks(len(self.queries)):
            yield self.queries[block], self._relevant(block)

    def _blocks(self, count: int) -> Iterator[slice]:
        size = max(1, _SCORES_AT_A_TIME // len(self.documents))
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def _relevant(self, queries: slice) -> Tensor:
        rows = (self._query_of >= queries.start) & (self._query_of < queries.stop)
        mask = rows.new_zeros(queries.stop - queries.start, len(self.documents))
        mask[self._query_of[rows] - queries.start, self._document_of[rows]] = True
        return mask


class Collected:
    """The rows of many batches, with one vector for each distinct text."""

    def __init__(self) -> None:
        self.vectors: dict[int, Tensor] = {}
        self._labels: list[Tensor] = []

    def add(self, labels: Tensor, known: Tensor, vectors: Tensor) -> None:
        """The arguments are as in `Corpus`."""
        self._labels.append(labels)
        for label, vector in zip(known.tolist(), vectors.detach(), strict=True):
            if label != NO_TEXT and label not in self.vectors:
                self.vectors[label] = vector.clone()  # A view would keep its whole batch alive.

    def rows(self) -> NamedTensors:
        """What `Corpus` takes, or {} without any rows."""
        if not self._labels:
            return {}
        vectors = torch.stack(list(self.vectors.values()))
        known = torch.tensor(list(self.vectors), device=vectors.device)
        return {"labels": torch.cat(self._labels), "known": known, "vectors": vectors}


class Retrieval(Evaluator):
    """Ranks all the distinct documents for each distinct query. A tie counts against the model.

    `output` has the vectors (N, texts, size) of each row's query, document and any negatives.
    `target` (N, texts) has a number for each, which is the same for the same text.
    """

    names = dict.fromkeys(("recall_at_1", "recall_at_10", "mrr", "ndcg_at_10"), "max")
    keywords = ("similarity",)

    def __init__(self, prefix: str = "") -> None:
        super().__init__(prefix)
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._seen, self._similarity = Collected(), "cosine"

    def update(
        self, output: ModelOutput, target: Batch, weight: Batch = None, similarity: str = "cosine"
    ) -> None:
        is_shaped = isinstance(output, Tensor) and isinstance(target, Tensor) and target.dim() == 2
        if not is_shaped or output.shape[:-1] != target.shape or target.shape[1] < 2:
            raise self._error("expected the vectors of queries and documents, from task=embedding.")
        self._similarity = self._choice("similarity", similarity, tuple(SIMILARITIES))
        self._seen.add(target.cpu(), target.flatten(), output.flatten(0, 1).float().cpu())

    def compute(self) -> dict[str, float]:
        names = Retrieval.names
        if not (rows := self._seen.rows()) or not rows["vectors"].isfinite().all():
            return dict.fromkeys(names, math.nan)
        corpus, similarity = Corpus(rows), SIMILARITIES[self._similarity]
        totals = sum(
            _scored(similarity(queries, corpus.documents), relevant).sum(0)
            for queries, relevant in corpus.by_query()
        )
        return dict(zip(names, torch.as_tensor(totals / len(corpus.queries)).tolist(), strict=True))

    def _get_state(self) -> StateDict:
        return {"rows": self._seen.rows(), "similarity": self._similarity}

    def _set_state(self, state: StateDict) -> None:
        self._seen = Collected()
        self._add_state(state)

    def _merge_state(self, other: Self) -> None:
        self._add_state(other._get_state())

    def _add_state(self, state: StateDict) -> None:
        if state["rows"]:
            self._seen.add(**state["rows"])
            self._similarity = state["similarity"]


def _scored(scores: Tensor, relevant: Tensor) -> Tensor:
    """A row for each query, with the values of `Retrieval.names`."""
    top, wanted = min(_TOP, scores.shape[1]), relevant.sum(1, keepdim=True)
    others = scores.masked_fill(relevant, -torch.inf)
    best = scores.masked_fill(~relevant, -torch.inf).topk(top).values
    places = torch.arange(1, top + 1, dtype=torch.float64)
    # The ranks of the best relevant documents. They are exact up to `_TOP`, which is all we need.
    ranks = places + (others.topk(top).values[:, None] >= best[:, :, None]).sum(2)
    exists = places <= wanted
    found = exists & (ranks <= _TOP)
    first = 1 + (others >= best[:, :1]).sum(1).double()
    gain, ideal = (found / (ranks + 1).log2()).sum(1), (exists / (places + 1).log2()).sum(1)
    recalls = torch.stack([first == 1, found.sum(1)], dim=1).double() / wanted
    return torch.column_stack([recalls, 1 / first, gain / ideal])
