import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import runner
from runner.common.files.yaml_files import read_yaml
from runner.data.bundled import breast_cancer, diabetes, digit_images, digits
from runner.errors import ConfigError, UserError
from runner.models.mlp import MLP

pytestmark = pytest.mark.usefixtures("project")


def train(*overrides):
    return runner.train(["trainer.device=cpu", *overrides], quiet=True)


@pytest.mark.needs("vision")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "metric", "bar"),
    [
        ("data=breast_cancer", "val/auc", 0.98),
        ("data=diabetes", "val/r2", 0.3),
        ("model=cnn", "val/accuracy", 0.96),
        ("experiment=digits_multilabel", "val/micro_f1", 0.9),
        ("experiment=digits_ctc", "val/token_error_rate", -0.08),
    ],
)
def test_each_built_in_task_learns(override, metric, bar):
    shorter = ["trainer.epochs=3"] if override.startswith("experiment") else []
    assert np.sign(bar) * train(override, *shorter).metrics[metric] >= bar


@pytest.mark.needs("language", "vision")
@pytest.mark.slow
def test_a_character_model_learns_a_text(project):
    project.write("it.txt", "the quick brown fox jumps over the lazy dog. " * 60)
    small = ["model.width=32", "model.depth=1", "data.context=16", "optimizer.lr=0.01"]
    result = train("data=text", "data.path=it.txt", "trainer.steps=80", *small)
    assert result.metrics["val/perplexity"] < 2
    assert train("model=resnet", "trainer.steps=40").metrics["val/accuracy"] > 0.5


def test_the_bundled_data_is_scikit_learns():
    from sklearn import datasets

    np.testing.assert_array_equal(digit_images()[0][:, 0], datasets.load_digits().images)
    theirs = (datasets.load_breast_cancer(), datasets.load_diabetes(scaled=False))
    for ours, bunch in zip((breast_cancer, diabetes), theirs, strict=True):
        x, y = ours({"val": 0}).train.fields
        expected = (bunch.data - bunch.data.mean(0)) / bunch.data.std(0)
        np.testing.assert_allclose(x, expected, atol=1e-4)
        np.testing.assert_array_equal(y.flatten(), bunch.target)


@pytest.mark.needs("vision")
def test_strips_of_different_splits_share_no_image():
    from runner.domains.vision.strips import draw_sources

    used = [set(rows[rows >= 0]) for _, rows in draw_sources({"test": 0.1}, 3000, 2, 6)]
    assert len(used) == 3
    assert len(set.union(*used)) == sum(map(len, used)) > 1700


