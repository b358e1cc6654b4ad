"""What an earlier release began goes on with the defaults that it began with."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import runner
from runner.errors import ConfigError

STORED = Path(__file__).parents[1] / "stored"


def test_a_newer_key_that_the_user_sets_is_a_change(project):
    shutil.copytree(STORED / "format-1/table", ".", dirs_exist_ok=True)
    words = json.loads(Path("run/run.json").read_text())["overrides"]
    with pytest.raises(ConfigError, match=r"config:\n  data.clip: False -> True\nChoose"):
        runner.train([*words, "data.clip=true"], quiet=True)
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("data: {revision: 2}")
    with pytest.raises(ConfigError, match=r"config:\n  data.revision: 1 -> 2\nChoose"):
        runner.train(words, quiet=True)


@pytest.mark.slow
def test_later_trials_of_a_sweep_are_like_its_first_and_so_is_its_command(project):
    shutil.copytree(STORED / "format-2/folds", ".", dirs_exist_ok=True)
    sweep = runner.sweep.resume("run", quiet=True, trust=True)
    first, last = (project.read_json(f"run/00{n}/preprocessing.json") for n in (1, 3))
    assert first["classes"] == last["classes"] == ["left", "Stayed", "stayed"]

    words = shlex.split(sweep.best["command"])[2:]
    runner.train([*words, "run.dir=again"], quiet=True)
    assert yaml.safe_load(Path("again/config.yaml").read_text())["allow"] == ["all"]
    assert project.read_json("again/preprocessing.json")["classes"] == first["classes"]
