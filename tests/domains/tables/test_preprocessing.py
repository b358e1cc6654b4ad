"""A stored preprocessing, used on other files."""

import json

import pytest
import torch

from runner.domains.tables.reader import TablePreprocessing
from runner.errors import ConfigError, DataError, RunnerWarning

HEADER = "id,x,city,day,w,y\n"
CITIES = ["Bern", "Oslo"]
ROWS = [
    f"{n:03},{n % 7}.5,{CITIES[n % 2]},2024-01-{n % 28 + 1:02},{n % 3},{'ab'[n % 5 > 1]}\n"
    for n in range(40)
]
CONTENT = HEADER + "".join(ROWS)


@pytest.fixture
def splits(load):
    return load(CONTENT, weight="w")


@pytest.fixture
def stored(splits):
    description = json.loads(json.dumps(splits.preprocessing.describe(), allow_nan=False))
    assert (description["kind"], description["target"]) == ("table", ["y"])
    return TablePreprocessing.from_description(description)


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_streams_the_training_features_in_order(splits, stored, save, small_blocks, batch_size):
    batches = list(stored.inputs(save(CONTENT), batch_size))
    assert max(len(batch.values) for batch in batches) <= batch_size
    assert torch.equal(torch.cat([batch.values for batch in batches]), splits.train.fields[0])
    assert [row for batch in batches for row in batch.keys["row"]] == list(range(1, 41))
    assert [key for batch in batches for key in batch.keys["id"]] == [row[:3] for row in ROWS]


def test_yields_before_it_has_read_the_file(stored, save, small_blocks):
    batches = stored.inputs(save(CONTENT + "oops\n"), 1)
    assert next(batches).keys["id"] == ["000"]
    with pytest.raises(DataError, match="line 42"):
        list(batches)


def test_reordered_extra_and_unseen(splits, stored, save):
    path = save("Day;extra;CITY;X\n01.01.2024;?;bern;0,5\n01.01.2024;?;Rome;\n")
    with pytest.warns(RunnerWarning, match="not seen in training, such as 'Rome'"):
        (batch,) = stored.inputs(path, 8)
    assert batch.keys == {"row": [1, 2]}
    assert torch.equal(batch.values[0], splits.train.fields[0][0])
    assert batch.values[1, :3].tolist() == [0, 0, 0]


def test_names_what_is_wrong_with_a_new_file(stored, save):
    with pytest.raises(DataError, match="lacks 'city'.*Is 'citty' meant"):
        list(stored.inputs(save("x,citty,day\n1,Bern,2024-01-01\n"), 8))
    with pytest.raises(DataError, match="line 2: 'many' in column 'x'"):
        list(stored.inputs(save("x,city,day\nmany,Bern,2024-01-01\n"), 8))
    with pytest.raises(DataError, match="no column 'y'"):
        stored.labelled(save("x,city,day\n1,Bern,2024-01-01\n"))


def test_options_for_another_file(splits, stored, save):
    path = save("x,city,day\n1.5,Oslo,02/01/2024\n")
    with pytest.raises(DataError, match="data.date_order=dmy"):
        list(stored.inputs(path, 8))
    (batch,) = stored.with_options(date_order="dmy").inputs(path, 8)
    assert torch.equal(batch.values[0], splits.train.fields[0][1])
    with pytest.raises(ConfigError, match="data.drop was fixed in training"):
        stored.with_options(drop="x")


def test_labelled_repeats_the_training_arrays(splits, stored, save, small_blocks):
    data = stored.labelled(save(CONTENT.replace(",", "\t")))
    assert all(torch.equal(a, b) for a, b in zip(data.fields, splits.train.fields, strict=True))


def test_without_a_header_the_target_may_be_absent(load, save):
    splits = load("a,1,5\nb,3,7\n", 1, header=False)
    (batch,) = splits.preprocessing.inputs(save("1,5\n3,7\n"), 8)
    assert batch.values.tolist() == [[-1, -1], [1, 1]]


def test_a_single_column_of_decimal_commas(load, save):
    (batch,) = load("x,y\n1,a\n3,b\n").preprocessing.inputs(save("x\n2,5\n1\n"), 8)
    assert batch.values.tolist() == [[0.5], [-1]]


def test_one_file_is_not_read_in_two_date_orders(load, save, small_blocks):
    day_first = load("d,y\n13/01/2024,a\n14/01/2024,b\n").preprocessing
    with pytest.raises(DataError, match="line 4: '01/15/2024'.*order dmy"):
        list(day_first.inputs(save("d\n01/02/2024\n01/03/2024\n01/15/2024\n"), 8))
