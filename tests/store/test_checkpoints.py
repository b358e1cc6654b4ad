import collections
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from runner.errors import RunnerWarning, StoreError, UserError
from runner.store import checkpoints
from runner.store.metrics import MetricsFile
from runner.store.snapshot import Snapshot
from runner.store.weights import read_weights


def save(folder, step, keep=None):
    checkpoints.write(folder, step, Snapshot.of({"step": step, "w": torch.arange(9.0)}), keep)
    return checkpoints.path_for(folder, step)


def test_state_comes_back_with_its_types(tmp_path):
    plain = {
        1: (None, True, -math.inf, 2**80, "é", b"\0"),
        ("a", 2): [{3}, frozenset("x"), collections.Counter({5: 1}), collections.deque([1], 4)],
        "others": [Path("a"), torch.bfloat16, np.float32(0.1), np.int64(3), np.float64(0.3), {}],
    }
    arrays = [np.arange(6, dtype=np.uint32).reshape(2, 3).T, np.zeros((0, 2))]
    shared = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = [
        shared,
        shared,
        torch.tensor(True),
        torch.ones(0),
        shared.bfloat16(),
        shared.to_sparse(),
    ]
    checkpoints.write(tmp_path, 1, Snapshot.of({"plain": plain, "np": arrays, "t": tensors}))
    state = checkpoints.read_latest(tmp_path)
    assert repr(state["plain"]) == repr(plain)
    assert repr(state["np"]) == repr(arrays)
    torch.testing.assert_close(state["t"], tensors, rtol=0, atol=0)


def test_a_snapshot_is_a_copy():
    live = {"w": torch.zeros(2), "seen": [1]}
    snapshot = Snapshot.of(live)
    live["w"] += 1
    live["seen"].append(2)
    torch.testing.assert_close(snapshot.state(), {"w": torch.zeros(2), "seen": [1]})


def test_an_object_that_would_need_pickle_is_named():
    with pytest.raises(StoreError, match="Random at hooks/mine/source"):
        Snapshot.of({"hooks": {"mine": {"source": random.Random()}}})


def test_any_damage_falls_back_to_the_one_before(tmp_path):
    save(tmp_path, 1)
    newest = save(tmp_path, 2)
    whole = newest.read_bytes()
    cuts = [whole[:length] for length in range(0, len(whole), 7)]
    flips = [whole[:i] + bytes([whole[i] ^ 0x41]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in cuts + flips:
        newest.write_bytes(damaged)
        with pytest.warns(RunnerWarning, match="step-00000002.* is damaged"):
            assert checkpoints.read_latest(tmp_path)["step"] == 1


def test_a_damaged_later_one_is_not_counted_when_pruning(tmp_path):
    save(tmp_path, 9).write_bytes(b"")
    for step in (1, 2, 3):
        save(tmp_path, step, keep=2)
    assert checkpoints.saved_steps(tmp_path) == [2, 3, 9]


def test_with_none_whole_the_run_is_not_silently_started_over(tmp_path):
    save(tmp_path, 1).write_bytes(b"")
    with pytest.warns(RunnerWarning), pytest.raises(UserError, match="Every checkpoint"):
        checkpoints.read_latest(tmp_path)


def test_a_newer_format_is_refused_not_skipped(tmp_path):
    save(tmp_path, 1)
    save_file({}, checkpoints.path_for(tmp_path, 2), {"format": "3"})
    with pytest.raises(UserError, match="format 3, from a newer runner"):
        checkpoints.read_latest(tmp_path)


def test_pickled_objects_are_not_loaded_as_weights(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pt")
    with pytest.raises(UserError, match="could run code"):
        read_weights(tmp_path / "whole.pt")


@pytest.mark.parametrize(("size", "kept"), [(0, ""), (9, '{"a": 1}\n'), (99, '{"a": 1}\n')])
def test_metrics_go_on_from_a_whole_line(tmp_path, size, kept):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"a": 1}\n{"a"')
    file = MetricsFile(path, size)
    file.append({"b": math.nan})
    file.close()
    assert path.read_text() == kept + '{"b": null}\n'
