"""Each evaluator against reference values and independent libraries."""

import json
import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import sparse
from sklearn import metrics

from runner import evaluators
from runner.evaluators import (
    AveragePrecision,
    ClassificationError,
    ConfusionMatrix,
    LastColumnAUC,
    LastColumnSum,
    PrecisionRecall,
    Regression,
    Sum,
)

NAN = math.nan
OF_CLASS_IDS = [
    *(ClassificationError, PrecisionRecall, ConfusionMatrix, LastColumnAUC, AveragePrecision),
    *(getattr(evaluators, name) for name in ("Perplexity", "IoU") if hasattr(evaluators, name)),
]


def value(evaluator, *batch):
    evaluator.update(*batch)
    return evaluator.compute()


def table(evaluator, *batch):
    evaluator.update(*batch)
    return json.loads(json.dumps(evaluator.artefacts(), allow_nan=False))["confusion_matrix"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[False, True], ids=["plain", "weighted"])
def weight(request, rng):
    return rng.random(60) * (rng.random(60) > 0.2) if request.param else None


def test_reference_values():
    assert value(ClassificationError(), [[1, 0], [1, 0]], [0, 1], [3, 1])["accuracy"] == 0.75
    batch = np.eye(3)[[0, 1, 1, 1]], [0, 0, 1, 1]
    assert value(PrecisionRecall(), *batch)["macro_f1"] == approx(0.733333, abs=1e-6)
    paddle = value(PrecisionRecall(convention="paddle"), *batch)
    assert list(paddle.values())[:3] == approx([0.888889, 0.833333, 0.860215], abs=1e-6)
    for bins in (None, 100):
        batch = [0.1, 0.4, 0.4, 0.8], [0, 1, 0, 1]
        assert value(LastColumnAUC(bins), *batch) == {"auc": 0.875}
        assert value(LastColumnAUC(bins), *batch, [1, 2, 3, 1]) == {"auc": 0.75}


@pytest.mark.needs("vision")
@pytest.mark.parametrize("classes", [5, 20, 40])
def test_class_ids_match_sklearn(rng, weight, classes):
    scores, labels = rng.normal(size=(60, classes)), rng.integers(classes - 1, size=60)
    predicted, batch = scores.argmax(1), (scores, labels, weight)
    shared = {"sample_weight": weight}
    accuracy = metrics.accuracy_score(labels, predicted, **shared)
    assert value(ClassificationError(), *batch) == approx(
        {"accuracy": accuracy, "error": 1 - accuracy}
    )
    every = np.arange(classes)
    top = metrics.top_k_accuracy_score(labels, scores, k=3, labels=every, **shared)
    assert value(ClassificationError(3), *batch)["top3_accuracy"] == approx(top)
    assert_precision_recall(labels, predicted, batch)
    matrix = metrics.confusion_matrix(labels, predicted, labels=every, **shared)
    assert np.array(table(ConfusionMatrix(), *batch)["rows"]) == approx(matrix)
    recalls = [row[i] / row.sum() for i, row in enumerate(matrix) if row.sum()]
    assert value(ConfusionMatrix(), *batch)["balanced_accuracy"] == approx(np.mean(recalls))


@pytest.mark.needs("language")
@pytest.mark.parametrize("classes", [5, 40])
def test_perplexity_matches_sklearn(rng, weight, classes):
    scores, labels = rng.normal(size=(60, classes)), rng.integers(classes - 1, size=60)
    chances = torch.tensor(scores).softmax(1).numpy()
    loss = metrics.log_loss(labels, chances, labels=np.arange(classes), sample_weight=weight)
    assert value(evaluators.Perplexity(), scores, labels, weight)["perplexity"] == approx(
        math.exp(loss)
    )


def assert_precision_recall(labels, predicted, batch):
    def expected(**options):
        return metrics.precision_recall_fscore_support(
            labels, predicted, sample_weight=batch[2], zero_division=0, **options
        )[:3]

    averages = [*expected(average="macro"), *expected(average="micro")]
    names = [f"{kind}_{n}" for kind in ("macro", "micro") for n in ("precision", "recall", "f1")]
    assert value(PrecisionRecall(-1), *batch) == approx(dict(zip(names, averages, strict=True)))
    one = expected(labels=[1], average="macro")
    assert list(value(PrecisionRecall(1), *batch).values()) == approx(one)
    if not hasattr(evaluators, "IoU"):
        return
    shared = {"sample_weight": batch[2], "average": "macro", "zero_division": 0}
    assert value(evaluators.IoU(), *batch) == approx(
        {"mean_iou": metrics.jaccard_score(labels, predicted, **shared)}
    )
    assert value(evaluators.IoU(1), *batch) == approx(
        {"iou": metrics.jaccard_score(labels, predicted, labels=[1], **shared)}
    )


