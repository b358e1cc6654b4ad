"""`-o` replaces no file that the run was trained on or is reading, whoever reads it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.errors import UserError
from runner.experiment.provenance import record as run_record
from runner.experiment.saved import SavedRun

OWN_READER = """
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from runner.data.array_data import ArrayData
from runner.data.preprocessing import InputColumn, Inputs, Preprocessing
from runner.data.splits import Splits


@dataclass
class Numbers(Preprocessing):
    def labelled(self, path):
        rows = torch.tensor(np.loadtxt(path, delimiter=",", skiprows=1), dtype=torch.float32)
        return ArrayData((rows[:, :2], rows[:, 2].long()))

    def inputs(self, path, batch_size):
        for file in sorted(path.glob("p*.csv")) if path.is_dir() else [path]:
            x = self.labelled(file).fields[0]
            yield Inputs(x, {"row": range(len(x))})

    @property
    def input_columns(self):
        return [InputColumn(name, "numeric", slice(n, n + 1)) for n, name in enumerate("ab")]

    def source_files(self):
        return [Path("parts/p1.csv"), Path("held_out.csv")]


def load(token=None):
    reader = Numbers()
    train, val = map(reader.labelled, reader.source_files())
    return Splits(train, val, outputs=2, preprocessing=reader)
"""


def write_table(name, seed):
    x = np.random.default_rng(seed).normal(size=(40, 2))
    Path(name).parent.mkdir(exist_ok=True)
    np.savetxt(name, np.c_[x, x[:, 0] > 0], "%.4g", ",", header="a,b,y", comments="")


def train(project, code, *words):
    module = f"reader_{abs(hash(code))}"
    project.write(f"{module}.py", code)
    runner.train(
        [f"data._target_={module}.load", "trainer.steps=1", "run.dir=run", *words], quiet=True
    )


def wrap(option, call, returned="splits"):
    """A function that calls the reader of `data=option`, with its paths in the code."""
    reader = runner.config.compose([f"data={option}", "data.path=x"]).tree["data"]["_target_"]
    module, _, name = reader.rpartition(".")
    return (
        f"import {module}\ndef load():\n    splits = {module}.{name}({call})\n    return {returned}"
    )


def assert_kept(*files, run="run"):
    for file in files:
        with pytest.raises(UserError, match=r"run's data, and would be lost"):
            runner.export(run, file)


@pytest.fixture
def tables(project):
    for seed, name in enumerate(["parts/p1.csv", "parts/p2.csv", "held_out.csv", "new.csv"]):
        write_table(name, seed)


@pytest.mark.needs("tables")
def test_a_wrapped_table_reader_keeps_its_files_from_any_folder(project, tables, monkeypatch):
    train(project, wrap("table", "path='parts', val_path='held_out.csv', target='y'"))
    before = Path("parts/p1.csv").read_text()
    refused = project.run("predict", "run", "new.csv", "-o", "parts/p1.csv", code=2)
    assert "would be lost" in refused.err
    assert Path("parts/p1.csv").read_text() == before
    assert (
        "p1.csv"
        not in Path("run/run.json").read_text() + Path("run/preprocessing.json").read_text()
    )
    for _ in range(2):
        runner.predict("run", "new.csv", "p.csv", quiet=True)
    Path("link.csv").symlink_to("held_out.csv")
    assert_kept("held_out.csv", "link.csv")
    for name in ("run", "parts"):
        shutil.copytree(name, Path("moved", name))
    monkeypatch.chdir("moved/parts")
    assert_kept("p2.csv", "../../parts/p2.csv", run="../run")


def test_a_wrapper_that_returns_only_the_data_sets(project):
    Path("arrays").mkdir()
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.save("arrays/x.npy", x)
    np.save("arrays/y.npy", (x[:, 0] > 0).astype(int))
    train(project, wrap("arrays", "'arrays'", returned="dict(splits)"))
    assert_kept("arrays/x.npy", "arrays/y.npy")


@pytest.mark.needs("vision")
def test_many_images_are_recorded_by_folder(project, monkeypatch):
    from PIL import Image

    monkeypatch.setattr(run_record, "_MOST_LISTED", 10)
    for number, pixels in enumerate(np.random.default_rng(0).integers(255, size=(20, 8, 8))):
        Path(f"pets/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(f"pets/{number % 2}/{number}.png")
    train(project, wrap("images", "'pets'"))
    assert len(project.read_json("run/run.json")["source_files"]) == 2
    assert_kept("pets/1/7.png")
    for _ in range(2):
        runner.predict("run", "pets", "pets/0/p.csv", quiet=True)


@pytest.mark.needs("language")
@pytest.mark.parametrize("option", ["text", "tokens"])
def test_a_wrapped_reader_of_text(project, option):
    ids = np.random.default_rng(0).integers(97, 120, size=2000)
    np.save("tokens.npy", ids)
    project.write("text.txt", "".join(map(chr, ids)))
    file = "text.txt" if option == "text" else "tokens.npy"
    train(project, wrap(option, f"'{file}', context=8"), "task=language", "model=gpt")
    assert_kept(file)


def test_a_readers_own_preprocessing_names_its_files_and_columns_and_takes_rows(project, tables):
    train(project, OWN_READER + "\nNumbers.write_rows = lambda self, rows, folder: Path(rows[0])")
    assert_kept("parts/p1.csv", "held_out.csv")
    with pytest.raises(UserError, match="is a part of parts"):
        runner.predict("run", "parts", "parts/p2.csv")
    for _ in range(2):
        runner.predict("run", "parts", "parts/answers.csv", quiet=True)
    assert len(runner.load("run").predict(["new.csv"])) == 40
    ranked = runner.explain("run", quiet=True)["importance"]["columns"]
    assert {each["column"] for each in ranked} == {"a", "b"}


def test_no_guess_at_a_path_from_the_environment_can_be_tested(project, tables, monkeypatch):
    monkeypatch.setenv("WHERE", "somewhere")
    train(project, OWN_READER, "+data.token=${oc.env:WHERE}")
    monkeypatch.delenv("WHERE")
    assert_kept("held_out.csv")
    run = SavedRun.read("run")
    monkeypatch.setenv("RUNNER_CACHE", str(project.path / "another_user"))
    assert not run_record.is_source_file(run, Path("held_out.csv"))


@pytest.mark.needs("tables")
def test_a_run_that_recorded_no_files_keeps_those_that_its_config_names(project, tables):
    words = ["data=table", "data.path=parts", "data.target=y", "trainer.steps=1", "run.dir=run"]
    runner.train(words, quiet=True)
    record = project.read_json("run/run.json")
    del record["source_files"]
    project.write("run/run.json", json.dumps(record))
    project.write("parts/p2.csv", "a,b,y,prediction\n1,2,0,0\n")
    with pytest.raises(UserError, match="is a part of parts"):
        runner.predict("run", "new.csv", "parts/p2.csv")
