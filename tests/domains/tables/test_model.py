import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, root_mean_squared_error

import runner
from runner.config.compose import compose
from runner.data.splits import SplitPlan
from runner.data.targets import Targets
from runner.domains.tables.model import Tabular
from runner.domains.tables.recipe import recipe_for
from runner.errors import ArgumentError

TABLE = ["model=tabular", "data=table", "data.path=t.csv"]
SHORT = [*TABLE, "trainer.steps=30", "model.hidden=[16]", "hooks.summary=null"]
SHORT += ["hooks.evaluate.every=10", "hooks.baselines.boosted=false", "model.members=2"]
CLASSES = [*SHORT, "data.target=kind", "data.drop=amount"]
NUMBERS = [*SHORT, "data.target=amount", "data.drop=kind", "task=regression"]


@pytest.fixture
def frame(project):
    random = np.random.default_rng(0)
    a, b, noise = random.normal(size=(3, 300))
    plan = random.choice(["x", "y", "z"], 300)
    amount = 10 * (a > 0.5) + np.sin(3 * b) + 3 * (plan == "y") + 0.1 * noise
    kind = np.array(["low", "mid", "top"])[np.digitize(a + b + noise, [-1, 1])]
    made = pd.DataFrame({"a": a, "b": b, "plan": plan, "amount": amount, "kind": kind}).round(4)
    made.to_csv("t.csv", index=False)
    return made


def held_out(share=0.1, labels=None):
    ids = None if labels is None else labels.astype("category").cat.codes.to_numpy(int)
    return SplitPlan(val=share).split(300, ids)["val"]


def fitted(rows, **arguments):
    torch.manual_seed(0)
    model = Tabular(rows.shape[1], 2, **{"numbers": 2, "hidden": [8]} | arguments)
    model.fit_inputs(rows)
    return model


def test_in_training_each_row_gets_one_members_output_and_in_evaluation_their_mean():
    rows = torch.randn(7, 3)
    model = fitted(rows, members=3, dropout=0.0)
    each = model._each_member(rows.T.unsqueeze(0)).permute(2, 0, 1)
    is_same = (each - model(rows).unsqueeze(1)).abs().amax(-1) < 1e-6
    assert is_same.sum(1).tolist() == [1] * 7
    assert is_same.sum(0).min() >= 1
    torch.testing.assert_close(model.eval()(rows), each.mean(1))


def test_for_classes_it_averages_probabilities():
    rows = torch.randn(7, 3)
    model = fitted(rows, softmax=True).eval()
    model.head.weight.data *= 300
    each = model._each_member(rows.T.unsqueeze(0))
    torch.testing.assert_close(model(rows).softmax(1), each.softmax(1).mean(0).T)


def test_numbers_are_scaled_by_median_and_quartiles():
    rows = torch.randn(41, 3).exp()
    first, median, third = np.percentile(rows, [25, 50, 75], axis=0)
    wanted = 2 * np.arcsinh((rows.numpy() - median) / (third - first) / 2)
    np.testing.assert_allclose(fitted(rows).scaling(rows.T).T, wanted, atol=1e-5)