@pytest.mark.needs("vision")
def test_iou_counts_the_pixels_of_the_whole_set(rng, weight):
    scores, masks = rng.normal(size=(60, 3, 4, 5)), rng.choice([0, 1, 2, 255], size=(60, 4, 5))
    kept = masks != 255
    pixels = None if weight is None else weight.repeat(20)[kept.ravel()]
    each = metrics.jaccard_score(
        masks[kept], scores.argmax(1)[kept], average=None, sample_weight=pixels
    )
    for batch in (scores, masks), (scores, masks[:, None]), (np.moveaxis(scores, 1, -1), masks):
        evaluator = evaluators.IoU(ignore_index=255)
        assert value(evaluator, *batch, weight) == approx({"mean_iou": each.mean()})
        assert dict(evaluator.artefacts()["iou"]["rows"]) == approx(dict(enumerate(each)))


@pytest.mark.needs("vision")
def test_iou_asks_where_the_labels_of_overlapping_masks_are(rng):
    scores, masks = rng.random((6, 3, 4, 5)), rng.integers(2, size=(6, 3, 4, 5))
    with pytest.raises(ValueError, match="Set class_axis"):
        evaluators.IoU().update(scores, masks)
    each = [
        metrics.jaccard_score(masks[:, c].ravel(), scores[:, c].ravel() >= 0.5) for c in range(3)
    ]
    assert value(evaluators.IoU(class_axis=1), scores, masks) == approx({"mean_iou": np.mean(each)})
    assert value(evaluators.IoU(1), scores[:, :1], masks[:, :1]) == approx({"iou": each[0]})


@pytest.mark.filterwarnings("ignore:No positive class")
@pytest.mark.parametrize("bins", [None, 1000])
@pytest.mark.parametrize("layout", ["one column", "two classes", "classes", "multi-label"])
def test_average_precision_matches_sklearn(rng, weight, layout, bins):
    scores = rng.random((60, {"one column": 1, "two classes": 2}.get(layout, 4))).round(1)
    labels = rng.integers(max(scores.shape[1], 2), size=60)
    if layout == "multi-label":
        labels = rng.integers(2, size=(60, 4)) * [1, 1, 0, 1]
    ranked = scores if scores.shape[1] > 2 else scores[:, -1]
    expected = metrics.average_precision_score(labels, ranked, sample_weight=weight)
    assert value(AveragePrecision(bins), scores, labels, weight) == approx(
        {"average_precision": expected}
    )


def test_average_precision_leaves_out_classes_that_never_occur():
    assert value(AveragePrecision(), np.eye(3)[:2], [0, 1]) == {"average_precision": 1}
    assert math.isnan(value(AveragePrecision(), [0.1, 0.2], [0, 0])["average_precision"])


@pytest.mark.needs("vision")
@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        lambda y: y == 1,
        sparse.csr_matrix,
        lambda y: torch.tensor(y).float().to_sparse(),
    ],
)
def test_multilabel_matches_sklearn(rng, weight, form):
    scores, labels = rng.random((60, 4)).round(1), rng.integers(2, size=(60, 4))
    scores[:, 3] = labels[:, 3] = 0
    predicted, batch = scores >= 0.5, (scores, form(labels), weight)
    error = metrics.hamming_loss(labels, predicted, sample_weight=weight)
    assert value(ClassificationError(), *batch)["error"] == approx(error)
    assert_precision_recall(labels, predicted, batch)
    cells = metrics.multilabel_confusion_matrix(labels, predicted, sample_weight=weight)
    rows = [[i, tp, fp, fn, tn] for i, ((tn, fp), (fn, tp)) in enumerate(cells)]
    assert np.array(table(ConfusionMatrix(), *batch)["rows"]) == approx(np.array(rows))


@pytest.mark.needs("vision")
@pytest.mark.parametrize("scores_shape", [(60,), (60, 1)])
@pytest.mark.parametrize("labels_shape", [(60,), (60, 1)])
@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32, bool])
def test_one_column_is_binary(rng, weight, scores_shape, labels_shape, dtype):
    scores, labels = rng.random(60).round(1), rng.integers(2, size=60)
    batch = scores.reshape(scores_shape), labels.reshape(labels_shape).astype(dtype), weight
    accuracy = metrics.accuracy_score(labels, scores >= 0.3, sample_weight=weight)
    assert value(ClassificationError(threshold=0.3), *batch)["accuracy"] == approx(accuracy)
    assert_precision_recall(labels, scores >= 0.5, batch)
    auc = metrics.roc_auc_score(labels, scores, sample_weight=weight)
    assert value(LastColumnAUC(), *batch)["auc"] == approx(auc)
    assert value(LastColumnAUC(1000), *batch)["auc"] == approx(auc)


