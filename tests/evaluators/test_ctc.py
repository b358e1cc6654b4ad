import itertools
import math

import jiwer
import numpy as np
import pytest
import torch
from pytest import approx

from runner.evaluators import CTCEditDistance


def score(paths, *rest, classes=4, blank=0, **lengths):
    evaluator = CTCEditDistance(blank)
    evaluator.update(np.eye(classes)[np.array(paths, dtype=int)], *rest, **lengths)
    return evaluator.compute()


def test_reference_value():
    assert score([[2, 1, 2]], [[1, 2, 1]]) == {
        "ctc_error": 2 / 3,
        "substitution_error": 0,
        "deletion_error": 1 / 3,
        "insertion_error": 1 / 3,
        "sequence_error": 1,
        "token_error_rate": 2 / 3,
    }


@pytest.mark.parametrize(("classes", "blank"), [(4, 0), (4, -1), (20, 2), (300, 0)])
def test_matches_jiwer(classes, blank):
    rng = np.random.default_rng(classes)
    letters = [token for token in (0, 1, 2, classes - 1) if token != blank % classes]
    paths = rng.choice([*letters, blank % classes], size=(300, 14))
    targets, weight = rng.choice(letters, size=(300, 9)), rng.random(300)
    frames, lengths = rng.integers(15, size=300), rng.integers(1, 10, size=300)
    rows = []
    for path, target, end, length in zip(paths, targets, frames, lengths, strict=True):
        decoded = [str(k) for k, _ in itertools.groupby(path[:end]) if k != blank % classes]
        found = jiwer.process_words(" ".join(map(str, target[:length])), " ".join(decoded))
        counts = [found.substitutions, found.deletions, found.insertions]
        shares = np.array([sum(counts), *counts]) / max(length, len(decoded))
        rows.append([*shares, any(counts), sum(counts), length])
    *means, edits, tokens = np.average(rows, axis=0, weights=weight)
    options = {"classes": classes, "blank": blank, "output_lengths": frames}
    values = score(paths, targets, weight, target_lengths=lengths, **options)
    assert list(values.values()) == approx([*means, edits / tokens])

    inside = np.arange(9) < lengths[:, None]
    assert score(paths, targets[inside], weight, target_lengths=lengths, **options) == values
    for padding in (blank % classes, -100):
        assert score(paths, np.where(inside, targets, padding), weight, **options) == values


def test_a_tie_between_alignments():
    values = score([[2, 1]], [[1, 2]])
    assert [values[f"{kind}_error"] for kind in ("substitution", "deletion")] == [0, 0.5]


def test_a_blank_separates_repeats():
    assert score([[1, 1, 0, 1, 2, 2]], [[1, 1, 2]])["sequence_error"] == 0


def test_empty_sequences():
    values = score([[0, 0], [1, 0]], torch.zeros(2, 0))
    assert values["ctc_error"] == values["insertion_error"] == 0.5
    assert math.isnan(values["token_error_rate"])
    assert score([[]], [[1]])["deletion_error"] == 1


def test_nan_counts_only_inside_a_sequence():
    for length, undefined in ((1, False), (2, True)):
        evaluator = CTCEditDistance()
        evaluator.update([[[0, 1], [math.nan, 0]]], [[1]], output_lengths=[length])
        assert math.isnan(evaluator.compute()["ctc_error"]) == undefined


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ([[1, 4]], {}, "from 0 to 3.*got 4"),
        ([[0, 1]], {}, "other than the blank"),
        ([[1], [2]], {}, r"\(1, L\)"),
        ([[1, 2]], {"target_lengths": [3]}, "target_lengths from 0 to 2"),
        ([[1, 2]], {"output_lengths": [1, 1]}, r"output_lengths shaped \(1,\)"),
        ([1, 2], {"target_lengths": [1]}, "sum of target_lengths"),
        ([[1, 2]], {"blank": 4}, "blank from -1 to 3"),
    ],
)
def test_bad_input(target, options, message):
    with pytest.raises(ValueError, match=message):
        score([[1, 2]], target, **options)
