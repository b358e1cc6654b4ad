"""Edit distance between greedy CTC decodings and their references."""

import math
from collections.abc import Sequence
from itertools import pairwise
from operator import countOf, itemgetter

import numpy as np
import torch
from torch import Tensor

from runner.common.types import Batch, ModelOutput
from runner.evaluators.base import Evaluator
from runner.evaluators.tensors import argmax, as_scores, as_tensor, ratio

MEANS = ("ctc_error", "substitution_error", "deletion_error", "insertion_error", "sequence_error")
EDIT_KIND = itemgetter(0)


class CTCEditDistance(Evaluator):
    """Decodes (N, T, C) scores by argmax, merging repeats and dropping blanks, then counts edits.

    Where several alignments are equally short, the edits are split as jiwer splits them.
    `blank=-1` is the last class.
    """

    type = "ctc_edit_distance"
    keywords = ("output_lengths", "target_lengths")
    sums = (*MEANS, "weight", "edits", "tokens", "nan_rows")
    weight: float
    edits: float
    tokens: float
    nan_rows: float

    def __init__(self, blank: int = 0, prefix: str = "") -> None:
        self.blank = self._whole_number("blank", blank, -1)
        self.names = dict.fromkeys((*MEANS, "token_error_rate"), "min")
        super().__init__(prefix)

    def update(
        self,
        output: ModelOutput,
        target: Batch,
        weight: Batch = None,
        *,
        output_lengths: Batch = None,
        target_lengths: Batch = None,
    ) -> None:
        scores = as_scores(output)
        target = as_tensor(target, "target").cpu()
        if len(scores) == 0 and target.numel() == 0:
            return
        if scores.ndim != 3 or scores.shape[2] == 0:
            raise self._error(f"expected scores shaped (N, T, C), but got {tuple(scores.shape)}.")
        rows, frames, classes = scores.shape
        if self.blank >= classes:
            raise self._error(f"expected a blank from -1 to {classes - 1}, but it is {self.blank}.")
        blank = self.blank % classes
        tokens, lengths = self._references(target, target_lengths, scores.shape, blank)
        weight = self._weights(weight, scores)

        best = argmax(scores).cpu().numpy()  # This waits for the device.
        best = best.astype(np.uint8) if classes <= 256 else best
        emitted = best != blank
        emitted[:, 1:] &= best[:, 1:] != best[:, :-1]
        inside: np.ndarray | bool = True
        if output_lengths is not None:
            inside = _mask(self._lengths("output_lengths", output_lengths, rows, frames), frames)
            emitted &= inside
        decoded, nan_rows = emitted.sum(1), _nan_rows(scores, inside)

        counts = _count_edits(
            _split(tokens, lengths, classes),
            _split(best.compress(emitted.ravel()), decoded, classes),
            lengths - decoded,
        )
        edits = counts[0]
        shares = counts / np.maximum(np.maximum(lengths, decoded), 1)
        table = np.concatenate((shares, [edits > 0, np.ones(rows), edits, lengths, nan_rows]))
        totals = (table if weight is None else table * weight.cpu().numpy()).sum(1)
        self.add(**dict(zip(self.sums, totals.tolist(), strict=True)))

    def _references(
        self, target: Tensor, lengths: object, shape: torch.Size, blank: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """All reference tokens end to end, and the length of each reference."""
        rows, _, classes = shape
        tokens = (target.double() if target.is_floating_point() else target.long()).numpy()
        if tokens.ndim == 1 and lengths is not None:  # CTCLoss allows concatenated targets.
            lengths = self._lengths("target_lengths", lengths, rows, len(tokens))
            if lengths.sum() != len(tokens):
                raise self._error(
                    f"expected {lengths.sum()} tokens, the sum of target_lengths, "
                    f"but the flat target has {len(tokens)}."
                )
        elif tokens.ndim == 2 and len(tokens) == rows:
            width = tokens.shape[1]
            if lengths is None:
                lengths = _unpadded_lengths((tokens == blank) | (tokens < 0))
            else:
                lengths = self._lengths("target_lengths", lengths, rows, width)
            tokens = tokens[_mask(lengths, width)]
        else:
            raise self._error(
                f"for scores shaped (N, T, C) = {tuple(shape)}, expected padded targets "
                f"shaped ({rows}, L), but got {tuple(target.shape)}."
            )
        valid = _whole_up_to(tokens, classes - 1) & (tokens != blank)
        if not valid.all():
            raise self._error(
                f"expected tokens from 0 to {classes - 1} other than the blank, {blank}, "
                f"but got {tokens[~valid][0]:g}. If that is padding, give target_lengths."
            )
        return tokens, lengths

    def _lengths(self, key: str, given: object, rows: int, most: int) -> np.ndarray:
        lengths = as_tensor(given, key).cpu().numpy()
        if lengths.shape not in ((rows,), (rows, 1)):
            raise self._error(f"expected {key} shaped ({rows},), but got {lengths.shape}.")
        valid = _whole_up_to(lengths, most)
        if not valid.all():
            raise self._error(f"expected {key} from 0 to {most}, but got {lengths[~valid][0]:g}.")
        return lengths.reshape(rows).astype(np.int64, copy=False)

    def compute(self) -> dict[str, float]:
        values = {name: ratio(getattr(self, name), self.weight) for name in MEANS}
        values["token_error_rate"] = ratio(self.edits, self.tokens)
        return dict.fromkeys(values, math.nan) if self.nan_rows else values


def _nan_rows(scores: Tensor, inside: np.ndarray | bool) -> np.ndarray:
    if scores.numel() and math.isnan(scores.max().item()):
        return (scores.isnan().any(2).cpu().numpy() & inside).any(1)
    return np.zeros(scores.shape[0], bool)


def _unpadded_lengths(padding: np.ndarray) -> np.ndarray:
    rows, width = padding.shape
    real = np.ones((rows, width + 1), bool)  # The extra column ends the search in an empty row.
    np.logical_not(padding[:, ::-1], out=real[:, :width])
    return width - real.argmax(1)


def _whole_up_to(values: np.ndarray, most: int) -> np.ndarray:
    valid = (values >= 0) & (values <= most)
    return valid & (values == np.floor(values)) if values.dtype.kind == "f" else valid


def _mask(lengths: np.ndarray, width: int) -> np.ndarray:
    return np.arange(width) < lengths[:, None]


def _split(tokens: np.ndarray, lengths: np.ndarray, classes: int) -> list[Sequence[int]]:
    """One sequence a row. RapidFuzz reads bytes in place, but has to hash the items of a list."""
    flat = tokens.astype(np.uint8).tobytes() if classes <= 256 else tokens.astype(int).tolist()
    return [flat[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()])]


def _count_edits(
    references: list[Sequence[int]], decodings: list[Sequence[int]], surplus: np.ndarray
) -> np.ndarray:
    """(4, N): edits, substitutions, deletions, insertions. `surplus` is the gap in length."""
    from rapidfuzz.distance.Levenshtein import distance, editops

    edits = np.fromiter(map(distance, references, decodings), np.int64, len(references))
    # An edit that the lengths don't force is a substitution, or half of a deletion and an
    # insertion. So only rows with two or more of those need aligning.
    substitutions = edits - np.abs(surplus)
    unclear = (substitutions > 1).nonzero()[0]
    substitutions[unclear] = [
        countOf(map(EDIT_KIND, editops(references[row], decodings[row]).as_list()), "replace")
        for row in unclear.tolist()
    ]
    deletions = (edits - substitutions + surplus) // 2
    return np.array((edits, substitutions, deletions, deletions - surplus))
