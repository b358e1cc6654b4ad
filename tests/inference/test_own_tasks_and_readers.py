"""A user's task or reader is served like a built-in one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import dump_svmlight_file

import runner

COUNTS = """
from runner.tasks import Regression


class Counts(Regression):
    output_meaning = "the logarithm of the expected count"

    def scores(self, output, needs):
        return output.exp()  # What evaluators, predictions and the worst rows get.
"""
COUNTS_YAML = """
defaults:
  - /evaluators@_global_.evaluators: [regression]
_target_: counts.Counts
loss:
  _target_: torch.nn.PoissonNLLLoss
"""
SVMLIGHT = """
from dataclasses import asdict, dataclass

import torch
from sklearn.datasets import load_svmlight_file

from runner.data.array_data import ArrayData
from runner.data.preprocessing import Inputs, Preprocessing
from runner.data.splits import SplitPlan, Splits


@dataclass
class Svmlight(Preprocessing):
    features: int
    classes: list[str]

    def describe(self):
        return asdict(self)

    @classmethod
    def from_description(cls, description):
        return cls(**description)

    def read(self, path):
        x, y = load_svmlight_file(path, n_features=self.features, zero_based=False)
        return torch.tensor(x.toarray(), dtype=torch.float32), y

    def labelled(self, path):
        x, y = self.read(path)
        return ArrayData((x, torch.tensor([self.classes.index(f"{label:g}") for label in y])))

    def inputs(self, path, batch_size):
        x, _ = self.read(path)
        for rows in torch.arange(len(x)).split(batch_size):
            yield Inputs(x[rows], {"row": rows.tolist()})


def load(path: str, split: dict) -> Splits:
    x, y = load_svmlight_file(path, zero_based=False)
    reader = Svmlight(x.shape[1], [f"{label:g}" for label in sorted(set(y))])
    data = reader.labelled(path)
    rows = SplitPlan(**split).split(len(y), labels=y)
    parts = {name: data.subset(torch.from_numpy(part)) for name, part in rows.items()}
    return Splits(**parts, classes=reader.classes, preprocessing=reader)
"""
SVMLIGHT_YAML = "{_target_: svmlight.load, path: '???', split: '${split}'}"
TASKS = """
import runner
from runner.tasks import Classification, Decoder


class NamedByKind(runner.Task):
    targets = "classification"

    def predict(self, output):
        return output.softmax(1)


class Margins(Decoder):
    def columns(self, values, output):
        return {"prediction": values[:, 1] - values[:, 0]}

    def exported(self, output, predictions):
        return {"logits": output, "margin": output[:, 1] - output[:, 0]}


class OwnDecoder(Classification):
    def make_decoder(self, classes=None, target_names=None):
        return Margins(self, classes, target_names)


class OwnCall(Classification):
    def fit_batch(self, model, batch):
        return self.compare(model(batch[0][:, :1]), batch[1], None, self.loss)
