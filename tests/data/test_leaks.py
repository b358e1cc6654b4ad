"""Splits that would flatter a score are mended or refused, and honest ones are left alone."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset, random_split

import runner
from runner.common import findings
from runner.config.compose import compose
from runner.data.splits import SplitPlan, Splits
from runner.experiment.assembly.data import BuiltData, read_data
from runner.loading.samples import read_labels

pytestmark = pytest.mark.filterwarnings("ignore::runner.errors.RunnerWarning")


@pytest.fixture
def random(project):
    torch.manual_seed(0)
    return np.random.default_rng(0)


def judged(data):
    """The splits of what a user's `data` returns, and the messages by check."""
    with findings.recording() as found:
        config = compose(["data._target_=builtins.list"]).with_facts(task="other")
        splits, _ = read_data(config, built=BuiltData(data, []))
    return splits, {check: message for check, message in found if check}


@pytest.mark.parametrize("shape", [(3,), (100,), (30, 30)])
def test_copies_share_a_split_of_the_usual_size_and_classes(random, shape):
    which = random.permutation(np.repeat(np.arange(300), np.arange(300) % 4 + 1))
    x, y = random.normal(size=(300, *shape))[which], (which < 60).astype(int)
    folds = [SplitPlan(test=0.2, folds=4, fold=n).split(750, y, inputs=[x]) for n in range(4)]
    for parts in folds:
        assert sum(len(set(which[rows])) for rows in parts.values()) == 300
        assert [len(parts[name]) for name in ("val", "test")] == pytest.approx([150, 150], abs=5)
        assert y[parts["val"]].mean() == pytest.approx(0.2, abs=0.03)
    held = [row for parts in folds for row in parts["val"]]
    assert sorted([*held, *folds[0]["test"]]) == list(range(750))
    apart = SplitPlan(copies="apart").split(750, y, inputs=[x])
    assert apart["val"].tolist() == SplitPlan().split(750, y)["val"].tolist()


@pytest.mark.parametrize(("values", "columns"), [(2, 3), (2, 14), (10, 4), (40, 2)])
@pytest.mark.parametrize("one_hot", [False, True])
def test_rows_that_are_equal_by_chance_are_no_copies(random, values, columns, one_hot):
    x = random.integers(values, size=(2000, columns))
    x = np.eye(values)[x] if one_hot else x
    assert len(np.unique(x, axis=0)) < 2000
    usual = SplitPlan().split(2000)["val"]
    assert SplitPlan().split(2000, inputs=[x])["val"].tolist() == usual.tolist()
    train, val = (TensorDataset(each, each[:, 0]) for each in torch.tensor(x).split(1500))
    assert judged({"train": train, "val": val})[1] == {}


class Rows(Dataset):
    def __init__(self, sample, count=200):
        self.sample, self.count = sample, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.sample(row)


@pytest.mark.parametrize("count", [200, 3000])
def test_copies_in_a_users_dataset_share_a_split(random, count):
    x = torch.randn(count // 2, 80)
    splits, failed = judged(Rows(lambda n: {"x": x[n // 2], "idx": n, "y": n % 2}, count))
    assert not failed
    assert set(np.bincount(np.array(splits.val.indices) // 2)) == {0, 2}


def test_a_users_held_out_set_with_training_rows_stops(random):
    texts = Rows(lambda n: (f"text {n}", n % 2))
    assert "held_out_copies" in judged({"train": texts, "val": Rows(texts.sample, 40)})[1]
    assert judged({"train": texts, "val": texts})[1] == {}
    assert judged({"train": texts, "val": Rows(lambda n: (f"text {n}", n // 2 % 2), 40)})[1] == {}
    twin = Rows(texts.sample)
    train = DataLoader(texts, sampler=SubsetRandomSampler(range(150)))
    val = DataLoader(twin, sampler=SubsetRandomSampler(range(150, 200)))
    assert judged({"train": train, "val": val})[1] == {}


@pytest.mark.parametrize("form", ["tensors", "dataset", "random_split", "channels first"])
def test_overlapping_windows_stop_unless_cut_in_time(random, form):
    series = torch.randn(3000, 2).cumsum(0)
    x, y = series[:-1].unfold(0, 16, 2), series[16::2, 0]
    x = x if form == "channels first" else x.mT
    data = Rows(lambda n: (x[n], y[n]), len(x)) if form == "dataset" else TensorDataset(x, y)
    if form == "random_split":
        data = dict(zip(("train", "val"), random_split(data, [0.8, 0.2]), strict=True))
    assert list(judged(data)[1]) == ["overlapping_windows"]
    train, val = TensorDataset(x[:1000], y[:1000]), TensorDataset(x[1000:], y[1000:])
    assert judged(Splits(train, val))[1] == {}


def test_windows_that_tell_nothing_and_chance_overlaps_pass(random):
    noise, bits = torch.randn(1000).unfold(0, 17, 1), torch.randint(2, (4000, 14))
    assert judged(TensorDataset(noise[:, :16], noise[:, 16]))[1] == {}
    assert judged(TensorDataset(bits, bits.cumsum(1)))[1] == {}


def test_random_augmentation_stops_only_where_it_is_held_out(random):
    x = torch.randn(200, 8) + torch.randn(200, 1)
    noisy = Rows(lambda n: (x[n] + torch.randn(8), n % 2))
    flipped = Rows(lambda n: (each := x[n].flip(0) if np.random.rand() < 0.5 else x[n], each > 0))
    clean = TensorDataset(torch.randn(40, 8), torch.arange(40) % 2)
    before = torch.get_rng_state()
    for data in (noisy, flipped, {"train": clean, "test": DataLoader(noisy)}):
        assert list(judged(data)[1]) == ["augmented_held_out"]
    assert torch.equal(before, torch.get_rng_state())
    assert judged({"train": noisy, "val": clean})[1] == {}
    assert judged(Rows(lambda _: (made_up := torch.randn(8), made_up.argmax())))[1] == {}


def test_a_stream_stops_only_if_a_split_was_asked_for(project):
    project.write(
        "mine.py",
        "import torch\nclass Data(torch.utils.data.IterableDataset):\n"
        "    def __iter__(self):\n        return ((torch.randn(2), n % 2) for n in range(8))\n",
    )
    words = ["data._target_=mine.Data", "trainer.steps=1"]
    with pytest.raises(findings.CheckError, match=r"allow=\[uncut_stream\]"):
        runner.train([*words, "split.test=0.1"], quiet=True)
    assert "val/loss" not in runner.train(words, quiet=True).metrics


class Counting(Dataset):
    def __init__(self, rows):
        self.x, self.reads = torch.randn(rows, 8), 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        self.reads += 1
        return self.x[row], row % 3


def test_the_training_rows_are_read_once_for_all_held_out_sets(random):
    train = Counting(1000)
    judged({"train": train, "val": Counting(50), "test": Counting(50)})
    assert 1000 < train.reads < 1500  # All for copies, and a few for each set's overlaps.


def test_the_parts_of_a_cut_get_their_labels_without_reading(random):
    splits, _ = judged(whole := Counting(100))
    before = whole.reads
    assert read_labels(splits.val, splits).tolist() == [row % 3 for row in splits.val.indices]
    assert whole.reads == before
