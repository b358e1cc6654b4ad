"""A sweep ranks only what compares, and says so where the user has chosen otherwise."""

import copy
import json
import shutil
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import yaml

import runner
from runner.errors import ConfigError, DataError, StoreError

NET = """
import pathlib, torch, runner
from torch.utils.data import TensorDataset

def rows(path="rows.txt", scale=1):
    x = scale * torch.tensor([[float(word)] * 4 for word in pathlib.Path(path).read_text().split()])
    return TensorDataset(x, (x[:, 0] > 0).long())

class Net(torch.nn.Linear):
    def __init__(self, broken=False):
        super().__init__(4, 2)
        self.broken = broken

    def forward(self, x):
        from lazy import FACTOR
        return super().forward(x) * (1 / FACTOR if self.broken else 1 + FACTOR)

class Edit(runner.Hook):
    def __init__(self, file, text):
        self.file, self.text = file, text

    def on_train_end(self, trainer):
        pathlib.Path(self.file).write_text(self.text)
"""
CONFIG = """
model: {_target_: net.Net}
data: {_target_: net.rows}
trainer: {epochs: 1}
hooks: {summary: null, worst: null}
sweep: {dir: s, jobs: 1}
"""
ROWS, OTHER_ROWS = "1 -1 " * 10, "2 -1 " * 10


@pytest.fixture(autouse=True)
def files(project):
    project.write("net.py", NET)
    project.write("lazy.py", "FACTOR = 0")
    project.write("rows.txt", ROWS)
    project.write("conf/config.yaml", CONFIG)


def start(*words):
    return runner.sweep.run(words, quiet=True)


def resume(*words):
    return runner.sweep.resume("s", words, quiet=True)


def editing(file, text):
    return f"+hooks.edit={{_target_:net.Edit,file:{file},text:'{text}'}}"


def statuses(sweep):
    return [trial["status"] for trial in sweep.trials]


@pytest.mark.slow
def test_unchanged_code_in_several_files_gets_no_warning(capsys):
    assert statuses(runner.sweep.run(["seed=0,1"])) == ["finished"] * 2
    assert "has changed" not in capsys.readouterr().err


@pytest.mark.slow
def test_trials_run_the_first_code_until_an_edit_is_accepted(capsys):
    words = ["+model.broken=false,true", editing("lazy.py", "FACTOR = 10")]
    assert statuses(runner.sweep.run(words)) == ["finished", "failed"]
    assert "has changed since the sweep began: lazy.py." in capsys.readouterr().err
    assert statuses(runner.sweep.resume("s")) == ["finished", "failed"]
    assert "runner resume s sweep.accept=code" in capsys.readouterr().err

    sweep = runner.sweep.resume("s", ["sweep.accept=code"])
    assert statuses(sweep) == ["finished"] * 2
    (caveat,) = sweep["caveats"]
    assert "Trial 0 ran before a change of code (lazy.py), and trial 1 after it" in caveat
    assert caveat in capsys.readouterr().err
    assert Path("s/000/code/lazy.py").read_text() == "FACTOR = 0"
    assert Path("s/001/code/lazy.py").read_text() == "FACTOR = 10"

    Path("s/.code/1/net.py").write_text("")
    with pytest.raises(StoreError, match=r"net\.py is damaged"):
        resume()


@pytest.mark.parametrize("words", [["+data.path=rows.txt"], []], ids=["named", "hard-coded"])
@pytest.mark.slow
def test_a_resume_refuses_changed_data(project, words):
    start("+data.scale=1,2", "sweep.trials=1", *words)
    before = Path("s/sweep.json").read_text()
    project.write("rows.txt", OTHER_ROWS)
    with pytest.raises(DataError, match="data has changed since s began"):
        resume("sweep.trials=2")
    assert Path("s/sweep.json").read_text() == before
    (caveat,) = resume("sweep.trials=2", "sweep.accept=data")["caveats"]
    assert "Trial 0 ran before a change of data" in caveat


@pytest.mark.slow
def test_the_same_command_refuses_a_result_from_other_inputs(project):
    first = start("seed=0,1")
    assert start("seed=0,1").best == first.best
    project.write("rows.txt", OTHER_ROWS)
    with pytest.raises(DataError, match="data has changed since s began"):
        start("seed=0,1")
    project.write("rows.txt", ROWS)
    project.write("lazy.py", "FACTOR = 10")
    with pytest.raises(ConfigError, match="code has changed since the sweep began"):
        start("seed=0,1")
    assert resume().best == first.best


