import os
import tracemalloc
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.common import findings
from runner.domains.language.tokens import load_tokens
from runner.errors import ConfigError, DataError
from runner.loading import LoadOptions, make_loader
from runner.loading.indexed import LazyOrder

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("project")]
IDS = np.arange(300, 400)
RUN = [
    *("data=tokens", "data.path=shards/*.bin", "data.dtype=uint16", "data.context=8"),
    *("model.width=8", "model.heads=2", "model.depth=1", "loader.batch_size=5"),
    *("trainer.epochs=2", "trainer.device=cpu", "hooks.summary=null"),
]


def write(name, ids=IDS, dtype="<u2"):
    Path(name).parent.mkdir(exist_ok=True)
    np.asarray(ids).astype(dtype).tofile(name)
    return name


def write_llm_c(name, magic, dtype, count=100):
    header = np.array([magic, 1, count, *[0] * 253], "<i4")
    Path(name).write_bytes(header.tobytes() + IDS.astype(dtype).tobytes())
    return name


def rows(data):
    assert all(torch.equal(x[1:], y[:-1]) and x.dtype == torch.int64 for x, y in data)
    return [[*x.tolist(), y[-1].item()] for x, y in data]


def test_rows_stay_within_a_shard_and_a_split():
    for number, ids in {1: IDS[:30], 2: IDS[30:75], 10: IDS[75:]}.items():
        write(f"shards/part{number}.bin", ids)
    splits = load_tokens("shards", dtype="uint16", context=9, split={"val": 0.4, "test": 0.1})
    starts = {"train": [0, 9, 18, 30, 39], "val": [50, 59, 75], "test": [90]}
    for name, data in splits.items():
        assert rows(data) == [IDS[start : start + 10].tolist() for start in starts[name]]
    assert splits.outputs == 400


def test_a_fold_shares_no_token_with_overlapping_training_rows():
    options = {"dtype": "uint16", "context": 4, "stride": 1, "split": {"folds": 4, "fold": 1}}
    train, val = (set(np.ravel(rows(d))) for d in load_tokens(write("a.bin"), **options).values())
    assert (train, val) == (set(IDS) - set(IDS[25:50]), set(IDS[25:50]))


def test_every_format_gives_the_same_data():
    raw = load_tokens(write("a.bin"), dtype="uint16", context=8)
    np.save("b.npy", IDS.reshape(10, 10).astype(">i8"))
    for path, dtype in [
        ("b.npy", None),
        ([write("c.bin", dtype="<u4")], "uint32"),
        (write_llm_c("d.bin", 20240520, "<u2"), None),
        (write_llm_c("e.bin", 20240801, "<u4"), "uint16"),
    ]:
        other = load_tokens(path, dtype=dtype, context=8)
        assert (rows(other.train), other.fingerprint) == (rows(raw.train), raw.fingerprint)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: "none*.bin", {}, "matches no file"),
        (lambda: write("a.bin", []), {}, "is empty"),
        (lambda: write("a.bin"), {"dtype": None}, "data.dtype=uint16"),
        (lambda: write("a.bin"), {"dtype": "float16"}, "data.dtype can't be"),
        (lambda: write("a.bin"), {"dtype": "uint32"}, "no likely id"),
        (lambda: write("a.bin", dtype="<u4"), {}, "Try data.dtype=uint32"),
        (lambda: write("a.bin", [1, 2, 3], "u1"), {}, "no whole number"),
        (lambda: write("a.dat", list(b"To be, or not " * 10), "u1"), {}, "data=text"),
        (lambda: write("a.txt", list(b"ROMEO:"), "u1"), {}, "data=text"),
        (lambda: write("a.txt", list("1 2 3 ".encode("utf-16") * 30), "u1"), {}, "data=text"),
        (lambda: write("a.bin"), {"vocabulary": 350}, "Token 50 of .* is 350"),
        (lambda: write("a.bin"), {"context": 30}, "val split .* data.context=19"),
        (lambda: write("b.bin") and write("a.bin"), {"val_path": "*.bin"}, "not be held out"),
        (lambda: write("d/train.bin") and write("d/val.bin")[0], {}, "train and val files"),
        (lambda: write_llm_c("a.bin", 20240520, "<u2", 101), {}, "cut short"),
        (lambda: np.save("a.npy", IDS / 2) or "a.npy", {}, "float64"),
    ],
)
def test_bad_input_is_explained(make, options, message):
    with pytest.raises((DataError, ConfigError), match=message):
        load_tokens(make(), **{"dtype": "uint16", "context": 8} | options)