def test_the_command_equals_a_plain_script():
    train("run.dir=run", "seed=3", "loader.shuffle=false", "trainer.epochs=2")
    torch.manual_seed(3)
    model = MLP(64, 10)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    x, y = digits().train.fields
    for inputs, labels in 2 * list(zip(x.split(32), y.split(32), strict=True)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    saved = load_file("run/weights/last.safetensors")
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.slow
def test_the_summary_changes_no_bit(project, own):
    train(*own, "run.dir=on")
    train(*own, "run.dir=off", "hooks.summary=null")
    assert project.weights("on") == project.weights("off")
    assert Path("on/graph.json").exists()
    assert not Path("off/graph.json").exists()


def test_a_summary_that_fails_only_warns(own, monkeypatch):
    monkeypatch.setattr("runner.hooks.summary.summarize", lambda *_: 1 / 0)
    assert train(*own, "run.dir=run").status == "finished"
    assert "The graph summary failed (ZeroDivisionError" in Path("run/train.log").read_text()


@pytest.mark.slow
def test_best_weights_are_those_of_the_best_step_and_score_the_test_split(project, own):
    settings = [*own, "optimizer.lr=0.3", "split.test=0.2", "trainer.epochs=12"]
    result = train(*settings, "run.dir=run")
    losses = {row["step"]: row["val/loss"] for row in project.rows("run") if "val/loss" in row}
    best = min(losses, key=losses.get)
    assert result.best == {"step": best, "metric": "val/loss", "value": losses[best]}
    assert best < result.steps
    until_best = train(*settings, "run.dir=short", "trainer.epochs=null", f"trainer.steps={best}")
    assert project.weights("run", "best") == project.weights("short") != project.weights("run")
    assert result.metrics["test/loss"] == until_best.metrics["test/loss"]
    assert sum("test/loss" in row for row in project.rows("run")) == 1


@pytest.mark.slow
def test_freezing_holds_batch_norm_and_groups_have_their_own_rate(project, own):
    train(*own, "run.dir=start", "optimizer.lr=0", "freeze=[body]")
    train(*own, "run.dir=frozen", "freeze=['body.*']")
    train(*own, "run.dir=groups", "+optimizer.groups.biases={match:'*.bias',lr:0}")

    def moved(run):
        start = project.weights("start")
        return {key for key, value in project.weights(run).items() if value != start[key]}

    assert moved("frozen") == {"head.weight", "head.bias"}
    assert {"head.weight", "body.1.running_mean"} <= moved("groups")
    assert not any(key.endswith("bias") for key in moved("groups"))


def test_own_hook_on_a_schedule_collate_and_awkward_models(project):
    project.write(
        "mine.py",
        """
import torch, runner
from torch import nn

class Note(runner.Hook):
    def on_due(self, trainer):
        trainer.record({"noted": trainer.counter.step})

class Views(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 4, 3), nn.LazyLinear(2)

    def forward(self, x):
        return self.head(self.conv(x).view(len(x), -1)), "aside"

def ragged():
    return [(torch.rand(2, 5, 3 + n % 3), n % 2) for n in range(20)]

def pad(samples):
    padded = [nn.functional.pad(x, (0, 5 - x.shape[2])) for x, _ in samples]
    return torch.stack(padded), torch.tensor([y for _, y in samples])
""",
    )
    train(
        *("run.dir=run", "model._target_=mine.Views", "data._target_=mine.ragged"),
        *("loader.collate=mine.pad", "trainer.steps=10"),
        "hooks.note={_target_:mine.Note,every:3,unit:step,start:4}",
    )
    assert [row["noted"] for row in project.rows("run") if "noted" in row] == [4, 7, 10]
    assert project.read_json("run/run.json")["channels_last"] is False


@pytest.mark.needs("vision")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+model.hiden=[3]"], "no argument of MLP. Did you mean 'model.hidden'"),
        (["+optimizer.weight_decy=1"], "Did you mean 'optimizer.weight_decay'"),
        (["+task.loss.label_smothing=1"], "Did you mean 'task.loss.label_smoothing'"),
        (["data=diabetes", "+task.emma=1"], "Did you mean 'task.ema'"),
        (["data.batch_size=3"], "Did you mean 'loader.batch_size'"),
        (["model.hidden=[a]"], "model.hidden must be a list, each item a whole number"),
        (["model.dropout=lots"], "model.dropout must be a number"),
        (["model.dropout=1.5"], "model.dropout must be at least 0 and below 1"),
        (["optimizer.betas=[2,2]"], "optimizer: AdamW refuses .*beta"),
        (["task.loss.weight=[1,2]"], "has 2 values, but there are 10 classes"),
        (["task.loss.label_smoothing=2"], "label_smoothing"),
        (["model._target_=torch.nn.Linaer"], "Did you mean 'torch.nn.Linear'"),
        (["model._target_=nowhere.Net"], "no module 'nowhere'"),
        (["model._target_=torch.nn.Linear"], "needs the argument 'in_features'"),
        (["task=binary"], "there are 10. Use task=classification"),
        (["model.outputs=3"], "but the model has 3 outputs"),
        (["model.features=3"], r"(?s)cannot be multiplied.*float32 \(32, 1, 8, 8\)"),
        (["monitor.metric=val/acuracy"], "Did you mean 'val/accuracy'"),
        (["monitor.metric=accuracy"], "Did you mean 'val/accuracy'"),
        (["+evaluators.again._target_=runner.evaluators.ClassificationError"], "prefix"),
        (["evaluators=[ctc_edit_distance]"], "evaluators.ctc_edit_distance"),
        (["freeze=[heda]"], "matches no parameter"),
        (["trainer.device=cuda:99"], "trainer.device=cpu"),
        (["split.val=0", "hooks.early_stop.patience=2"], "no validation data"),
        (["data=diabetes", "task=classification"], "task=regression"),
        (["data=diabetes", "model=cnn"], "model=mlp"),
        (["loader.drop_last=true", "loader.batch_size=9999"], "drops them all"),
        (["init_from=nothing"], "init_from must be a run or a weights file"),
    ],
)
def test_a_mistake_is_caught_before_training_and_leaves_nothing(overrides, message):
    with pytest.raises(UserError, match=message):
        train(*overrides)
    assert list(Path().iterdir()) == []


def test_a_misspelt_argument_in_a_file_names_the_file(project, own):
    project.write("conf/model/mine.yaml", "_target_: own.Net\nwidht: 3")
    with pytest.raises(ConfigError, match="(?s)'model.width'.*conf/model/mine.yaml"):
        train("model=mine")


def test_values_from_the_environment_reach_no_file(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t-value")
    project.write(
        "mine.py",
        "import runner\n"
        "class Upload(runner.Hook):\n"
        "    def __init__(self, token): self.token = token\n"
        "    def on_train_end(self, trainer): raise OSError(f'refused {self.token}')\n",
    )
    hook = ["hooks.up._target_=mine.Upload", "hooks.up.token=${oc.env:TOKEN}"]
    with pytest.raises(OSError, match="refused s3cr3t-value"):
        train("run.dir=run", "trainer.steps=2", *hook)
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert [path for path in files if b"s3cr3t" in path.read_bytes()] == []
    assert read_yaml(Path("run/config.yaml"))["hooks"]["up"]["token"] == "${oc.env:TOKEN}"
    assert json.loads(Path("run/result.json").read_text())["status"] == "failed"


@pytest.mark.slow
def test_profiling_finds_where_the_time_goes_and_changes_no_bit(project, own, monkeypatch):
    train(*own, "run.dir=plain")
    own_module = sys.modules["own"]
    load = own_module.Noisy.__getitem__
    clock = iter(range(10**9))
    monkeypatch.setattr("runner.hooks.profile.time", SimpleNamespace(perf_counter=clock.__next__))

    def slow(dataset, index):
        for _ in range(100):
            next(clock)
        return load(dataset, index)

    monkeypatch.setattr(own_module.Noisy, "__getitem__", slow)
    train(*own, "run.dir=run", "trainer.profile=true")
    shares = {row[0]: row[3] for row in project.read_json("run/artefacts/profile.json")["rows"]}
    assert shares["data"] > shares["evaluation"] > 10 > shares["forward"]
    assert list(shares)[:6] == ["data", "forward", "backward", "optimizer", "evaluation", "hooks"]
    events = project.read_json("run/trace.json")["traceEvents"]
    assert sum(event["name"] == "aten::_fused_adamw_" for event in events) == 5
    assert project.weights("run") == project.weights("plain")
