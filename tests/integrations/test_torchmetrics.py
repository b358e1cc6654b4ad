import copy
import io
import math
import sys
import types

import jiwer
import numpy as np
import pytest
import torch
import torchmetrics
from pytest import approx
from scipy import stats
from sklearn import metrics
from torchmetrics.classification import MulticlassRecall

import runner
from runner.errors import ConfigError, DataError
from runner.evaluators import TorchMetric

generator = torch.Generator().manual_seed(0)
SCORES = torch.rand(60, 3, generator=generator).softmax(1)
LABELS = torch.randint(3, (60,), generator=generator)
X, Y, BINARY = SCORES[:, 0], SCORES[:, 1], LABELS == 0
PREDICTED = SCORES.argmax(1)
RECALLS = metrics.recall_score(LABELS, PREDICTED, average=None)
KAPPA = metrics.cohen_kappa_score(LABELS, PREDICTED)
AUC = metrics.roc_auc_score(BINARY, X)

CASES = {
    "sums": ("CohenKappa", {"task": "multiclass", "num_classes": 3}, SCORES, LABELS, [KAPPA]),
    "ids_in_a_column": (
        "MulticlassCohenKappa",
        {"num_classes": 3},
        SCORES,
        LABELS[:, None],
        [KAPPA],
    ),
    "tokens": (
        "MulticlassCohenKappa",
        {"num_classes": 3},
        SCORES.view(20, 3, 3),
        LABELS.view(20, 3),
        [KAPPA],
    ),
    "lists": ("BinaryAUROC", {}, torch.stack((1 - X, X), 1), BINARY, [AUC]),
    "one_column": ("BinaryAUROC", {}, X[:, None], BINARY.float(), [AUC]),
    "two_single_columns": ("BinaryAUROC", {}, X[:, None], BINARY[:, None], [AUC]),
    "own_reduction": ("PearsonCorrCoef", {}, X[:, None], Y, [stats.pearsonr(X, Y)[0]]),
    "regression": ("MeanSquaredError", {}, X, Y[:, None], [metrics.mean_squared_error(Y, X)]),
    "per_class": ("MulticlassRecall", {"num_classes": 3, "average": None}, SCORES, LABELS, RECALLS),
    "nested_dict": (
        torchmetrics.ClasswiseWrapper(MulticlassRecall(3, average=None), prefix="r"),
        {"values": ["r2", "r0"]},
        SCORES,
        LABELS,
        RECALLS[[2, 0]],
    ),
}


def reloaded(evaluator):
    file = io.BytesIO()
    torch.save(evaluator.state_dict(), file)
    file.seek(0)
    other = copy.deepcopy(evaluator)
    other.reset()
    other.load_state_dict(torch.load(file, weights_only=True))
    return other


@pytest.mark.parametrize("case", CASES)
def test_batches_merges_and_resets_give_the_whole_set(case):
    metric, arguments, output, target, expected = CASES[case]
    first, second, total, idle = (TorchMetric(metric, prefix="p", **arguments) for _ in range(4))
    batches = list(zip(output.chunk(4), target.chunk(4), strict=True))
    for _ in range(2):
        assert all(map(math.isnan, total.compute().values()))
        with torch.inference_mode():
            first.update(*batches[0])
            first = reloaded(first)
        first.update(batches[1][0].clone().requires_grad_(), batches[1][1])
        second.update(*batches[2])
        second.update(output[:0], target[:0])
        for other in (first, idle, second):
            total.merge(reloaded(other))
        total.compute()
        total.update(*batches[3])
        assert list(total.compute()) == list(total.names)
        assert list(reloaded(total).compute().values()) == approx(list(expected), rel=1e-5)
        for evaluator in (first, second, total):
            evaluator.reset()


def test_names_and_directions():
    assert TorchMetric("BinaryAUROC").names == {"binary_auroc": "max"}
    assert TorchMetric("MeanSquaredError", name="mse", prefix="a").names == {"a_mse": "min"}
    with pytest.warns(FutureWarning):  # torchmetrics gives an alias, whose name begins with "_".
        assert TorchMetric("SignalNoiseRatio").names == {"signal_noise_ratio": "max"}
    assert TorchMetric("MeanMetric", direction="min").names == {"mean_metric": "min"}


def test_weights_are_used_or_refused():
    mean = TorchMetric("MeanMetric", needs="raw")
    mean.update([1.0, 5.0], [7, 7], [3, 1])
    assert mean.compute() == {"mean_metric": 2}
    with pytest.raises(DataError, match="sample weights"):
        TorchMetric("MeanSquaredError").update(X, Y, torch.ones(60))


def test_sums_are_wide():
    total = TorchMetric("SumMetric")
    for number in (1e8, 1.0):
        total.update(torch.tensor([number]), None)
    assert total.compute() == {"sum_metric": 1e8 + 1}


def test_it_never_syncs_by_itself():
    def gather(*arguments, **keywords):
        pytest.fail("the metric synchronised")

    evaluator = TorchMetric(
        torchmetrics.SumMetric(distributed_available_fn=lambda: True, dist_sync_fn=gather)
    )
    evaluator.update([2.0], None)
    assert evaluator.compute() == {"sum_metric": 2}


