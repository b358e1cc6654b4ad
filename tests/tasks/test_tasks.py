import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, mean_absolute_error, roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

from runner import BatchResult, Task, Trainer, evaluators
from runner.data.array_data import ArrayData
from runner.errors import UserError
from runner.tasks import CTC, Classification, MultiLabel, Regression, Targets
from runner.tasks.inspection import outputs_for, stratifies

torch.manual_seed(0)
N = 21
X, SEQUENCES = torch.randn(N, 4), torch.randn(N, 6, 4)
LABELS, WEIGHTS = torch.randint(3, (N,)), torch.rand(N) * (torch.arange(N) >= 4)
TOKENS = torch.randint(3, (N, 6)).masked_fill(torch.rand(N, 6) < 0.4, -100)
TOKENS[:4] = -100  # A whole batch with nothing to learn from.
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])
VALUES, FLAGS = torch.randn(N, 3), torch.rand(N, 3).round()
WORDS = torch.randint(1, 3, (N, 3)) * (torch.arange(3) < torch.randint(1, 4, (N, 1)))


def weighted(each, weights):
    return (each * weights).sum() / weights.sum()


def ctc_by_token(out):
    lengths = (WORDS > 0).sum(1)
    log_probabilities = out.log_softmax(-1).transpose(0, 1)
    total = F.ctc_loss(log_probabilities, WORDS, torch.full((N,), 6), lengths, reduction="sum")
    return total / lengths.sum()


CASES = {
    "class weights": (
        Classification(nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1)),
        (X, LABELS),
        lambda out: F.cross_entropy(out, LABELS, CLASS_WEIGHTS, label_smoothing=0.1),
    ),
    "sample weights": (
        Classification(),
        (X, LABELS, WEIGHTS[:, None]),
        lambda out: weighted(F.cross_entropy(out, LABELS, reduction="none"), WEIGHTS),
    ),
    "both, in a dict": (
        Classification(nn.CrossEntropyLoss(CLASS_WEIGHTS)),
        {"x": X, "y": LABELS, "weight": WEIGHTS},
        lambda out: weighted(
            F.cross_entropy(out, LABELS, reduction="none"), WEIGHTS * CLASS_WEIGHTS[LABELS]
        ),
    ),
    "soft labels": (
        Classification(),
        (X, VALUES.softmax(1)),
        lambda out: F.cross_entropy(out, VALUES.softmax(1)),
    ),
    "tokens": (
        Classification(),
        (SEQUENCES, TOKENS),
        lambda out: F.cross_entropy(out.transpose(1, 2), TOKENS),
    ),
    "regression": (
        Regression(F.l1_loss),
        (X, VALUES, WEIGHTS),
        lambda out: weighted((out - VALUES).abs().mean(1), WEIGHTS),
    ),
    "multilabel": (
        MultiLabel(),
        (X, FLAGS.long()),
        lambda out: F.binary_cross_entropy_with_logits(out, FLAGS),
    ),
    "ctc": (CTC(), (SEQUENCES, WORDS), ctc_by_token),
}


@pytest.mark.parametrize(("size", "accumulate"), [(N, 1), (4, 6), (1, N)])
@pytest.mark.parametrize("case", CASES)
def test_gradient_and_validation_loss_are_those_of_the_whole_set(case, size, accumulate):
    task, fields, whole_loss = CASES[case]
    data, model = ArrayData(fields), nn.Linear(4, 3)
    reference = copy.deepcopy(model)
    expected = whole_loss(reference(data.fields[0]))
    expected.backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    trainer = Trainer(model, task=task, optimizer=optimizer, accumulate=accumulate, device="cpu")
    assert trainer.evaluate(data, batch_size=size)["val/loss"] == pytest.approx(expected.item())
    metrics = trainer.fit(data, steps=1, batch_size=size, shuffle=False)
    assert metrics["train/loss"] == pytest.approx(expected.item())
    torch.testing.assert_close(model.weight, reference.weight - reference.weight.grad)


def test_a_summed_loss_descends_on_the_sum():
    model = nn.Linear(4, 3)
    reference = copy.deepcopy(model)
    F.mse_loss(reference(X), VALUES, reduction="sum").backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    task = Regression(nn.MSELoss(reduction="sum"))
    trainer = Trainer(model, task=task, optimizer=optimizer, accumulate=6, device="cpu")
    trainer.fit(TensorDataset(X, VALUES), steps=1, batch_size=4)
    torch.testing.assert_close(model.weight, reference.weight - reference.weight.grad)


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return {"logits": x}


def scored(task, evaluator, *fields):
    trainer = Trainer(Echo(), task=task, evaluators=[evaluator], device="cpu")
    return trainer.evaluate(TensorDataset(*fields), batch_size=4)


