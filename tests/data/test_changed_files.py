"""Data that changes under a run, or is damaged in the cache, is not trained on."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.data.array_data import ArrayData
from runner.data.arrays.loading import load_arrays
from runner.data.cache import cached
from runner.errors import DataError
from runner.store.removal import cache_entries

X = np.arange(400, dtype=np.float32).reshape(100, 4)
ROWS = torch.arange(5)
OWN = """
import numpy as np, torch, runner

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.x = np.load("d/x.npy", mmap_mode="r")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return torch.tensor(self.x[row] / 400), row % 2

class Change(runner.Hook):
    def on_step_end(self, trainer):
        if trainer.counter.step == 12:
            np.save("d/x.npy", np.zeros((100, 4), "float32"))
"""


@pytest.fixture
def arrays(project):
    Path("d").mkdir()
    for name, values in (("x", X), ("y", np.arange(100) % 2)):
        np.save(f"d/{name}.npy", values)
        os.utime(f"d/{name}.npy", (0, 0))


def through_a_map():
    np.load("d/x.npy", mmap_mode="r+")[99] = 0


@pytest.mark.parametrize(
    "change",
    [
        lambda: np.save("d/x.npy", X + 1),
        lambda: os.truncate("d/x.npy", 0),
        through_a_map,
    ],
)
def test_a_mapped_file_that_changes_is_named(arrays, change):
    train = load_arrays("d").train
    train.take(ROWS)
    change()
    with pytest.raises(DataError, match=r"d/x\.npy was changed"):
        train.take(ROWS)


@pytest.mark.parametrize("harmless", [Path.touch, Path.unlink, lambda p: p.rename("elsewhere")])
def test_a_file_whose_content_stays_goes_on_being_read(arrays, harmless):
    train = load_arrays("d").train
    before = train.take(ROWS)[0]
    harmless(Path("d/x.npy"))
    assert torch.equal(train.take(ROWS)[0], before)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["data=arrays data.path=d", "data._target_=mapping.Rows"])
def test_a_run_stops_and_goes_on_exactly_once_the_file_is_back(project, arrays, data):
    project.write("mapping.py", OWN)
    words = [*data.split(), "loader.batch_size=10", "trainer.epochs=3", "trainer.device=cpu"]
    runner.train([*words, "run.dir=whole"], quiet=True)
    with pytest.raises(DataError, match=r"x\.npy was changed"):
        runner.train([*words, "run.dir=a", "hooks.change._target_=mapping.Change"], quiet=True)
    np.save("d/x.npy", X)
    runner.resume("a", ["hooks.change=null"], quiet=True)
    assert project.weights("a") == project.weights("whole")


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNNER_CACHE", str(tmp_path))
    prepared()
    return next(tmp_path.glob("prepared/*/index.json")).parent


def prepared():
    return cached("test", {}, lambda: ({"x": X}, {"classes": ["cat", "dog"]}))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("0.npy", X[50].tobytes(), bytes(16)),
        ("0.npy", b"<f4", b"<i4"),
        ("0.npy", b"(100, 4)", b"(100, 4 "),
        ("0.npy", X[99].tobytes(), b""),
        ("index.json", b"cat", b"bat"),
        ("index.json", b"{", b"["),
    ],
)
def test_a_damaged_cache_entry_is_prepared_again(entry, file, old, new):
    (entry / file).write_bytes((entry / file).read_bytes().replace(old, new))
    arrays, values = prepared()
    assert np.array_equal(arrays["x"], X) and values == {"classes": ["cat", "dog"]}


def test_an_entry_that_is_damaged_while_in_use_is_named(entry):
    data = ArrayData((torch.from_numpy(prepared()[0]["x"]),))
    np.save(entry / "0.npy", X[:99])
    with pytest.raises(DataError, match=r"0\.npy was changed"):
        data.take(ROWS)


def test_only_what_is_not_in_use_is_pruned(entry):
    used = torch.from_numpy(prepared()[0]["x"])
    (foreign := entry.with_name("mine")).mkdir()
    [listed] = cache_entries()
    assert listed.in_use() and not listed.remove_unless_used() and entry.exists()
    del used
    gc.collect()
    assert listed.remove_unless_used() and not entry.exists() and foreign.exists()
