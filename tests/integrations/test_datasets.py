"""Objects of Hugging Face's `datasets` library, made from local files, as data."""

import copy
import json
import random

import pytest
import torch

import runner
from runner.common.findings import CheckError
from runner.errors import DataError
from runner.loading import LoadOptions, make_loader

pytestmark = pytest.mark.slow
MAKERS = """
import datasets

def load(streaming):
    features = {"x": datasets.List(datasets.Value("float32")), "note": datasets.Value("string")}
    features["label"] = datasets.ClassLabel(names=["low", "high", "unused"])
    rows = datasets.load_dataset(
        "json", data_files="rows*.jsonl", features=datasets.Features(features), split="train",
        streaming=streaming, cache_dir="cache",
    )
    if not streaming:
        return rows
    return {"train": rows.skip(5).shuffle(seed=0, buffer_size=6), "validation": rows.take(5)}
"""


@pytest.fixture
def datasets(project, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", project.path / "cache")
    for shard in range(3):
        numbers = range(7 * shard, 7 * shard + 7)
        rows = [{"x": [n / 10, 1, 2, 3, 4, n % 2], "note": "a", "label": n % 2} for n in numbers]
        project.write(f"rows{shard}.jsonl", "\n".join(map(json.dumps, rows)))
    return library


def steps(data, state=None, epoch=0, done=0, workers=0):
    """For each step of two epochs: its rows, and the arguments that go on after it."""
    loader, found = make_loader(data, LoadOptions(batch_size=4, workers=workers)), []
    if state:
        loader.load_state_dict(state)
    while epoch < 2:
        for [(batch, _)], ends in loader.steps(epoch, done, 1):
            epoch, done = (epoch + 1, 0) if ends else (epoch, done + 1)
            found.append((batch["x"].tolist(), (copy.deepcopy(loader.state_dict()), epoch, done)))
    return found


def noisy(row):
    return {"x": [row["x"][0], random.random()]}


PIPELINES = {
    "plain": lambda rows: rows,
    "row by row": lambda rows: rows.filter(lambda row: row["label"]).map(noisy),
    "batched": lambda rows: rows.map(lambda b: {"x": b["x"][::-1]}, batched=True, batch_size=5),
    "shuffled": lambda rows: rows.shuffle(seed=0, buffer_size=6).map(noisy),
    "in a DataLoader": lambda rows: torch.utils.data.DataLoader(
        rows.shuffle(seed=0, buffer_size=6).with_format("torch"), batch_size=4
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_stream_resumes_exactly_after_any_step(datasets, name):
    rows = datasets.load_dataset("json", data_files="rows*.jsonl", streaming=True, split="train")
    stream = PIPELINES[name](rows)
    whole = steps(stream)
    for done, (_, place) in enumerate(whole, 1):
        assert [x for x, _ in steps(stream, *place)] == [x for x, _ in whole[done:]]


def test_a_plain_stream_resumes_without_reading_finished_shards(datasets):
    opened = []

    def rows(shards):
        for shard in shards:
            opened.append(shard)
            yield from ({"x": [shard, n]} for n in range(8))

    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2]})
    place = steps(stream)[4][1]
    loader = make_loader(stream, LoadOptions(batch_size=4))
    loader.load_state_dict(place[0])
    opened.clear()
    [(batch, _)] = loader.micro_batches(0, 5)
    assert (batch["x"].tolist(), opened) == ([[2, n] for n in range(4, 8)], [2])


def test_workers_share_out_a_stream_and_resume(datasets):
    stream = datasets.Dataset.from_dict({"x": [[n] for n in range(24)]}).to_iterable_dataset(3)
    whole = steps(stream, workers=2)
    assert sorted(row for x, _ in whole for row in x) == sorted([[n] for n in range(24)] * 2)
    assert [x for x, _ in steps(stream, *whole[8][1], workers=2)] == [x for x, _ in whole[9:]]


def test_a_shuffle_without_a_seed_stops(datasets):
    stream = datasets.Dataset.from_dict({"x": [1, 2]}).to_iterable_dataset().shuffle()
    with pytest.raises(CheckError, match="without a seed"):
        make_loader(stream, LoadOptions())


def test_lists_become_rows_of_a_tensor_unless_there_is_a_collate_function(datasets):
    table = datasets.Dataset.from_dict({"x": [[1.0, 2.0], [3.0, 4.0]]})
    batch, _ = make_loader(table, LoadOptions()).sample()
    torch.testing.assert_close(batch["x"], torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    assert make_loader(table, LoadOptions(collate=list)).sample()[0] == table.to_list()


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_resumes_exactly_and_only_on_the_same_rows(
    project, own, datasets, monkeypatch, streaming
):
    project.write("makers.py", MAKERS)
    words = [*own, "data._target_=makers.load", f"data.streaming={streaming}"]
    words += [
        "loader.batch_size=4",
        "loader.drop_last=true",
        "hooks.evaluate.unit=step",
        "trainer.epochs=2",
    ]
    runner.train([*words, "run.dir=whole"], quiet=True)
    assert project.read_json("whole/preprocessing.json")["classes"] == ["low", "high", "unused"]
    monkeypatch.setenv("AT", "6")
    with pytest.raises(KeyboardInterrupt):
        runner.train([*words, "run.dir=run"], quiet=True)
    kept = (project.path / "rows1.jsonl").read_text()
    project.write("rows1.jsonl", kept.replace('"a"', '"b"', 1))
    with pytest.raises(DataError, match="The data has changed"):
        runner.resume("run", quiet=True)
    project.write("rows1.jsonl", kept)
    runner.resume("run", quiet=True)
    assert (project.weights("run"), project.rows("run")) == (
        project.weights("whole"),
        project.rows("whole"),
    )
