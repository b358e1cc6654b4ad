import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv
from sklearn import metrics
from sklearn.calibration import calibration_curve

import runner
from runner.display.report.page import Overview, render_report
from runner.errors import ConfigError
from runner.results.entries import read_entries
from runner.results.find import locate_all

pytestmark = pytest.mark.needs("tables")

HOSTILE = "<img src=x>[red]"


def make(rows, seed):
    random = np.random.default_rng(seed)
    size, kind = random.normal(size=rows), random.choice(["a", "b", HOSTILE], rows)
    amount = 3 * size + 2 * (kind == "a") + random.normal(size=rows)
    return {
        "size": size,
        "kind": kind,
        "noise": random.normal(size=rows),
        "day": np.datetime64("2024-01-01") + random.integers(0, 300, rows),
        "w": random.integers(0, 4, rows),
        "amount": amount,
        "twice": 2 * amount,
        "sold": np.where(amount > 2, "yes", "no"),
        "big": (size > 0).astype(int),
        "grade": np.array(["low", "mid", "top"])[np.digitize(amount, [-1, 2])],
    }


def train(target, *words):
    """Gives the columns of new.csv."""
    csv.write_csv(pa.table(make(300, 0)), "t.csv")
    csv.write_csv(pa.table(new := make(600, 1)), "new.csv")
    data = ["data=table", "data.path=t.csv", f"data.target={target}"]
    quick = ["trainer.steps=40", "optimizer.lr=0.02", "hooks.summary=null", "run.dir=a"]
    runner.train([*data, "data.features=[size,kind,noise]", *quick, *words], quiet=True)
    return new


def predicted(columns, name):
    return np.array([row[name] for row in runner.load("a").predict(columns)])


def explain(**options):
    return runner.explain("a", ["data.path=new.csv"], quiet=True, **options)


def report():
    overview = Overview(read_entries(locate_all(["a"])), 10, [])
    return render_report(overview, rows=True).partition('<script type="application/json"')[0]


@pytest.mark.needs("tables")
@pytest.mark.slow
def test_two_classes_with_weights_against_scikit_learn(project):
    new = train("sold", "task=binary", "data.weight=w")
    found = explain(by=["kind", "day"])
    true, p, w = new["sold"] == "yes", predicted(new, "probability_yes"), new["w"]
    assert (found["label"], found["rows"]) == ("yes", 600)
    assert found["scores"]["log_loss"] == pytest.approx(
        metrics.log_loss(true, p, sample_weight=w), rel=1e-4
    )
    for row in found["thresholds"]:
        wanted = metrics.precision_recall_fscore_support(
            true, p >= row["threshold"], average="binary", sample_weight=w
        )
        assert [row["precision"], row["recall"], row["f1"]] == pytest.approx(wanted[:3])
    precision, recall, _ = metrics.precision_recall_curve(true, p, sample_weight=w)
    [best] = [row for row in found["thresholds"] if row["threshold"] == found["best_threshold"]]
    assert best["f1"] == pytest.approx(np.max(2 * precision * recall / (precision + recall)))
    observed, mean = calibration_curve(true.repeat(w), p.repeat(w), n_bins=10)
    assert [each["observed"] for each in found["calibration"]] == pytest.approx(observed)
    assert [each["predicted"] for each in found["calibration"]] == pytest.approx(mean, rel=1e-4)
    assert [each["segment"] for each in found["segments"]["kind"]] == [HOSTILE, "a", "b"]
    for each in found["segments"]["kind"] + found["segments"]["day"]:
        rows = new["kind"] == each["segment"]
        if " to " in each["segment"]:
            first, last = map(np.datetime64, each["segment"].split(" to "))
            rows = (first <= new["day"]) & (new["day"] <= last)
        accuracy = metrics.accuracy_score(true[rows], p[rows] > 0.5, sample_weight=w[rows])
        assert (each["rows"], each["scores"]["accuracy"]) == (rows.sum(), pytest.approx(accuracy))


@pytest.mark.needs("tables")
@pytest.mark.slow
def test_importance_counts_classes_as_a_balanced_loss_did(project):
    new = train("grade", "task.loss.weight=balanced")
    found, random = explain(), np.random.default_rng(0)
    names, counts = np.unique(make(300, 0)["grade"], return_counts=True)
    weights = 1 / counts[np.searchsorted(names, new["grade"])]

    def loss(weights, size):
        given = [predicted(new | {"size": size}, f"probability_{name}") for name in names]
        shares = np.transpose(given / np.sum(given, 0))
        return metrics.log_loss(new["grade"], shares, sample_weight=weights)

    grown = np.mean([loss(weights, random.permutation(new["size"])) for _ in range(5)])
    increase = found["importance"]["columns"][0]["increase"]
    assert increase == pytest.approx(grown - loss(weights, new["size"]), rel=0.06)
    assert found["scores"]["log_loss"] == pytest.approx(loss(None, new["size"]), rel=1e-4)
    assert "class weights" in found["notes"][-1]


