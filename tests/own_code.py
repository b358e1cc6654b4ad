"""A user's own model, data and hook. The `own` fixture copies this into a project."""

import os
import random
import signal

import numpy as np
import torch
from torch import nn

import runner

loaded = []
not_saved = ("loaded",)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, rows=50):
        self.x = torch.randn(rows, 6).tolist()
        self.seen = np.zeros(rows, bool)  # Like a cache, this must not look like changed data.

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        loaded.append(index)
        self.seen[index] = True
        if os.environ.get("BREAK") == "data" and len(loaded) > 120:
            raise KeyError("no such row")
        x = torch.tensor(self.x[index]) + float(os.environ.get("SHIFT", 0))
        noise = torch.randn(6) + float(np.random.normal()) + random.random()
        return x + noise / 10, int(x[:3].argmax())


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for _ in range(22):
            x = torch.randn(6)
            yield x, x[:3].argmax()


def streams():
    return {"train": Stream(), "val": Stream()}


class Net(nn.Module):
    def __init__(self, outputs, width: int = 8):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.3))
        self.head = nn.Linear(width, outputs)

    def forward(self, x):
        if os.environ.get("BREAK") == "model" and self.body[1].num_batches_tracked > 12:
            raise ZeroDivisionError("in the model")
        return self.head(self.body(x).relu())


class Trouble(runner.Hook):
    """At the step in $AT, does what $BREAK says."""

    steps = 0

    def on_step_start(self, trainer):
        self.steps += 1
        if str(trainer.counter.next_step) != os.environ.get("AT"):
            return
        what = os.environ.get("BREAK", "SIGTERM")
        if what.startswith("SIG"):
            signal.raise_signal(getattr(signal, what))
        elif what == "hook":
            raise ZeroDivisionError("in the hook")
        elif what == "nan":
            trainer.model.head.weight.data.fill_(torch.nan)
        elif what == "gradient":
            trainer.model.head.weight.register_hook(lambda gradient: gradient * torch.nan)
        elif what == "memory":
            torch.empty(2**48)

    def on_evaluation_end(self, trainer, metrics):
        trainer.record({"steps_seen": self.steps})

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
