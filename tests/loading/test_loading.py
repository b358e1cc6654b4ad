import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, get_worker_info

from runner.data.splits import SplitPlan
from runner.loading import LoadOptions, make_loader


class Draws(Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 23

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()]), index


def by_index(loader, epoch):
    pairs = (zip(i.tolist(), x.tolist(), strict=True) for (x, i), _ in loader.micro_batches(epoch))
    found = [pair for batch in pairs for pair in batch]
    loader.close()
    return found


@pytest.mark.parametrize("seeding", ["batch", "sample"])
def test_draws_never_repeat_and_do_not_depend_on_the_workers(seeding):
    def read(epoch=0, **options):
        options = LoadOptions(batch_size=4, seeding=seeding, **options)
        return by_index(make_loader(Draws(), options), epoch)

    assert read() == read(workers=2)
    draws = [x for found in (read(), read(1), read(seed=1)) for _, row in found for x in row]
    assert len(set(draws)) == 3 * 23 * 3


@pytest.mark.parametrize(("split", "seeding"), [("train", "sample"), ("val", "batch")])
def test_a_samples_draws_can_depend_on_seed_epoch_and_index_alone(split, seeding):
    def read(**options):
        options = LoadOptions(seeding=seeding, **options).for_split(split)
        return dict(by_index(make_loader(Draws(), options), 0))

    assert read(batch_size=4) == read(batch_size=7, shuffle=False)


def test_jumping_into_an_epoch_loads_only_what_is_left():
    whole, rest = Draws(), Draws()
    list(make_loader(whole, LoadOptions(batch_size=4)).micro_batches(3))
    list(make_loader(rest, LoadOptions(batch_size=4)).micro_batches(3, start=2))
    assert sorted(whole.loaded) == list(range(23))
    assert rest.loaded == whole.loaded[8:]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("width", [1, 9000])
def test_the_fast_path_gives_the_batches_of_the_ordinary_one(width, drop_last):
    data = Subset(TensorDataset(torch.rand(60, width), torch.arange(60)), range(3, 56))
    options = LoadOptions(batch_size=3, drop_last=drop_last)
    fast = make_loader(data, options)
    ordinary = make_loader([data[i] for i in range(len(data))], options, of_samples=True)
    assert type(fast) is not type(ordinary)
    for start in (0, 1, 5, 16):
        torch.testing.assert_close(
            list(fast.micro_batches(2, start)), list(ordinary.micro_batches(2, start))
        )


class Counting(IterableDataset):
    """Gives its workers uneven shares."""

    def numbers(self):
        info = get_worker_info()
        return [range(100, 105), range(200, 215)][info.id] if info else range(17)

    def __iter__(self):
        return ((number + random.random(), number) for number in self.numbers())


class Stateful(Counting):
    position = 0

    def __iter__(self):
        for number in self.numbers()[self.position :]:
            self.position += 1
            yield number + random.random(), number
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class ResumesFromOffset(Stateful):
    """The other convention: a loaded state is used up by the next pass."""

    offset = 0

    def __iter__(self):
        self.position, self.offset = self.offset, 0
        for number in self.numbers()[self.position :]:
            self.position += 1
            yield number + random.random(), number

    def load_state_dict(self, state):
        self.offset = self.position = state["position"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Counting, Stateful, ResumesFromOffset])
def test_a_stream_resumes_from_every_step(kind, workers):
    def steps(loader, epoch, start):
        while epoch < 2:
            for position, (group, last) in enumerate(loader.steps(epoch, start, 2), start + 1):
                then = (epoch + 1, 0) if last else (epoch, position)
                yield [x.tolist() for (x, _), _ in group], then, loader.state_dict()
            epoch, start = epoch + 1, 0

    options = LoadOptions(batch_size=2, workers=workers)
    unbroken = list(steps(make_loader(kind(), options), 0, 0))
    assert sum(len(batch) for step in unbroken for batch in step[0]) == (40 if workers else 34)
    for done, (_, position, state) in enumerate(unbroken[:7], start=1):
        loader = make_loader(kind(), options)
        loader.load_state_dict(state)
        assert [step[0] for step in steps(loader, *position)] == [s[0] for s in unbroken[done:]]


def test_ragged_samples_point_to_collate():
    ragged = [(torch.zeros(n), 0) for n in (1, 2)]
    with pytest.raises(ValueError, match="loader.collate"):
        make_loader(ragged, LoadOptions(), of_samples=True).sample()


def test_splits_are_disjoint_stratified_and_folds_cover_every_row():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [150, 40, 10]))
    parts = SplitPlan(val=0.2, test=0.1).split(200, labels)
    assert sorted(np.concatenate(list(parts.values()))) == list(range(200))
    assert np.bincount(labels[parts["val"]]).tolist() == [30, 8, 2]
    assert np.bincount(labels[parts["test"]]).tolist() == [15, 4, 1]
    folds = [SplitPlan(folds=5, fold=fold).split(200, labels)["val"] for fold in range(5)]
    assert sorted(np.concatenate(folds)) == list(range(200))


@pytest.mark.parametrize(
    ("samples", "fix"),
    [([torch.ones(2), torch.ones(3)], "pads them"), ([object(), object()], "Convert that")],
)
def test_samples_that_cannot_be_stacked_get_the_advice_that_fits(samples, fix):
    with pytest.raises(ValueError, match=fix):
        make_loader(Subset(samples, [0, 1]), LoadOptions(2)).sample()
