"""A folder or a pattern of files as one table."""

import gzip

import pandas as pd
import pytest
import torch

from runner.common.findings import CheckError
from runner.errors import DataError

FRAME = pd.DataFrame(
    {
        "x": [n * 7 % 11 / 2 for n in range(24)],
        "y": ["no", "yes", "yes"] * 8,
        "city": ["A/B"] * 12 + ["Oslo"] * 12,
    }
)
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "csv.gz": lambda frame, path: path.write_bytes(
        gzip.compress(frame.to_csv(index=False).encode())
    ),
    "json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "snappy.parquet": lambda frame, path: frame.to_parquet(path, index=False),
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "out [1]").mkdir()
    (folder / "_SUCCESS").touch()
    (folder / ".part-0.crc").write_bytes(b"crc\0\1")
    (folder / "_temporary").mkdir()
    (folder / "_temporary" / "part-0.csv").write_text("left,over\n1,2\n")
    return folder


def write(folder, suffix="csv"):
    """Parts 2 and 10 sort as numbers, and two have no rows."""
    for number, rows in {0: FRAME[:0], 2: FRAME[:9], 3: FRAME[:0], 10: FRAME[9:]}.items():
        WRITERS[suffix](rows, folder / f"part-{number}.{suffix}")


def same(splits, other):
    return all(map(torch.equal, splits.train.fields, other.train.fields))


@pytest.mark.parametrize("suffix", WRITERS)
def test_parts_equal_the_whole(load, folder, small_blocks, suffix):
    write(folder, suffix)
    whole = load(FRAME.to_csv(index=False))
    for path in (folder, folder / "part-*", folder / "**" / f"*.{suffix}"):
        splits = load(path)
        assert same(splits, whole)
        assert not splits.warnings
    batches = list(whole.preprocessing.inputs(folder, 5))
    assert [row for batch in batches for row in batch.keys["row"]] == list(range(1, 25))
    assert torch.equal(torch.cat([batch.values for batch in batches]), whole.train.fields[0])


def test_partition_folders_are_columns(load, folder):
    FRAME.to_parquet(folder, partition_cols=["city"])
    splits = load(folder)
    assert same(splits, load(FRAME.to_csv(index=False)))
    assert splits.preprocessing.encoders[1].values == ["a/b", "oslo"]
    (folder / "city=Oslo").rename(folder / "city=Rome")
    assert load(folder).fingerprint != splits.fingerprint


def test_parts_without_a_header(load, folder):
    for number, rows in enumerate((FRAME[:9], FRAME[9:])):
        rows.to_csv(folder / f"part-{number}.csv", index=False, header=False)
    splits = load(folder, 2, header=False)
    assert same(splits, load(FRAME.to_csv(index=False)))
    for file in folder.glob("part-*"):
        pd.read_csv(file, header=None)[[0, 2]].to_csv(file, index=False, header=False)
    features = torch.cat([batch.values for batch in splits.preprocessing.inputs(folder, 50)])
    assert torch.equal(features, splits.train.fields[0])


def test_columns_are_matched_by_name(load, folder):
    write(folder)
    FRAME[9:][["city", "y", "x"]].to_csv(folder / "part-10.csv", index=False)
    assert same(load(folder), load(FRAME.to_csv(index=False)))


def test_the_cells_of_held_out_rows_are_found_again(load, folder):
    write(folder)
    splits = load(folder, split={"val": 0.25})
    cells = [float(row["x"]) for row in splits.val.cells.values()]
    assert cells == FRAME.x[splits.val_origins.values - 1].tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y,city\n1,no,Oslo\n\noops,no,Oslo\n", r"part-11.csv, line 4: 'oops' in column 'x'"),
        ("x,y,city\n1,no\n", r"part-11.csv, line 2: .* Delete the line"),
        ("x,y\n1,no\n", r"part-11.csv lacks 'city', which .*part-0.csv has"),
        ("x,y,city,z\n1,no,Oslo,2\n", r"part-11.csv has 'z'"),
        ("1,no,Oslo\n2,no,Oslo\n", "Every part needs the header"),
        ('{"x": 1, "y": "no", "city": "Oslo"}\n', "is not written as"),
    ],
)
def test_a_bad_part_is_named(load, folder, content, message):
    write(folder)
    (folder / "part-11.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        load(folder)


def test_folders_that_may_not_be_one_table(load, folder):
    with pytest.raises(DataError, match="no file that matches"):
        load(folder / "*.csv")
    for name in ("blood_test.csv", "scan.csv"):
        FRAME.to_csv(folder / name, index=False)
    assert "2 files are read as one table" in load(folder).decisions
    (folder / "blood_test.csv").rename(folder / "test.csv")
    with pytest.raises(CheckError, match=r"test\.csv would be trained on"):
        load(folder / "*.csv")
    (folder / "_delta_log").mkdir()
    with pytest.raises(DataError, match="also hold deleted rows"):
        load(folder)
