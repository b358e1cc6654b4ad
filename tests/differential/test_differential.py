"""The first drawn cases. scripts/differential.py runs as many as you like."""

import pytest

from tests.differential.check import check


@pytest.mark.filterwarnings("ignore::runner.errors.RunnerWarning")
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))]
)
def test_runner_equals_a_plain_loop_and_itself(project, seed):
    check(seed, project.path)
