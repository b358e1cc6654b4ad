import pytest

import runner
from runner.errors import ConfigError

OWN = """
import random, runner, torch
from torch import nn

calls = []

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64))
        self.layers = nn.Sequential(linear, nn.BatchNorm1d(64), nn.Dropout(0.3), nn.Tanh())

    def forward(self, x):
        calls.append(self.training)
        return x + self.layers(x) * random.random()

def build():
    return nn.Sequential(nn.Flatten(), nn.Sequential(Block(), Block()), nn.Linear(64, 10))

class Penalised(runner.Task):
    def fit_batch(self, model, batch):
        x = batch[0].clone().requires_grad_()
        loss = self.loss(model(x), batch[1])
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
"""
WORDS = ["model._target_=own.build", "trainer.steps=3", "split.val=0", "hooks.summary=null"]


@pytest.mark.parametrize(
    ("pattern", "more", "runs"),
    [("Block", [], 2), ("1.*", ["task=custom", "task._target_=own.Penalised"], 3)],
)
def test_draws_and_statistics_are_as_without_it(project, pattern, more, runs):
    project.write("own.py", OWN)
    runner.train([*WORDS, *more, "run.dir=kept"], quiet=True)
    import own

    own.calls.clear()
    runner.train([*WORDS, *more, f"trainer.recompute=['{pattern}']", "run.dir=again"], quiet=True)
    assert sum(own.calls) == 3 * 2 * runs
    assert project.weights("again") == project.weights("kept")


def test_a_pattern_must_match(project):
    project.write("own.py", OWN)
    with pytest.raises(ConfigError, match="'Blok', which matches no module. Did you mean 'Block'"):
        runner.train([*WORDS, "trainer.recompute=[Blok]"], quiet=True)
