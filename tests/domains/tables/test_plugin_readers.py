"""A plug-in adds options to `data=table`, and takes over the reading."""

import os
import subprocess
import sys

import pytest

from runner.common import plugins
from runner.errors import ConfigError

ROWS = "x,y\n" + "".join(f"{row % 7},{'ab'[row % 2]}\n" for row in range(40))
PLUGIN = """
import torch

from runner.data.array_data import ArrayData
from runner.data.splits import Splits


def read_first(table, *, first_rows: int):
    lines = table.files["train"].read_text().split()[1 : 1 + first_rows]
    x = torch.tensor([[float(line[0])] for line in lines])
    y = torch.tensor(["ab".index(line[-1]) for line in lines])
    return Splits(ArrayData((x[2:], y[2:])), ArrayData((x[:2], y[:2])), classes=["a", "b"])
"""
MANIFEST = """
[table_readers]
first = { target = "firsts:read_first", options = ["first_rows"] }
spans = { target = "never_imported:read", options = ["context"], tasks = ["answering"] }
"""


def test_an_installed_reader_takes_over_when_its_option_is_set(project):
    project.write("site/firsts/__init__.py", PLUGIN)
    project.write("site/firsts/plugin.toml", MANIFEST)
    project.register_plugin("site/firsts")
    paths = [str(project.path / "site"), *project.env.get("PYTHONPATH", "").split(os.pathsep)]
    project.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    project.write("rows.csv", ROWS)
    train = ("train", "data=table", "data.path=rows.csv", "data.target=y", "trainer.steps=1")

    project.run(*train, "data.first_rows='12'", "run.dir=first")
    assert project.read_json("first/run.json")["data"]["rows"] == {"train": 10, "val": 2}
    assert "Did you mean 'data.first_rows'?" in project.run(*train, "data.frist_rows=3", code=2).err


@pytest.fixture
def readers(monkeypatch):
    """Stands in for all of the installed readers."""
    installed, usual = {}, plugins.extensions
    monkeypatch.setattr(
        plugins, "extensions", lambda table: installed if table == "table_readers" else usual(table)
    )
    return installed


def test_an_option_whose_reader_does_not_apply_is_refused(load, readers):
    readers["pairs"] = plugins.Extension("no:read", options=("chosen",), tasks=("preference",))
    readers["first"] = plugins.Extension("no:read", options=("first_rows",))
    assert len(load(ROWS, chosen=None).train) == 40
    with pytest.raises(ConfigError, match=r"data.chosen needs task=preference\."):
        load(ROWS, chosen="x")
    with pytest.raises(ConfigError, match="data.first_rows can't be used with task=preference"):
        load(ROWS, task="preference", first_rows=3)


def test_without_the_language_plug_in_only_its_options_are_refused(load, readers):
    assert len(load(ROWS, pretrained=None, prompt=None).train) == 40
    with pytest.raises(ConfigError, match="data.prompt is set, but the plug-in .* not installed"):
        load(ROWS, prompt="x")
    with pytest.raises(ConfigError, match="Did you mean 'data.target'"):
        load(ROWS, tagret=None)


def test_a_plain_table_imports_no_other_plug_in(save):
    script = (
        "import sys; from runner.domains.tables.reader import load_table\n"
        "load_table(sys.argv[1], 'y', pretrained=None)\n"
        "others = ('runner.domains.language', 'runner.integrations')\n"
        "print([name for name in sys.modules if name.startswith(others)])"
    )
    run = subprocess.run([sys.executable, "-c", script, save(ROWS)], capture_output=True, text=True)
    assert run.stdout == "[]\n", run.stderr
