"""What the first release began goes on without the defaults that were added since."""

import inspect
import json
import pkgutil
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import runner
from runner.config.newer_defaults import ADDED
from runner.errors import ConfigError

STORED = Path(__file__).parents[1] / "stored/format-1/table"


@pytest.mark.parametrize(("section", "target"), ADDED)
def test_leaving_a_key_out_amounts_to_its_listed_value(section, target):
    parameters = inspect.signature(pkgutil.resolve_name(target)).parameters
    listed = ADDED[section, target]
    assert {name: parameters[name].default for name in listed} == listed


def test_a_newer_key_that_the_user_sets_is_a_change(project):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    words = json.loads(Path("run/run.json").read_text())["overrides"]
    with pytest.raises(ConfigError, match=r"config:\n  data.clip: null -> True\nChoose"):
        runner.train([*words, "data.clip=true"], quiet=True)
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("data: {revision: 2}")
    with pytest.raises(ConfigError, match=r"config:\n  data.revision: null -> 2\nChoose"):
        runner.train(words, quiet=True)


@pytest.mark.slow
def test_later_trials_of_a_sweep_read_the_table_as_its_first_did(project):
    shutil.copy(STORED / "rows.csv", ".")
    words = ["data=table", "data.path=rows.csv", "data.target=kind", "trainer.steps=1"]
    words += ["sweep.dir=s", "hooks.summary=null", "optimizer.lr=0.1,0.2"]
    # As the release left a sweep: its trials lack the newer keys, and its record `defaults`.
    older = ["~data.clip", "~data.revision"]
    runner.sweep.run([*words, *older, "sweep.trials=1"], quiet=True)
    record = json.loads(Path("s/sweep.json").read_text())
    del record["defaults"]
    for each in (record["request"], *record["trials"]):
        each["overrides"] = [word for word in each["overrides"] if word not in older]
    Path("s/sweep.json").write_text(json.dumps(record))

    sweep = runner.sweep.run(words, quiet=True)
    assert [trial["status"] for trial in sweep.trials] == ["finished"] * 2
    first, second = (yaml.safe_load(Path(f"s/00{n}/config.yaml").read_text()) for n in range(2))
    assert first["data"] == second["data"]
    assert {"data.clip=false", "data.revision=1"} <= set(shlex.split(sweep.best["command"]))
