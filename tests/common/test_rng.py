import random
from operator import methodcaller

import numpy as np
import pytest

from runner.common.tensors import rng


@pytest.mark.parametrize(
    ("shared", "own", "normal"),
    [(np.random, np.random.RandomState, "normal"), (random, random.Random, "gauss")],
)
def test_forks_leave_the_draws_as_they_were_with_or_without_a_spare_normal(shared, own, normal):
    draws = [lambda source: None, methodcaller(normal, 0, 1), methodcaller("random")]
    chance, expected = random.Random(0), own(1)
    shared.seed(1)
    for _ in range(1000):
        with rng.fork_rng(chance.choice([None, 5])):
            chance.choice(draws)(shared)
            with rng.fork_rng():
                chance.choice(draws)(shared)
        draw = chance.choice(draws)
        assert draw(shared) == draw(expected)
