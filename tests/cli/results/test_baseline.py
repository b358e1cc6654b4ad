"""`compare --baseline`, and what `show` says of running trials and several test sets."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import runner
from runner.common.files.locks import FolderLock
from runner.results.uncertainty import Repeat, Split, Verdict, difference

OWN = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

def rows(seed):
    x = torch.randn(64, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long())

def data():
    return {"train": rows(0), "val": rows(1), "test": {name: rows(ord(name)) for name in "abcd"}}

class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        return super().forward(x * 1)
"""
SWEEP = ["sweep", "data._target_=own.data", "model._target_=own.Net", "optimizer.lr=0.3"]
SHORT = ["trainer.epochs=3", "hooks.summary=null", "hooks.worst=null"]
SWEEP += [*SHORT, "sweep.seeds=3"]


def test_equal_settings_are_seldom_called_worse_than_the_baseline():
    rng, alarms = np.random.default_rng(0), 0
    repeats = [Repeat(str(seed), Split()) for seed in range(4)]
    for values in rng.normal(size=(600, 4, 4)) + rng.normal(size=(600, 1, 4)):
        baseline, *others = (dict(zip(repeats, row, strict=True)) for row in values)
        tests = [difference(each, baseline, among=4, is_planned=True) for each in others]
        wanted = np.minimum(1, 3 * stats.ttest_rel(values[1:], values[:1], axis=1).pvalue)
        assert [each.p_adjusted for each in tests] == pytest.approx(wanted)
        alarms += any(each.verdict is Verdict.CLEAR and each.mean > 0 for each in tests)
    assert 5 <= alarms <= 25  # 2.5% of 600 is 15.


@pytest.mark.slow
def test_a_change_of_code_alone_is_judged_or_said_not_to_be(project, edit):
    def gate(*words, code):
        done = project.run("compare", *words, "--fail-if-worse", "--json", code=code)
        return done.json | {"doubts": " ".join(done.json["baseline"]["doubts"])}

    project.write("own.py", OWN)
    main = project.run(*SWEEP, "sweep.dir=main", "--json").json
    project.write("own.py", OWN.replace("x * 1", "x * 0"))
    bad = project.run(*SWEEP, "sweep.dir=bad", "--json").json
    shutil.copytree("main", "same")

    found = gate("bad", "same", "--baseline", "main", "-m", "val/loss,train/loss", code=1)
    assert [group["settings"]["from"] for group in found["groups"]] == ["main", "bad", "same"]
    p = stats.ttest_rel(*([trial["value"] for trial in each["trials"]] for each in (main, bad)))[1]
    tested = found["groups"][1]["metrics"]["val/loss"]["difference"]
    assert tested["p_adjusted"] == pytest.approx(4 * p)  # Two groups on two metrics.
    gate("main", "bad", "--baseline", "main", "--group-by", "optimizer.lr", code=1)
    gate("main", "bad", "--baseline", "bad", "-m", "test/b/accuracy", code=0)
    gate("same", "--baseline", "main", code=0)

    assert "two seeds" in gate("bad/000", "--baseline", "main", code=3)["doubts"]
    result = project.read_json("same/001/result.json")
    edit(Path("same/001/result.json"), status="failed")
    assert "don't count: same/001" in gate("same", "--baseline", "main", code=3)["doubts"]
    edit(Path("same/001/result.json"), **result | {"metrics": {"val/loss": None}})
    doubts = gate("same", "--baseline", "main", "-m", "test/b/accuracy", code=3)["doubts"]
    assert "diverged" in doubts and "test/b/accuracy is undefined or missing" in doubts
    for record in Path("bad").glob("*/run.json"):
        older = project.read_json(record)["data"] | {"fingerprint": "other"}
        edit(record, data={key: value for key, value in older.items() if key != "held_out"})
    assert "other data" in gate("bad", "--baseline", "main", code=3)["doubts"]


@pytest.mark.slow
@pytest.mark.needs("tables")
@pytest.mark.parametrize("is_sorted", [False, True])
def test_other_features_are_judged_and_other_rows_are_not(project, is_sorted):
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(2, size=90)) if is_sorted else rng.integers(2, size=90)
    for name, labels in (("one", y), ("other", y if is_sorted else y[::-1])):
        rows = (f"{label + rng.normal(0, 0.4)},{rng.normal()},{label}" for label in labels)
        project.write(f"{name}.csv", "\n".join(["a,b,y", *rows]))
    words = ["data=table", "data.target=y", "data.path=one.csv", "optimizer.lr=0.01", *SHORT]
    for name, change in {"all": [], "b": ["data.drop=[a]"], "new": ["data.path=other.csv"]}.items():
        for seed in range(3):
            runner.train([*words, *change, f"seed={seed}", f"run.dir={name}/{seed}"], quiet=True)
    project.run("compare", "b", "--baseline", "all", "--fail-if-worse", code=1)
    done = project.run("compare", "new", "--baseline", "all", "--fail-if-worse", code=3)
    assert "scored on other data" in done.out


@pytest.mark.slow
def test_show_has_each_test_set_once_and_a_running_trial(project, edit):
    project.write("own.py", OWN)
    sweep = project.run(*SWEEP, "sweep.dir=s", "--json").json
    project.env["COLUMNS"] = "200"
    shown = project.run("show", "s").out
    assert [shown.count(f"test/{name}/accuracy") for name in "abcd"] == [1] * 4
    assert "test/accuracy" not in shown
    assert "test/accuracy" not in project.run("show", "s/000", "-m", "val/loss").out

    # The trial's first checkpoint is yet to come, so only its metrics.jsonl has figures.
    value, blank = sweep["trials"][2]["value"], {"status": "interrupted", "steps": 0}
    sweep["trials"][2] |= blank | {"value": None}
    edit(Path("s/sweep.json"), trials=sweep["trials"])
    edit(Path("s/002/result.json"), **blank, best=None, metrics={})
    lock = FolderLock(Path("s/002"))
    assert lock.acquire()
    try:
        [line] = [line for line in project.run("show", "s").out.splitlines() if "Running" in line]
        trial = project.run("show", "s", "--json").json["trials"][2]
    finally:
        lock.release()
    assert "trial 2, step 6/6" in line and f"best val/loss {value:.4f}" in line
    assert (trial["status"], trial["steps"], trial["value"]) == ("running", 6, value)


@pytest.mark.slow
def test_a_baseline_is_a_value_or_is_refused(project, runs):
    for words in (["-g", "optimizer.lr", "--baseline", "1e-3"], ["--baseline=optimizer.lr=0.001"]):
        found = project.run("compare", "runs/grid", *words, "--json").json
        assert found["groups"][0]["settings"] == {"optimizer.lr": 0.001}
        assert set(found["leader"].values()) == {0}
    wrong = project.run("compare", "runs/grid", "--baseline", "0.5", code=2).err
    assert "optimizer.lr=0.01" in wrong
    assert "needs --baseline" in project.run("compare", "fast", "--fail-if-worse", code=2).err
