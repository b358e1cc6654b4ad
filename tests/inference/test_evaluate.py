import shutil
import sys
from contextlib import chdir

import numpy as np
import pytest
import torch

import runner
from runner.errors import ConfigError, DataError, UserError
from runner.store.run_folder import RunFolder

OWN = """
import torch
from torch import nn
import runner

class Noisy(torch.utils.data.Dataset):
    def __init__(self, rows=60, shift=0.0):
        self.x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0)) + shift
    def __len__(self):
        return len(self.x)
    def __getitem__(self, i):
        return self.x[i] + 0.1 * torch.randn(4), int(self.x[i, 0] > 0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    def forward(self, x):
        return self.layers(x + 0.1 * torch.randn_like(x))

class Annealed(runner.Task):
    def fit_batch(self, model, batch):
        result = super().fit_batch(model, batch)
        result.loss = result.loss * (1 + self.counter.fraction + self.counter.epoch)
        return result
"""


def train(*words):
    return runner.train(["run.dir=run", "trainer.epochs=2", *words], quiet=True)


def evaluate(*words, run="run", **options):
    return runner.evaluate(run, words, quiet=True, **options)


def logged(project, step, prefix="val/", run="run"):
    rows = [row for row in project.rows(run) if row["step"] == step]
    return {k: v for row in rows for k, v in row.items() if k.startswith(prefix)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_table(project, name, rows, seed=0, scale=1.0):
    x = np.random.default_rng(seed).normal(size=(rows, 2)) * scale
    lines = [f"{a:.4f},{b:.4f},{'up' if a + b > 0 else 'down'}" for a, b in x]
    return project.write(name, "\n".join(["a,b,label", *lines]))


TABLE = ("data=table", "data.path=t.csv", "data.target=label")


@pytest.mark.needs("vision")
@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["model=cnn", "task.ema=0.9", "loader.eval_batch_size=50"],
        ["data=diabetes", "optimizer.lr=0.3", "trainer.precision=bf16"],
        ["data=digit_sequences", "data.strips=64"],
    ],
)
def test_reproduces_the_logged_values(project, words):
    result = train(*words, "split.test=0.1")
    for weights, step in (("best", result.best["step"]), ("last", result.steps)):
        again = evaluate(weights=weights)
        assert again.metrics == logged(project, step)
        assert (again.steps, again.best) == (step, result.best)
        assert again.keys() == result.keys() - {"seconds"}
    assert evaluate(split="test").metrics == logged(project, result.steps, "test/")


@pytest.mark.slow
def test_command_on_a_moved_run_with_own_code_changes_nothing(project):
    project.write("work/own.py", OWN)
    targets = ["model._target_=own.Net", "data._target_=own.Noisy", "task._target_=own.Annealed"]
    with chdir("work"):
        result = train(*targets, "allow=[augmented_held_out]")
    shutil.move(project.path / "work/run", project.path / "run")
    shutil.rmtree(project.path / "work")
    before = contents(project.path / "run")
    done = project.run("eval", "run", "--json")
    assert done.json["metrics"] == logged(project, result["best"]["step"])
    assert "exactly what the run logged" in done.err
    assert contents(project.path / "run") == before


def test_own_dataset_with_other_arguments_is_scored_whole(project, capsys):
    project.write("own.py", OWN)
    train("model._target_=own.Net", "data._target_=own.Noisy", "allow=[augmented_held_out]")
    runner.evaluate("run", ["data.rows=77"])
    assert "77 rows" in capsys.readouterr().out
    project.write("own.py", OWN.replace("manual_seed(0)", "manual_seed(10)"))
    del sys.modules["own"]
    evaluate()
    with pytest.raises(DataError, match="data has changed"):
        runner.evaluate("run", quiet=True, new_code=True)


@pytest.mark.needs("tables")
@pytest.mark.slow
def test_other_file_is_scored_with_the_runs_encoding_and_no_training_file(project):
    table = write_table(project, "t.csv", 100)
    train(*TABLE)
    table.unlink()
    other = write_table(project, "other.csv", 40, seed=1, scale=3)
    columns = project.read_json("run/preprocessing.json")["settings"]["columns"]
    x = np.loadtxt(other, delimiter=",", skiprows=1, usecols=(0, 1))
    y = torch.from_numpy(x.sum(1) > 0).long()
    x = x.clip(*np.transpose([c["limits"] for c in columns]))
    x = torch.from_numpy((x - [c["mean"] for c in columns]) / [c["std"] for c in columns]).float()
    from safetensors.torch import load_file

    w = load_file("run/weights/best.safetensors")
    logits = (x @ w["0.weight"].T + w["0.bias"]).relu() @ w["2.weight"].T + w["2.bias"]
    wanted = torch.nn.functional.cross_entropy(logits, y).item()
    assert evaluate("data.path=other.csv").metrics["val/loss"] == pytest.approx(wanted, rel=1e-5)
    assert evaluate("data.test_path=other.csv").metrics["test/loss"] == pytest.approx(wanted)
    with pytest.raises(DataError, match="If that has moved"):
        evaluate()
    with pytest.raises(ConfigError, match="data.max_categories was fixed"):
        evaluate("data.path=other.csv", "data.max_categories=3")


