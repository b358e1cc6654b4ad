"""Edit distance between greedy CTC decodings and their references."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.evaluators.base import Evaluator
from runner.evaluators.tensors import as_scores, as_tensor, on_host, ratio

MEANS = ("ctc_error", "substitution_error", "deletion_error", "insertion_error", "sequence_error")


class CTCEditDistance(Evaluator):
    """Decodes (N, T, C) scores by argmax, merging repeats and dropping blanks, then counts edits.

    Where several alignments are equally short, the edits are split as jiwer splits them.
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
        output: Any,
        target: Any,
        weight: Any = None,
        *,
        output_lengths: Any = None,
        target_lengths: Any = None,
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
        weight = np.ones(rows) if weight is None else weight.cpu().numpy()

        best, nan = _best_path(scores)
        emitted = best != blank
        emitted[:, 1:] &= best[:, 1:] != best[:, :-1]
        if output_lengths is not None:
            inside = _mask(self._lengths("output_lengths", output_lengths, rows, frames), frames)
            emitted &= inside
            nan &= inside
        decoded = emitted.sum(1)

        edits, substitutions = _count_edits(
            _split(tokens, lengths, classes), _split(best[emitted], decoded, classes)
        )
        # Deletions and insertions differ by the difference in length.
        deletions = (edits - substitutions + lengths - decoded) // 2
        counts = np.array((edits, substitutions, deletions, edits - substitutions - deletions))
        shares = counts / np.maximum(np.maximum(lengths, decoded), 1)
        table = np.array((*shares, edits > 0, np.ones(rows), edits, lengths, nan.any(1)))
        self.add(**dict(zip(self.sums, (table * weight).sum(1).tolist(), strict=True)))

    def _references(
        self, target: Tensor, lengths: Any, shape: torch.Size, blank: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """All reference tokens end to end, and the length of each reference."""
        rows, _, classes = shape
        tokens = (target.double() if target.is_floating_point() else target.long()).numpy()
        if tokens.ndim == 1 and lengths is not None:  # end to end already, as CTCLoss allows
            lengths = self._lengths("target_lengths", lengths, rows, len(tokens))
            if lengths.sum() != len(tokens):
                raise self._error(
                    f"expected {lengths.sum()} tokens, the sum of target_lengths, "
                    f"but the flat target has {len(tokens)}."
                )
        elif tokens.ndim == 2 and len(tokens) == rows:
            width = tokens.shape[1]
            if lengths is None:
                real = (tokens != blank) & ~(tokens < 0)
                lengths = (real * np.arange(1, width + 1)).max(1, initial=0)
            else:
                lengths = self._lengths("target_lengths", lengths, rows, width)
            tokens = tokens[_mask(lengths, width)]
        else:
            raise self._error(
                f"for scores shaped (N, T, C) = {tuple(shape)}, expected padded targets "
                f"shaped ({rows}, L), but got {tuple(target.shape)}."
            )
        fine = _whole_up_to(tokens, classes - 1) & (tokens != blank)
        if not fine.all():
            raise self._error(
                f"expected tokens from 0 to {classes - 1} other than the blank, {blank}, "
                f"but got {tokens[~fine][0]:g}. If that is padding, give target_lengths."
            )
        return tokens, lengths

    def _lengths(self, key: str, given: Any, rows: int, most: int) -> np.ndarray:
        lengths = as_tensor(given, key).cpu().numpy()
        if lengths.shape not in ((rows,), (rows, 1)):
            raise self._error(f"expected {key} shaped ({rows},), but got {lengths.shape}.")
        fine = _whole_up_to(lengths, most)
        if not fine.all():
            raise self._error(f"expected {key} from 0 to {most}, but got {lengths[~fine][0]:g}.")
        return lengths.reshape(rows).astype(np.int64, copy=False)

    def compute(self) -> dict[str, float]:
        values = {name: ratio(getattr(self, name), self.weight) for name in MEANS}
        values["token_error_rate"] = ratio(self.edits, self.tokens)
        return dict.fromkeys(values, math.nan) if self.nan_rows else values


def _best_path(scores: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's best class, and whether the frame holds a NaN."""
    if on_host(scores):  # NumPy's argmax is vectorised, and torch's is not
        array = scores.numpy()
        best = array.argmax(2)
        clean = array.size == 0 or not math.isnan(array.max())
        return best, np.zeros(best.shape, bool) if clean else np.isnan(array).any(2)
    top = scores.max(2)
    return top.indices.cpu().numpy(), top.values.isnan().cpu().numpy()  # waits for the device


def _whole_up_to(values: np.ndarray, most: int) -> np.ndarray:
    fine = (values >= 0) & (values <= most)
    return fine & (values == np.floor(values)) if values.dtype.kind == "f" else fine


def _mask(lengths: np.ndarray, width: int) -> np.ndarray:
    return np.arange(width) < lengths[:, None]


def _split(tokens: np.ndarray, lengths: np.ndarray, classes: int) -> list[Any]:
    """One sequence a row. RapidFuzz reads bytes in place, but has to hash the items of a list."""
    flat = tokens.astype(np.uint8).tobytes() if classes <= 256 else tokens.astype(int).tolist()
    return [flat[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()])]


def _count_edits(references: list[Any], decodings: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's number of edits, and how many of those are substitutions."""
    from rapidfuzz.distance.Levenshtein import editops

    edits, substitutions = [], []
    for reference, decoded in zip(references, decodings, strict=True):
        steps = [] if reference == decoded else editops(reference, decoded).as_list()
        edits.append(len(steps))
        substitutions.append([step[0] for step in steps].count("replace"))
    return np.array(edits), np.array(substitutions)
