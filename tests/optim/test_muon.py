import copy

import torch
from torch import nn

from runner.optim.muon import Float32Muon, MuonWithAdamW


def test_it_moves_each_parameter_as_torchs_muon_and_adamw_do():
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 6), nn.Linear(6, 12))
    batches, moves = torch.randn(4, 64, 20), []
    for kind in (Float32Muon, MuonWithAdamW):
        model = copy.deepcopy(start)
        optimizer = kind(model.parameters(), model, lr=0.01, weight_decay=0.5, momentum=0.8)
        for batch in batches:
            optimizer.zero_grad()
            (model(batch[:, :8]) - batch[:, 8:]).square().mean().backward()
            optimizer.step()
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        moves.append([after - before for after, before in pairs])
    for ours, theirs in zip(*moves, strict=True):
        assert (ours - theirs).norm() < 0.1 * theirs.norm()  # torch's rounds to bfloat16.
