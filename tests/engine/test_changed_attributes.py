"""A resume restores whatever training has changed, or the run stops and names it."""

import collections
import copy
import functools
import io
import json
import logging
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, prune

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
        self.file, self.counts = io.StringIO(), {"rows": 0}


@pytest.mark.parametrize("at", [1, 4])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda _: (n for n in range(3)), r"hooks.keeps.notes\['new'\] is a generator"),
        (lambda _: [lambda n=0: n], r"notes\['new'\]\[0\] is a function"),
        (lambda _: iter(torch.utils.data.DataLoader(range(4))), "DataLoaderIter"),
        (Logged, r"notes\['new'\] is made in training"),
        (lambda _: {"file": io.StringIO(), "rows": 0}, r"notes\['new'\] is made in training"),
        (lambda t: parametrizations.weight_norm(t.model), "model is parametrized"),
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
    """Keeps a large map that has a graph and holds -inf, and reads it only in step 5."""

    def __init__(self):
        super().__init__(4, 2)
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        out = super().forward(x + (self.shown[0, 0].detach() if self.calls == 5 else 0))
        self.shown = torch.cat([out, out - torch.inf]).repeat(2**10, 1)
        return out


def test_an_activation_that_is_rarely_read_is_saved(tmp_path):
    unbroken = train(tmp_path, lambda: (Wide(), None))
    resumed = train(tmp_path, lambda: (Wide(), None), start=4)
    assert same(resumed.model.state_dict(), unbroken.model.state_dict())


def scaled(factor, module, inputs, output):
    return output * factor


class Counting(logging.Handler):
    seen = 0

    def emit(self, record):
        self.seen += 1


class Meddles(runner.Hook):
    """Removes a forward hook, prunes, averages, and keeps numbers in libraries' objects."""

    def __init__(self, prunes_at):
        self.prunes_at, self.handler = prunes_at, Counting()
        self.config = OmegaConf.create({"a": 1})

    def on_train_start(self, trainer):
        self.handle = trainer.model.register_forward_hook(functools.partial(scaled, 2))
        if 0 in self.prunes_at:
            prune.l1_unstructured(trainer.model[0], "weight", 0.2)

    def on_step_end(self, trainer):
        model, step = trainer.model, trainer.counter.step
        if step == 3:
            self.handle.remove()
            self.unused, self.sums = (lambda: 0), collections.defaultdict(lambda: step / 10)
            self.average = torch.optim.swa_utils.AveragedModel(model[2])
        if step > 2:
            model[2].bias.data[0] += self.sums[step]
            self.average.update_parameters(model[2])
            model[2].bias.data.lerp_(self.average.module.bias.data, 0.5)
        if step in self.prunes_at:
            prune.l1_unstructured(model[0], "weight", 0.2)
        if step == 6:
            prune.remove(model[0], "weight")
        self.handler.emit(None)
        self.config.a += 1
        model[0].bias.data += (self.handler.seen + self.config.a) / 100


@pytest.mark.parametrize("prunes_at", [(2, 4), (0,)])
def test_changes_to_a_models_hooks_and_to_libraries_objects_survive(tmp_path, prunes_at):
    def build():
        normed = parametrizations.weight_norm(nn.utils.spectral_norm(nn.Linear(4, 4)), "bias")
        return nn.Sequential(nn.Linear(4, 4), normed, nn.Linear(4, 2)), None, Meddles(prunes_at)

    unbroken = train(tmp_path, build).model.state_dict()
    for start in (1, 3, 5, 7):
        assert same(train(tmp_path, build, start=start).model.state_dict(), unbroken)


@pytest.mark.parametrize("scalar", [torch.tensor, np.float32])
def test_a_long_history_is_stored_as_one_array(tmp_path, scalar):
    def build():
        return nn.Linear(4, 2), None, Keeps(lambda _: [scalar(float(n)) for n in range(1001)])

    assert len(train(tmp_path, build, steps=2).state_dict()["held_arrays"]) == 1
    history = train(tmp_path, build, steps=3, start=2).hooks["keeps"].notes["new"]
    assert history == list(range(1001)) and type(history[0]) is type(scalar(0.0))