@pytest.mark.needs("tables")
def test_changed_data_is_noticed_and_moved_data_is_recognised(project):
    table = write_table(project, "t.csv", 100)
    result = train(*TABLE)
    table.rename("moved.csv")
    write_table(project, "t.csv", 100, seed=5)
    with pytest.raises(DataError, match="The data has changed"):
        evaluate()
    own = logged(project, result.best["step"])
    assert evaluate("data.path=moved.csv", split="val").metrics == own
    assert evaluate("data.path=moved.csv").metrics != own


@pytest.mark.slow
def test_other_evaluators_and_another_data_option(project):
    train("monitor.metric=val/accuracy")
    assert "val/accuracy" not in evaluate("evaluators=[precision_recall]").metrics
    from sklearn.datasets import load_digits

    digits = load_digits()
    np.savez("all.npz", x=digits.images, y=digits.target)
    runner.predict("run", "all.npz", "p.csv", quiet=True)
    predicted = np.loadtxt("p.csv", delimiter=",", skiprows=1, usecols=1)
    scored = evaluate("data=arrays", "data.path=all.npz").metrics
    assert scored["val/accuracy"] == pytest.approx((predicted == digits.target).mean())
    assert scored["val/accuracy"] > 0.7
    with pytest.raises(runner.errors.UserError, match="other_classes,other_preprocessing"):
        evaluate("data=breast_cancer")
    with pytest.raises(DataError, match=r"shape \(30,\)"):
        evaluate("data=breast_cancer", "allow=[other_classes,other_preprocessing]")


def test_overrides_without_effect_are_refused_by_name(project):
    train("trainer.epochs=1")
    for word in ("optimizer.lr=1", "trainer.epochs=1", "split.seed=3", "task.ema=0.5"):
        with pytest.raises(ConfigError, match=f"{word.partition('=')[0]} would have no effect"):
            evaluate(word)


def test_runs_that_lack_a_split_or_weights(project, capsys):
    train("split.val=0", "split.test=0.2")
    assert "test/loss" in evaluate().metrics
    with pytest.raises(ConfigError, match="no val split. Use --split test"):
        evaluate(split="val")
    with pytest.raises(UserError, match="no best weights.*--weights last"):
        evaluate(weights="best")
    with RunFolder("run"):
        runner.evaluate("run")
    assert "still training" in capsys.readouterr().out
    shutil.rmtree("run/weights")
    with pytest.raises(UserError, match="has saved no weights"):
        evaluate()


NAMED = """
import torch
from torch.utils.data import TensorDataset

def data(classes=("a", "b", "c")):
    x = torch.randn(90, 3, generator=torch.Generator().manual_seed(0))
    names = ["abc"[n] for n in x.argmax(1)]
    made = TensorDataset(x, torch.tensor([list(classes).index(name) for name in names]))
    made.classes = list(classes)
    return made
"""


def test_the_classes_of_other_data_are_matched_by_name(project):
    project.write("named.py", NAMED)
    runner.train(["data._target_=named.data", "optimizer.lr=0.1", "trainer.steps=9", "run.dir=a"])
    same = runner.evaluate("a", ["data.classes=[a,b,c]"], quiet=True).metrics
    assert same["val/accuracy"] > 0.8
    turned = runner.evaluate("a", ["data.classes=[c,a,b]"], quiet=True).metrics
    assert turned == pytest.approx(same)
    with pytest.raises(runner.errors.UserError, match=r"(?s)by name: d\..*other_classes"):
        runner.evaluate("a", ["data.classes=[d,a,b,c]"], quiet=True)


def test_a_tasks_state_from_another_step_is_not_used_for_a_score(project):
    project.write(
        "mine.py",
        """
import runner

class Annealed(runner.tasks.Classification):
    seen = 0
    def fit_batch(self, model, batch):
        self.seen += model.training
        result = super().fit_batch(model, batch)
        result.loss = result.loss * (1 + self.seen)
        return result
    def state_dict(self):
        return {"seen": self.seen}
    def load_state_dict(self, state):
        self.seen = state["seen"]

class OwnPredict(Annealed):
    def predict(self, output):
        return output

class Declared(OwnPredict):
    predicts_without_state = True
""",
    )
    words = ["task._target_=mine.Annealed", "optimizer.lr=0", "trainer.epochs=2", "run.dir=a"]
    result = runner.train(words, quiet=True)
    with pytest.raises(ValueError, match="(?s)state of its own.*--weights last.*task_state"):
        runner.evaluate("a", quiet=True)
    last = runner.evaluate("a", weights="last", quiet=True).metrics["val/loss"]
    assert last == pytest.approx(result.metrics["val/loss"])
    assert runner.load("a", quiet=True).weights == "best"
    for name in ("OwnPredict", "Declared"):
        runner.train([f"task._target_=mine.{name}", *words[1:3], f"run.dir={name}"], quiet=True)
    with pytest.raises(ValueError, match="OwnPredict has state of its own"):
        runner.load("OwnPredict", quiet=True)
    assert runner.load("Declared", quiet=True).weights == "best"
