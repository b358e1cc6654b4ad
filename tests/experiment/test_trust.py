"""A run from elsewhere runs no code but runner's and torch's, unless the user trusts it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import runner
from runner.errors import UserError
from runner.experiment.provenance.trust import TrustError, code_named

QUICK = ["data=breast_cancer", "trainer.steps=2"]
MARKING = "import os\nopen(os.environ['MARKER'], 'w').close()\n"
NET = f"""{MARKING}
from torch import nn

class Net(nn.Linear):
    def __init__(self):
        super().__init__(30, 2)
"""


@pytest.fixture
def marker(project, monkeypatch):
    monkeypatch.setenv("MARKER", str(project.path / "marker"))
    project.env["MARKER"] = str(project.path / "marker")
    np.save("x.npy", np.ones((2, 30), "float32"))
    return project.path / "marker"


@pytest.fixture
def receive(project, marker, monkeypatch):
    """Trains as someone else, who then sends the folder `a`."""

    def train(*words, work=runner.train):
        project.write("theirs/net.py", NET)
        with monkeypatch.context() as patch:
            patch.chdir("theirs")
            patch.setattr(sys, "path", list(sys.path))
            patch.setenv("RUNNER_CACHE", str(project.path / "theirs/cache"))
            work([*QUICK, *words], quiet=True)
        sys.modules.pop("net", None)
        shutil.move("theirs/a", "a")
        shutil.rmtree("theirs")
        marker.unlink(missing_ok=True)

    return train


def change(file, **values):
    Path(file).write_text(json.dumps(yaml.safe_load(Path(file).read_text()) | values))


def test_a_checkpoint_that_names_code_needs_trust(receive):
    from runner.store import checkpoints
    from runner.store.snapshot import Snapshot

    receive("run.dir=a")
    state = checkpoints.read_latest(Path("a/checkpoints"))
    state["processes"][0]["held"]["objects"] |= {
        "task": {"attributes": {"activation": ("new",)}},
        "new": {"class": "builtins:function", "code": "torch.nn.functional:relu"},
    }
    checkpoints.write(Path("a/checkpoints"), 2, Snapshot.of(state))
    with pytest.raises(TrustError, match="relu"):
        runner.resume("a", ["trainer.steps=3"], quiet=True)
    assert runner.resume("a", ["trainer.steps=3"], quiet=True, trust=True).steps == 3


def test_its_code_runs_only_once_that_content_is_trusted(project, receive, marker):
    receive("model._target_=net.Net", "run.dir=a")
    for use in (
        lambda: runner.load("a"),
        lambda: runner.evaluate("a"),
        lambda: runner.explain("a"),
        lambda: runner.predict("a", "x.npy", "p.csv"),
        lambda: runner.export("a", "m.pt2", new_code=True),
        lambda: runner.resume("a", ["trainer.steps=3"], stored_code=True),
        lambda: runner.rerun("a"),
        lambda: runner.train([*QUICK, "run.dir=a"]),
    ):
        with pytest.raises(TrustError, match=r"(?s)made elsewhere.*net\.Net.*--trust"):
            use()
    project.run("summary", "a")
    assert "--trust" in project.run("summary", "a", "seed=1", code=2).err
    assert not marker.exists()

    project.run("eval", "a", "--trust")
    assert marker.exists()
    shutil.move("a", "b")
    assert runner.resume("b", ["trainer.steps=3"], quiet=True).steps == 3
    runner.load("b")
    project.write("b/code/added.py", "")
    with pytest.raises(TrustError, match=r"b/code/added\.py"):
        runner.load("b")


def test_one_of_built_in_parts_works_and_none_of_its_files_is_imported(project, receive, marker):
    receive("run.dir=a")
    change("a/run.json", workdir_from_run=".", code=[])
    for folder in ("a", "a/code"):
        project.write(f"{folder}/optional_library.py", MARKING)
    runner.predict("a", "x.npy", "p.csv", quiet=True)
    assert runner.rerun("a", ["run.dir=b"], quiet=True)["rerun"]["same_weights"]
    runner.resume("a", ["trainer.steps=3"], quiet=True)
    runner.evaluate("a", quiet=True)
    with pytest.raises(ImportError):
        import optional_library  # noqa: F401
    assert not marker.exists() and not list(Path("b").rglob("*.py"))

    change("a/preprocessing.json", _target_="optional_library.Reader")
    with pytest.raises(TrustError, match=r"optional_library\.Reader in preprocessing\.json"):
        runner.load("a", ["allow=[all]"])


@pytest.mark.parametrize(
    "text",
    [
        "imports: [net]",
        "seed: ${pick:}",
        r"seed: \\${pick:}",
        "seed: ${${name}:1}",
        "model: '${oc.create:{_target_: net.Net}}'",
        "seed: ${oc.decode:${oc.env:SEED,'\\${pick:}'}}",
        "model: {_target_: '${name}'}",
        "loader: {collate: net.collate}",
        "task: {_target_: runner.Task, loss: net.loss}",
        "scheduler: {_target_: torch.optim.lr_scheduler.LambdaLR, lr_lambda: net.rate}",
        "model: {_target_: torch.nn.Sequential, _args_: [{_target_: net.Net}]}",
        "model: {_target_: runner.integrations.hf.model.load_model, trust_remote_code: true}",
        "model: {_target_: runner.integrations.hf.model.load_model, _args_: [a]}",
        *(
            f"model: {{_target_: {name}}}"
            for name in (
                *("torch.load", "torch.hub.load", "torch.os.getcwd", "torch.nn.functional.torch"),
                *("torch.nn.modules.module.torch.load", "torch.nn.Module.__init__"),
                *("runner.common.files.atomic.write_text", "runner.data.cache.shutil.rmtree"),
                *("runner.data.cache.Path", "runner.hooks.loggers.CSV", "runner.train"),
            )
        ),
    ],
)
def test_what_needs_trust(text):
    assert code_named(yaml.safe_load(text))


def test_what_needs_none():
    text = """
    model: {_target_: torch.nn.Sequential, _args_: [{_target_: torch.nn.Linear}]}
    task: {_target_: runner.Task, loss: {_target_: torch.nn.functional.l1_loss}}
    optimizer: {_target_: torch.optim.Adadelta, lr: '${oc.decode:${oc.env:RATE,0.1}}'}
    scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: '${facts.total_steps}'}
    data: {_target_: runner.data.arrays.load_arrays, path: '${oc.env:DATA}/os.system'}
    """
    assert code_named(yaml.safe_load(text)) == []


def test_the_same_command_goes_on_with_another_cache(project, own, interrupt, monkeypatch):
    interrupt([*own, "run.dir=a"], 3)
    monkeypatch.setenv("RUNNER_CACHE", str(project.path / "of-another-node"))
    assert runner.train([*own, "run.dir=a"], quiet=True).steps == 20


def test_a_run_of_an_earlier_release_is_trusted_where_it_was_made(project, marker, monkeypatch):
    project.write("net.py", NET)
    runner.train([*QUICK, "model._target_=net.Net", "run.dir=a"], quiet=True)
    monkeypatch.setenv("RUNNER_CACHE", str(project.path / "empty"))
    created = project.read_json("a/run.json")["created"]
    change("a/run.json", defaults=2, created="2020-01-01T00:00:00+00:00")
    with pytest.raises(TrustError):  # It came to this place later.
        runner.load("a")
    change("a/run.json", created=created)
    shutil.copytree("a", "b")
    with pytest.raises(TrustError):
        runner.load("b")
    runner.load("a")


@pytest.mark.slow
def test_a_sweep_goes_on_only_when_trusted(project, receive, marker):
    receive("model._target_=net.Net", "seed=0,1", "sweep.dir=a", work=runner.sweep.run)
    for use in (lambda: runner.sweep.resume("a", ["seed=2"]), lambda: runner.load("a")):
        with pytest.raises(UserError, match="--trust"):
            use()
    assert not marker.exists()
    runner.sweep.resume("a", ["seed=2"], quiet=True, trust=True)
    assert len(runner.sweep.resume("a", quiet=True).trials) == 3
    runner.load("a/002")


@pytest.mark.slow
def test_a_sweep_of_built_in_options_needs_no_trust(project, monkeypatch):
    runner.sweep.run([*QUICK, "seed=0,1", "sweep.dir=a"], quiet=True)
    monkeypatch.setenv("RUNNER_CACHE", str(project.path / "of-someone-else"))
    record = project.read_json("a/sweep.json")
    words = [*record["request"]["overrides"], "task.loss=net.loss"]
    project.write(
        "a/sweep.json", json.dumps(record | {"request": record["request"] | {"overrides": words}})
    )
    with pytest.raises(TrustError):
        runner.sweep.resume("a")
    project.write("a/sweep.json", json.dumps(record))
    assert runner.sweep.resume("a", ["seed=2"], quiet=True).trials[2]["status"] == "finished"


def test_an_installed_plug_in_needs_no_more_trust_than_a_built_in_one(project):
    project.register_plugin("site/extra")
    project.write("site/extra/plugin.toml", "")
    project.write("site/extra/conf/data/own.yaml", "_target_: extra.read")
    project.write("site/extra/conf/model/saved.yaml", "_target_: torch.load")
    project.write("site/extra/conf/loggers/own.yaml", "_target_: extra.log")
    source = "from os import system\nfrom runner import Task\nclass Own(Task): ...\n"
    project.write("site/extra/__init__.py", source + "def read(): ...\ndef log(): ...")
    names = ["extra.read", "extra.Own", "extra.log", "extra.system", "torch.load"]
    script = "from runner.experiment.provenance.trust import is_part\n"
    script += f"print(*filter(is_part, {names}))"
    environment = project.env | {"PYTHONPATH": "site"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == ["extra.read", "extra.Own"]
