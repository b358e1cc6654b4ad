"""A model, a task and a hook that keep state in every ordinary way, beside harmless things."""

import collections
import dataclasses
import datetime
import enum
import functools
import itertools
import logging
import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import runner

Pair = collections.namedtuple("Pair", "low high")


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


class Momentum:
    __slots__ = ("owner", "tau")

    def __init__(self, owner):
        self.tau, self.owner = 0.5, owner


@dataclasses.dataclass(frozen=True)
class Seen:
    means: collections.deque
    labels: set


class Late:
    """Made in the first step."""

    def __init__(self, layer):
        self.layer, self.weight, self.itself = layer, layer.weight.data, self
        self.lock, self.log = threading.Lock(), logging.getLogger("late")
        self.noise, self.total = random.Random(3), torch.zeros(6, 4).T
        self.act, self.began = torch.tanh, datetime.date(2020, 1, 1)


def counting():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


class Block(nn.Linear):
    history = []

    def __init__(self):
        super().__init__(4, 6)
        self.momentum, self.phase, self.tick = Momentum(self), Phase.WARM, counting()
        self.seen = Seen(collections.deque(maxlen=3), set())
        self.queue = torch.zeros(5, 6)
        self.same = {"queue": self.queue, "counts": collections.defaultdict(int)}
        self.register_buffer("grown", torch.zeros(1))
        self.register_buffer("level", torch.zeros(()), persistent=False)
        self.sources = [np.random.default_rng(1), torch.Generator().manual_seed(2)]
        self.table, self.turns = np.zeros(4), itertools.count()
        self.hidden = [nn.BatchNorm1d(6).requires_grad_(False)]
        self.late = self.carry = None
        self.range, self.first = Pair(0, 1), True
        Block.history = []

    def forward(self, x):
        out = super().forward(x)
        if not self.training:
            return out
        mean = out.detach().mean(0)
        self.late = late = self.late or Late(self)
        assert late.itself is late
        with late.lock:
            late.total += late.weight.T * late.noise.random()
        late.began += datetime.timedelta(days=1)
        self.momentum.tau += 0.01
        self.seen.means.append(mean)
        self.seen.labels.add(len(self.seen.labels))
        self.same["queue"].data[(turn := next(self.turns)) % 5] = mean
        self.same["counts"][turn % 2] += 1
        self.table[turn % 4] += self.sources[0].random()
        self.grown, self.level = torch.cat([self.grown, mean[:1]]), self.level + 0.1
        self.phase = Phase.MAIN if turn > 1 else self.phase
        self.range = Pair(self.range.high, self.range.low + 1)
        self.history.append(turn)
        vars(self).pop("first", None)
        numbers = [self.momentum.tau, len(self.seen.labels), self.same["counts"][0], self.tick()]
        numbers += [self.table.sum(), self.phase.value, self.range.low, sum(self.history)]
        numbers += [hasattr(self, "first"), late.began.day, late.total.sum(), self.grown.sum()]
        shift = sum(numbers) + self.queue.sum(0) + sum(self.seen.means) + self.level
        shift = shift + torch.rand(6, generator=self.sources[1]) + self.hidden[0].running_mean
        shift = shift + (0 if self.carry is None else self.carry.detach().mean())
        self.hidden[0](out.detach())
        self.carry = out
        return late.act(out + shift.sin())


class Net(nn.Sequential):
    def __init__(self, habit="none"):
        super().__init__(Block(), nn.Linear(6, 2))
        self.habit = habit

    def forward(self, x):
        if self.training and self.habit == "global":
            os.environ["CALLS"] = calls = os.environ.get("CALLS", "") + "."
            x = x + len(calls)
        return super().forward(x)


class Task(runner.tasks.Classification):
    def __init__(self, breaks_at=None):
        super().__init__()
        self.scales, self.breaks_at = {"loss": [1.0]}, breaks_at

    def fit_batch(self, model, batch):
        result = super().fit_batch(model, batch)
        if model.training:
            self.scales["loss"][0] += batch[0].mean().abs().item() / 10
            result.loss = result.loss * self.scales["loss"][0]
        if self.counter.step == self.breaks_at:
            self.scales["stream"] = (each for each in range(9))
        return result


class Follower(runner.Hook):
    """Pulls the model towards an average that it makes as training starts."""

    def on_train_start(self, trainer):
        self.average = {"weight": trainer.model[1].weight.detach().clone()}
        self.steps, self.total = 0, trainer.counter.total_steps
        self.file = Path(os.devnull).open("w")  # noqa: SIM115
        self.say = functools.partial(print, file=self.file)
        self.pull = lambda weight: weight.lerp_(self.average["weight"], 1 / (1 + self.steps))

    def on_step_end(self, trainer):
        self.steps, self.clock = self.steps + 1, time.perf_counter()
        self.average["weight"].lerp_(trainer.model[1].weight.detach(), 0.3)
        self.pull(trainer.model[1].weight.detach())
        self.say(self.steps)

    def on_train_end(self, trainer):
        self.file.close()


def rows():
    x = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