def test_mistakes_name_the_fix():
    with pytest.raises(ConfigError, match="Did you mean 'BinaryAUROC'"):
        TorchMetric("BinaryAUC")
    with pytest.raises(ConfigError, match="num_classes"):
        TorchMetric("MulticlassRecall")
    with pytest.raises(ConfigError, match="one Metric"):
        TorchMetric(torchmetrics.MetricCollection([MulticlassRecall(3)]))
    with pytest.raises(ConfigError, match="num_classes=4"):
        TorchMetric(MulticlassRecall(3)).merge(TorchMetric(MulticlassRecall(4)))
    with pytest.raises(DataError, match=r"refused a batch shaped \(60, 3\)"):
        TorchMetric(MulticlassRecall(4)).update(SCORES, LABELS)
    matrix = TorchMetric("MulticlassConfusionMatrix", num_classes=3)
    matrix.update(SCORES, LABELS)
    with pytest.raises(ConfigError, match="9 numbers.*Set values"):
        matrix.compute()


SAID = ["the cat sat on the mat today", "a dog ran off", "it is raining here now", "good day"]
MEANT = ["the cat sat on the mat", "the dog ran", "it is raining here again", "good day to you"]


def in_two_processes(make, output, target):
    first, second = make(), make()
    first.update(output[:1], target[:1])
    first.update(output[:0], target[:0])
    second.update(output[1:], target[1:])
    first.merge(reloaded(second))
    return list(reloaded(first).compute().values())


@pytest.mark.parametrize("form", [list, tuple, np.array])
def test_text_metrics_take_strings(form):
    def score(name, target=MEANT):
        return in_two_processes(lambda: TorchMetric(name), form(SAID), form(target))

    assert score("WordErrorRate") == approx([jiwer.wer(MEANT, SAID)])
    assert score("CharErrorRate") == approx([jiwer.cer(MEANT, SAID)])
    for name in ("BLEUScore", "SacreBLEUScore", "CHRFScore", "TranslationEditRate"):
        metric, two = getattr(torchmetrics.text, name)(), [[each, "a dog ran"] for each in MEANT]
        expected = [metric(SAID, references).item() for references in ([[m] for m in MEANT], two)]
        assert min(expected) > 0
        assert score(name) + score(name, two) == approx(expected, rel=1e-5)


def test_strings_that_do_not_pair_up_are_refused():
    with pytest.raises(DataError, match="each of the 4 outputs, but got 3"):
        TorchMetric("WordErrorRate").update(SAID, MEANT[:3])
    with pytest.raises(DataError, match="sample weights"):
        TorchMetric("WordErrorRate").update(SAID, MEANT, [1, 1, 2, 1])
    with pytest.raises(DataError, match=r"refused a batch shaped \[4 × str\] and \(4,\)"):
        TorchMetric("WordErrorRate").update(SAID, torch.arange(4))


def test_a_task_hands_strings_to_a_metric(project):
    project.write(
        "speech.py",
        f"""
import runner

def data():
    rows = [(1.0, said, meant) for said, meant in zip({SAID}, {MEANT})]
    return {{"train": rows, "val": rows}}

class Transcribe(runner.Task):
    def fit_batch(self, model, batch):
        x, said, meant = batch
        return runner.BatchResult(model(x.float()[:, None]).mean(), output=said, target=meant)
""",
    )
    project.write(
        "conf/experiment/speech.yaml",
        """
defaults: [{override /evaluators: [torchmetrics]}]
data: {_target_: speech.data}
task: {_target_: speech.Transcribe}
model: {_target_: torch.nn.Linear, in_features: 1, out_features: 1}
evaluators: {torchmetrics: {metric: WordErrorRate}}
""",
    )
    runner.train(["experiment=speech", "trainer.epochs=1", "loader.batch_size=3", "run.dir=run"])
    (found,) = [row["val/word_error_rate"] for row in project.rows("run") if "val/loss" in row]
    assert found == approx(jiwer.wer(MEANT, SAID))


def box_iou(a, b):
    sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
    shared = sides.clamp(min=0).prod(-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (a, b)]
    return shared / (areas[0][:, None] + areas[1] - shared)


def test_detection_metrics_take_a_dict_for_each_image(monkeypatch):
    from torchmetrics.detection import iou

    ops = types.SimpleNamespace(box_iou=box_iou, box_convert=lambda boxes, **formats: boxes)
    monkeypatch.setitem(sys.modules, "torchvision.ops", ops)
    monkeypatch.setattr(iou, "_TORCHVISION_AVAILABLE", True)

    def images(*widths):
        boxes = [torch.tensor([[0, 0, width, 1]], dtype=torch.bfloat16) for width in widths]
        return [{"boxes": each, "labels": torch.tensor([0])} for each in boxes]

    def make():
        return TorchMetric(iou.IntersectionOverUnion(), values=["iou"])

    found = in_two_processes(make, images(1, 2, 3), images(2, 2, 9))
    assert found == approx([(1 / 2 + 1 + 1 / 3) / 3])
    with pytest.raises(DataError, match=r"\[1 × dict\].*labels"):
        make().update([{"boxes": torch.ones(1, 4)}], images(1))