def test_auc_takes_the_last_column_and_keeps_every_rank():
    scores = [[0, 0, -math.inf], [0, 0, 40.0], [0, 0, 40.0 + 1e-12], [0, 0, math.inf]]
    assert value(LastColumnAUC(), scores, [0, 0, 1, 2]) == {"auc": 1}
    assert value(LastColumnAUC(), [[0, 0.2], [1, 0.1]], [[0, 1], [1, 0]]) == {"auc": 1}
    assert value(LastColumnAUC(), [0.0, -0.0], [0, 1]) == {"auc": 0.5}
    assert math.isnan(value(LastColumnAUC(), [0.1, 0.2], [1, 1])["auc"])
    assert (LastColumnAUC().needs, LastColumnAUC(10).needs) == ("ranks", "probabilities")


@pytest.mark.parametrize("k", [1, 2, 5, 20, 25])
def test_ties_go_to_the_lower_index(rng, k):
    scores = rng.choice([-math.inf, 0, 1, math.inf], size=(200, 20))
    scores[0] = -math.inf
    labels = rng.integers(20, size=200)
    top = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    _, accuracy = value(ClassificationError(k), scores, labels).values()
    assert accuracy == (top == labels[:, None]).any(1).mean()


def test_a_threshold_is_not_rounded_to_the_scores_precision():
    scores = torch.tensor([0.5], dtype=torch.bfloat16)
    assert value(ClassificationError(threshold=0.5001), scores, [0])["accuracy"] == 1


@pytest.mark.parametrize("make", OF_CLASS_IDS)
@pytest.mark.parametrize("ignored", [-100, 1, 255])
def test_tokens_are_rows_and_ignored_ones_do_not_count(rng, make, ignored):
    scores, labels, weight = rng.normal(size=(6, 9, 4)), rng.integers(3, size=(6, 9)), rng.random(6)
    labels[:, 7:] = ignored
    kept = labels != ignored
    scores[~kept] = NAN
    flat = scores[kept], labels[kept], weight.repeat(9)[kept.ravel()]
    assert value(make(ignore_index=ignored), scores, labels, weight) == approx(value(make(), *flat))


def test_ignored_multilabel_cells_do_not_count():
    batch = [[1, NAN, 1], [1, 1, 1], [1, 1, 1]], [[1, -100, 0], [-100] * 3, [1, 1, 1]]
    assert value(ClassificationError(), *batch)["error"] == 0.25
    assert value(PrecisionRecall(), *batch)["micro_precision"] == 0.8


@pytest.mark.parametrize("make", OF_CLASS_IDS)
def test_a_nan_score_leaves_the_values_undefined(make):
    scores, labels = torch.tensor([[0, NAN], [1, 0], [0, 1]]), torch.tensor([1, 0, 1])
    evaluator = make()
    evaluator.update(scores[1:], labels[1:])
    assert all(map(math.isnan, value(evaluator, scores, labels).values()))
    assert value(make(), scores, labels, [0, 1, 1]) == value(make(), scores[1:], labels[1:])


def test_sums():
    batch = [[1.0, 2.0], [3.0, 5.0], [NAN, NAN]], [[4], [6], [9]], [[2], [0.5], [0]]
    assert value(Sum(), *batch) == {"sum": 10, "sum_mean": 4}
    assert value(Sum("label"), *batch) == {"sum": 11, "sum_mean": 4.4}
    assert value(LastColumnSum(), *batch) == {"last_column_sum": 6.5, "last_column_mean": 2.6}
    assert value(Sum(), torch.full((2, 4), 6e4, dtype=torch.half), None)["sum"] == 48e4


@pytest.mark.parametrize(
    ("output_shape", "target_shape"),
    [((60,), (60,)), ((60, 1), (60,)), ((60,), (60, 1)), ((60, 3), (60, 3))],
)
def test_regression_matches_sklearn(rng, weight, output_shape, target_shape):
    target = rng.normal(size=target_shape)
    if target_shape == (60, 3):
        target *= [1, 50, 0]  # different scales, and a constant
    output = target.reshape(output_shape) + rng.normal(size=output_shape) / 2
    scorers = metrics.mean_absolute_error, metrics.root_mean_squared_error, metrics.r2_score
    expected = [scorer(target, output, sample_weight=weight) for scorer in scorers]
    assert list(value(Regression(), output, target, weight).values()) == approx(expected)


