import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import runner
from runner.common.findings import CheckError
from runner.common.tensors import rng
from runner.loading import LoadOptions, make_loader
from runner.loading.by_rank import loader_for_rank


class Rare(torch.utils.data.Dataset):
    """Draws only for some rows, none of which is in the first batch."""

    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return float(self.draw()) if index % 7 == 6 else 0.0, index


@pytest.mark.parametrize("draw", [random.random, np.random.normal, lambda: torch.rand(())])
def test_a_generator_that_is_first_used_late_is_seeded_for_its_sample(draw):
    data, expected = Rare(draw), []
    for index in range(len(data)):
        with rng.fork_rng(rng.derive_seed(0, "sample", "train", 2) ^ index):
            expected.append(data[index][0])
    loader = make_loader(data, LoadOptions(batch_size=4, shuffle=False, seeding="sample"))
    assert [x for batch, _ in loader.micro_batches(2) for x in batch[0].tolist()] == expected


class Noisy(torch.utils.data.Dataset):
    """As with albumentations, a transform holds generators that were made without a seed."""

    def __init__(self):
        held = SimpleNamespace(numpy=np.random.default_rng(), python=random.Random())
        self.transforms = [held]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([source.random() for source in vars(self.transforms[0]).values()])


@pytest.mark.parametrize("has_sampler", [False, True])
def test_generators_that_a_data_set_holds_repeat_and_resume(has_sampler):
    def draws(epoch, start=0, workers=0):
        data = torch.utils.data.DataLoader(Noisy(), 2, sampler=range(8)) if has_sampler else Noisy()
        loader = make_loader(data, LoadOptions(batch_size=2, workers=workers))
        found = [batch for batch, _ in loader.micro_batches(epoch, start)]
        loader.close()
        return torch.cat(found).flatten().tolist()

    assert len(set(draws(0) + draws(1))) == 32
    assert draws(1, start=2, workers=2) == draws(1)[8:]


def test_draws_that_cannot_be_repeated_stop_a_run(project):
    project.write(
        "fresh.py",
        """
import numpy as np

class Data:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return np.random.default_rng().random(3, "float32"), index % 2
""",
    )
    with pytest.raises(CheckError, match="(?s)global generator.*unrepeatable_data"):
        runner.train(["data._target_=fresh.Data", "trainer.steps=1"], quiet=True)


def test_an_iterable_that_may_give_samples_or_batches_stops():
    class Pairs:
        def __iter__(self):
            yield torch.ones(4), torch.ones(4)

    with pytest.raises(CheckError, match="samples_or_batches"):
        make_loader(Pairs(), LoadOptions(), of_samples=True)


@pytest.mark.parametrize("declared", ["batch_size", "source"])
def test_an_iterable_that_declares_batches_is_not_collated(declared):
    class Source(torch.utils.data.DataLoader): ...

    class Pairs:
        def __iter__(self):
            yield torch.ones(4), torch.ones(4)

    setattr(data := Pairs(), declared, {"batch_size": 4, "source": Source([0])}[declared])
    (x, _), rows = make_loader(data, LoadOptions(), of_samples=True).sample()
    assert (x.shape, rows) == ((4,), 4)


def test_a_sampler_for_other_processes_stops():
    sampler = torch.utils.data.DistributedSampler(Noisy(), num_replicas=4, rank=0)
    with pytest.raises(CheckError, match="sampler_drops_rows"):
        loader_for_rank(torch.utils.data.DataLoader(Noisy(), sampler=sampler), LoadOptions())