@pytest.mark.needs("tables")
@pytest.mark.slow
def test_importance_is_that_of_shuffling_the_files_own_column(project):
    new = train("amount", "task=regression")
    found, random = explain(), np.random.default_rng(0)

    def rmse(**shuffled):
        return metrics.root_mean_squared_error(
            new["amount"], predicted(new | shuffled, "prediction")
        )

    columns, plain = found["importance"]["columns"], rmse()
    assert found["scores"]["rmse"] == pytest.approx(plain)
    assert [each["column"] for each in columns] == ["size", "kind", "noise"]
    assert list(found["segments"]) == ["size", "kind"]
    for each in columns:
        name = each["column"]
        grown = np.mean([rmse(**{name: random.permutation(new[name])}) for _ in range(5)])
        assert each["increase"] == pytest.approx(grown - plain, rel=0.1, abs=0.01)
        assert each["low"] < each["increase"] < each["high"]
    assert explain() == found


@pytest.mark.needs("tables")
def test_several_classes_together_and_one_alone(project):
    new = train("grade")
    p = np.stack([predicted(new, f"probability_{name}") for name in ("low", "mid", "top")], 1)
    p /= p.sum(1, keepdims=True)
    right, sure = np.array(["low", "mid", "top"])[p.argmax(1)] == new["grade"], p.max(1) >= 0.8
    together, alone = explain(repeats=1), explain(repeats=1, label="mid")
    assert together["scores"]["log_loss"] == pytest.approx(metrics.log_loss(new["grade"], p))
    [row] = [row for row in together["thresholds"] if row["threshold"] == 0.8]
    assert (row["precision"], row["recall"]) == (right[sure].mean(), (right & sure).mean())
    [row] = [row for row in alone["thresholds"] if row["threshold"] == 0.3]
    assert row["recall"] == metrics.recall_score(new["grade"] == "mid", p[:, 1] >= 0.3)
    with pytest.raises(ConfigError, match="Did you mean 'mid'"):
        explain(label="mud")
    with pytest.raises(ConfigError, match=r"no column 'knid' \(--by\).*kind"):
        explain(by="knid")


@pytest.mark.needs("tables")
def test_several_labels(project):
    new = train("[sold,big]", "task=multilabel")
    p = np.stack([predicted(new, f"probability_{name}") for name in ("sold", "big")], 1)
    true = np.stack([new["sold"] == "yes", new["big"] == 1], 1)
    [row] = [row for row in explain(repeats=1)["thresholds"] if row["threshold"] == 0.5]
    assert row["f1"] == pytest.approx(metrics.f1_score(true, p >= 0.5, average="micro"))


@pytest.mark.needs("tables")
def test_several_targets(project):
    new = train("[amount,twice]", "task=regression")
    assert "--label" in explain(repeats=1)["notes"][0]
    mae = metrics.mean_absolute_error(new["twice"], predicted(new, "prediction_twice"))
    assert explain(repeats=1, label="twice")["scores"]["mae"] == pytest.approx(mae)


@pytest.mark.needs("tables")
def test_a_splits_segments_line_up_with_its_rows(project):
    train("big", "split.test=0.3")
    found = runner.explain("a", split="test", by="big", repeats=1, quiet=True)
    assert [each["scores"]["observed"] for each in found["segments"]["big"]] == [0, 1]
    scored = runner.evaluate("a", split="test", quiet=True).metrics
    assert found["scores"]["log_loss"] == pytest.approx(scored["test/loss"], rel=1e-4)


def test_data_that_is_no_table(project, own):
    runner.train([*own, "run.dir=a", "trainer.epochs=1"], quiet=True)
    found = runner.explain("a", quiet=True)
    assert found["importance"] is None and found["calibration"]
    with pytest.raises(ConfigError, match="no table"):
        runner.explain("a", by="x", quiet=True)


@pytest.mark.needs("tables")
@pytest.mark.slow
def test_the_command_and_the_report(project):
    train("sold")
    assert "runner explain" in report() and "&lt;img src=x&gt;" in report()  # A worst row's cell.
    done = project.run("explain", "a", "--by", "kind", "--json")
    assert HOSTILE in done.err and "Thresholds for 'yes'" in done.err
    assert done.json == project.read_json("a/explanation.json") | {"dir": done.json["dir"]}
    page = report()
    assert all(text in page for text in ("Importance", "Calibration of", "Errors by kind"))
    assert "<img src=x>" not in page and "trained on since" not in page
    Path("a/explanation.json").write_text(json.dumps(done.json | {"step": 1}))
    assert "trained on since" in report()
    Path("a/explanation.json").write_text(json.dumps(done.json | {"importance": 3}))
    assert "explanation.json is damaged" in report()
