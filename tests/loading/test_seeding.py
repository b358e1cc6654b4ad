import random

import numpy as np
import pytest
import torch

from runner.common import rng
from runner.loading import LoadOptions, make_loader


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
    loader = make_loader(data, LoadOptions(batch_size=4, shuffle=False))
    assert [x for batch, _ in loader.micro_batches(2) for x in batch[0].tolist()] == expected
