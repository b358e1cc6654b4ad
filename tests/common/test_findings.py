"""The three outcomes, through a reader of the user's own."""

import shlex
from pathlib import Path

import pytest
import yaml

import runner
from runner.common import findings
from runner.errors import UserError

READER = """
import numpy as np, torch
from runner.common import findings
from runner.data.cache import cached

def prepare():
    open("prepared", "a").write(".")
    findings.fail("first", "One is wrong. Set data.one=1.")
    findings.decide("Two was mended.")
    findings.fail("third", "Three is wrong. Set data.three=3.")
    return {"x": np.random.default_rng(0).normal(size=(40, 2)).astype("float32")}, None

def load(key: str):
    x = torch.from_numpy(cached("test", {"key": key}, prepare)[0]["x"])
    return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
"""


@pytest.fixture
def words(project):
    project.write("mine.py", READER)
    return ["data._target_=mine.load", f"data.key={project.path.name}", "trainer.epochs=1"]


def test_one_message_has_every_failed_check_and_an_override_that_pastes(project, words):
    message = project.run("train", *words, "run.dir=a", code=2).err.splitlines()
    assert message[:3] == [
        "Error: 2 checks failed.",
        "- One is wrong. Set data.one=1.",
        "- Three is wrong. Set data.three=3.",
    ]
    assert not Path("a").exists()
    partly = project.run("train", *words, "allow=[first]", code=2).err.splitlines()
    assert partly == ["Error: Three is wrong. Set data.three=3.", message[-1]]

    done = project.run("train", *words, "run.dir=a", shlex.split(message[-1])[-1])
    assert "Two was mended." in done.out
    assert done.err == ""
    assert yaml.safe_load(Path("a/config.yaml").read_text())["allow"] == ["first", "third"]
    assert Path("prepared").read_text() == "."
    project.run("resume", "a", "trainer.epochs=2")
    project.run("eval", "a")


@pytest.mark.slow
def test_a_sweep_stops_before_its_first_trial(project, words):
    sweep = ["sweep", *words, "seed=1,2", "sweep.dir=s"]
    assert "'allow=[first,third]'" in project.run(*sweep, code=2).err
    assert not Path("s/000").exists()
    project.run(*sweep, "allow=[first,third]")
    assert "Two was mended." in Path("s/001/train.log").read_text()


def test_outside_a_command_a_check_raises_at_once_and_names_the_python_way():
    with pytest.raises(UserError, match=r"Wrong.\nTo go on anyway: with runner.allow\('odd'\):$"):
        findings.fail("odd", "Wrong.")
    with runner.allow("odd"):
        findings.fail("odd", "Wrong.")
        with pytest.raises(UserError, match="'odd', 'other'"):
            findings.fail("other", "Wrong.")