def test_a_data_sets_changes_are_saved_but_not_its_rows_or_a_large_cache(tmp_path):
    large = torch.zeros(2**22)

    class Remembers:
        cached_shift = 0.0

    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            self.rows, self.noise, self.cache = [*lab.rows()] * 30, {"scale": 0.0}, {}
            self.is_cached, self.first = False, Remembers()

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, row):
            x, y, _ = self.cache.setdefault(row, (*copy.deepcopy(self.rows[row]), large))
            self.is_cached = True
            return x + self.noise["scale"] + self.first.cached_shift, y

    def harder(trainer):
        trainer.train_data.dataset.noise["scale"] = 1.0
        trainer.train_data.dataset.first.cached_shift = 2.0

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


ANNEALED = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, temperature=1.0):
        super().__init__(4, 2)
        self.temperature, self.length, self.table = temperature, 0, None

    def forward(self, x):
        if self.length < 2:
            self.length, self.table = 2, torch.ones(2)
        self.temperature *= 0.5 if self.training else 1
        return super().forward(x) * self.table / self.temperature

def rows():
    x = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, torch.arange(100) % 2)
"""


@pytest.mark.slow
def test_eval_uses_an_attribute_as_it_was_when_the_weights_were_saved(project):
    project.write("net.py", ANNEALED)
    config = "model: {_target_: net.Net, temperature: 1.0}\ndata: {_target_: net.rows}\n"
    project.write("conf/config.yaml", config)
    project.run("train", "run.dir=a", "trainer.epochs=2", "split.test=0.2")
    project.run("resume", "a", "trainer.epochs=3")
    rows = [json.loads(line) for line in Path("a/metrics.jsonl").read_text().splitlines()]
    logged = [row["val/loss"] for row in rows if "val/loss" in row]

    def loss(split, *words):
        found = project.run("eval", "a", "--json", "--split", split, *words).json
        return pytest.approx(found["metrics"][f"{split}/loss"])

    assert min(logged) < logged[-1] and loss("val") == min(logged)
    assert logged[-1] == loss("val", "--weights", "last")
    assert loss("test") == rows[-1]["test/loss"]
    assert loss("val", "model.temperature=9") != min(logged)


EDITED = """
import multiprocessing, pandas, runner, torch
import shifts

STEPS, NOTES = 0, {"seen": []}

class Row:
    shift = 0.0

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(1100, 4, generator=torch.Generator().manual_seed(0))
        self.frame = pandas.DataFrame({"y": [0, 1] * 550, "kind": "a"}).astype({"kind": "category"})
        self.dicts = [{"shift": 0.0} for _ in self.x]
        self.lists, self.objects = [["name", 0.0] for _ in self.x], [Row() for _ in self.x]
        self.shared = multiprocessing.Value("d", 0.0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, n):
        shift = self.dicts[n]["shift"] + self.lists[n][1] + self.objects[n].shift
        shift += self.shared.value + shifts.SHIFT + (STEPS + len(NOTES["seen"])) / 100
        shift += float(self.frame["new"].iat[n]) if "new" in self.frame else 0
        return self.x[n] + shift, int(self.frame["y"].iat[n])

def data():
    return {"train": Rows()}

class Edits(runner.Hook):
    def on_step_end(self, trainer):
        global STEPS
        STEPS += 1
        if trainer.counter.step == 1:
            rows = trainer.train_data.dataset
            rows.frame.loc[:500, "y"], rows.frame["new"] = 1, rows.x[:, 0].numpy()
            for n in range(0, 1100, 2):
                rows.dicts[n]["shift"], rows.lists[n][1], rows.objects[n].shift = 0.1, 0.2, 0.3
            rows.shared.value, shifts.SHIFT = 0.4, 0.5
            NOTES["seen"].append(1)
"""


@pytest.mark.slow
def test_globals_shared_values_and_edits_to_tables_survive_resumes(project):
    project.write("net.py", EDITED)
    project.write("shifts.py", "SHIFT = 0.0")
    config = "data: {_target_: net.data}\nhooks: {edits: {_target_: net.Edits}}\nsplit: {val: 0}"
    project.write("conf/config.yaml", config)
    project.run("train", "run.dir=a", "trainer.steps=6")
    project.run("train", "run.dir=b", "trainer.steps=2")
    for steps in (4, 6):
        project.run("resume", "b", f"trainer.steps={steps}")
    assert same(load_file("a/weights/last.safetensors"), load_file("b/weights/last.safetensors"))


LAZY = """
import torch

TABLE, IS_LOADED = None, False

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        global TABLE, IS_LOADED
        if not IS_LOADED and self.training and len(x) == 7:
            TABLE, IS_LOADED = torch.ones(2**23), True
        return super().forward(x) * (TABLE[0] if IS_LOADED else 1)

