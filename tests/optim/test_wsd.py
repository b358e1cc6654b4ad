import pytest
import torch

from runner.errors import ArgumentError
from runner.optim.schedulers import WarmupStableDecay


def rates(steps, **arguments):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler, found = WarmupStableDecay(optimizer, steps, **arguments), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize(("warmup", "decay"), [(2, 4), (0.2, 0.4)])
def test_it_rises_stays_and_falls(warmup, decay):
    expected = [0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4]
    assert rates(10, warmup=warmup, decay=decay, min_lr=0.2) == pytest.approx(expected)


def test_lengths_may_be_zero_or_overlap_but_not_negative():
    assert rates(3, warmup=0, decay=0) == [1, 1, 1]
    assert rates(4, warmup=4, decay=4) == [0.25, 0.5, 0.5, 0.25]
    with pytest.raises(ArgumentError):
        rates(4, decay=-1)
