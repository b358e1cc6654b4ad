"""A multi-label target in one column of lists."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import runner
from runner.common.findings import CheckError
from runner.domains.tables.reader import load_table
from runner.errors import DataError

LISTS = [["it's, so", "café"], [], ["b c"], ["café", "b c", "it's, so"]] * 10
CLASSES = ["b c", "café", "it's, so"]
WANTED = [[float(label in labels) for label in CLASSES] for labels in LISTS]


def read(cells, file="t.csv", task="multilabel"):
    table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=len(cells)), "tags": cells})
    if file.endswith("jsonl"):
        table.to_json(file, orient="records", lines=True)
    else:
        (table.to_csv if file.endswith("csv") else table.to_parquet)(file, index=False)
    splits = load_table(file, "tags", task=task, split={"val": 0})
    return splits, [splits.train[row][1].tolist() for row in range(len(cells))]


@pytest.mark.parametrize(
    ("file", "write"),
    [
        ("t.jsonl", list),
        ("t.parquet", list),
        *(("t.csv", each) for each in (list, tuple, set, json.dumps, np.array)),
        ("t.csv", lambda labels: repr(np.array(labels, object))),
        ("t.csv", lambda labels: list(np.array(labels))),
    ],
)
def test_lists_as_writers_leave_them(project, file, write):
    splits, targets = read(list(map(write, LISTS)), file)
    assert (splits.classes, targets) == (CLASSES, WANTED)


@pytest.mark.parametrize(
    ("cells", "classes", "first"),
    [
        (["[ 2 10]", "[1]", "[1., 2.0]"], ["1", "2", "10"], [0, 1, 1]),
        (["[a b, c]", "{C}", "[c]"], ["a b", "c"], [1, 1]),
        (["[0, 1]", "[1]", "[]"], ["0", "1"], [1, 1]),
        (["[0. 1. 1.]", "[1, 0, 0]"], ["tags_0", "tags_1", "tags_2"], [0, 1, 1]),
        (["[0, 1]", "[1, 0]"], ["tags_0", "tags_1"], [0, 1]),
    ],
)
def test_numbers_bare_words_and_flags(project, cells, classes, first):
    splits, targets = read(cells * 10)
    assert (splits.classes, targets[0]) == (classes, first)


@pytest.mark.parametrize("cell", ["a", "['a', None]", "[['a']]", "[1 2 ... 9]", "['a", '{"a": 1}'])
def test_a_cell_that_is_no_list_is_named(project, cell):
    with pytest.raises(DataError, match="line 4.*a list of labels"):
        read(["['a']", "['b']", cell] * 5)


def test_lists_are_not_taken_for_classes(project):
    with pytest.raises(CheckError, match="task=multilabel"):
        read(LISTS, task="classification")


def test_an_unseen_label_stops_or_is_dropped(project):
    reader = read(LISTS)[0].preprocessing
    project.write("new.jsonl", '{"x": 1, "tags": ["CAFÉ"]}\n{"x": 2, "tags": ["café", "new"]}\n')
    with pytest.raises(DataError, match="line 2.*'new' is not in the training file"):
        reader.labelled("new.jsonl")
    data = reader.with_options(unseen_label="drop").labelled("new.jsonl")
    assert (len(data), data[0][1].tolist()) == (1, [0, 1, 0])


@pytest.mark.slow
def test_every_command_treats_lists_as_it_does_columns(project):
    x = np.random.default_rng(0).normal(size=(200, 2))
    table = pd.DataFrame({"u": x[:, 0], "v": x[:, 1]})
    flags = pd.DataFrame({"a": x[:, 0] > 0, "b": x.sum(1) > 0})
    table.join(flags).to_csv("columns.csv", index=False)
    tags = [list(flags.columns[row]) for row in flags.to_numpy()]
    table.assign(tags=tags).to_csv("lists.csv", index=False)
    found = []
    for name, target in (("columns", "[a,b]"), ("lists", "tags")):
        words = ["data=table", f"data.path={name}.csv", f"data.target={target}", "task=multilabel"]
        runner.train([*words, f"run.dir={name}", "trainer.epochs=2"], quiet=True)
        scored = runner.evaluate(name, [f"data.path={name}.csv", "allow=[all]"], quiet=True)
        explained = runner.explain(name, quiet=True)["importance"]
        assert runner.export(name, f"{name}.pt2", quiet=True)["classes"] == ["a", "b"]
        logits = torch.export.load(f"{name}.pt2").module()(torch.ones(2, 2)).tolist()
        rows = runner.load(name).predict(f"{name}.csv")
        found.append((scored.metrics, explained, logits, rows))
    assert found[0] == found[1]
