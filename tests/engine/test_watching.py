"""Several held-out sets, monitors of recorded values, and the aids to looking at a run."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import runner
from runner.errors import ConfigError

CODE = """
import os, signal, torch, runner
from torch.utils.data import TensorDataset

def rows(seed, noise=0.0):
    source = torch.Generator().manual_seed(seed)
    x = torch.randn(24, 4, generator=source)
    return TensorDataset(x + noise * torch.randn(24, 4, generator=source), x[:, :3].argmax(1))

def plain():
    return {"train": rows(0), "val": rows(1)}

def several():
    held_out = {"clean": rows(1), "noisy": rows(1, 2.0)}
    return {"train": rows(0), "val": held_out, "test": {"a": rows(2), "b": rows(3)}}

SCORES = [1, 5, 3, 6, 2, 4, 0, 0]

class OnEvaluation(runner.Hook):
    def on_evaluation_end(self, trainer, metrics):
        trainer.record({"val/knn_accuracy": SCORES[trainer.counter.epoch - 1]})

    def on_step_start(self, trainer):
        if str(trainer.counter.next_step) == os.environ.get("AT"):
            signal.raise_signal(signal.SIGTERM)

class OnEpoch(runner.Hook):
    main_process_only = True

    def on_epoch_end(self, trainer):
        trainer.record({"val/knn_accuracy": SCORES[trainer.counter.epoch - 1]})

class Gradient(runner.Hook):
    def on_before_update(self, trainer, name):
        trainer.record({"seen": trainer.model.weight.grad[0, 0]})
"""
BASE = """data._target_=mine.plain model._target_=torch.nn.Linear model.in_features=4
model.out_features=3 loader.batch_size=8 trainer.epochs=8 trainer.device=cpu optimizer.lr=0.05"""
KNN = "monitor.metric=val/knn_accuracy monitor.mode=max"


@pytest.fixture(autouse=True)
def code(project):
    project.write("mine.py", CODE)


def train(words, folder="run"):
    return runner.train([*BASE.split(), *words.split(), f"run.dir={folder}"], quiet=True)


def loss_of(weights, data, rows=None):
    x, y = data.tensors
    found = load_file(f"run/weights/{weights}.safetensors")
    return cross_entropy(x[:rows] @ found["weight"].T + found["bias"], y[:rows]).item()


def test_several_validation_and_test_sets(project):
    result = train(
        "data._target_=mine.several monitor.metric=val/noisy/loss +evaluators=confusion_matrix"
    )
    import mine

    metrics, data = result.metrics, mine.several()
    assert metrics["val/loss"] == metrics["val/clean/loss"]
    assert metrics["test/loss"] == metrics["test/a/loss"]
    for split, weights in (("val", "last"), ("test", "best")):
        again = runner.evaluate("run", split=split, weights=weights, quiet=True).metrics
        for name, rows in data[split].items():
            key = f"{split}/{name}/loss"
            assert again[key] == metrics[key] == pytest.approx(loss_of(weights, rows))
    noisy = [row["val/noisy/loss"] for row in project.rows("run") if "val/loss" in row]
    assert result.best["value"] == min(noisy)
    assert Path("run/artefacts/val/noisy/confusion_matrix.json").exists()
    with pytest.raises(ConfigError, match="Did you mean 'val/noisy/loss'"):
        train("data._target_=mine.several monitor.metric=val/nosy/loss", "typo")


@pytest.mark.parametrize(
    "words",
    [
        "+hooks.knn._target_=mine.OnEvaluation",
        "+hooks.knn._target_=mine.OnEpoch data._target_=mine.rows data.seed=0 split.val=0",
        pytest.param("+hooks.knn._target_=mine.OnEpoch trainer.devices=2", marks=pytest.mark.slow),
    ],
)
def test_a_recorded_value_decides_best_weights_stopping_and_plateau(project, words):
    plateau = "scheduler=plateau scheduler.patience=0 scheduler.factor=0.5"
    result = train(f"{words} {KNN} {plateau} hooks.early_stop.patience=2")
    assert result.best == {"step": 12, "metric": "val/knn_accuracy", "value": 6}
    assert (result.status, result.epochs, result.metrics["lr"]) == ("early_stopped", 6, 0.0125)
    train(f"{words} {KNN} {plateau} trainer.epochs=4", "short")
    assert project.weights("run", "best") == project.weights("short")


def test_the_best_few_weights_are_kept_across_a_resume(project, monkeypatch):
    words = f"+hooks.knn._target_=mine.OnEvaluation {KNN} hooks.checkpoint.best=3"
    monkeypatch.setenv("AT", "14")
    with pytest.raises(KeyboardInterrupt):
        train(words)
    monkeypatch.delenv("AT")
    runner.resume("run", quiet=True)
    kept = sorted(path.stem for path in Path("run/weights").glob("best-*"))
    assert kept == ["best-00000006", "best-00000012", "best-00000018"]
    train(f"{words} trainer.epochs=2", "short")
    assert project.weights("run", "best-00000006") == project.weights("short")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_gradients_are_seen_unscaled_and_before_clipping(project, precision):
    train(
        "loader.shuffle=false trainer.clip_norm=1e-3 hooks.log.every=1 hooks.log.grad_norm=true "
        f"+hooks.seen._target_=mine.Gradient trainer.precision={precision}"
    )
    import mine

    torch.manual_seed(0)
    model, (x, y) = torch.nn.Linear(4, 3), mine.rows(0)[:8]
    cross_entropy(model(x), y).backward()
    norm = torch.cat([model.weight.grad.flatten(), model.bias.grad]).norm().item()
    first = project.rows("run")[0]
    assert first["grad_norm"] == pytest.approx(norm, rel=5e-3)
    assert first["seen"] == pytest.approx(model.weight.grad[0, 0].item(), rel=2e-2)


def test_validating_on_the_first_batches_only():
    result = train("hooks.evaluate.batches=2")
    import mine

    assert result.metrics["val/loss"] == pytest.approx(loss_of("last", mine.rows(1), 16))


def test_overfitting_the_first_batches():
    result = train("trainer.overfit_batches=2")
    import mine

    assert result.steps == 16
    assert result.metrics["val/loss"] == pytest.approx(loss_of("last", mine.rows(0), 16))
