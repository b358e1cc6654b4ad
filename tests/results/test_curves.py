import json
import random

import numpy as np
import pytest

from runner.results.curves import Curve, CurveReader


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "flaw", ["", "not json\n", '{"val/loss": 1}\n', '{"step": 1, "lr": "x"}\n']
)
def test_a_long_file_reads_as_json_does(tmp_path, flaw):
    draw = random.Random(0)
    rows = [{"step": step, "train/loss": draw.random(), "count": step} for step in range(15_000)]
    for row in rows[::7]:
        row["val/loss"] = draw.choice([None, 1, draw.random()])
    file = tmp_path / "metrics.jsonl"
    file.write_text(lines_of(rows[:9000]) + flaw + lines_of(rows[9000:]))
    curves = CurveReader(file).update()
    assert set(curves) == {"train/loss", "count", "val/loss"}
    for name, curve in curves.items():
        expected = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
        assert list(zip(*curve, strict=True)) == expected


def test_it_follows_a_file_that_grows_and_is_cut_back(tmp_path):
    file = tmp_path / "metrics.jsonl"
    reader = CurveReader(file)
    assert reader.update() == {}
    text = lines_of({"step": step, "a": step} for step in (1, 2, 3))
    file.write_text(text[:-5])
    assert reader.update()["a"].values.tolist() == [1, 2]
    file.write_text(text)
    assert reader.update()["a"].values.tolist() == [1, 2, 3]
    file.write_text(lines_of({"step": step, "a": -step} for step in (1, 2, 3, 4)))
    assert reader.update()["a"].values.tolist() == [-1, -2, -3, -4]
    assert reader.notes == []


@pytest.mark.parametrize("count", [203, 1001, 99_991])
def test_thinning_keeps_the_ends_and_the_spikes(count):
    values = np.zeros(count)
    values[[count // 3, count - 2]] = 9, -9
    thinned = Curve(np.arange(count), values).thinned(100)
    assert len(thinned.steps) <= 202
    assert {0, count // 3, count - 2, count - 1} <= set(thinned.steps)
    assert (values[thinned.steps] == thinned.values).all()
