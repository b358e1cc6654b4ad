"""A resume restores whatever training has changed, or the run stops and names it."""

import copy
import io
import json
import random
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import runner
from runner.common.findings import CheckError
from runner.hooks import Checkpoint
from runner.loading.dataset_state import Position
from runner.store import checkpoints
from tests.engine import stateful_lab as lab

CONFIG = """
model: {_target_: lab.Net, habit: none}
task: {_target_: lab.Task, breaks_at: null}
data: {_target_: lab.rows}
hooks: {follow: {_target_: lab.Follower}, checkpoint: {unit: step, every: 3, keep: null}}
loader: {batch_size: 8}
trainer: {threads: 1, steps: 8}
"""


@pytest.fixture
def folder(project):
    project.write("lab.py", Path(lab.__file__).read_text())
    project.write("conf/config.yaml", CONFIG)
    return project


def train(path, build, steps=8, start=None, data=lab.rows):
    """Train new objects, from the checkpoint of step `start` if one is given."""
    torch.manual_seed(0)
    model, task, *hooks = build()
    saver = Checkpoint(path, runner.Schedule(1, "step"), keep=None)
    trainer = runner.Trainer(model, task=task, hooks=[*hooks, saver], device="cpu")
    state = start and checkpoints.read(checkpoints.path_for(path / "checkpoints", start)).state()
    with runner.allow("mixed_rows"):
        trainer.fit(data(), steps=steps, batch_size=8, resume=state)
    return trainer


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def everything():
    return lab.Net(), lab.Task(), lab.Follower()


def test_every_kind_of_state_survives_resumes_in_a_row(tmp_path):
    unbroken = train(tmp_path, everything).model.state_dict()
    for start in (1, 2, 5, 7):  # Each resume writes the checkpoint that the next one reads.
        assert same(train(tmp_path, everything, start=start).model.state_dict(), unbroken)


def test_a_start_hook_keeps_its_state_but_sees_a_longer_budget(tmp_path):
    train(tmp_path, everything, steps=3)
    follower = train(tmp_path, everything, steps=5, start=3).hooks["follower"]
    assert (follower.steps, follower.total) == (5, 5)


def test_a_pause_is_saved_before_hooks_tear_down(tmp_path):
    class Pausing(runner.Hook):
        def on_train_start(self, trainer):
            self.seen = []

        def on_step_end(self, trainer):
            self.seen.append(trainer.counter.step)
            if trainer.counter.step == 2:
                trainer.stopping.on_signal(signal.SIGTERM)

        def on_train_end(self, trainer):
            self.all, self.seen = self.seen, None

    for _ in range(2):
        hook, saver = Pausing(), Checkpoint(tmp_path)
        trainer = runner.Trainer(nn.Linear(4, 2), hooks=[hook, saver])
        trainer.fit(lab.rows(), steps=4, batch_size=8, resume=saver.latest())
    assert hook.all == [1, 2, 3, 4]


class Keeps(runner.Hook):
    def __init__(self, make, at=1):
        self.make, self.at, self.notes = make, at, {}

    def on_step_end(self, trainer):
        if trainer.counter.step == self.at:
            self.notes["new"] = self.make(trainer)


class Logged:
    def __init__(self, trainer):
        self.file, self.sums = io.StringIO(), torch.zeros(3)


@pytest.mark.parametrize("at", [1, 4])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda _: (n for n in range(3)), r"hooks.keeps.notes\['new'\] is a generator"),
        (lambda _: [lambda: 0], r"notes\['new'\]\[0\] is a function"),
        (lambda _: iter(torch.utils.data.DataLoader(range(4))), "DataLoaderIter"),
        (Logged, r"notes\['new'\] is made in training"),
        (lambda t: t.model.register_forward_hook(lambda *_: None), "model gains a forward hook"),
    ],
)
def test_what_cannot_be_saved_stops_the_run_before_its_checkpoint(tmp_path, make, words, at):
    with pytest.raises(CheckError, match=words):
        train(tmp_path, lambda: (nn.Linear(4, 2), None, Keeps(make, at)))
    assert all(step < at for step in checkpoints.saved_steps(tmp_path / "checkpoints"))


def test_harmless_things_stop_nothing_and_are_not_saved(tmp_path):
    from rich.progress import Progress

    class Excused(Keeps):
        not_saved = ("notes",)

    def build():
        harmless = Keeps(lambda trainer: [io.StringIO(), Progress(), trainer.hooks])
        return nn.Linear(4, 2), None, harmless, Excused(lambda _: (n for n in range(3)))

    unbroken = train(tmp_path, build)
    assert same(train(tmp_path, build, start=4).model.state_dict(), unbroken.model.state_dict())
    assert not unbroken.state_dict()["held_arrays"]