"""
WORST = "run/artefacts/val/worst.json"


def predictions():
    return list(map(json.loads, Path("p.jsonl").read_text().splitlines()))


def exported(file, x):
    return torch.export.load(file).module()(torch.tensor(x, dtype=torch.float32))


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(300, 2)).round(3)


@pytest.fixture
def train(project, x):
    project.write("own_tasks.py", TASKS)
    np.savez("d.npz", x=x, y=np.where(x[:, 0] > 0, "yes", "no"))
    words = ["run.dir=run", "data=arrays", "data.path=d.npz", "trainer.epochs=1"]
    return lambda task, *more: runner.train([*words, f"task._target_=own_tasks.{task}", *more])


@pytest.mark.needs("tables")
@pytest.mark.slow
def test_a_new_task(project, x):
    project.write("counts.py", COUNTS)
    project.write("conf/task/counts.yaml", COUNTS_YAML)
    rates = np.exp(3 + x[:, 0] / 2)
    y = np.random.default_rng(1).poisson(rates)
    np.savetxt("t.csv", np.column_stack([x, y]), "%g", ",", header="a,b,y", comments="")
    words = ["task=counts", "data=table", "data.path=t.csv", "data.target=y", "optimizer.lr=0.01"]
    trained = project.run("train", *words, "trainer.epochs=20", "run.dir=run", "--json").json
    assert (
        project.run("eval", "run", "--json").json["metrics"]["val/loss"] == trained["best"]["value"]
    )

    project.run("predict", "run", "t.csv", "-o", "p.jsonl")
    found = np.array([row["prediction"] for row in predictions()])
    assert np.median(np.abs(found / rates - 1)) < 0.1
    worst = project.read_json(WORST)["rows"]
    assert len(worst) == 12
    for line, *cells in worst:
        true, predicted = y[line - 2], found[line - 2]
        assert cells == pytest.approx([true, predicted, predicted - true], abs=1e-3)

    raw = project.run("export", "run", "-o", "raw.pt2", "--json").json
    project.run("export", "run", "-o", "counts.pt2", "--predictions")
    assert (raw["output_is"], raw["targets"]) == ("the logarithm of the expected count", ["y"])
    columns = raw["preprocessing"]["columns"]
    scaled = (x - [c["mean"] for c in columns]) / [c["std"] for c in columns]
    assert exported("raw.pt2", scaled).exp().flatten().numpy() == pytest.approx(found, rel=1e-4)
    assert exported("counts.pt2", scaled).flatten().numpy() == pytest.approx(found, rel=1e-4)


@pytest.mark.slow
def test_a_new_reader(project, x):
    project.write("svmlight.py", SVMLIGHT)
    project.write("conf/data/svmlight.yaml", SVMLIGHT_YAML)
    y = np.where(x.sum(1) > 0, 1, -1)
    dump_svmlight_file(x, y, "all.svm", zero_based=False)
    project.run("train", "data=svmlight", "data.path=all.svm", "optimizer.lr=0.03", "run.dir=run")
    project.run("predict", "run", "all.svm", "-o", "p.jsonl")
    rows = predictions()
    assert np.mean([row["prediction"] for row in rows] == y) > 0.9
    worst = project.read_json(WORST)["rows"]
    assert len(worst) == 12
    assert all(cells[:2] == [str(y[n]), str(rows[n]["prediction"])] for n, *cells in worst)

    # With one class and one feature, this file reads rightly only in the run's own encoding.
    Path("all.svm").unlink()
    project.write("few.svm", "1 1:3\n1 1:2\n1 1:-3\n1 1:4\n")
    scored = project.run("eval", "run", "data.path=few.svm", "--json").json
    assert scored["metrics"]["val/accuracy"] == 0.75

    described = project.run("export", "run", "-o", "m.pt2", "--json").json
    assert described["preprocessing"] == {"kind": "custom", "features": 2, "classes": ["-1", "1"]}
    wanted = [row["probability_1"] for row in rows]
    assert exported("m.pt2", x).softmax(1)[:, 1].tolist() == pytest.approx(wanted, abs=1e-5)


def test_a_task_that_sets_only_its_targets_is_decoded_by_them(project, train):
    train("NamedByKind")
    runner.predict("run", "d.npz", "p.jsonl", quiet=True)
    assert list(predictions()[0]) == ["row", "prediction", "probability_no", "probability_yes"]
    assert project.read_json(WORST)["columns"] == ["row", "true", "predicted", "confidence"]


@pytest.mark.slow
def test_a_decoder_chooses_the_columns_and_the_exported_outputs(train, x):
    train("OwnDecoder")
    runner.predict("run", "d.npz", "p.jsonl", quiet=True)
    described = runner.export("run", "m.pt2", quiet=True)
    assert [output["name"] for output in described["outputs"]] == ["logits", "margin"]
    wanted = (exported("m.pt2", x)[1] / 2).tanh().tolist()
    assert [row["prediction"] for row in predictions()] == pytest.approx(wanted, abs=1e-5)


def test_a_task_that_calls_the_model_in_its_own_way_has_no_worst_rows_and_no_warning(train, capsys):
    model = "model={_target_:torch.nn.Linear,in_features:1,out_features:2}"
    assert train("OwnCall", model).status == "finished"
    assert not Path(WORST).exists()
    assert "worst" not in "".join(capsys.readouterr())
