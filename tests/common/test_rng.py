import random

import numpy as np

from runner.common import rng


def test_forks_leave_numpys_draws_as_they_were_with_or_without_a_spare_normal():
    draws = [lambda source: None, lambda source: source.normal(), lambda source: source.random()]
    chance, expected = random.Random(0), np.random.RandomState(1)
    np.random.seed(1)
    for _ in range(300):
        with rng.fork_rng(chance.choice([None, 5])):
            chance.choice(draws)(np.random)
            with rng.fork_rng():
                chance.choice(draws)(np.random)
        draw = chance.choice(draws)
        assert draw(np.random) == draw(expected)
