import json
import os
from pathlib import Path

import psutil
import pytest

PARTS = '''
import ctypes, os, pathlib, signal, time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner

LEAKED = []
NOTES = pathlib.Path(os.environ["NOTES"])


def rows(path=None):
    with (NOTES / "prepared").open("a") as file:
        file.write(f"{os.getpid()}\\n")
    x = torch.randn(80, 4)
    data = TensorDataset(x, (x[:, 0] > 0).long())
    data.file = open(path) if path else None
    return data


class Net(nn.Sequential):
    def __init__(self, fault: str = "none", width: int = 4):
        super().__init__(nn.Linear(4, width), nn.Dropout(0.1), nn.Linear(width, 2))
        self.fault = fault

    def forward(self, x):
        if self.fault == "raise" and not (NOTES / "mended").exists():
            raise KeyError("[bold]no such thing")
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "exit":
            raise SystemExit(3)
        if self.fault == "hang" and self.training and (NOTES / "hang").exists():
            (NOTES / "hung").touch()
            ctypes.PyDLL(None).system(b"exec sleep 987")  # Holding the GIL, so no thread can help.
        if self.fault == "tell":
            token = os.environ["TOKEN"]
            for part in (token[:5], token[5:]):
                os.write(1, part.encode())
                time.sleep(0.1)
            print([token], os.environ["HF_TOKEN"])
            raise KeyError(token)
        if self.fault == "leak" and not LEAKED:
            LEAKED.append(torch.ones(25_000_000))
        return super().forward(x) * (float("nan") if self.fault == "nan" else 1)


class Gate(runner.Hook):
    """Holds trials with this seed at their third epoch, until a signal comes or `open` exists."""

    def __init__(self, seeds=()):
        self.seeds = seeds

    def on_train_start(self, trainer):
        print("hello from", trainer.run.folder.name)
        statm = pathlib.Path("/proc/self/statm")
        with (NOTES / f"{trainer.run.folder.name}.starts").open("a") as file:
            pages = statm.read_text().split()[1] if statm.exists() else 0
            gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or "-"
            file.write(f"{os.getpid()} {trainer.counter.step} {pages} {gpus} {__file__}\\n")

    def on_epoch_start(self, trainer):
        if trainer.counter.epoch == 2 and trainer.seed in self.seeds:
            while '"epochs": 2' not in (trainer.run.folder / "result.json").read_text():
                time.sleep(0.01)
            (NOTES / f"{trainer.run.folder.name}.held").touch()
            while not (trainer.signal or (NOTES / "open").exists()):
                time.sleep(0.01)
'''
CONFIG = """
model: {_target_: parts.Net, fault: none, width: 4}
data: {_target_: parts.rows, path: null}
trainer: {epochs: 4}
optimizer: {lr: 0.05}
hooks:
  summary: null
  gate: {_target_: parts.Gate, seeds: []}
"""


class Notes:
    """What the trials of the toy project tell about themselves."""

    def __init__(self, path):
        self.path = path

    def starts(self, trial):
        """For each time that it started: pid, step, resident pages, GPUs and its module's file."""
        lines = (self.path / f"{trial:03}.starts").read_text().splitlines()
        return [[int(word) if word.isdigit() else word for word in line.split()] for line in lines]

    def steps(self, trial):
        return [start[1] for start in self.starts(trial)]

    def is_held(self, *trials):
        return all((self.path / f"{trial:03}.held").exists() for trial in trials)

    def is_alive(self, trial):
        try:
            return psutil.Process(self.starts(trial)[-1][0]).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def touch(self, name):
        (self.path / name).touch()


@pytest.fixture
def toy(project, monkeypatch, tmp_path_factory):
    """A project whose runs take eight steps, and can be made to wait or to fail."""
    project.write("parts.py", PARTS)
    project.write("conf/config.yaml", CONFIG)
    project.notes = Notes(tmp_path_factory.mktemp("notes"))
    project.env["NOTES"] = os.fspath(project.notes.path)
    monkeypatch.setenv("NOTES", project.env["NOTES"])
    project.statuses = lambda sweep: [trial["status"] for trial in sweep["trials"]]
    project.stored = lambda name: json.loads(Path(name, "sweep.json").read_text())
    return project
