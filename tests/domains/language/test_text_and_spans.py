"""chunk against seqeval, and text_match against sacrebleu."""

import copy
import math

import numpy as np
import pytest
import torch
from pytest import approx

from runner.common import findings
from runner.engine.evaluation import Scores
from runner.errors import ConfigError, DataError
from runner.evaluators import Chunk, TextMatch

TAGS = ["O", "B-PER", "I-PER"]


def merged(empty, batches):
    """Each batch goes through an evaluator of its own and its state, as between processes."""
    whole = copy.deepcopy(empty)
    for batch in batches:
        part, loaded = copy.deepcopy(empty), copy.deepcopy(empty)
        part.update(*batch)
        loaded.load_state_dict(part.state_dict())
        whole.merge(loaded)
    return list(whole.compute().values())


@pytest.mark.filterwarnings("ignore:.*ill-defined")
@pytest.mark.parametrize("marks", ["I", "BI", "IE", "BIES"])
@pytest.mark.parametrize("types", [["-PER", "-LOC", "-creative-work"], [""]])
def test_chunk_equals_seqeval_on_any_sequence_of_tags(marks, types):
    from seqeval.metrics.sequence_labeling import precision_recall_fscore_support

    for seed in range(25):
        rng = np.random.default_rng(seed)
        labels = rng.permutation(["O", *(m + t for m in marks for t in types)]).tolist()
        target = rng.integers(len(labels), size=(8, rng.integers(1, 10)))
        ids = np.where(rng.random(target.shape) < 0.3, rng.permuted(target), target)
        kept = rng.random(target.shape) < 0.8
        weight = rng.integers(1, 3, size=8)
        rows = np.repeat(range(8), weight)
        tagged = ([[labels[i] for i in each[r][kept[r]]] for r in rows] for each in (target, ids))
        expected = precision_recall_fscore_support(*tagged, average="micro")[:3]
        output = np.eye(len(labels))[ids] if seed % 2 else np.where(kept, ids, -100)
        batch = (output, np.where(kept, target, -100), weight)
        parts = [[each[part] for each in batch] for part in (slice(3), slice(0), slice(3, 8))]
        assert merged(Chunk(labels), parts) == approx(expected)


def test_chunk_reads_bilou_and_bare_tags():
    bilou = Chunk(["O", "B-X", "L-X", "U-X"])
    assert merged(bilou, [([[3, 3, 1, 2]], [[3, 0, 1, 2]])]) == approx([2 / 3, 1, 0.8])
    said = []
    with findings.allow(say=said.append):
        bare = Chunk(["O", "ORG"])
    assert "'ORG'" in said[0]
    assert merged(bare, [([[1, 1, 0, 1]], [[1, 1, 0, 0]])]) == approx([0.5, 1, 2 / 3])


def test_chunk_takes_the_classes_and_the_ignored_label_of_the_run():
    chunk = Chunk()
    with pytest.raises(ConfigError, match="evaluators.chunk.labels"):
        chunk.update([[1]], [[1]])
    own = Chunk(TAGS[::-1])
    Scores({"chunk": chunk}, -1, TAGS), Scores({"chunk": own}, -1, TAGS)
    assert own.labels == TAGS[::-1]
    assert merged(chunk, [([[1, 0, 2]], [[1, -1, 2]])]) == [1, 1, 1]


def test_chunk_is_undefined_without_rows_or_with_nan_where_it_counts():
    scores = torch.tensor([[[0, 1, 0], [math.nan, 0, 0]]])
    assert merged(Chunk(TAGS), [(scores, [[1, -100]])]) == [1, 1, 1]
    for target in ([[1, 0]], [[-100, -100]]):
        assert np.isnan(merged(Chunk(TAGS), [(scores, target)])).all()


def test_text_match_equals_sacrebleu_however_the_rows_are_cut():
    import sacrebleu

    rng = np.random.default_rng(0)
    words = ["the", "cat", "sat,", "Über", "mat.", "猫"]
    texts = [" ".join(rng.choice(words, rng.integers(9))) for _ in range(90)]
    outputs, first, second = texts[:30], [t + " " for t in texts[:10]] + texts[30:50], texts[60:]
    second[::2] = [None] * 15
    targets = [a if b is None else [a, b] for a, b in zip(first, second, strict=True)]
    weight = rng.integers(3, size=30)
    rows = np.repeat(range(30), weight)
    said, *streams = ([each[r] for r in rows] for each in (outputs, first, second))
    expected = [
        np.mean([s in (a.strip(), b) for s, a, b in zip(said, *streams, strict=True)]),
        sacrebleu.corpus_chrf(said, streams).score,
        sacrebleu.corpus_bleu(said, streams).score,
    ]
    assert min(expected) > 0
    parts = [(outputs[p], targets[p], weight[p]) for p in (slice(1), slice(0), slice(1, 30))]
    assert merged(TextMatch(), parts) == approx(expected, rel=1e-12)
    assert np.isnan(merged(TextMatch(), [])).all()


@pytest.mark.parametrize(
    ("make", "output", "target", "message"),
    [
        (lambda: Chunk(TAGS), torch.zeros(1, 2, 4), [[0, 1]], "for 3 labels"),
        (lambda: Chunk(TAGS), [[0, 3]], [[0, 1]], "predicted ids from 0 to 2"),
        (lambda: Chunk(TAGS), [[0, 1]], [[0, 3]], "ids from 0 to 2"),
        (lambda: Chunk(TAGS), torch.zeros(2, 3), [0, 1], "rows, positions"),
        (TextMatch, torch.zeros(1, 2), ["a"], "got Tensor"),
        (TextMatch, "a", ["a"], "got str"),
        (TextMatch, ["a"], ["a", "b"], "1 references"),
        (TextMatch, ["a"], [None], "got NoneType"),
    ],
)
def test_a_batch_of_another_form_is_refused(make, output, target, message):
    with pytest.raises(DataError, match=message):
        make().update(output, target)
