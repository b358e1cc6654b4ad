"""Trials that share steps, against the same commands run alone."""

import json
import random
import shutil
from pathlib import Path
from pprint import pformat

import pytest

import runner
from runner.store import checkpoints

pytestmark = pytest.mark.slow

OWN = """
import functools, itertools, os, signal

import numpy as np
import torch
from torch import nn

import runner

CALLS = [0]


class Rows(torch.utils.data.Dataset):
    def __init__(self, habit="none"):
        self.x, self.habit, self.reads = torch.randn(50, 4), habit, 0
        self.shifts = torch.zeros(2**20 + 1) if habit == "large" else [0.0] * 2000
        self.noise = np.random.default_rng(0)

    def __len__(self):
        return len(self.x)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        self.reads += self.habit == "counts"
        if self.habit == "in_place":
            self.x[row] *= 1.01
        if self.habit in ("large", "long"):
            self.shifts[1] += 0.01
        shift = self.noise.random() + self.reads / 100 + self.shifts[1]
        return self.x[row] + shift, int(self.x[row, 0] > 0)


class Net(nn.Sequential):
    def __init__(self, habit="none", scale=1):
        super().__init__(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.1), nn.Linear(6, 2))
        self.habit, self.scale, self.calls, self.ticks = habit, scale, 0, itertools.count()
        self.source = torch.Generator().manual_seed(0)
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.calls += self.habit == "counts"
            CALLS[0] += self.habit == "global"
            self.seen += self.habit == "buffer"
            x = x + (self.calls + CALLS[0] + self.seen + self.scale) / 50
            x = x + (next(self.ticks) / 50 if self.habit == "iterates" else 0)
            x = x + (torch.rand(1, generator=self.source) if self.habit == "draws" else 0)
        return super().forward(x)


class Task(runner.tasks.Classification):
    def __init__(self, habit="none", **arguments):
        super().__init__(**arguments)
        self.habit, self.batches = habit, 0

    def prepare(self, model, device):
        super().prepare(model, device)
        self.length = self.counter.total_steps if self.habit == "notes" else 1

    @functools.cache
    def total(self):
        return self.counter.total_steps

    def fit_batch(self, model, batch):
        result, step = super().fit_batch(model, batch), self.counter.step
        self.batches += model.training
        result.loss = result.loss * (1 + self.batches / 50 + self.length / 50)
        if self.habit == "caches":
            result.loss = result.loss * self.total()
        if self.habit == "late" and step > 2:
            result.loss = result.loss * (1 + self.counter.fraction)
        if os.path.exists(f"fail-{step}"):
            raise KeyError("failed")
        if os.path.exists(f"stop-{step}"):
            os.kill(os.getppid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)
        return result


class Notes(runner.Hook):
    def on_epoch_end(self, trainer):
        with (trainer.run.folder / "notes.txt").open("a") as file:
            print(trainer.counter.epoch, file=file)


class Norm(runner.Hook):
    shares_steps = True

    def on_epoch_end(self, trainer):
        trainer.record({"norm": trainer.model[0].weight.norm()})


class Progress(Norm):
    def on_epoch_end(self, trainer):
        trainer.record({"progress": trainer.counter.fraction})
"""
CONFIG = """
model: {_target_: own.Net, habit: none, scale: 1}
data: {_target_: own.Rows, habit: none}
task: {_target_: own.Task, habit: none}
allow: [augmented_held_out, unrepeatable_data]
split: {test: 0.16}
loader: {batch_size: 8}
trainer: {threads: 1, epochs: 4}
optimizer: {lr: 0.05}
hooks: {log: {every: 3}}
"""
OWN_FILES = ("run.json", "train.log", "output.log", "config.yaml", ".runner.lock", "config.csv")


@pytest.fixture
def lab(project):
    """An epoch has four steps."""
    project.write("own.py", OWN)
    project.write("conf/config.yaml", CONFIG)
    return project


