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
