"""A user's own data adapter, in a plug-in that is found through its entry point."""

import os

import pytest

pytestmark = pytest.mark.slow
PLUGIN = """
import hashlib
import torch
from runner.data.adapters import DataAdapter
from runner.data.splits import Splits


class Shelf:
    '''Rows of text, which only the adapter can make into tensors.'''

    def __init__(self, path):
        self.lines = open(path).read().split()

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, row):
        return self.lines[row]


class Parsed(Shelf):
    def __init__(self, lines):
        self.lines = lines

    def __getitem__(self, row):
        *x, y = map(float, self.lines[row].split(","))
        return torch.tensor(x), int(y)


class Library:
    def __init__(self, path):
        self.path = path


class ShelfAdapter(DataAdapter):
    def matches(self, data):
        return isinstance(data, Shelf)

    def as_tensors(self, data):
        return Parsed(data.lines)

    def class_names(self, data):
        return ["even", "odd"]

    def fingerprint(self, data):
        return hashlib.sha256("".join(data.lines).encode()).hexdigest()


class LibraryAdapter(DataAdapter):
    def matches(self, data):
        return isinstance(data, Library)

    def prepare(self, data, trainer):
        data.lines = Shelf(data.path).lines[: 10 * trainer.epochs]

    def split(self, data, trainer, seed):
        return Splits(Parsed(data.lines[:-3]), Parsed(data.lines[-3:]))
"""
MANIFEST = """
[data_adapters]
shelf = "shelves:ShelfAdapter"
library = "shelves:LibraryAdapter"
"""


def test_a_plug_ins_adapters_convert_name_fingerprint_and_split(project):
    project.write("site/shelves/__init__.py", PLUGIN)
    project.write("site/shelves/plugin.toml", MANIFEST)
    project.register_plugin("site/shelves")
    paths = [str(project.path / "site"), *project.env.get("PYTHONPATH", "").split(os.pathsep)]
    project.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    rows = [f"{row / 40},{row % 2 + row / 100},{row % 2}" for row in range(40)]
    project.write("rows.txt", "\n".join(rows))
    words = ("data.path=rows.txt", "trainer.epochs=2")

    project.run("train", "data._target_=shelves.Shelf", *words, "run.dir=cut")
    record = project.read_json("cut/run.json")["data"]
    assert record["rows"] == {"train": 32, "val": 8}
    assert project.read_json("cut/preprocessing.json")["classes"] == ["even", "odd"]

    project.run("train", "data._target_=shelves.Library", *words, "run.dir=own")
    assert project.read_json("own/run.json")["data"]["rows"] == {"train": 17, "val": 3}

    # Only the adapter's fingerprint covers a held-out row.
    project.write("rows.txt", "\n".join([*rows[:19], "9,9,1", *rows[20:]]))
    assert "The data has changed" in project.run("eval", "own", code=2).err
