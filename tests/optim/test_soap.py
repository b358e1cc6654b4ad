import pytest
import torch

from runner.errors import ArgumentError
from runner.optim.soap import SOAP


def descend(make, start, loss_of, steps):
    weight = torch.nn.Parameter(start.clone())
    optimizer, path = make([weight]), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(weight).backward()
        optimizer.step()
        path.append(weight.detach().clone())
    return weight, optimizer, path


def test_a_vector_gets_adamw():
    settings = {"lr": 0.1, "betas": (0.9, 0.95), "weight_decay": 0.1}
    start, loss_of = torch.linspace(-1, 2, 5), lambda w: (w - 1).pow(4).sum()
    own, *_ = descend(lambda p: SOAP(p, **settings), start, loss_of, 20)
    torchs, *_ = descend(lambda p: torch.optim.AdamW(p, **settings), start, loss_of, 20)
    torch.testing.assert_close(own, torchs)


def test_it_beats_adam_on_correlated_inputs():
    torch.manual_seed(0)
    x = torch.randn(64, 8) * torch.logspace(0, -2, 8) @ torch.linalg.qr(torch.randn(8, 8)).Q
    y = x @ torch.randn(8, 16)

    def loss_of(weight):
        return (x @ weight.T - y).square().mean()

    own, adam = (
        loss_of(descend(lambda p, kind=kind: kind(p, 0.03), torch.zeros(16, 8), loss_of, 150)[0])
        for kind in (lambda p, lr: SOAP(p, lr, weight_decay=0), torch.optim.Adam)
    )
    assert own < adam / 3


def test_the_average_is_evaluated_and_the_weights_come_back():
    start, loss_of = torch.ones(3, 2), lambda w: w.square().sum()
    weight, optimizer, path = descend(lambda p: SOAP(p, 0.01, average=0.5), start, loss_of, 40)
    optimizer.eval()
    wanted = sum(0.5 ** (age + 1) * each for age, each in enumerate(reversed(path)))
    torch.testing.assert_close(weight.detach(), wanted)
    optimizer.train()
    assert torch.equal(weight, path[-1])


@pytest.mark.parametrize("wrong", [{"lr": -1}, {"betas": (1, 0.9)}, {"average": 1}, {"refresh": 0}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ArgumentError, match=next(iter(wrong))):
        SOAP([torch.nn.Parameter(torch.ones(1))], **wrong)