class Wide(nn.Linear):
    """Keeps two large tensors. It reads one in each step, and the other only when told to."""

    def __init__(self, reads_at=None):
        super().__init__(4, 2)
        self.calls, self.reads_at, self.fixed = 0, reads_at, torch.ones(2**16)

    def forward(self, x):
        self.calls += self.training
        shift = self.carry.mean() if hasattr(self, "carry") else 0
        shift = shift + (self.shown.detach().mean() if self.calls == self.reads_at else 0)
        out = super().forward(x + shift)
        self.carry, self.shown = out.detach().repeat(2**11, 1), out.repeat(2**11, 1)
        return out


def test_activations_that_no_step_reads_are_left_out(tmp_path):
    unbroken = train(tmp_path, lambda: (Wide(), None))
    arrays = unbroken.state_dict()["held_arrays"]
    assert [name for name in arrays if arrays[name] is not None] == ["model.carry@new"]
    resumed = train(tmp_path, lambda: (Wide(), None), start=4)
    assert same(resumed.model.state_dict(), unbroken.model.state_dict())


def test_one_that_is_read_after_all_is_saved_from_then_on_and_never_guessed(tmp_path):
    unbroken = train(tmp_path, lambda: (Wide(reads_at=5), None))
    assert unbroken.state_dict()["held_arrays"]["model.shown@new"] is not None
    with pytest.raises(CheckError, match=r"model\.shown was left out"):
        train(tmp_path, lambda: (Wide(reads_at=5), None), start=4)


def test_a_data_sets_changes_are_saved_but_not_its_rows_or_its_cache(tmp_path):
    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            self.rows, self.noise, self.cache = [*lab.rows()] * 30, {"scale": 0.0}, {}

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, row):
            x, y = self.cache.setdefault(row, copy.deepcopy(self.rows[row]))
            return x + self.noise["scale"], y

    def harder(trainer):
        trainer.train_data.dataset.noise["scale"] = 1.0

    def build():
        return nn.Linear(4, 2), None, Keeps(harder, at=2)

    unbroken = train(tmp_path, build, data=Rows)
    resumed = train(tmp_path, build, start=4, data=Rows)
    assert same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert not unbroken.state_dict()["held_arrays"]


class Shuffler:
    def __init__(self):
        self.order, self.random = {"rows": list(range(9))}, [random.Random(0)]

    def advance(self):
        self.random[0].shuffle(self.order["rows"])
        return list(self.order["rows"])


def test_a_samplers_nested_state_is_rewound_and_carried_over():
    old, new = Shuffler(), Shuffler()
    position, other = Position([old]), Position([new])
    with position.kept():
        ahead = old.advance()
    assert old.advance() == ahead
    other.set(position.get())
    assert new.advance() == old.advance()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [None, "ddp"])
def test_the_command_resumes_each_process_with_its_own_state(folder, strategy):
    words = [f"trainer.strategy={strategy}", "trainer.devices=2"] if strategy else []
    folder.run("train", "run.dir=a", *words)
    unbroken = {k: v.clone() for k, v in load_file("a/weights/last.safetensors").items()}
    for file in (*Path("a/checkpoints").glob("*[68].safetensors"), Path("a/result.json")):
        file.unlink()
    folder.run("resume", "a")
    assert same(load_file("a/weights/last.safetensors"), unbroken)


@pytest.mark.slow
def test_the_command_stops_after_the_first_step_and_can_be_told_to_go_on(folder):
    done = folder.run("train", "run.dir=a", "task.breaks_at=0", code=None)
    assert done.code and "task.scales['stream'] is a generator" in " ".join(done.err.split())
    assert json.loads(Path("a/result.json").read_text())["steps"] == 1
    assert folder.run("resume", "a", "allow=[unsaved_state]", "--json").json["steps"] == 8


@pytest.mark.slow
def test_a_dry_run_proves_a_resume_or_names_what_differs(folder):
    done = folder.run("train", "--dry-run")
    assert "repeats step 2 bit for bit" in done.out + done.err
    said = " ".join(folder.run("train", "--dry-run", "model.habit=global", code=2).err.split())
    assert "these differ: train/loss" in said and "model.0.weight" in said
