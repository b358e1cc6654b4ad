"""Evaluating before the first step."""

from pathlib import Path

import pytest

import runner

OWN = """
import torch
class Net(torch.nn.Module):
    def __init__(self, pretrained=False, weights=None):
        super().__init__()
        self.linear = torch.nn.Linear(64, 10)
        self.register_buffer("centre", torch.zeros(64))
    def forward(self, x):
        x = x.flatten(1)
        if not self.centre.any():  # Initialised from the first batch that it sees.
            self.centre += x.mean(0)
        return self.linear(x - self.centre + torch.rand(64) / 100)
"""
LIT = """
import lightning, torch
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.scale = torch.nn.Linear(64, 10), 1.0
    def training_step(self, batch, index):
        scores = self.net(batch[0].flatten(1)) * self.scale
        return torch.nn.functional.cross_entropy(scores, batch[1])
    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))
    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.lr_schedulers().step()
        self.scale /= 2
    def configure_optimizers(self):
        sgd = torch.optim.SGD(self.parameters(), 0.1)
        return [sgd], [torch.optim.lr_scheduler.StepLR(sgd, 1)]
"""
PLATEAU = ["scheduler=plateau", "scheduler.patience=0", "hooks.early_stop.patience=1"]


def train(name, *words):
    return runner.train(["trainer.epochs=2", f"run.dir={name}", *words], quiet=True)


@pytest.mark.parametrize(
    "words",
    [
        ["model._target_=own.Net", *PLATEAU, "optimizer.lr=5"],
        pytest.param(
            ["task=lightning", "model._target_=lit.Lit"],
            marks=[pytest.mark.slow, pytest.mark.needs("lightning")],
        ),
    ],
)
def test_it_adds_a_row_and_changes_nothing_else(project, words):
    project.write("own.py", OWN)
    project.write("lit.py", LIT)
    plain, early = train("plain", *words), train("early", *words, "hooks.evaluate.start=0")
    first, *others = project.rows("early")
    assert first["step"] == 0 and first["val/loss"] > 0 and others == project.rows("plain")
    assert early.best == plain.best and project.weights("early") == project.weights("plain")


def test_trained_weights_are_evaluated_first_and_the_end_tells_the_gain(project):
    first = train("first")
    assert project.rows("first")[0]["step"] > 0
    for name, rate, verdict in (("gentle", 1e-3, "helped"), ("rough", 9, "did not help")):
        result = train(name, "init_from=first", f"optimizer.lr={rate}")
        assert project.rows(name)[0]["val/loss"] == first.best["value"]
        assert f"Training {verdict}: val/loss was" in Path(name, "train.log").read_text()
        assert result.best["step"] > 0
    runner.resume("gentle", ["trainer.epochs=3"], quiet=True)
    assert [row["step"] for row in project.rows("gentle")].count(0) == 1

    project.write("own.py", OWN)
    pretrained = ["model._target_=own.Net", "model.pretrained=true"]
    train("own", *pretrained)
    train("off", *pretrained, "hooks.evaluate.start=1")
    assert project.rows("own")[1:] == project.rows("off")
    train("named", "model._target_=own.Net", "model.weights=DEFAULT")
    assert project.rows("named") == project.rows("own")
