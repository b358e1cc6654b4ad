"""`eval --all --save`, and a cross-validated sweep as one model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import runner
from runner.errors import UserError

pytestmark = pytest.mark.slow
SHORT = ["trainer.epochs=2", "hooks.summary=null", "hooks.worst=null", "optimizer.lr=0.02"]
OWN = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

def data(seed=0):
    with open("reads.txt", "a") as file:
        file.write("x")
    x = torch.randn(90, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] + x[:, 1] ** 2 > 1).long())

class Net(nn.Linear):
    def __init__(self, outputs=2):
        super().__init__(3, outputs)

    def forward(self, x):
        return super().forward(x) * 1
"""
OWN_WORDS = ["data._target_=own.data", "model._target_=own.Net", *SHORT]


def test_every_trial_is_scored_and_the_values_are_read_back(project):
    project.write("own.py", OWN)
    words = [*OWN_WORDS, "trainer.epochs=1,2", "sweep.seeds=2", "sweep.dir=s"]
    project.run("sweep", *words)
    stored = {file: file.read_bytes() for file in Path("s").rglob("*") if file.is_file()}
    project.write("own.py", OWN.replace("* 1", "* -1"))  # Each trial has its own copy.
    Path("reads.txt").unlink()

    new = ["+data.seed=1", "+evaluators=precision_recall"]
    scored = project.run("eval", "s", "--all", "--save", "new", *new, "--json").json["runs"]
    assert Path("reads.txt").read_text() == "x"
    assert all(file.read_bytes() == content for file, content in stored.items())
    x = torch.randn(90, 3, generator=torch.Generator().manual_seed(1))
    for each in scored:
        weights = runner.load(each["dir"], quiet=True).model.state_dict()
        logits, true = x @ weights["weight"].T + weights["bias"], (x[:, 0] + x[:, 1] ** 2 > 1)
        loss = torch.nn.functional.cross_entropy(logits, true.long()).item()
        assert each["metrics"]["new/loss"] == pytest.approx(loss, rel=1e-5)
    values = [each["metrics"]["new/accuracy"] for each in scored]
    assert len(values) == 4 and len(set(values)) > 1

    listed = project.run("ls", "s", f"new/accuracy>{min(values)}", "-s", "new/accuracy", "--json")
    found = [each["metrics"]["new/accuracy"] for each in listed.json]
    assert found == sorted((value for value in values if value > min(values)), reverse=True)
    means = np.reshape(values, (2, 2)).mean(1).tolist()
    drawn = project.run("plot", "s", "-m", "new/accuracy", "-o", "a.svg", "--json").json["lines"]
    assert sorted(line["curves"]["new/accuracy"]["mean"][0] for line in drawn) == sorted(means)
    groups = project.run("compare", "s", "-g", "trainer.epochs", "--json").json
    leader = groups["groups"][groups["leader"]["new/accuracy"]]
    assert leader["metrics"]["new/accuracy"]["mean"] == max(means)
    assert f"{values[0]:.4f}" in project.run("show", "s/000", "-m", "new/accuracy").out

    project.run("resume", "s/000", "trainer.epochs=9", "--stored-code")
    shown = project.run("show", "s/000", "--json")
    assert "new/loss" not in shown.json["metrics"] and "no longer has the weights" in shown.err

    Path("s/001/weights/best.safetensors").write_bytes(b"broken")
    again = project.run("eval", "s/001", "s/002", "--save", "own", "--json", code=1).json["runs"]
    assert [each["status"] for each in again] == ["failed", "finished"]
    saved = project.read_json("s/002/scores.json")["saved"]
    assert (
        saved["own"]["metrics"]["loss"] == project.read_json("s/002/result.json")["best"]["value"]
    )
    assert saved["new"]["metrics"]["accuracy"] == values[2]
    for name in ("val", "Test", "a/b"):
        project.run("eval", "s", "--all", "--save", name, code=2)


