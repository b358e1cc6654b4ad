"""The commands, with a model that runs out of memory above $FITS rows."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.store.run_folder import RunFolder

pytestmark = pytest.mark.slow
OWN = """
import os, signal, torch, runner

class Net(torch.nn.Sequential):
    def __init__(self, dropout=0.0):
        layers = torch.nn.LazyLinear(8), torch.nn.Dropout(dropout), torch.nn.Linear(8, 2)
        super().__init__(*layers)

    def forward(self, x):
        output = super().forward(x)
        if len(x) > int(os.environ["FITS"]):
            torch.empty(2**48)
        return output

class Squeeze(runner.Hook):
    def on_step_start(self, trainer):
        os.environ["FITS"] = "5" if trainer.counter.step == 3 else "99"
        if trainer.counter.step == int(os.environ.get("AT", -1)):
            signal.raise_signal(signal.SIGTERM)

class Hungry(torch.optim.SGD):
    def step(self):
        torch.empty(2**48)
"""
WORDS = ["model._target_=own.Net", "data=arrays", "data.path=rows.npz", "trainer.epochs=2"]
WORDS += ["loader.batch_size=16", "split.test=0.2", "optimizer.lr=0.05", "trainer.device=cpu"]


@pytest.fixture(autouse=True)
def files(project, monkeypatch):
    project.write("own.py", OWN)
    x = np.random.default_rng(0).normal(size=(100, 3)).astype("float32")
    np.savez("rows.npz", x=x, y=(x[:, 0] > 0).astype("int64"))
    monkeypatch.setenv("FITS", "999")


def test_every_command_gives_what_it_does_with_room(project):
    def outcome(run, fits):
        project.env["FITS"] = fits
        trained = project.run("train", *WORDS, "optimizer.layer_decay=0.5", f"run.dir={run}")
        assert "Warning" not in trained.err + trained.out
        metrics = project.read_json(f"{run}/result.json")["metrics"]
        scored = project.run("eval", run, "--json").json["metrics"]
        project.run("predict", run, "rows.npz", "-o", f"{run}.csv")
        project.run("explain", run)
        return trained, metrics | scored, np.loadtxt(f"{run}.csv", delimiter=",", skiprows=1)

    (said, *tight), (_, *roomy) = outcome("tight", "5"), outcome("roomy", "99999")
    for use in ("training", "evaluation"):
        assert f"{use} goes on in passes of 4 rows" in said.err + said.out
    assert "training went on in passes of 4 rows" in project.run("show", "tight").out
    again = project.run("rerun", "tight")
    assert "trainer.micro_batch=4" in again.out + again.err
    assert tight[0] == pytest.approx(roomy[0], rel=1e-4)
    np.testing.assert_allclose(tight[1], roomy[1], atol=1e-4)


def test_a_resume_keeps_the_size_and_the_bits(project, monkeypatch):
    words = [*WORDS, "model.dropout=0.5", "+hooks.squeeze._target_=own.Squeeze"]
    runner.train([*words, "run.dir=unbroken"], quiet=True)
    for step in ("1", "4"):  # Before memory runs out, and when there is room again.
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setenv("AT", step)
            runner.train([*words, f"run.dir={step}"], quiet=True)
        shutil.copytree(step, f"whole-{step}")
        runner.resume(step, quiet=True)
        assert project.weights(step) == project.weights("unbroken")
        assert project.rows(step) == project.rows("unbroken")
    assert RunFolder(Path("4")).log.read_text().count("training goes on in passes of 3 rows") == 2
    runner.resume("whole-4", ["trainer.micro_batch=16"], quiet=True)
    assert project.weights("whole-4") != project.weights("unbroken")


def test_the_update_is_no_matter_of_the_batch(project):
    with pytest.raises(RuntimeError):
        runner.train([*WORDS, "optimizer._target_=own.Hungry", "run.dir=run"], quiet=True)
    error = project.read_json("run/result.json")["error"]
    assert "at any batch size" in error and "micro_batch" not in error