def content(run):
    """All of a run that doesn't tell where and when it was made."""
    found = {}
    for file in (f for f in Path(run).rglob("*") if f.is_file() and f.name not in OWN_FILES):
        name = file.relative_to(run).as_posix()
        if name.startswith("checkpoints/"):
            snapshot = checkpoints.read(file)
            state = snapshot.state()
            del state["counter"]["minutes"], state["config"]["run"], state["config"]["sweep"]
            tensors = {key: each.numpy().tobytes() for key, each in snapshot.tensors.items()}
            found[name] = pformat(state), tensors  # With the keys sorted.
        elif name.startswith("weights/"):
            found[name] = {
                k: v.numpy().tobytes() for k, v in checkpoints.read_tensors(file)[0].items()
            }
        elif name == "result.json":
            found[name] = json.loads(file.read_text()) | {"dir": None, "seconds": None}
        elif name != "timing.jsonl":
            found[name] = file.read_bytes()
    return found


def check(sweep):
    """Compare the trials that took over steps with their own commands. Returns all the steps."""
    for trial in (trial for trial in sweep["trials"] if trial.get("steps_shared")):
        shared = content(trial["dir"])
        alone = content(runner.train(trial["overrides"], quiet=True).dir)
        assert shared.keys() == alone.keys(), trial["overrides"]
        for name in alone:
            assert shared[name] == alone[name], (name, trial["overrides"])
    return sum(trial["steps"] for trial in sweep["trials"])


def swept(lab, *words, code=0):
    return lab.run("sweep", *words, "sweep.dir=s", "--json", code=code).json


def test_three_budgets_and_two_decays_cost_under_half(lab):
    words = ["scheduler=wsd", "scheduler.warmup=3", "scheduler.decay=0.1,0.2", "task.ema=0.9"]
    more = ["trainer.epochs=10,20,40", "loggers=[csv]", "hooks.checkpoint.best=2", "sweep.jobs=3"]
    more += ["+hooks.norm._target_=own.Norm"]
    done = lab.run("sweep", *words, *more, "sweep.dir=s")
    sweep = lab.read_json("s/sweep.json")
    assert check(sweep) == 560
    assert content("s/000") == content(
        runner.train(sweep["trials"][0]["overrides"], quiet=True).dir
    )
    assert sweep["steps_trained"] < 230
    assert f"{560 - sweep['steps_trained']} of" in done.out + done.err

    # A trial that began with another's steps needs nothing else.
    shutil.copytree("s/005", "moved")
    lab.run("rm", "s", "--yes")
    assert not Path("s").exists()
    assert lab.read_json("moved/run.json")["shared"]["steps"] > 100
    lab.run("rerun", "moved", "run.dir=again")
    assert lab.weights("again") == lab.weights("moved")
    assert runner.resume("moved", ["trainer.epochs=41"], quiet=True).steps == 164


@pytest.mark.parametrize(
    "words",
    [
        ["hooks.early_stop.patience=3,1,null", "optimizer.lr=0.5", "trainer.epochs=12"],
        ["scheduler=plateau", "scheduler.patience=0,2", "optimizer.lr=0.5", "trainer.epochs=8"],
        ["trainer.steps=13,6", "trainer.devices=2", "hooks.checkpoint.keep=3"],
    ],
    ids=["early_stop", "plateau", "ddp"],
)
def test_shared_trials_equal_lone_runs(lab, words):
    sweep = swept(lab, *words)
    assert check(sweep) > sweep["steps_trained"]