@pytest.mark.needs("tables")
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_eval_and_explain_score_the_mean_that_predict_writes(project, task):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=200), "b": rng.normal(5, 3, size=200)})
    frame["y"] = 10 * frame.a + rng.normal(50, 5, size=200)
    if task == "classification":
        frame["y"] = pd.qcut(frame.y, 3, labels=["p", "q", "r"])
    frame[:140].to_csv("old.csv", index=False)
    frame[140:].to_csv("new.csv", index=False)
    words = ["data=table", "data.path=old.csv", "data.target=y", f"task={task}", *SHORT]
    project.run("sweep", *words, "sweep.folds=2", "sweep.dir=cv")

    runner.predict("cv", "new.csv", "out.csv", quiet=True)
    out, true = pd.read_csv("out.csv"), frame.y[140:]
    found = runner.evaluate("cv", ["data.path=new.csv"], quiet=True).metrics
    explained = runner.explain("cv", ["data.path=new.csv"], repeats=1, quiet=True)
    if task == "classification":
        loss = metrics.log_loss(true, out.filter(like="probability"))
        assert [found["val/loss"], explained["scores"]["log_loss"]] == pytest.approx([loss] * 2)
        assert found["val/accuracy"] == pytest.approx(metrics.accuracy_score(true, out.prediction))
    else:
        error = metrics.mean_absolute_error(true, out.prediction)
        assert [found["val/mae"], explained["scores"]["mae"]] == pytest.approx([error] * 2)
    assert explained["importance"]["columns"][0]["column"] == "a"
    assert list(Path("cv").rglob("explanation.json")) == [Path("cv/explanation.json")]

    for command in (runner.evaluate, runner.explain):
        with pytest.raises(UserError, match="val rows are the others' training rows"):
            command("cv", quiet=True)
    with pytest.raises(UserError, match="have trained on rows of all of old"):
        runner.evaluate("cv", ["data.path=old.csv"], quiet=True)
    with pytest.raises(UserError, match="add --all"):
        runner.evaluate("cv", ["data.path=new.csv"], save="new", quiet=True)
    with pytest.raises(UserError, match="--raw exports their mean"):
        runner.export("cv", "model.pt2", quiet=True)


@pytest.mark.needs("language")
def test_folds_without_a_mean_stand_for_the_same_one_everywhere(project):
    project.write("a.txt", "".join(np.random.default_rng(0).choice(list("abc "), 400)))
    words = ["data=text", "data.path=a.txt", "data.context=8", "model.width=8", "model.depth=1"]
    project.run("sweep", *words, *SHORT, "sweep.folds=2", "sweep.dir=cv")
    assert Path(runner.evaluate("cv", quiet=True).dir).samefile(runner.load("cv", quiet=True).dir)


def test_the_test_split_and_an_export_stand_for_the_mean(project):
    project.write("own.py", OWN)
    words = [*OWN_WORDS, "task=binary", "+model.outputs=1", "split.test=0.3"]
    project.run("sweep", *words, "sweep.folds=2", "sweep.dir=cv")
    x = torch.randn(90, 3, generator=torch.Generator().manual_seed(0))
    models = [runner.load(f"cv/00{fold}", quiet=True).model for fold in (0, 1)]
    mean = sum(model(x).sigmoid()[:, 0] for model in models).detach() / 2

    rows, true = np.load("cv/000/splits.npz")["test"], x[:, 0] + x[:, 1] ** 2 > 1
    loss = metrics.log_loss(true[rows], mean[rows])
    assert runner.evaluate("cv", quiet=True).metrics["test/loss"] == pytest.approx(loss)
    assert len(runner.export("cv", "model.pt2", quiet=True)["averaged"]) == 2
    logits = torch.export.load("model.pt2").module()(x)
    assert logits.sigmoid()[:, 0].tolist() == pytest.approx(mean.tolist(), abs=1e-6)


def test_folds_with_their_own_scaling_are_exported_as_predict_averages_them(project):
    runtime = pytest.importorskip("onnxruntime")
    x = np.random.default_rng(0).normal(50, 9, size=(60, 2)).astype(np.float32)
    np.savez("rows.npz", x=x, y=x @ [3.5, 1])
    words = ["data=arrays", "data.path=rows.npz", "task=regression", *SHORT]
    project.run("sweep", *words, "sweep.folds=2", "sweep.dir=cv")
    runner.export("cv", "model.onnx", predictions=True, quiet=True)
    [found] = runtime.InferenceSession("model.onnx").run(None, {"x": x})
    wanted = [row["prediction"] for row in runner.load("cv", quiet=True).predict(x)]
    assert found.ravel().tolist() == pytest.approx(wanted, rel=1e-5)
