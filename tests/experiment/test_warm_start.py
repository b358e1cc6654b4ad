"""`init_from` keeps a run's encoding and labels, and never scores rows that it trained on."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.errors import UserError

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.needs("tables")]
QUICK = ["hooks.summary=null", "hooks.worst=null", "hooks.baselines=null"]
FROZEN = ["optimizer.lr=0", "trainer.steps=1"]
TABULAR = ["model=tabular", "model.hidden=[8]"]
OWN = """
import torch

class Points(torch.utils.data.Dataset):
    def __init__(self, classes=("a", "b"), rows=200):
        self.classes, self.rows = list(classes), rows
    def __len__(self):
        return self.rows
    def __getitem__(self, row):
        return torch.tensor([row / 100, row % 2]), row % len(self.classes)
"""


def write(name, **columns):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return ["data=table", f"data.path={name}", "data.target=y"]


def month(name, plans, labels, seed, centre=0.0):
    random = np.random.default_rng(seed)
    size = random.normal(centre, 1, 300).round(3)
    columns = {"plan": random.choice(plans, 300), "size": size, "y": random.choice(labels, 300)}
    return write(name, **(columns if seed else dict(reversed(columns.items()))))


def train(name, *words):
    return runner.train([f"run.dir={name}", *QUICK, *words], quiet=True)


def predict(run, rows):
    return runner.load(run, weights="last", quiet=True).predict(rows)


@pytest.mark.parametrize("model", [[], TABULAR])
def test_old_rows_get_the_same_outputs_beside_new_categories_and_labels(project, model):
    train("jan", *month("jan.csv", ["basic", "plus"], ["no", "yes"], 0), *model, "trainer.steps=9")
    later = month("feb.csv", ["all", "plus", "team"], ["Yes", "maybe", "no"], 1, centre=1.5)
    train("feb", *later, *model, *FROZEN, "init_from=jan/weights/last.safetensors")
    assert project.read_json("feb/preprocessing.json")["classes"] == ["no", "yes", "maybe"]

    rows = [{"plan": plan, "size": 0.5} for plan in ("basic", "plus")]
    odds = [
        [row["probability_yes"] / row["probability_no"] for row in predict(run, rows)]
        for run in ("jan", "feb")
    ]
    # An ensemble averages probabilities, so a new label weighs its members a little differently.
    np.testing.assert_allclose(odds[1], odds[0], rtol=1e-2 if model else 1e-5)
    assert abs(odds[0][0] - odds[0][1]) > 0


@pytest.mark.parametrize("model", [[], TABULAR])
def test_a_new_category_is_learnt_and_the_run_outlives_its_source(model):
    def prices(name, known):
        plan = np.random.default_rng(0).choice(list(known), 200)
        noise = np.random.default_rng(len(known)).normal(size=200).round(3)
        return [*write(name, plan=plan, x=noise, y=[known[p] for p in plan]), "task=regression"]

    common = [*model, "optimizer.lr=0.02", "trainer.steps=120"]
    train("jan", *prices("jan.csv", {"b": 10, "c": 50}), *common)
    feb = train("feb", *prices("feb.csv", {"a": 90, "b": 10, "c": 50}), *common, "init_from=jan")
    found = [row["prediction"] for row in predict("feb", [{"plan": p, "x": 0} for p in "abc"])]
    np.testing.assert_allclose(found, [90, 10, 50], atol=8)

    shutil.rmtree("jan")
    scored = runner.evaluate("feb", weights="last", quiet=True).metrics
    assert scored["val/loss"] == pytest.approx(feb.metrics["val/loss"])
    assert runner.resume("feb", ["trainer.steps=125"], quiet=True).steps == 125


@pytest.mark.parametrize("reader", ["table", "arrays"])
def test_memorised_rows_are_not_scored_also_two_runs_later(reader):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(600, 30)).round(3), random.integers(0, 2, 600)

    def first(count):
        np.savez("rows.npz", x=x[:count], y=y[:count])
        columns = {f"x{number}": values for number, values in enumerate(x[:count].T)}
        as_table = write("rows.csv", **columns, y=y[:count])
        return as_table if reader == "table" else ["data=arrays", "data.path=rows.npz"]

    train("a", *first(400), "trainer.epochs=30", "optimizer.lr=0.02", "hooks.evaluate.every=30")
    for old, new, count in [("a", "b", 500), ("b", "c", 600)]:
        result = train(new, *first(count), *FROZEN, f"init_from={old}", "split.seed=1")
        assert result.metrics["val/accuracy"] < 0.7  # The labels are coin flips.
    unchecked = shutil.copyfile("a/weights/last.safetensors", "copy.safetensors")
    leaky = train("d", *first(400), *FROZEN, f"init_from={unchecked}", "split.seed=1")
    assert leaky.metrics["val/accuracy"] > 0.8


def test_rows_that_are_equal_by_chance_are_kept(project):
    def flags(name, seed):
        a, b, y = np.random.default_rng(seed).choice(["on", "off"], (3, 200))
        return write(name, a=a, b=b, y=y)

    train("a", *flags("a.csv", 0), "trainer.steps=1")
    train("b", *flags("b.csv", 1), "trainer.steps=1", "init_from=a")
    assert project.read_json("b/run.json")["data"]["rows"]["val"] == 40


def test_a_users_data_set_is_known_by_its_rows_and_its_labels(project):
    project.write("mine.py", OWN)
    words = ["data._target_=mine.Points", "trainer.steps=1"]
    train("a", *words)
    train("b", *words, "init_from=a", "split.val=0.5")
    held = [set(np.load(f"{run}/splits.npz")["val"].tolist()) for run in "ab"]
    assert project.read_json("b/run.json")["data"]["rows"]["val"] == len(held[0] & held[1])

    train("everything", *words, "split.val=0")
    for more, message in [
        (["init_from=everything"], "trained on 40 of the 40 val rows"),
        (["init_from=a", "data.classes=[b,a]"], "are 'a', 'b', but here they are 'b', 'a'"),
    ]:
        with pytest.raises(UserError, match=message):
            train("c", *words, *more)
    train("c", *words, "init_from=a", "data.classes=[a,b,c]")


@pytest.mark.needs("language")
def test_a_text_may_not_be_scored_where_it_was_trained_on(project):
    project.write("book.txt", "the quick brown fox jumps over the lazy dog. " * 30)
    words = [
        "data=text",
        "data.path=book.txt",
        "data.context=8",
        "model.width=8",
        "trainer.steps=1",
    ]
    train("a", *words, "split.val=0.1")
    train("b", *words, "split.val=0.1", "init_from=a")
    with pytest.raises(UserError, match="Split as it did, with split.val=0.1"):
        train("c", *words, "split.val=0.5", "init_from=a")


def test_a_missing_column_stops_the_run():
    words = month("jan.csv", ["basic", "plus"], ["no", "yes"], 1)
    write("jan.csv", a=[1, 2, 4] * 9, b=[5, 1, 3] * 9, c=[0, 7, 7] * 9, y=["no", "no", "yes"] * 9)
    train("jan", *words, "trainer.steps=1")
    with pytest.raises(UserError, match="(?s)read 'c', which here is missing.*other_encoding"):
        train("feb", *words, "data.drop=c", "init_from=jan")