def drawn(seed):
    pick = random.Random(seed).choice
    multi_step = "+scheduler={_target_:torch.optim.lr_scheduler.MultiStepLR,unit:step}"
    return [
        pick(
            ["trainer.epochs=3,5", "trainer.epochs=6,2", "trainer.steps=9,14", "trainer.steps=16,8"]
        ),
        *pick(
            [
                ["scheduler=none,step"],
                ["scheduler=step", "scheduler.step_size=2,3"],
                ["scheduler=wsd", "scheduler.warmup=2", "scheduler.decay=0.3,2"],
                ["scheduler=cosine", "scheduler.warmup=5"],
                [multi_step, "+scheduler.milestones=[3,7],[3,5]"],
                ["scheduler=plateau", "scheduler.patience=0", "hooks.early_stop.patience=1,2"],
            ]
        ),
        *pick(
            [[], ["hooks.evaluate.unit=step", "hooks.evaluate.every=3"], ["hooks.evaluate.every=2"]]
        ),
        pick(["hooks.checkpoint.keep=3", "hooks.checkpoint=null", "hooks.checkpoint.unit=step"]),
        pick(
            ["optimizer=sgd", "task.ema=0.8", "task.evaluate_training=true", "trainer.accumulate=2"]
        ),
        pick(["optimizer.lr=0.3", "monitor.metric=train/loss", "monitor.metric=val/accuracy"]),
        pick(["sweep.jobs=1", "sweep.jobs=2"]),
    ]


@pytest.mark.parametrize("seed", range(2))
def test_drawn_sweeps_equal_lone_runs(lab, seed):
    sweep = swept(lab, *drawn(seed))
    assert check(sweep) > sweep["steps_trained"]


def test_a_models_own_state_is_shared(lab):
    sweep = swept(lab, "model.habit=buffer,iterates,draws", "trainer.epochs=2,3")
    assert check(sweep) > sweep["steps_trained"]


def test_code_that_reads_the_budget_or_hides_state_does_not_share(lab):
    rows = [{"model.habit": "global"}]
    rows += [{"data.habit": each} for each in ("counts", "in_place", "large", "long")]
    rows += [{"task.habit": each} for each in ("late", "notes", "caches")]
    rows += [{"model.scale": "${facts.total_steps}"}, {"+hooks.notes._target_": "own.Notes"}]
    rows += [{"+hooks.notes._target_": "own.Progress"}]
    space = {"paired": rows, "params": {"trainer.epochs": [2, 3]}}
    lab.write("space.yaml", json.dumps(space))
    done = lab.run("sweep", "space.yaml", "sweep.dir=s", "monitor.metric=val/accuracy")
    assert lab.read_json("s/sweep.json")["steps_trained"] == len(rows) * (8 + 12)
    assert "the task reads the budget" in " ".join((done.out + done.err).split())


@pytest.mark.parametrize("read", ["len(''.join(sys.argv))", "int(os.environ['EPOCHS'])"])
def test_code_that_gets_the_budget_from_outside_does_not_share(lab, read):
    lab.write("own.py", "import sys" + OWN.replace("+ self.scale)", f"+ {read})"))
    lab.env["EPOCHS"] = "2"
    swept(lab, "trainer.epochs=2", "seed=choice(0)")
    lab.env["EPOCHS"] = "10"
    assert lab.run("resume", "s", "trainer.epochs=10", "--json").json["steps_trained"] == 8 + 40


@pytest.mark.parametrize(
    ("words", "more"),
    [([], 0), (["scheduler=wsd", "scheduler.warmup=2", "scheduler.decay=0.6"], 1)],
)
def test_only_a_decay_costs_a_finished_trial_another_checkpoint(lab, words, more):
    swept(lab, "seed=choice(0)", "trainer.epochs=6", *words)
    kept = Path("s/.shared").rglob("*.safetensors")
    assert sum(file.stat().st_nlink == 1 for file in kept) == more


def test_sharing_goes_on_after_a_signal_and_a_failure(lab):
    Path("stop-11").touch()
    swept(lab, "trainer.epochs=6,2,4,5", "sweep.jobs=1", code=143)
    Path("stop-11").rename("fail-21")
    sweep = lab.run("resume", "s", "--json", code=1).json
    assert [trial["status"] for trial in sweep["trials"]] == ["failed", *["finished"] * 3]
    assert sweep["steps_trained"] == 21 + 3
    Path("fail-21").unlink()
    check(lab.run("resume", "s", "--json").json)


