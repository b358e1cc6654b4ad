"""Definitions from a notebook's cells. `cell` keeps their source as IPython does."""

import linecache
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import runner
from runner.common.findings import CheckError

SETUP = """
import torch, runner
from dataclasses import dataclass
from torch import nn
open("ran.txt", "a").write("x")

@dataclass
class Options:
    scale: float = 1.0

options, DEPTH, seen = Options(), 1, []
options.scale = 2.0
X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
X[:, 0] += 1
squash = lambda x: x.tanh()

class Base(nn.Module):
    def forward(self, x):
        return self.body(squash(x * options.scale)) if isinstance(self, Net) else None

class Net(Base):
    def __init__(self, width=4, depth=DEPTH):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 2))

class Watch(runner.Hook):
    def on_epoch_end(self, trainer):
        seen.append(trainer.counter.epoch)

def data():
    return torch.utils.data.TensorDataset(X, (X[:, 1] > 0).long())
"""
WORDS = ["model._target_=__main__.Net", "data._target_=__main__.data", "trainer.epochs=1"]


@pytest.fixture
def cell(project, monkeypatch):
    main = ModuleType("__main__")
    main._ih = []
    monkeypatch.setitem(sys.modules, "__main__", main)

    def run(source):
        name = f"<cell {len(main._ih)}>"
        main._ih.append(source)
        monkeypatch.setitem(linecache.cache, name, (0, None, source.splitlines(True), name))
        exec(compile(source, name, "exec"), vars(main))
        return main

    run(SETUP)
    return run


@pytest.mark.slow
def test_a_sweep_opens_in_another_process_without_the_cells(project, cell, tmp_path):
    options = {"model": cell("").Net, "data": cell("").data, "trainer.epochs": 1, "sweep.dir": "s"}
    swept = runner.sweep.run(options | {"sweep.params": {"model.width": [2, 8]}}, quiet=True)
    project.env["RUNNER_CACHE"] = str(tmp_path / "elsewhere")
    scored = project.run("eval", "s", "--trust", "--json").json
    assert scored["metrics"]["val/loss"] == pytest.approx(swept.best["value"])
    np.save("new.npy", np.ones((3, 4), "float32"))
    project.run("predict", "s", "new.npy", "-o", "out.csv")
    project.run("resume", "s/000", "trainer.epochs=2", "--trust")
    assert project.read_json("s/000/result.json")["epochs"] == 2
    assert (project.path / "ran.txt").read_text() == "x"


def test_a_run_keeps_the_class_and_values_that_trained_it(cell):
    main = cell("")
    runner.train([*WORDS, "run.dir=a", "hooks.watch._target_=__main__.Watch"], quiet=True)
    assert main.seen == [1]
    live = main.Net()
    live.load_state_dict(runner.load("a").model.state_dict())
    expected = live(main.X)
    cell("options.scale = 5\nclass Net(nn.Linear):\n  def __init__(s): super().__init__(4, 2)")
    runner.train([*WORDS, "run.dir=b"], quiet=True)
    assert torch.equal(runner.load("a").model(main.X), expected)
    assert isinstance(runner.load("b").model, torch.nn.Linear)
    with pytest.raises(ValueError, match="another config"):
        runner.train([*WORDS, "run.dir=a", "hooks.watch._target_=__main__.Watch"], quiet=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("DEPTH = 2", "Net, or a base class or default of it, has changed"),
        ("class Base(nn.Module):\n  def forward(self, x): return x", "Net, or a base class"),
        ("def extra(self): pass\nNet.reset = extra", "Net, or a base class"),
        ("class Net(Net): pass", "builds on an earlier Net"),
        ("X = torch.zeros(2_000_000, 1)", "X, which is over 7 MB"),
        ("X = (n for n in 'ab')", "X, which can't be pickled"),
        ("options.api_key = 'x8Jq2mZp41'", "options.api_key is a secret"),
    ],
)
def test_what_would_not_be_stored_as_it_is_stops_the_run(project, cell, source, message):
    cell(source)
    with pytest.raises(CheckError, match=message):
        runner.train(WORDS, quiet=True)
    assert not (project.path / "runs").exists()


def test_a_timed_cell_is_stored_and_not_a_later_one_that_failed(cell):
    main = cell("")
    main.get_ipython = lambda: SimpleNamespace(transform_cell=str)
    source = "class Net(nn.Linear):\n  def __init__(s): super().__init__(4, 2, bias={})\n"
    exec(compile(source.format(False), "<timed exec>", "exec"), vars(main))
    for bias in (False, True):
        main._ih.append(f"get_ipython().run_cell_magic('time', '', {source.format(bias)!r})\n")
    assert runner.load(runner.train(WORDS, quiet=True).dir).model.bias is None


def test_a_config_file_must_not_name_a_cell_unless_allowed(project, cell):
    project.write("conf/model/net.yaml", "_target_: __main__.Net")
    with pytest.raises(CheckError, match=r"model\._target_=__main__\.Net in the call"):
        runner.train(["model=net", *WORDS[1:]], quiet=True)
    cell("DEPTH = 2")
    assert runner.train([*WORDS, "allow=[notebook_code]"], quiet=True).steps == 2
