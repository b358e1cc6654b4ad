import os
from pathlib import Path

import pytest
import torch

import runner
from runner.errors import UserError
from runner.results.entries import read_entries
from runner.store.damage import damage_in
from runner.store.records import first_misfit
from runner.store.sweep_records import TrialRecord
from runner.store.weights import read_weights, write_weights


def flip(path, place=-3):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def test_a_flipped_bit_in_weights_is_found_with_and_without_torch(tmp_path):
    kinds = (torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
    weights = {str(kind): torch.ones(2, 3, dtype=kind) for kind in kinds} | {"n": torch.tensor(1)}
    write_weights(path := tmp_path / "best.safetensors", weights, 3, conventions={"axis": 1})
    assert damage_in(path, 10**6) is None and read_weights(path).keys() == weights.keys()
    flip(path)
    assert damage_in(path, 10**6) == "its checksum doesn't match"
    with pytest.raises(UserError, match=r"best\.safetensors is damaged"):
        read_weights(path)


@pytest.mark.slow
def test_each_damaged_file_is_named(project, own):
    runner.train([*own, "run.dir=a"], quiet=True)
    run = Path("a")
    assert read_entries([run])[0].notes == []
    listed = [*run.rglob("*.safetensors"), run / "metrics.jsonl", run / "result.json"]
    for path in (*listed, run / "splits.npz", run / "preprocessing.json"):
        whole = path.read_bytes()
        for content in (whole[:-9], whole[:20], b""):
            path.write_bytes(content)
            [entry] = read_entries([run], check_alone=path not in listed)
            assert [note.split(" is damaged")[0] for note in entry.notes] == [str(path)]
        path.write_bytes(whole)
    flip(checkpoint := max((run / "checkpoints").iterdir()))
    assert f"{checkpoint} is damaged" in project.run("show", "a").err


@pytest.mark.slow
def test_a_run_goes_on_under_a_folder_whose_name_is_not_utf8(project, own):
    odd = Path(os.fsdecode(b"caf\xe9"))
    try:
        odd.mkdir()
    except OSError:
        pytest.skip("This file system takes only UTF-8.")
    runner.train([*own, "run.dir=whole"], quiet=True)
    runner.train([*own, "run.dir=half", "trainer.epochs=2"], quiet=True)
    run = Path("half").rename(odd / "half")
    assert runner.resume(run, ["trainer.epochs=4"], quiet=True).status == "finished"
    assert runner.evaluate(run, quiet=True) and read_entries([run])[0].notes == []
    run.rename("half")
    assert project.weights("half") == project.weights("whole")


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({}, None),
        ({"added_later": 1, "dir": "caf\udce9", "params": {"\udce9": [None]}}, None),
        ({"status": "done"}, "status"),
        ({"steps": True}, "steps"),
        ({"value": "0.5"}, "value"),
        ({"overrides": ["seed=1", 2]}, "overrides.1"),
    ],
)
def test_a_record_is_checked_strictly_and_the_wrong_key_is_named(change, key):
    trial = dict.fromkeys(("number", "setting", "steps", "epochs", "seconds", "value"), 1)
    trial |= {"dir": "", "overrides": [], "params": {}, "status": "failed", "error": None}
    assert first_misfit(trial, TrialRecord) == "details"
    assert first_misfit(trial | {"details": None} | change, TrialRecord) == key