def test_a_held_out_file_may_be_the_training_file_but_no_part_of_it():
    ids = np.random.default_rng(0).integers(0, 5000, 3000)
    options = {"path": write("a.bin", ids[:2000]), "dtype": "uint16", "context": 8}
    same = load_tokens(val_path="./a.bin", **options)
    assert rows(same.val) == rows(same.train)
    load_tokens(val_path=write("b.bin", ids[2000:]), **options)
    with pytest.raises(findings.CheckError, match="held_out_copies"):
        load_tokens(val_path=write("c.bin", ids[1003:]), **options)


def test_a_file_that_changes_is_not_read_on():
    data = load_tokens(write("a.bin"), dtype="uint16", context=8).train
    os.truncate("a.bin", 20)
    with pytest.raises(DataError, match="changed while it was in use"):
        data[5]


def test_billions_of_rows_take_no_memory_and_a_late_stray_id_is_named():
    os.truncate(write("a.bin"), 2**34)  # A sparse file, which takes no room on the disk.
    with Path("a.bin").open("r+b") as file:
        file.seek(2 * 100_000)
        file.write(np.uint16(512).tobytes())
    tracemalloc.start()
    with findings.recording() as found:
        data = load_tokens("a.bin", dtype="uint16", context=8, stride=1, split={"val": 0}).train
    loader = make_loader(data, LoadOptions(batch_size=4))
    late = list(islice(loader.micro_batches(0, 2 * 10**9), 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(data), late[1][0][0].shape) == (2**33 - 8, (4, 8))
    assert peak < 2**25
    assert "is 399, so the vocabulary is taken to be 512" in found[0][1]
    with pytest.raises(DataError, match="Token 100,000 of .* is 512"):
        data[99_995]


@pytest.mark.parametrize("count", [1, 2, 3, 17, 1000, 20_001])
def test_the_order_has_each_row_once_however_it_is_read(count):
    whole, order = LazyOrder(count, 5)[:], LazyOrder(count, 5)
    assert sorted(whole.tolist()) == list(range(count))
    assert torch.equal(torch.cat([order[at : at + 7] for at in range(0, count, 7)]), whole)
    assert LazyOrder(count, None)[:].tolist() == list(range(count))


def test_the_order_is_mixed_and_stays_what_stored_runs_began_with():
    one, other = (LazyOrder(20_000, seed)[:].numpy() for seed in (0, 1))
    related = np.corrcoef([one, other, np.roll(one, 1), np.arange(20_000)]) - np.eye(4)
    assert np.abs(related).max() < 0.03
    assert one[:4].tolist() == [16253, 19917, 840, 16866]


@pytest.fixture
def shards():
    for number in range(3):
        write(f"shards/{number}.bin", np.random.default_rng(number).integers(0, 40, 90))


@pytest.mark.slow
def test_a_run_resumes_exactly_and_only_on_the_same_tokens(project, shards, interrupt):
    words = [*RUN, "hooks.trouble._target_=own.Trouble", "model.dropout=0.1"]
    whole = runner.train([*words, "run.dir=whole"], quiet=True)
    interrupt([*words, "run.dir=run"], at=8)
    kept = Path("shards/1.bin").read_bytes()
    Path("shards/1.bin").write_bytes(kept[2:] + kept[:2])
    with pytest.raises(DataError, match="The data has changed"):
        runner.resume("run", quiet=True)
    Path("shards/1.bin").write_bytes(kept)
    Path("shards").rename("moved")
    runner.resume("run", ["data.path=moved"], quiet=True)
    assert project.weights("run") == project.weights("whole")

    model, ids = runner.load("run", weights="last").model, np.fromfile("moved/2.bin", "<u2")
    windows = torch.tensor(ids[36:].astype(int)).unfold(0, 9, 8)  # The last fifth of 270.
    loss = torch.nn.functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:])
    assert whole.metrics["val/loss"] == pytest.approx(loss.item())


@pytest.mark.slow
def test_two_processes_with_workers_train_as_one_does(project, shards):
    alone = runner.train([*RUN, "optimizer=sgd"], quiet=True)
    both = project.run(
        "train", *RUN, "optimizer=sgd", "trainer.devices=2", "loader.workers=1", "--json"
    )
    assert both.json["metrics"] == pytest.approx(alone.metrics, rel=1e-5)