def test_a_damaged_branch_point_is_passed_over(lab):
    swept(lab, "trainer.epochs=2,3")
    (file,) = Path("s/.shared").glob("*/*/1-8/checkpoints/*8.safetensors")
    damaged = file.read_bytes()[:-4] + b"\1\2\3\4"
    file.unlink()  # It is a link to the trial's own.
    file.write_bytes(damaged)
    sweep = lab.run("resume", "s", "trainer.epochs=4", "--json").json
    assert lab.read_json("s/002/run.json")["shared"] == {"trial": 0, "steps": 4}
    check(sweep)
    lab.run("rm", "s", "--checkpoints", "--yes")
    assert not Path("s/.shared").exists()


def test_a_longer_budget_goes_on_from_before_the_decay(lab):
    old = swept(lab, "scheduler=wsd", "scheduler.warmup=2", "optimizer.lr=0.1", "seed=0,1")
    before = content("s/000")
    lab.run("resume", "s", "seed=2")
    sweep = lab.run("resume", "s", "trainer.epochs=8", "--json").json
    assert [(t["params"]["seed"], t["params"]["trainer.epochs"]) for t in sweep["trials"]] == [
        (seed, epochs) for epochs in (4, 8) for seed in range(3)
    ]
    assert [t["value"] for t in sweep["trials"][:2]] == [t["value"] for t in old["trials"]]
    assert content("s/000") == before
    assert check(sweep) - sweep["steps_trained"] == 3 * 12
    assert "no trials left" in lab.run("resume", "s", "trainer.epochs=4,8").out


def test_a_cosine_search_is_trained_afresh_to_a_longer_budget(lab):
    search = ["optimizer.lr=interval(0.01,0.1)", "sweep.sampler=random", "sweep.trials=2"]
    rates = [t["params"]["optimizer.lr"] for t in swept(lab, "scheduler=cosine", *search)["trials"]]
    sweep = lab.run("resume", "s", "trainer.epochs=4,6", "--json").json
    assert [t["params"]["optimizer.lr"] for t in sweep["trials"]] == rates * 2
    assert sweep["steps_trained"] == 2 * 16 + 2 * 24


def test_old_trials_stand_for_the_value_that_they_had_of_a_new_key(lab):
    lab.write("conf/config.yaml", CONFIG.replace(", scale: 1", ""))
    swept(lab, "seed=0,1", "trainer.epochs=1")
    assert "another config" in lab.run("resume", "s", "trainer.threads=2", code=2).err
    lab.run("resume", "s", "+model.scale=1.0,2")  # 1 is the default of Net's argument.
    sweep = lab.run("resume", "s", "optimizer=sgd", "seed=1", "--json").json
    assert [
        tuple(t["params"][key] for key in ("seed", "model.scale", "optimizer"))
        for t in sweep["trials"]
    ] == [
        *[(0, 1, "adamw"), (1, 1, "adamw"), (0, 2, "adamw"), (1, 2, "adamw")],
        *[(1, 1, "sgd"), (1, 2, "sgd")],
    ]
    assert sweep["steps_trained"] == 6 * 4
    sweep = lab.run("resume", "s", "task.ema=0.5", "--json").json
    assert [t["params"]["task.ema"] for t in sweep["trials"]] == [None] * 6 + [0.5] * 6


def test_a_sweep_of_format_1_takes_a_longer_budget(project):
    shutil.copytree(Path(__file__).with_name("stored"), "old")
    value = project.read_json("old/sweep.json")["best"]["value"]
    first, *others = runner.sweep.resume("old", ["trainer.epochs=3"], quiet=True, trust=True).trials
    assert (first["value"], first["params"]["trainer.epochs"]) == (value, 2)
    longer = next(t for t in others if t["params"] == first["params"] | {"trainer.epochs": 3})
    assert longer["steps_trained"] == longer["steps"] > 0
