import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.common.findings import CheckError
from runner.errors import DataError

pytestmark = pytest.mark.needs("tables")

ROWS = [
    {"size": 1.5, "colour": "red", "count": 3},
    {"count": np.int64(1), "colour": "blue", "size": float("nan")},
    {"size": 30.25, "count": None},
]
QUICK = ["trainer.steps=3", "hooks.summary=null", "run.dir=a"]


def written(source):
    runner.predict("a", source, "out.jsonl", quiet=True)
    return list(map(json.loads, Path("out.jsonl").read_text().splitlines()))


@pytest.fixture
def table(project):
    colours = ["red", "blue", "green"]
    rows = "".join(f"{n}.25,{colours[n % 3]},{n % 7},{'ab'[n % 2]}\n" for n in range(60))
    project.write("t.csv", f"size,colour,count,y\n{rows}")
    project.write("new.csv", "size,colour,count\n1.5,red,3\n,blue,1\n30.25,,\n")
    runner.train(["data=table", "data.path=t.csv", "data.target=y", *QUICK], quiet=True)
    return runner.load("a")


@pytest.mark.needs("tables")
def test_every_kind_of_rows_gives_what_predict_writes(table):
    cells = [[1.5, "red", 3], [None, "blue", 1], [30.25, None, None]]
    arrow = pa.table(list(zip(*cells, strict=True)), names=["size", "colour", "count"])
    mixed = [ROWS[0] | {"size": "1.5"}, *ROWS[1:]]
    expected = written("new.csv")
    for rows in (ROWS, mixed, arrow, arrow.to_pydict(), np.array(cells), cells, "new.csv"):
        assert table.predict(rows) == expected
    assert table.predict([]) == []


@pytest.mark.needs("tables")
def test_a_data_frame_comes_back_with_its_index(table):
    pandas = pytest.importorskip("pandas")
    found = table.predict(pandas.DataFrame(ROWS, index=[7, 3, 5]))
    assert list(found.index) == [7, 3, 5]
    assert found.to_dict("records") == written("new.csv")
    for series in (pandas.DataFrame(ROWS).iloc[0], pandas.Series([1.5, 2.5])):
        with pytest.raises(DataError, match="one row or one column"):
            table.predict(series)


@pytest.mark.needs("tables")
def test_bad_rows_are_explained(table):
    mistakes = {
        "colour": [{"size": 1, "count": 2}],
        r"takes \(N, 3\)": np.zeros((2, 9)),
        "give a list": ROWS[0],
        "must be a DataFrame": 5,
    }
    for message, rows in mistakes.items():
        with pytest.raises(DataError, match=message):
            table.predict(rows)


def test_the_model_and_config_and_arrays(project):
    runner.train(["data=digits", "seed=4", *QUICK], quiet=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    loaded = runner.load("a")
    assert torch.get_num_threads() == 3
    torch.set_num_threads(threads)
    assert loaded.config["seed"] == 4 and loaded.config.trainer.steps == 3
    assert not loaded.model.training
    for name, weight in load_file("a/weights/best.safetensors").items():
        assert torch.equal(loaded.model.state_dict()[name], weight)
    np.save("x.npy", x := np.random.default_rng(0).uniform(0, 16, (5, 1, 8, 8)))
    assert loaded.predict(x) == loaded.predict(torch.from_numpy(x)) == written("x.npy")


@pytest.mark.needs("tables")
def test_rows_of_a_table_need_no_file_and_no_thread(table, monkeypatch):
    expected = written("new.csv")
    monkeypatch.setattr("tempfile.mkdtemp", None)
    monkeypatch.setattr("threading.Thread.start", None)
    for row, wanted in zip(ROWS, expected, strict=True):
        [found] = table.predict([{"size": None, "colour": None} | row])
        assert found == pytest.approx(wanted | {"row": 1})


@pytest.mark.needs("tables")
def test_pandas_own_types_are_read_as_in_a_parquet_file(project):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {
            "when": pandas.date_range("2024-01-01", periods=40, freq="7h", tz="Asia/Tokyo"),
            "kind": pandas.Categorical(["a", "b", None, "c"] * 10),
            "count": pandas.array([1, None, 3, 9] * 10, "Int64"),
            "flag": pandas.array([True, False, None, True] * 10, "boolean"),
            "y": ["no", "yes"] * 20,
        }
    )
    frame.to_parquet("t.parquet")
    runner.train(["data=table", "data.path=t.parquet", "data.target=y", *QUICK], quiet=True)
    assert runner.load("a").predict(frame).to_dict("records") == written("t.parquet")


@pytest.mark.needs("tables")
def test_words_that_pandas_reads_as_blanks_are_given_back(project):
    pandas = pytest.importorskip("pandas")
    columns = {
        "veneer": ["None", "brick", "None", "stone"] * 10,
        "garage": ["NA", "NA", "big", "small"] * 9 + ["", "NA", "big", "big"],
        "fence": ["none", "", "wood", "wood"] * 10,
        "note": ["N/A", "sold as seen"] * 20,
        "y": ["a", "b"] * 20,
    }
    pandas.DataFrame(columns).to_csv("t.csv", index=False)
    words = ["data=table", "data.path=t.csv", "data.target=y", "data.text=note", "split.val=0"]
    runner.train([*words, *QUICK], quiet=True)
    run, frame, expected = runner.load("a"), pandas.read_csv("t.csv"), written("t.csv")
    with pytest.raises(DataError, match="'garage' has 18 blanks and no 'NA'.*keep_default_na"):
        run.predict(frame[:36])
    told = frame[:36].fillna({"garage": "NA"})
    for rows in (told, told.to_dict("records"), told.to_numpy(), told[:1]):
        found = pandas.DataFrame(run.predict(rows))
        wanted = [row["probability_a"] for row in expected[: len(rows)]]
        assert list(found["probability_a"]) == pytest.approx(wanted)
    whole = pandas.read_csv("t.csv", keep_default_na=False)
    assert run.predict(whole).to_dict("records") == expected
    frame.to_csv("again.csv", index=False)
    with pytest.raises(CheckError, match="'veneer' has 20 blanks and no 'None'"):
        run.predict("again.csv")


@pytest.mark.needs("tables")
def test_codes_that_pandas_reads_as_numbers_are_the_same_categories(project):
    pandas = pytest.importorskip("pandas")
    project.write("t.csv", "size,card,y\n" + "1.50,923456789012345,a\n2.00,,b\n0.25,17,a\n" * 4)
    words = ["data=table", "data.path=t.csv", "data.target=y", "data.categorical=[size,card]"]
    runner.train([*words, "split.val=0", *QUICK], quiet=True)
    found = runner.load("a").predict(pandas.read_csv("t.csv"))
    assert found.to_dict("records") == written("t.csv")
