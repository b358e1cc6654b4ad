"""A run's record of its time, measured with a clock that only the test's code advances."""

from pathlib import Path

import pytest

import runner
from runner.store.timing import last_timing, read_timing

OWN = """
import os, signal, torch, runner
now = 0.0
def spend(seconds):
    global now
    now += seconds
class Rows(torch.utils.data.Dataset):
    def __init__(self, rows, cost): self.rows, self.cost = rows, cost
    def __len__(self): return self.rows
    def __getitem__(self, i):
        spend(self.cost)
        return torch.full((2,), float(i % 2)), i % 2
def data(cost=1): return {"train": Rows(10, cost), "val": Rows(4, 0)}
class Net(torch.nn.Linear):
    def __init__(self): super().__init__(2, 2)
    def forward(self, x):
        spend(10 if self.training else 100)
        return super().forward(x)
class Slow(runner.Hook):
    def on_step_end(self, trainer):
        spend(2)
        if trainer.counter.step == int(os.environ.get("FAIL", 0)): raise OSError("lost")
        if trainer.counter.step == int(os.environ.get("AT", 0)): signal.raise_signal(15)
"""
WORDS = ["model._target_=own.Net", "data._target_=own.data", "+hooks.slow._target_=own.Slow"]
WORDS += ["loader.batch_size=4", "trainer.epochs=3", "hooks.worst=null", "run.dir=run"]
TOTALS = {"step": 9, "seconds": 438, "samples": 30, "samples_per_second": 0.25}
TOTALS |= {"loading": 30, "compute": 90, "evaluation": 300, "hooks": 18}


@pytest.fixture
def own(project, monkeypatch):
    project.write("own.py", OWN)
    monkeypatch.syspath_prepend(project.path)
    monkeypatch.setattr("runner.engine.meter.perf_counter", lambda: __import__("own").now)


@pytest.mark.parametrize("trouble", [None, "AT", "FAIL"])
def test_each_phase_is_counted_once_however_the_run_was_stopped(own, project, monkeypatch, trouble):
    if trouble:
        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, OSError)):
            patch.setenv(trouble, "5")
            runner.train(WORDS, quiet=True)
        with Path("run/timing.jsonl").open("a") as file:
            file.write('{"step": 6, "sec')  # As a kill leaves it.
    assert runner.train(WORDS, quiet=True).seconds == 438
    assert last_timing(Path("run/timing.jsonl")) == TOTALS
    seconds = [row["seconds"] for row in read_timing(Path("run/timing.jsonl"))]
    assert seconds == sorted(seconds)
    assert not any("seconds" in row for row in project.rows("run"))
    assert "bottleneck" not in Path("run/train.log").read_text()


def test_the_end_says_when_loading_is_the_bottleneck(own):
    runner.train([*WORDS, "data.cost=34"], quiet=True)
    log = " ".join(Path("run/train.log").read_text().split())
    assert "Loading is the bottleneck: 71% " in log and "loader.workers" in log


@pytest.mark.slow
def test_samples_are_those_of_all_processes(project):
    project.write("own.py", OWN)
    project.run("train", *WORDS, "trainer.devices=2")
    assert last_timing(Path("run/timing.jsonl"))["samples"] == 30  # The last batch is uneven.