def test_weights_reach_the_evaluators():
    found = scored(Classification(), evaluators.ClassificationError(), VALUES, LABELS, WEIGHTS)
    expected = accuracy_score(LABELS, VALUES.argmax(1), sample_weight=WEIGHTS)
    assert found["val/accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_auc_keeps_its_ranks_where_probabilities_saturate(columns):
    margin, labels = 900 + X[:, 0], (LABELS > 0).long()
    shift = 50 * X[:, 1:2] if columns > 1 else 0  # The last logit alone would rank wrongly.
    logits = F.pad(margin[:, None], (columns - 1, 0)) + shift
    found = scored(Classification(), evaluators.LastColumnAUC(), logits, labels)
    assert found["val/auc"] == pytest.approx(roc_auc_score(labels, margin))


def test_one_logit_with_bce_equals_two_with_cross_entropy():
    labels = FLAGS[:, 0]
    expected = F.binary_cross_entropy_with_logits(X[:, 0], labels).item()
    for task in (Classification(), Classification(nn.BCEWithLogitsLoss())):
        found = scored(task, evaluators.ClassificationError(), X[:, :1], labels)
        assert found["val/loss"] == pytest.approx(expected)
        assert found["val/accuracy"] == pytest.approx(accuracy_score(labels, X[:, 0] > 0))


def test_regression_is_scored_in_the_targets_units_without_broadcasting():
    targets = 100 + 10 * X[:, 1]
    found = scored(Regression(mean=[100], std=[10]), evaluators.Regression(), X[:, :1], targets)
    assert found["val/mae"] == pytest.approx(mean_absolute_error(targets, 100 + 10 * X[:, 0]))
    assert found["val/loss"] == pytest.approx(F.mse_loss(X[:, 0], X[:, 1]).item(), rel=1e-5)


def test_its_own_validation_loss_and_evaluators_on_training_batches():
    model = nn.Linear(4, 3)
    task = Regression(val_loss=nn.L1Loss(), evaluate_training=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    trainer = Trainer(model, task=task, optimizer=optimizer, evaluators=[evaluators.Regression()])
    data = TensorDataset(X, VALUES)
    found = trainer.fit(data, data, epochs=1, batch_size=5)
    assert found["val/loss"] == pytest.approx(found["val/mae"]) == found["train/mae"]
    assert found["train/loss"] != pytest.approx(found["val/loss"])


def test_a_task_of_ones_own_reads_the_clock_and_logs_values():
    class Autoencode(Task):
        def __init__(self): ...

        def fit_batch(self, model, batch):
            (x,) = batch
            return BatchResult(F.mse_loss(model(x), x), values={"ramp": self.counter.fraction})

    trainer = Trainer(nn.Linear(4, 4), task=Autoencode())
    found = trainer.fit(TensorDataset(X), TensorDataset(X), steps=4)
    assert (found["train/ramp"], found["val/ramp"]) == (0.375, 1.0)


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        (Classification(), (VALUES, LABELS + 1), "A label is 3, but the model has 3 outputs"),
        (Classification(), (VALUES, X[:, 0]), "task=regression"),
        (Classification(), (VALUES, FLAGS.long()), "task=multilabel"),
        (Classification(), (VALUES, LABELS, X), "one number a row"),
        (Classification(), (VALUES,), "A batch must be"),
        (Regression(), (VALUES, X[:, 0]), r"shape \(4, 3\) and the targets \(4, 1\)"),
        (MultiLabel(), (VALUES, LABELS), "task=classification"),
        (CTC(), (SEQUENCES, WORDS * 2), "A target token is 4"),
    ],
)
def test_data_that_does_not_suit_the_task_is_explained(task, fields, message):
    with pytest.raises(ValueError, match=message):
        scored(task, evaluators.Sum(), *fields)


@pytest.mark.parametrize(("targets", "outputs"), [(Targets.CLASS, None), (Targets.LABELS, 6)])
def test_a_subclass_sets_its_targets(targets, outputs):
    task = type("Own", (Classification,), {"targets": targets})
    assert stratifies(task) == (targets is Targets.CLASS)
    assert outputs_for(task, torch.zeros(4, 2, 3)) == outputs


def test_a_loss_class_in_place_of_an_instance_is_named_in_the_fix():
    with pytest.raises(UserError, match=r"task\.loss\._target_=torch\.nn\..*HuberLoss"):
        Regression(nn.HuberLoss)


def test_an_export_speaks_of_scaling_only_if_the_targets_were_scaled():
    assert "std" not in Regression().make_decoder().output_is
    assert "output * std + mean" in Regression(mean=[1.0], std=[2.0]).make_decoder().output_is