@pytest.mark.slow
def test_data_that_changes_between_trials_stops_the_sweep(project):
    sweep = start("seed=0,1,2", "launcher.share_data=false", editing("rows.txt", OTHER_ROWS))
    assert statuses(sweep) == ["finished", "failed", "pending"]
    assert "read other data than trial 0" in sweep.trials[1]["error"]
    project.write("rows.txt", ROWS)
    if sys.platform == "linux":  # Built once, the data is out of the hook's reach.
        sweep = resume("launcher.share_data=true")
        assert (statuses(sweep), sweep["caveats"]) == (["finished"] * 3, [])
        assert (
            len({project.read_json(f"s/00{n}/run.json")["data"]["fingerprint"] for n in range(3)})
            == 1
        )


@pytest.mark.slow
def test_a_resume_notices_the_environment_and_config_files(project, monkeypatch, capsys):
    monkeypatch.setenv("RATE", "0.125")
    monkeypatch.setenv("WHO", "one")
    start("seed=0,1", "+rate=${oc.env:RATE}", "optimizer.lr=${rate}", "run.note=${oc.env:WHO}")
    monkeypatch.setenv("WHO", "another")
    monkeypatch.setenv("RATE", "0.5")
    with pytest.raises(ConfigError, match=r"optimizer\.lr=\${rate} has another value"):
        resume("seed=2")
    monkeypatch.setenv("RATE", "0.125")

    project.write("conf/optimizer/adamw.yaml", "{_target_: torch.optim.SGD, lr: 0.1}")
    with pytest.raises(ConfigError, match=r"adamw\.yaml is new"):
        resume("seed=2")
    shutil.rmtree("conf/optimizer")
    project.write("s/.conf/config.yaml", CONFIG.replace("epochs: 1", "epochs: 2"))
    with pytest.raises(StoreError, match=r"config\.yaml is damaged or edited"):
        resume("seed=2")
    shutil.copy("conf/config.yaml", "s/.conf")
    project.write("conf/config.yaml", CONFIG.replace("epochs: 1", "epochs: 2"))
    sweep = runner.sweep.resume("s", ["seed=2"])
    assert "config.yaml has changed" in capsys.readouterr().err
    assert [(t["params"]["seed"], t["epochs"]) for t in sweep.trials] == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.slow
def test_training_a_trial_further_leaves_its_place(project):
    before = start("seed=0,1")
    further = runner.resume("s/001", ["trainer.epochs=3"], quiet=True)
    assert further.best["value"] != before.trials[1]["value"]
    after = resume()
    assert (after.best, after.settings) == (before.best, before.settings)
    assert "Trial 1 went on with trainer.epochs=3" in after["caveats"][0]

    # As if it had been changed before it finished.
    record = project.read_json("s/sweep.json")
    record["trials"][1]["status"] = "interrupted"
    project.write("s/sweep.json", json.dumps(record))
    after = resume()
    assert (statuses(after), after.trials[1]["value"]) == (["finished", "failed"], None)
    shutil.move("s/001", "further")
    assert resume().settings == before.settings


def test_labels_reach_trials_in_a_folder_of_any_name(project, monkeypatch):
    home = project.path / "a${b}" / "c\\${d"
    shutil.copytree(project.path, home, ignore=lambda *_: ["a${b}"])
    monkeypatch.chdir(home)
    sweep = start("run.tags=a,b", "run.note=first, of two")
    (trial,) = sweep.trials
    assert (trial["status"], trial["dir"]) == ("finished", str(home / "s/000"))
    stored = Path("s/000/config.yaml").read_text()
    assert yaml.safe_load(stored)["run"]["tags"] == ["a", "b"]
    assert yaml.safe_load(stored)["run"]["note"] == "first, of two"


def test_a_damaged_file_is_named(project):
    shutil.copytree(Path(__file__).with_name("stored"), "s")
    text = Path("s/sweep.json").read_text()
    whole = json.loads(text)
    damaged = ["", text[:200], "[]", '{"format": 1}']
    for keys, value in [
        (["trials"], {}),
        (["trials", 0], None),
        (["trials", 0, "status"], "done"),
        (["trials", 1, "setting"], 7),
        (["settings", 0, "trials"], [9]),
        (["settings", 0, "mean"], "low"),
        (["best", "trial"], 9),
        (["request", "overrides"], "seed=1"),
        (["created"], "today"),
    ]:
        record = copy.deepcopy(whole)
        reduce(getitem, keys[:-1], record)[keys[-1]] = value
        damaged.append(json.dumps(record))
    for content in damaged:
        project.write("s/sweep.json", content)
        with pytest.raises(StoreError, match=r"sweep\.json is damaged"):
            resume()
    Path("s/sweep.json").unlink()
    Path("s/.runner.lock").touch()
    with pytest.raises(StoreError, match=r"sweep\.json is missing"):
        start("seed=5,6")