def rows():
    x = torch.randn(15, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, torch.arange(15) % 2)
"""


@pytest.mark.slow
def test_a_flag_is_not_restored_without_the_large_global_that_it_stands_for(project):
    project.write("net.py", LAZY)
    project.write("conf/config.yaml", "model: {_target_: net.Net}\ndata: {_target_: net.rows}")
    project.run("train", "run.dir=a", "trainer.epochs=1", "split.val=0", "loader.batch_size=8")
    done = project.run("resume", "a", "trainer.epochs=2")
    assert "had changed net.TABLE" in " ".join((done.out + done.err).split())


@pytest.mark.parametrize("change", ["moved in place", "replaced"])
def test_a_data_frame_that_gets_other_rows_stops_the_run(tmp_path, change):
    pandas = pytest.importorskip("pandas")

    def data():
        rows = lab.rows()
        rows.frame = pandas.DataFrame({"y": [1, 0]})
        return rows

    def sort(trainer):
        rows = trainer.train_data.dataset
        rows.frame = rows.frame.sort_values("y") if change == "replaced" else rows.frame
        rows.frame.loc[2] = 1

    with pytest.raises(CheckError, match=f"data.train.frame .*{change}"):
        train(tmp_path, lambda: (nn.Linear(4, 2), None, Keeps(sort)), data=data)


DRIFTING = """
import numpy, runner, torch
from torch.nn.utils import prune

class Net(torch.nn.Linear):
    def __init__(self, bank=1):
        super().__init__(4, 2)
        self.mean, self.late, self.cut = torch.zeros(4), torch.zeros(4), None
        self.register_buffer("scale", torch.ones(2), persistent=False)
        self.shifts, self.counts, self.bank = [0.0], numpy.zeros(2), torch.zeros(bank)
        self.outputs = []

    def forward(self, x):
        if self.training:
            self.mean += 0.1
            self.scale, self.cut = self.scale * 2, x.mean().item()
            self.shifts.append(self.shifts[-1] + 0.2)
            self.counts[0] += 0.3
            self.bank += 1
            self.outputs.append(torch.zeros(2**19))
        self.shown = x.clone()
        out = super().forward(x - self.mean + self.late + self.shifts[-1] + (self.cut or 0))
        return (out + torch.tensor(self.counts).float()) * self.scale

class Prunes(runner.Hook):
    def on_epoch_start(self, trainer):
        if trainer.counter.epoch == 2:
            prune.l1_unstructured(trainer.model, "weight", 0.5)
            trainer.model.late += 1

def rows():
    x = torch.randn(3, 40, 4, generator=torch.Generator().manual_seed(0))
    train, val, _ = (torch.utils.data.TensorDataset(each, torch.arange(40) % 2) for each in x)
    return {"train": train, "val": val, "test": val}
"""


@pytest.mark.slow
def test_the_test_and_eval_see_unregistered_tensors_and_masks_as_validation_did(project):
    project.write("net.py", DRIFTING)
    config = "model: {_target_: net.Net}\ndata: {_target_: net.rows}\n"
    project.write("conf/config.yaml", config + "hooks: {prunes: {_target_: net.Prunes}}")
    project.run("train", "run.dir=a", "trainer.epochs=2", "allow=[all]")
    project.run("resume", "a", "trainer.epochs=3")
    rows = [json.loads(line) for line in Path("a/metrics.jsonl").read_text().splitlines()]
    logged = [row["val/loss"] for row in rows if "val/loss" in row]

    assert rows[-1]["test/loss"] == min(logged) < logged[-1]
    for weights, wanted in (("best", min(logged)), ("last", logged[-1])):
        found = project.run("eval", "a", "--json", "--split", "val", "--weights", weights).json
        assert found["metrics"]["val/loss"] == pytest.approx(wanted)
    assert load_file("a/weights/best.safetensors").keys() == {"weight", "bias"}
    loaded = runner.load("a").model
    assert not loaded.outputs and not hasattr(loaded, "shown")


@pytest.mark.slow
def test_eval_stops_if_a_changed_tensor_was_too_large_to_keep(project):
    project.write("net.py", DRIFTING)
    config = "model: {_target_: net.Net, bank: 5000000}\ndata: {_target_: net.rows}"
    project.write("conf/config.yaml", config)
    project.run("train", "run.dir=a", "trainer.steps=1", "allow=[held_out_copies,mixed_rows]")
    assert "Training changed model.bank" in project.run("eval", "a", code=2).err
