import random

import numpy as np
import torch
from torch import nn

import runner


class Points(torch.utils.data.Dataset):
    classes = ("north", "east", "west")

    def __init__(self, rows: int = 60):
        self.points = torch.randint(-8, 9, (rows, 3)) / 8
        self.targets = self.points.argmax(1)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        # From each global generator, in steps that every processor adds exactly.
        noise = torch.randint(-4, 5, (3,)) + int(np.random.randint(-4, 5)) + random.randint(-4, 4)
        return self.points[index] + noise / 64, self.targets[index]


class Net(nn.Sequential):
    def __init__(self, features: int, outputs: int):
        super().__init__(nn.Linear(features, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, outputs))


class Penalised(runner.tasks.Classification):
    seen = 0

    def fit_batch(self, model, batch):
        result = super().fit_batch(model, batch)
        self.seen += model.training
        penalty = result.output.square().mean()
        result.loss = result.loss + 0.01 * self.seen * self.counter.fraction * penalty
        result.values = {"penalty": penalty}
        return result

    def state_dict(self):
        return super().state_dict() | {"seen": self.seen}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.seen = state["seen"]


class Tally(runner.Hook):
    total, steps, counts = torch.zeros(()), (), np.zeros(2)

    def on_due(self, trainer):
        self.total = self.total + next(trainer.model.parameters()).detach().abs().sum()
        self.steps += (trainer.counter.step,)
        self.counts = self.counts + np.array([1, trainer.counter.epoch])
        trainer.record({"total": self.total, "steps": sum(self.steps), "count": self.counts.sum()})

    def state_dict(self):
        return {"total": self.total, "steps": self.steps, "counts": self.counts}

    def load_state_dict(self, state):
        self.total, self.steps, self.counts = state["total"], state["steps"], state["counts"]