def test_regression_is_stable_with_a_huge_mean(rng):
    target = 1e12 + rng.normal(size=600) * 1e-2
    output = target + rng.normal(size=600) * 5e-3
    evaluator = Regression()
    evaluator.update([NAN], [NAN], [0])
    for part in np.array_split(np.arange(600), 50):
        evaluator.update(output[part], target[part])
    expected = metrics.r2_score(target - 1e12, output - 1e12)
    assert evaluator.compute()["r2"] == approx(expected, rel=1e-12)
    assert math.isnan(value(Regression(), [1, 2, 3], [0.1] * 3, [0.3, 0.7, 0.1])["r2"])


@pytest.mark.needs("language")
def test_perplexity_overflows_to_infinity():
    assert value(evaluators.Perplexity(), [[0, 1e4]], [0]) == {"perplexity": math.inf}


def test_many_classes_give_the_heaviest_confusions():
    scores = torch.nn.functional.one_hot(torch.tensor([7, 7, 49_999, 3, 5]), 50_000)
    evaluator = ConfusionMatrix(max_classes=2)
    assert table(evaluator, scores, [1, 1, 49_998, 3, 4], [1, 1, 2.5, 9, 1]) == {
        "kind": "table",
        "columns": ["true", "predicted", "count"],
        "rows": [[49_998, 49_999, 2.5], [1, 7, 2]],
    }
    assert evaluator.compute() == {"balanced_accuracy": 0.25}
    worst = table(ConfusionMatrix(max_classes=1), [[1, 1, 1]], [[1, 0, 1]])
    assert worst["rows"] == [[1, 0, 1, 0, 0]]


@pytest.mark.parametrize(
    ("make", "batch", "message"),
    [
        (ClassificationError, (np.eye(3), [0, 1, 3]), "from 0 to 2.*got 3"),
        (ClassificationError, (np.eye(3), [0, 1, -1]), "from 0 to 2.*got -1"),
        (ClassificationError, (np.eye(3), [0, 1, 1.5]), "got 1.5"),
        (ClassificationError, (np.eye(3), [0, 1, NAN]), "got nan"),
        (ClassificationError, (np.eye(3), [0, 1]), r"shaped \(3,\).*got \(2,\)"),
        (ClassificationError, (np.eye(3), np.eye(3) / 2), "0 and 1, but got 0.5"),
        (ClassificationError, (np.eye(2), ["a", "b"]), "target as a tensor"),
        (ClassificationError, ({"logits": 1}, [0]), "output as a tensor.*dict"),
        (ClassificationError, (np.eye(2), [0, 1], [[1, 1]]), r"\(2,\) or \(2, 1\)"),
        (ClassificationError, (np.eye(2), [0, 1], [1, -1]), "weights of 0 or more"),
        (lambda: ClassificationError(2), (np.eye(3), np.eye(3)), "top_k=1"),
        (lambda: PrecisionRecall(3), (np.eye(3), [0, 1, 2]), "positive_label from 0 to 2"),
        (lambda: LastColumnAUC(10), ([0.5, 1.5], [0, 1]), "from 0 to 1.*got 1.5"),
        (LastColumnAUC, ([0.5, 1.5], [0, 2]), "labels 0 or 1"),
        pytest.param(
            lambda: evaluators.Perplexity(),
            (np.eye(3), np.eye(3)),
            "class ids",
            marks=pytest.mark.needs("language"),
        ),
        (Regression, (np.eye(3), [0, 1, 2]), r"\(3, 3\), but got \(3,\)"),
        (Sum, (1.0, None), "single number"),
    ],
)
def test_a_bad_batch_says_what_was_expected_and_changes_nothing(make, batch, message):
    evaluator = make()
    with pytest.raises(ValueError, match=message):
        evaluator.update(*batch)
    assert evaluator.state_dict() == make().state_dict()


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda: ClassificationError(top_k=0), "top_k"),
        (lambda: ClassificationError(threshold="high"), "threshold"),
        (lambda: ClassificationError(ignore_index="pad"), "ignore_index"),
        (lambda: PrecisionRecall(convention="keras"), "convention"),
        (lambda: PrecisionRecall(positive_label="cat"), "positive_label"),
        (lambda: LastColumnAUC(bins=2.5), "bins"),
        (lambda: Sum(of="input"), "of"),
    ],
)
def test_a_bad_setting_is_named(make, key):
    with pytest.raises(ValueError, match=f"{key} must be"):
        make()