@pytest.mark.parametrize("chosen", [{"epochs": 20}, {"steps": 90}, {"epochs": 3, "batch_size": 50}])
def test_the_recipe_follows_the_users_budget(chosen):
    recipe = recipe_for(torch.randn(1000, 3), 1000, Targets.CLASS, **chosen)
    batches = -(-1000 // recipe["batch_size"])
    assert recipe["batch_size"] == chosen.get("batch_size", recipe["batch_size"])
    assert 60 <= recipe["steps"] == (chosen.get("steps") or chosen["epochs"] * batches)
    assert recipe["gentle_steps"] <= recipe["steps"] / 3


def test_outputs_stay_bounded_far_outside_the_training_range():
    model = fitted(torch.randn(50, 3)).eval()
    far, further = (model(torch.full((1, 3), size)) for size in (1e4, 3e38))
    torch.testing.assert_close(far, further, atol=1e-3, rtol=0)


@pytest.mark.parametrize("varying", [2, 3])
def test_a_feature_that_never_varied_has_no_effect(varying):
    rows = torch.randn(50, 3).index_fill(1, torch.tensor(1), 4.0)
    model = fitted(rows, varying=varying).eval()
    assert {0, 2} <= set(model.used.tolist())
    assert torch.equal(model(rows), model(rows.index_fill(1, torch.tensor(1), -9.0)))


@pytest.mark.parametrize(
    "wrong", [{"members": 0}, {"numbers": 4}, {"hidden": [0]}, {"dropout": 1}, {"bins": 2.5}]
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ArgumentError, match=next(iter(wrong))):
        Tabular(3, 2, **wrong)


def test_the_mlp_keeps_its_defaults(project):
    settings = compose(["data=table", "data.path=t.csv"]).settings
    assert (settings.trainer.epochs, settings.loader.batch_size) == (20, 32)
    assert settings.optimizer["_target_"] == "torch.optim.AdamW"
    assert not (settings.scheduler or settings.hooks.baselines.boosted)


@pytest.mark.slow
def test_its_own_recipe_learns_a_step_and_a_wave(frame):
    result = runner.train(
        [
            *TABLE,
            *NUMBERS[-3:],
            "trainer.steps=120",
            "model.members=2",
            "hooks.evaluate.every=40",
            "run.dir=run",
        ],
        quiet=True,
    )
    val = frame.iloc[held_out()]
    found = runner.load("run").predict(val)["prediction"]
    error = root_mean_squared_error(val.amount, found)
    assert error == pytest.approx(result.best["value"] ** 0.5 * frame.amount.std(), rel=0.1)
    assert error < result["baselines"]["linear"]["val/rmse"] / 4


@pytest.mark.slow
def test_validation_rows_have_no_part_in_the_weights(project, frame):
    runner.train([*NUMBERS, "run.dir=first"], quiet=True)
    frame.loc[held_out(), ["a", "b", "amount"]] *= -1.01
    frame.to_csv("t.csv", index=False)
    runner.train([*NUMBERS, "run.dir=second"], quiet=True)
    assert project.weights("first") == project.weights("second")
    assert project.rows("first") != project.rows("second")


@pytest.mark.slow
def test_a_resumed_run_has_the_same_bits(project, frame, interrupt):
    words = [*CLASSES, "hooks.trouble._target_=own.Trouble", "trainer.steps=50"]
    whole = runner.train([*words, "run.dir=whole"], quiet=True)
    interrupt([*words, "run.dir=cut"], at=17)
    resumed = runner.resume("cut", quiet=True)
    for which in ("last", "best"):
        assert project.weights("cut", which) == project.weights("whole", which)
    assert (resumed.metrics, resumed["baselines"]) == (whole.metrics, whole["baselines"])


@pytest.mark.slow
def test_the_users_optimizer_budget_and_batch_size_win(project, frame):
    mine = ["optimizer=sgd", "scheduler=none", "trainer.epochs=2", "loader.batch_size=100"]
    mine += ["hooks.evaluate.unit=epoch", "hooks.summary=null", "hooks.baselines=null"]
    result = runner.train([*TABLE, *CLASSES[-2:], *mine, "run.dir=run"], quiet=True)
    assert (result.epochs, result.steps) == (2, 6)
    config = runner.load("run").config
    assert config["optimizer"] == compose(["optimizer=sgd"]).values["optimizer"]
    assert [row["step"] for row in project.rows("run") if "val/loss" in row] == [3, 6]


@pytest.mark.slow
def test_eval_predict_explain_and_the_exports_agree(frame):
    import onnxruntime

    result = runner.train([*CLASSES, "run.dir=run"], quiet=True)
    runner.predict("run", "t.csv", "p.csv", quiet=True)
    shares = pd.read_csv("p.csv").filter(like="probability_").to_numpy()
    val = held_out(labels=frame.kind)
    loss = -np.log(shares[val, frame.kind.astype("category").cat.codes[val]]).mean()
    assert result.best["value"] == pytest.approx(loss, abs=1e-5)
    assert runner.evaluate("run", quiet=True).metrics["val/loss"] == pytest.approx(loss, abs=1e-5)
    assert runner.explain("run", quiet=True)["scores"]["log_loss"] == pytest.approx(loss, abs=1e-5)
    runner.export("run", "m.onnx", raw=True, quiet=True)
    columns = {name: frame[name].to_numpy() for name in ("a", "b", "plan")}
    _, served = onnxruntime.InferenceSession("m.onnx").run(None, columns)
    np.testing.assert_allclose(served, shares, atol=1e-5)


@pytest.mark.slow
def test_baselines_are_scikit_learns_on_the_same_rows(frame, capsys):
    x, y = frame[["a", "b"]].to_numpy("float32"), frame.kind.astype("category").cat.codes
    np.savez("c.npz", x=x, y=y.astype(int))
    np.savez("n.npz", x=x, y=frame.amount)
    words = ["data=arrays", "hooks=baselines", "trainer.epochs=1", "hooks.summary=null"]
    found = runner.train([*words, "data.path=c.npz", "run.dir=c"])["baselines"]
    assert "boosted" in capsys.readouterr().out
    val = np.isin(range(len(x)), held_out(0.2, frame.kind))
    shares = LogisticRegression().fit(x[~val], y[~val]).predict_proba(x[val])
    assert found["linear"]["val/loss"] == pytest.approx(log_loss(y[val], shares), abs=0.01)
    found = runner.train([*words, "data.path=c.npz", "task.loss.weight=balanced"])["baselines"]
    shares = LogisticRegression(class_weight="balanced").fit(x[~val], y[~val]).predict_proba(x[val])
    weights = 1 / np.bincount(y[~val])[y[val]]
    expected = log_loss(y[val], shares, sample_weight=weights)
    assert found["linear"]["val/loss"] == pytest.approx(expected, abs=0.002)

    runner.train([*words, "data.path=n.npz", "task=regression", "run.dir=n"], quiet=True)
    found = json.loads(Path("n/result.json").read_text())["baselines"]
    val = np.isin(range(len(x)), held_out(0.2))
    values = HistGradientBoostingRegressor().fit(x[~val], frame.amount[~val]).predict(x[val])
    error = root_mean_squared_error(frame.amount[val], values)
    assert found["boosted"]["val/rmse"] == pytest.approx(error, rel=0.01)


@pytest.mark.needs("language")
@pytest.mark.slow
def test_a_run_whose_data_has_no_baselines_still_finishes(project, capsys):
    project.write("book.txt", "It was the best of times. " * 60)
    words = ["model=gpt", "data=text", "data.path=book.txt", "data.context=8", "trainer.steps=1"]
    result = runner.train([*words, "hooks=baselines", "hooks.summary=null"])
    assert "There are no baselines" in "".join(capsys.readouterr())
    assert result.status == "finished"


WRAPPER = """
import torch
from torch import nn
from runner.domains.tables.model import Tabular

class Wrapper(nn.Module):
    def __init__(self, features, outputs, width=None, fits=False, **arguments):
        super().__init__()
        self.before = nn.Linear(features, width) if width else nn.Identity()
        self.inner = Tabular(width or features, outputs, **arguments)
        if fits:
            self.inner.fit_inputs(torch.randn(100, width))

    def forward(self, x):
        return self.inner(self.before(x))
"""


def test_inside_a_wrapper_it_is_fitted_and_grown_all_the_same(project, frame):
    project.write("mine.py", WRAPPER)
    words = ["data=table", "data.path=t.csv", "data.target=kind", "trainer.steps=3"]

    def loss(target, run, *more):
        given = [*words, f"model._target_={target}", "model.numbers=2", f"run.dir={run}", *more]
        return runner.train(given, quiet=True).metrics["val/loss"]

    plain = "runner.domains.tables.model.Tabular"
    assert loss("mine.Wrapper", "wrapped") == loss(plain, "plain")
    encoded = ["train", *words, "model._target_=mine.Wrapper", "model.width=2"]
    assert "allow=[unfitted_model]" in project.run(*encoded, code=2).err
    project.run(*encoded, "model.fits=true")
    frame.assign(plan=frame.plan.mask(frame.index % 5 == 0, "new"), a=frame.a * 3).to_csv(
        "t.csv", index=False
    )
    assert loss("mine.Wrapper", "b", "init_from=wrapped") == loss(plain, "a", "init_from=plain")
