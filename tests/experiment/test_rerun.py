import shutil
from pathlib import Path

import pytest

import runner
from runner.errors import ConfigError

OWN = """
import random
from pathlib import Path

import torch
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("drawn", lambda: random.SystemRandom().uniform(0.01, 0.1))

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.scale = float(Path("scale.txt").read_text()) * float(
            Path(__file__).with_name("scale.txt").read_text()
        )

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return torch.randn(4) * self.scale + row % 2, row % 2
"""
CONFIG = """
imports: [own]
allow: [augmented_held_out]
data: {_target_: own.Rows}
optimizer: {lr: "${drawn:}"}
loader: {batch_size: 8, workers: 1}
trainer: {epochs: 2}
"""
QUICK = ["data=breast_cancer", "trainer.steps=3", "hooks.summary=null"]


def write_table(project, name="t.csv", shift=0):
    project.write(name, "x,y\n" + "".join(f"{n + shift}.5,{'ab'[n % 2]}\n" for n in range(40)))
    return ["data=table", f"data.path={name}", "data.target=y", *QUICK[1:]]


@pytest.mark.slow
def test_same_bits_after_the_working_folder_has_moved_on(project):
    work = project.write("work/own.py", OWN).parent
    project.write("work/scale.txt", "2")
    project.write("work/conf/config.yaml", CONFIG)
    project.run("train", "run.dir=a", cwd=work)
    (work / "own.py").unlink()
    shutil.rmtree(work / "conf")
    project.write("own.py", "raise RuntimeError('another project')")
    again = project.run("rerun", "work/a", "--json")
    assert Path(again.json["dir"]).parent == project.path / "runs"
    assert project.weights(again.json["dir"]) == project.weights("work/a")
    assert project.rows(again.json["dir"]) == project.rows("work/a")
    assert again.json["rerun"] == {"of": str(work / "a"), "same_weights": True, "doubts": []}
    assert "Warning" not in again.err and not list(work.glob("a/**/__pycache__"))


def test_the_recorded_threads_are_used(project):
    runner.train([*QUICK, "run.dir=a"], quiet=True)
    record = Path("a/run.json")
    record.write_text(record.read_text().replace('"threads": 1', '"threads": 3'))
    runner.rerun("a", ["run.dir=b"], quiet=True)
    assert project.read_json("b/run.json")["threads"] == 3


def test_overrides_give_what_training_with_them_gives(project):
    runner.train([*QUICK, "run.dir=a"], quiet=True)
    runner.train([*QUICK, "run.dir=direct", "seed=5"], quiet=True)
    runner.rerun("a", {"seed": 5, "run.dir": "b"}, quiet=True)
    assert project.weights("b") == project.weights("direct") != project.weights("a")
    with pytest.raises(ConfigError, match=r"another run\.dir"):
        runner.rerun("a", ["run.dir=a"])


@pytest.mark.needs("tables")
def test_changed_data_is_told_and_a_namesake_is_not_taken(project, capsys, monkeypatch):
    runner.train([*write_table(project), "run.dir=a"], quiet=True)
    write_table(project, "other/t.csv", shift=7)
    monkeypatch.chdir("other")
    assert runner.rerun("../a", quiet=True)["rerun"]["same_weights"]
    again = runner.rerun("../a", ["data.path=./t.csv"])
    assert "The data has changed" in capsys.readouterr().err
    assert "The data has changed" in again["rerun"]["doubts"][0]


def test_a_resume_with_changes_is_told(project, capsys):
    runner.train([*QUICK, "run.dir=a"], quiet=True)
    runner.resume("a", ["trainer.steps=5", "optimizer.lr=0.5"], quiet=True)
    assert not runner.rerun("a")["rerun"]["same_weights"]
    assert "resumed at step 3 with changes to optimizer.lr" in capsys.readouterr().err


def test_init_from_last_means_the_run_that_it_meant(project, capsys):
    runner.train([*QUICK, "run.dir=base"], quiet=True)
    runner.train([*QUICK, "run.dir=a", "init_from=last"], quiet=True)
    assert runner.rerun("a", quiet=True)["rerun"]["same_weights"]
    runner.resume("base", ["trainer.steps=30"], quiet=True)
    runner.rerun("a")
    assert "The weights of init_from" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_stands_for_its_best_trial(project, capsys):
    project.run("sweep", *QUICK, "optimizer.lr=1e-9,0.01,1e-8", "sweep.dir=s")
    best = str(project.path / "s" / "001")
    assert runner.evaluate("s").dir == best
    assert runner.rerun("s")["rerun"] == {"of": best, "same_weights": True, "doubts": []}
    assert str(runner.load("s").dir) == best
    runner.train([*QUICK, "init_from=s"])
    assert capsys.readouterr().out.count("Using trial 001, of its best setting") == 4
