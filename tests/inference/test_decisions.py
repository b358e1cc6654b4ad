"""Thresholds, the positive class, class weights and transformed targets, against scikit-learn."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

import runner
from runner.errors import ConfigError, DataError, UserError
from runner.evaluators import ClassificationError, ConfusionMatrix, PrecisionRecall

pytestmark = [pytest.mark.slow, pytest.mark.needs("tables")]
TABLE = ["data=table", "data.path=t.csv", "trainer.epochs=2", "optimizer.lr=0.03"]
BINARY = ["task=binary", "data.features=[a,b]", "data.target=state"]


@pytest.fixture
def frame(project):
    random = np.random.default_rng(0)
    a, b, noise = random.normal(size=(3, 240)).round(3)
    frame = pd.DataFrame({"a": a, "b": b, "state": np.where(a + noise > 1.2, "broken", "fine")})
    frame["grade"] = np.digitize(a + noise, [-1.5, 1])
    frame["p"], frame["q"] = (a + noise > 1).astype(int), (b + noise > 0).astype(int)
    frame["price"] = np.exp(5 + a + noise / 10).round(2)
    frame.to_csv("t.csv", index=False)
    return frame


def train(*words, folder="run", quiet=True):
    return runner.train([*TABLE, f"run.dir={folder}", "hooks.summary=null", *words], quiet=quiet)


def predict(run="run", source="t.csv", **options):
    runner.predict(run, source, "p.parquet", quiet=True, **options)
    return pd.read_parquet("p.parquet")


def score(*words, **options):
    return runner.evaluate("run", ["data.path=t.csv", *words], quiet=True, **options).metrics


def facts():
    return yaml.safe_load(Path("run/config.yaml").read_text())["facts"]


@pytest.mark.needs("tables")
@pytest.mark.parametrize(
    "choice", ["data.positive=broken", "evaluators.precision_recall.positive_label=0"]
)
def test_a_threshold_is_on_the_positive_class(frame, capsys, choice):
    train(*BINARY, choice, "evaluators.precision_recall.threshold=0.15", quiet=False)
    assert any("positive" in n and "broken" in n for n in capsys.readouterr().out.splitlines())
    usual, lowered = predict(), predict(threshold=0.15)
    found, true = lowered.prediction == "broken", frame.state == "broken"
    assert found.equals(usual.probability_broken >= 0.15)
    assert found.sum() > (usual.prediction == "broken").sum()
    scores = score()
    assert scores["val/recall"] == pytest.approx(metrics.recall_score(true, found))
    assert scores["val/precision"] == pytest.approx(metrics.precision_score(true, found))
    higher = usual.probability_broken >= 0.4
    assert score(threshold=0.4)["val/f1"] == pytest.approx(metrics.f1_score(true, higher))
    assert score(threshold=0.4)["val/accuracy"] == pytest.approx((true == higher).mean())
    loaded = runner.load("run", threshold=0.15).predict(frame)
    assert loaded.prediction.tolist() == lowered.prediction.tolist()


@pytest.mark.needs("tables")
def test_the_command_takes_a_threshold_and_the_rare_class_is_positive(frame, project, capsys):
    train(*BINARY, quiet=False)
    assert "is the rarer 'broken'" in " ".join("".join(capsys.readouterr()).split())
    done = project.run("predict", "run", "t.csv", "-o", "p.csv", "--threshold", "0.9", "--json")
    written = pd.read_csv("p.csv")
    assert done.json["threshold"] == 0.9
    assert (written.prediction == "broken").equals(written.probability_broken >= 0.9)
    with pytest.raises(ConfigError, match="from 0 to 1"):
        predict(threshold=30)
    with pytest.raises(UserError, match="positive class is 'fine'.*positive_label=0"):
        train(*BINARY, "task.loss.weight=[5,1]", folder="by id")


@pytest.mark.parametrize("kind", [ClassificationError, ConfusionMatrix, PrecisionRecall])
def test_a_threshold_on_two_columns_is_that_on_the_second(kind):
    chance, true = torch.linspace(0, 1, 20), torch.arange(20) % 3 // 2
    one, two = kind(threshold=0.8), kind(threshold=0.8)
    one.update(chance, true)
    two.update(torch.stack([1 - chance, chance], 1), true)
    assert one.compute() == two.compute()
    with pytest.raises(DataError, match="expected probabilities"):
        two.update(torch.tensor([[-2.0, 3.0]]), torch.tensor([1]))
    with pytest.raises(ValueError, match="no effect on 3 classes"):
        kind(threshold=0.8).update(torch.eye(3), torch.arange(3))


@pytest.mark.needs("tables")
def test_balanced_weights_are_those_of_the_training_rows(frame, project):
    words = ["data.features=[a,b]", "data.target=grade", "split.val=0"]
    weights = compute_class_weight("balanced", classes=np.arange(3), y=frame.grade).tolist()
    train(*words, "task.loss.weight=balanced", "trainer.epochs=1")
    assert facts()["class_weights"] == pytest.approx(weights)
    runner.resume("run", ["trainer.epochs=2"], quiet=True)
    train(*words, f"task.loss.weight={weights}", folder="listed")
    assert project.weights("run") == project.weights("listed")
    with pytest.raises(ConfigError, match="two classes, but there are 3"):
        predict(threshold=0.3)


@pytest.mark.needs("tables")
def test_labels_are_balanced_and_thresholded_one_by_one(frame):
    words = ["task=multilabel", "data.features=[a,b]", "data.target=[p,q]", "split.val=0"]
    train(*words, "task.loss.weight=balanced")
    true = frame[["p", "q"]].to_numpy()
    weights = (1 - true).sum(0) / true.sum(0)
    written = predict(threshold=0.8)
    chances = written[["probability_p", "probability_q"]].to_numpy(float)
    loss = -(weights * true * np.log(chances) + (1 - true) * np.log(1 - chances)).mean()
    assert score()["val/loss"] == pytest.approx(loss, rel=1e-4)
    assert ["q" in labels for labels in written.prediction] == (chances[:, 1] >= 0.8).tolist()


@pytest.mark.needs("tables")
@pytest.mark.parametrize("name", ["log", "log1p"])
def test_a_transformed_target_is_predicted_in_its_own_units(frame, name):
    frame["logged"] = getattr(np, name)(frame.price)
    frame.to_csv("t.csv", index=False)
    words = ["task=regression", "data.features=[a,b]"]
    train(*words, "data.target=price", f"data.target_transform={name}")
    train(*words, "data.target=logged", folder="by_hand")
    expected = {"log": np.exp, "log1p": np.expm1}[name](predict("by_hand").prediction)
    assert predict().prediction.tolist() == pytest.approx(expected.tolist(), rel=1e-3)
    error = metrics.mean_absolute_error(frame.price, expected)
    assert score()["val/mae"] == pytest.approx(error, rel=1e-3)
    with pytest.raises(ConfigError, match="--threshold is for two classes"):
        predict(threshold=0.3)


@pytest.mark.needs("tables")
def test_folds_say_that_they_replace_the_validation_share(frame, capsys):
    words = ["data.features=[a,b]", "data.target=p", "split.folds=3"]
    with pytest.raises(UserError, match=r"split\.val=0 has no effect with split\.folds=3"):
        train(*words, "split.val=0")
    train(*words, "split.val=0.1", quiet=False)
    assert "Fold 0 is held out in place of split.val=0.1" in "".join(capsys.readouterr())


@pytest.mark.needs("tables")
def test_a_cross_validated_sweep_is_averaged_or_refitted(frame, project):
    words = [*TABLE, *BINARY, "data.positive=broken", "trainer.epochs=4", "hooks.summary=null"]
    words += ["scheduler=plateau", "scheduler.patience=1", "hooks.early_stop.patience=3"]
    sweep = project.run("sweep", *words, "sweep.folds=3", "sweep.dir=cv", "--json").json
    folds = [trial["dir"] for trial in sweep["trials"]]
    assert sweep["best"]["dir"] == folds[-1]

    mean = np.mean([predict(fold).probability_broken for fold in folds], 0)
    for averaged in (predict("cv"), runner.load("cv", quiet=True).predict(frame)):
        assert averaged.probability_broken.tolist() == pytest.approx(mean, abs=1e-6)
        assert (averaged.prediction == "broken").tolist() == (mean > 0.5).tolist()

    refitted = runner.train([*shlex.split(sweep["best"]["refit"])[2:], "run.dir=all"], quiet=True)
    assert project.read_json("all/run.json")["data"]["rows"] == {"train": 240}
    steps = [project.read_json(f"{fold}/result.json")["best"]["step"] for fold in folds]
    assert refitted.epochs == np.median(steps) / 5


@pytest.mark.needs("tables")
def test_a_run_on_parts_opens_from_elsewhere_and_keeps_them(frame, monkeypatch):
    Path("parts").mkdir()
    for number in range(2):
        frame[number::2].to_csv(f"parts/part-{number}.csv", index=False)
    logged = train("data.features=[a,b]", "data.target=p", "data.path=parts/part-*.csv")
    with pytest.raises(UserError, match="is a part of parts"):
        runner.predict("run", "parts", "parts/part-1.csv")
    monkeypatch.chdir("parts")
    assert runner.evaluate("../run", quiet=True).metrics["val/loss"] == logged.best["value"]
    assert len(predict("../run", "part-*")) == 240
