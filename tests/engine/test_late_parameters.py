"""Thawed layers and a task's parameters train as in a plain loop that always held them."""

import importlib

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.common.findings import CheckError

CODE = """
import runner, torch
from torch import nn

def data():
    x = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    parts = [torch.utils.data.TensorDataset(part, part.argmax(1)) for part in x.split(16)]
    return dict(zip(("train", "val"), parts))

def net():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))

class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.scale, target)

class Thaw(runner.Hook):
    def on_epoch_end(self, trainer):
        trainer.model.requires_grad_(True)

class Shifted(runner.tasks.Classification):
    def __init__(self):
        super().__init__()
        self.shift, self.teacher = nn.Parameter(torch.zeros(4)), nn.Linear(4, 4).eval()

    def fit_batch(self, model, batch):
        return self.loss(model(batch[0]) + self.shift + self.teacher(batch[0]), batch[1])

    def finish_evaluation(self):
        return {"shift": self.shift.abs().sum(), "teacher": self.teacher.bias.sum()}

class Taught(Shifted):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(4, 4)

class Headed(Taught):
    def fit_batch(self, model, batch):
        return self.loss(self.teacher(model(batch[0])), batch[1])

class Counting(runner.tasks.Classification):
    def __init__(self, halved_after: int = 0):
        super().__init__()
        self.seen, self.halved_after = 0, halved_after

    def fit_batch(self, model, batch):
        loss = self.loss(model(batch[0]), batch[1])
        self.seen, self.last_loss = self.seen + 1, loss.item()
        return loss / 2 if 0 < self.halved_after < self.seen else loss
"""
BASE = """data._target_=late.data model._target_=late.net loader.batch_size=8 loader.shuffle=false
trainer.epochs=3 trainer.device=cpu hooks.summary=null hooks.worst=null evaluators=[]"""
THAWED = "task.loss._target_=late.Tempered freeze=[0] +hooks.thaw._target_=late.Thaw"
DECAY = "scheduler._target_=torch.optim.lr_scheduler.ExponentialLR scheduler.gamma=0.5"
SGD = "_target_:torch.optim.SGD,lr:0.1"


@pytest.fixture
def late(project, monkeypatch):
    project.write("late.py", CODE)
    monkeypatch.syspath_prepend(project.path)
    return importlib.import_module("late")


def train(words, run="run"):
    return runner.train([*BASE.split(), *words.split(), f"run.dir={run}"], quiet=True)


def test_they_train_as_in_a_plain_loop(late):
    sgd = "optimizer=sgd optimizer.momentum=0.9 +optimizer.groups.body={match:0,lr:0.5}"
    result = train(f"{THAWED} {DECAY} {sgd} trainer.clip_norm=0.1")
    torch.manual_seed(0)
    model, loss = late.net(), late.Tempered()
    rest = [*model[2].parameters(), loss.scale]
    groups = [{"params": rest}, {"params": model[0].parameters(), "lr": 0.5}]
    optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for epoch in range(3):
        model[0].requires_grad_(epoch > 0)
        for x, y in torch.utils.data.DataLoader(late.data()["train"], 8):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            torch.nn.utils.clip_grad_norm_([*model.parameters(), loss.scale], 0.1)
            optimizer.step()
        scheduler.step()
    expected = {**model.state_dict(), "runner_task/task.loss.scale": loss.scale.detach()}
    torch.testing.assert_close(load_file("run/weights/last.safetensors"), expected)
    evaluated = runner.evaluate("run", weights="last", quiet=True)
    assert evaluated.metrics["val/loss"] == result.metrics["val/loss"]


@pytest.mark.parametrize(
    "words",
    [
        f"{THAWED} {DECAY} optimizer=muon",
        f"{THAWED} +optimizer.groups.head={{match:2,lr:0.01}}",
        f"{THAWED} optimizers={{net:{{{SGD},match:[0,2]}},loss:{{{SGD},match:task.loss}}}}",
        "task=custom task._target_=late.Shifted",
    ],
)
def test_they_resume_to_the_same_bits(project, late, words):
    train(words, "whole")
    train(f"{words} trainer.epochs=2")
    before = load_file("run/weights/last.safetensors")
    runner.resume("run", ["trainer.epochs=3"], quiet=True)
    assert project.weights("run") == project.weights("whole")
    after = load_file("run/weights/last.safetensors")
    assert len(after) == 5
    assert not any(torch.equal(before[name], after[name]) for name in after)


@pytest.mark.slow
def test_two_processes_train_them_as_one_does(project, late):
    train(words := f"{THAWED} optimizer=sgd trainer.clip_norm=0.1", "one")
    project.run("train", *BASE.split(), *words.split(), "trainer.devices=2", "run.dir=two")
    one, two = (load_file(f"{run}/weights/last.safetensors") for run in ("one", "two"))
    torch.testing.assert_close(two, one)


def test_what_is_frozen_or_in_evaluation_mode_stays_fixed(project, late):
    train("task=custom task._target_=late.Shifted freeze=[task.shift]")
    rows = [row for row in project.rows("run") if "val/shift" in row]
    assert {row["val/shift"] for row in rows} == {0}
    assert len({row["val/teacher"] for row in rows}) == 1


def test_a_parameter_that_no_optimizer_can_take_stops(late):
    two = f"optimizers={{a:{{{SGD},match:0}},b:{{{SGD},match:2}}}}"
    with pytest.raises(CheckError, match=r"No optimizer can take task\.loss\.scale"):
        train(f"task.loss._target_=late.Tempered {two}")
    with pytest.raises(CheckError, match=r"No optimizer can take 0\.weight"):
        train(f"{THAWED} optimizer=lbfgs optimizer.max_iter=1")


def test_a_trainable_teacher_stops_and_a_head_does_not(project, late):
    def values(run):
        return {row["val/teacher"] for row in project.rows(run) if "val/teacher" in row}

    with pytest.raises(CheckError, match=r"'freeze=\[task.teacher\]'"):
        train("task._target_=late.Taught")
    train("task._target_=late.Taught freeze=[task.teacher]", "fixed")
    train("task._target_=late.Headed", "head")
    assert (len(values("fixed")), len(values("head"))) == (1, 3)


def test_evaluation_may_change_only_what_the_loss_ignores(late):
    with pytest.raises(CheckError, match=r"changes self\.seen"):
        train("task._target_=late.Counting task.halved_after=100")
    train("task._target_=late.Counting", "counting")
    train("", "plain")
    one, two = (load_file(f"{run}/weights/last.safetensors") for run in ("counting", "plain"))
    torch.testing.assert_close(one, two, rtol=0, atol=0)


def test_a_fixed_teacher_is_no_state_that_the_best_weights_lack(late):
    best = train("task._target_=late.Taught freeze=[task.teacher] monitor.mode=max").best
    assert best["step"] < runner.evaluate("run", weights="last", quiet=True).steps
    assert runner.evaluate("run", quiet=True).metrics["val/loss"] == best["value"]
