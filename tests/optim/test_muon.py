import copy

import pytest
import torch
from torch import nn

from runner.optim.muon import Float32Muon, MuonWithAdamW

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    START = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 6), nn.Linear(6, 12))
SETTINGS = {"lr": 0.01, "weight_decay": 0.5}


def of_torch(model):
    hidden = [model[0].weight, model[2].weight]
    rest = [weight for weight in model.parameters() if weight not in set(hidden)]
    muon = torch.optim.Muon(hidden, momentum=0.8, adjust_lr_fn="match_rms_adamw", **SETTINGS)
    return [muon, torch.optim.AdamW(rest, **SETTINGS)]


def moves(build):
    model = copy.deepcopy(START)
    optimizers = build(model)
    for batch in torch.randn(4, 64, 20, generator=torch.Generator().manual_seed(0)):
        model.zero_grad()
        (model(batch[:, :8]) - batch[:, 8:]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    pairs = zip(model.parameters(), START.parameters(), strict=True)
    return [after - before for after, before in pairs]


@pytest.mark.parametrize(("kind", "tolerance"), [(MuonWithAdamW, 0), (Float32Muon, 0.1)])
def test_it_moves_each_parameter_as_torchs_muon_and_adamw_do(kind, tolerance):
    found = moves(lambda model: [kind(model.parameters(), model, momentum=0.8, **SETTINGS)])
    for ours, theirs in zip(found, moves(of_torch), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()  # torch's rounds to bfloat16.


def test_a_convolution_moves_as_the_matrix_of_its_filters_would():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, 6, 3, bias=False))
    model.to(memory_format=torch.channels_last)
    model(torch.randn(8, 2, 7, 7)).square().mean().backward()
    matrix = nn.Parameter(model[1].weight.detach().flatten(1).clone())
    matrix.grad = model[1].weight.grad.flatten(1).clone()
    torch.optim.Muon([matrix], adjust_lr_fn="match_rms_adamw", **SETTINGS).step()
    ours = MuonWithAdamW(model.parameters(), model, convolutions=True, **SETTINGS)
    ours.step()
    assert [len(group["params"]) for group in ours.param_groups] == [1, 2]
    torch.testing.assert_close(model[1].weight.flatten(1), matrix)
