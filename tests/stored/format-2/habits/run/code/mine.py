import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner


def copies():
    x = (torch.randint(-64, 65, (20, 12)) / 64).repeat(3, 1)
    return TensorDataset(x, (x[:, 0] > 0).long())


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 2), nn.Softmax(1))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.scale, target)


class Sine(runner.Task):
    def fit_batch(self, model, batch):
        x = torch.linspace(-1, 1, 16)[:, None]
        return (model(x) - x.sin()).square().mean()


def curve():
    return nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
