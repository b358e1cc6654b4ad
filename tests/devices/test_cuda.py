"""What must hold on a GPU. `scripts/check_gpu.py --stand-in` runs these tests without one."""

import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import warnings
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

import runner
from runner.common import findings
from runner.common.tensors.devices import map_tensors
from runner.data.array_data import ArrayData
from runner.distributed.ranks import Ranks
from runner.graph import summarize_call, untouched
from runner.loading import LoadOptions, added_workers, make_loader
from runner.optim.muon import Float32Muon

NAME = "standin" if hasattr(torch, "standin") else "cuda"
cuda, ON = getattr(torch, NAME), f"trainer.device={NAME}"
pytestmark = pytest.mark.skipif(not cuda.is_available(), reason="needs a GPU")
outside, CACHE, BUFFER, level = SimpleNamespace(), {}, np.zeros(5000), 0
GENERATOR = np.random.RandomState()
READERS = torch.zeros(2).share_memory_().numpy().data
"""The latest row that this process read, and that a worker did. The loader can't see it change."""


@pytest.fixture
def gpu():
    return torch.device(NAME, 0)


@contextmanager
def noting_waits():
    """Gives a list, which afterwards has each wait for the device in the block."""
    found = []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            cuda.set_sync_debug_mode("default")
    found += [f"{e.filename}:{e.lineno}" for e in said if "synchronizing CUDA" in str(e.message)]


class Waits(runner.Hook):
    """Notes the waits from the end of the second step to the end of the third."""

    not_saved = ("_noting", "found")

    def on_step_end(self, trainer):
        if trainer.counter.step == 2:
            self._noting = noting_waits()
            Waits.found = self._noting.__enter__()
        elif trainer.counter.step == 3:
            self._noting.__exit__(None, None, None)


WATCHED = [ON, f"hooks.waits._target_={__name__}.Waits", "trainer.steps=4"]


def points(rows=64, width=5):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x[:, :3].argmax(1))


def test_resident_and_copied_batches_are_those_of_the_cpu(gpu):
    x, y = torch.randn(300, 999), torch.arange(300)
    expected = list(make_loader(TensorDataset(x, y), LoadOptions()).micro_batches(1))
    rows = list(zip(x, y, strict=True))
    for data in (TensorDataset(x, y), ArrayData((x.numpy(), y.numpy())), rows):
        found = list(make_loader(data, LoadOptions(device=gpu), of_samples=True).micro_batches(1))
        assert found[0][0][0].device == gpu
        torch.testing.assert_close(found, expected, check_device=False)


def with_positions(samples):
    return torch.stack(samples), torch.arange(9000).expand(len(samples), -1)


@pytest.mark.parametrize(("workers", "task_moves"), [(0, False), (1, False), (1, True)])
def test_an_expanded_tensor_is_pinned_and_copied_without_a_wait(gpu, workers, task_moves):
    where = {"device": torch.device("cpu"), "model_device": gpu} if task_moves else {"device": gpu}
    options = LoadOptions(4, workers=workers, collate=with_positions, **where)
    loader = make_loader(Rows(4), options)
    with noting_waits() as waits:
        [((_, positions), _)] = loader.micro_batches(0)
        positions = positions.to(gpu, non_blocking=True)
    loader.close()
    assert waits == []
    assert positions.cpu().equal(torch.arange(9000).expand(4, -1))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_step_does_not_wait_for_the_device(precision):
    settings = {"accumulate": 2, "clip_norm": 1.0, "precision": precision, "device": NAME}
    trainer = runner.Trainer(nn.Linear(5, 3), hooks=[Waits()], **settings)
    trainer.fit(points(640), steps=4)
    assert (trainer.status, Waits.found) == ("finished", [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_does_not_wait_for_the_device(gpu, dtype):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(gpu, dtype)
    optimizer = Float32Muon(model.parameters(), model)
    model(torch.ones(2, 4, dtype=dtype, device=gpu)).sum().backward()
    optimizer.step()
    with noting_waits() as waits:
        optimizer.step()
    assert waits == []


@pytest.mark.skipif(NAME == "cuda" and cuda.device_count() < 2, reason="needs two GPUs")
def test_ddp_sums_sparse_gradients_and_a_step_does_not_wait(tmp_path):
    command = [sys.executable, Path(__file__).with_name("ranks_lab.py")]
    ranks = [subprocess.Popen([*command, rank], cwd=tmp_path) for rank in "01"]
    try:
        assert [each.wait(120) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()


def frozen_net():
    backbone = nn.Sequential(nn.Conv2d(1, 256, 3), nn.Conv2d(256, 32, 6), nn.Flatten())
    return nn.Sequential(backbone.requires_grad_(False), nn.Linear(32, 10))


def test_a_cached_frozen_part_waits_only_to_recognise_its_rows(project, capsys):
    rows = [f"data._target_={__name__}.pictures", "loader.batch_size=8"]
    runner.train([*WATCHED, f"model._target_={__name__}.frozen_net", *rows])
    assert "the frozen part is computed once" in "".join(capsys.readouterr())
    assert len(Waits.found) == 2  # For the inputs, and for the checksums of all the weights.


def pictures():
    return TensorDataset(torch.rand(40, 1, 8, 8), torch.arange(40) % 10)


def test_a_resumed_run_with_dropout_follows_an_unbroken_one(project):
    settings = [ON, "model.dropout=0.3", "task.ema=0.9", "loader.batch_size=512"]
    unbroken = runner.train([*settings, "trainer.epochs=2"], quiet=True)
    runner.train([*settings, "trainer.epochs=1", "run.dir=run"], quiet=True)
    resumed = runner.resume("run", ["trainer.epochs=2"], quiet=True)
    assert resumed.metrics["val/loss"] == pytest.approx(unbroken.metrics["val/loss"], rel=1e-5)


class Odd(nn.Linear):
    def __init__(self, kind):
        super().__init__(5, 3)
        self.kind = kind

    def forward(self, x):
        if self.kind == "noise":
            x = x + torch.randn(x.shape).to(x.device)
        elif self.kind == "scalar":  # Recording this would succeed, with one draw for all steps.
            x = x * torch.rand(())
        elif self.kind == "waiting":
            x = x + torch.linalg.eigvalsh(x.T @ x) / 100
        return super().forward(x)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("plain", None), ("noise", "on the CPU"), ("scalar", "on the CPU"), ("waiting", "waits")],
)
def test_a_compiled_step_follows_the_eager_one_with_or_without_a_graph(kind, reason, recwarn):
    def train(compile):
        torch.manual_seed(0)
        trainer = runner.Trainer(model := Odd(kind), device=NAME, compile=compile)
        trainer.fit(points(), steps=8, batch_size=8)
        return model.weight.cpu()

    stream = cuda.current_stream()
    torch.testing.assert_close(train("step"), train(False), rtol=0, atol=1e-5)
    said = [str(each.message) for each in recwarn if each.category is runner.errors.RunnerWarning]
    assert [reason in text for text in said] == ([True] if reason else [])
    assert cuda.current_stream() == stream


def test_trial_passes_keep_no_copy_of_the_model_on_the_device(gpu):
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(6))).to(gpu)
    model[:3].requires_grad_(False)
    x, before = torch.ones(1, 600, device=gpu), model[5].weight.cpu()
    model(x)  # cuBLAS takes its workspace.
    cuda.reset_peak_memory_stats()
    with noting_waits() as waits:
        summarize_call(model, x)
    with untouched(model):
        model[5].weight.data.zero_()
    assert cuda.max_memory_allocated() - cuda.memory_allocated() < 2 * before.nbytes
    assert len(waits) < 3 * 3 + 6 + 3 * 3  # The frozen weights aren't copied to the host either.
    assert model[5].weight.cpu().equal(before)


def convolving():
    return nn.Sequential(nn.Conv2d(1, 10, 8), nn.Flatten())


def test_tf32_is_as_torch_or_the_user_left_it_unless_the_config_says(project, request):
    def train(*words):
        model = f"model._target_={__name__}.convolving"
        run = runner.train([ON, model, "trainer.steps=1", "trainer.limit_val_batches=1", *words])
        is_last = "true" in Path(run.dir, "run.json").read_text().split('"channels_last":')[-1][:6]
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, is_last

    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    has_tf32 = cuda.is_tf32_supported()
    assert train("trainer.tf32=false") == ("highest", False, False)
    assert train() == ("highest", True, has_tf32)
    torch.set_float32_matmul_precision("medium")
    assert train() == ("medium", True, has_tf32)


class Rows(torch.utils.data.Dataset):
    """A user's data set, which notes the processes that read it."""

    def __init__(self, count=12):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        READERS[bool(get_worker_info())] = row
        return torch.tensor([self.value(row)], dtype=torch.float32)

    def value(self, row):
        return row + np.random.random()


class Counting(Rows):
    reads = 0

    def value(self, row):
        self.reads += 1
        return row


class Caching(Rows):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def value(self, row):
        return self.cache.setdefault(row, np.random.random())


class OnDevice(Rows):
    def value(self, row):
        return float(torch.full((), row, device=NAME))


class Failing(Rows):
    def value(self, row):
        if row == 9 and get_worker_info():
            raise OSError("No space left on device")
        return row


class WithGlobalGenerator(Rows):
    def value(self, row):
        return GENERATOR.random()


class WithDescriptor(Rows):
    def value(self, row):
        return os.pread(outside.descriptor, 1, row)[0]


class ByProcess(Rows):
    def value(self, row):
        return bool(get_worker_info())


class LateCounting(Rows):
    late = 0

    def value(self, row):
        self.late += row > 5
        return self.late


class GlobalCaching(Rows):
    def value(self, row):
        return CACHE.setdefault(row, np.random.random())


class Memoising(Rows):
    @cache  # noqa: B019
    def value(self, row):
        return np.random.random()


class Streaming(Rows):
    def __init__(self):
        super().__init__()
        self.stream = (n // 9 for n in range(99))

    def value(self, row):
        return next(self.stream)


class Querying(Rows):
    def __init__(self):
        super().__init__()
        self.base = sqlite3.connect(":memory:")

    def value(self, row):
        return self.base.execute("select ?", [row]).fetchone()[0]


class Drawing(Rows):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng()

    def value(self, row):
        return self.generator.random()


@pytest.fixture
def load(gpu, monkeypatch, tmp_path):
    """Gives an epoch's rows, what was decided, and whether a worker read the last row."""
    monkeypatch.setattr(added_workers, "_SECONDS_TO_START", 0)
    monkeypatch.setattr(added_workers, "_SECONDS_TO_SEND", 0)
    monkeypatch.setattr(added_workers, "usable_cores", lambda: 2)
    (tmp_path / "rows").write_bytes(bytes(range(12)))

    def load(data, **changes):
        usual = {"adds_workers": True, "may_change": False, "device": gpu}
        GENERATOR.seed(0)
        said = []
        READERS[1] = 0
        CACHE.clear()
        with (tmp_path / "rows").open("rb", 0) as file, findings.allow(say=said.append):
            outside.descriptor = file.fileno()
            loader = make_loader(data, LoadOptions(2, shuffle=False, **usual | changes))
            batches = [batch for batch, _ in loader.micro_batches(0)]
        return map_tensors(batches, Tensor.tolist), "".join(said), READERS[1] == 11

    return load


@pytest.mark.parametrize(
    ("kind", "decision"),
    [
        (Rows, "1 worker"),
        (Counting, "changes its attributes"),
        (Caching, "changes its attributes"),
        (Drawing, "1 worker"),
        (LateCounting, "changes its attributes"),
        (GlobalCaching, "changes its attributes"),
        (Memoising, "a cache"),
        (Streaming, "an iterator"),
        (Querying, "a file"),
        (WithGlobalGenerator, "a random generator"),
        (WithDescriptor, "Bad file descriptor"),
        (ByProcess, "other values"),
        (OnDevice, "CUDA"),
        (Failing, "No space left"),
    ],
)
def test_added_workers_change_no_batch(load, kind, decision):
    batches, said, is_by_worker = load(kind())
    assert batches == load(kind(), adds_workers=False)[0]
    assert decision in said
    assert is_by_worker or kind is not Rows


class Unsharded(IterableDataset):
    def __iter__(self):
        return map(Rows().__getitem__, range(12))


def test_workers_are_added_only_where_they_are_safe_and_fit(load, monkeypatch):
    assert not load(Unsharded())[2]
    assert not load(DataLoader(Rows(), 2))[2]
    assert not load(Rows(), may_change=True)[2]
    assert not load(Rows(), device=torch.device("cpu"))[2]
    (shared := Ranks()).local_size = 2
    assert "no core is free" in load(Rows(), ranks=shared)[1]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "/dev/shm is too small" in load(Rows())[1]
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert load(Rows())[1:] == ("", False)


@pytest.mark.needs("vision")
def test_augmented_images_are_the_same_from_added_workers(load):
    from runner.domains.vision.augment import augmented
    from runner.domains.vision.transforms import Normalise

    pixels = torch.randint(256, (12, 3, 8, 8), dtype=torch.uint8), torch.arange(12)
    data = ArrayData(pixels, transform=Normalise([0.5], [0.2]))
    data = augmented(data, ["resized_crop", "flip", "erase"])
    batches, said, _ = load(data)
    assert "1 worker" in said
    assert load(data, workers=1, split="val")[0] == load(data, split="val")[0]
    assert batches == load(data, adds_workers=False)[0] == load(data, device=torch.device("cpu"))[0]


class Labelled(Rows):
    def __getitem__(self, row):
        return super().__getitem__(row), row % 2


class Curriculum(Labelled):
    stage = 0

    def value(self, row):
        return row * (level + self.stage + BUFFER[row])


class ByGlobal(nn.Linear):
    def forward(self, x):
        global level
        level += self.training
        return super().forward(x)


class ByClass(nn.Linear):
    def forward(self, x):
        Curriculum.stage += self.training
        return super().forward(x)


class ByBuffer(nn.Linear):
    def forward(self, x):
        BUFFER[:] += self.training
        return super().forward(x)


@pytest.mark.usefixtures("load")
@pytest.mark.parametrize(
    ("model", "cause"), [("ByGlobal", "level"), ("ByClass", "__class__"), ("ByBuffer", "BUFFER")]
)
def test_a_model_that_changes_its_data_trains_as_without_workers(project, capsys, model, cause):
    def train(*more):
        global level
        level = Curriculum.stage = BUFFER[:] = 0
        words = [f"data._target_={__name__}.Curriculum", "data.count=40", "loader.batch_size=4"]
        words += [f"model._target_={__name__}.{model}", "model.in_features=1"]
        words += ["model.out_features=2"]
        return runner.train([ON, *words, "trainer.epochs=1", *more]).metrics["val/loss"]

    assert train() == train("loader.workers=0")
    assert cause in "".join(capsys.readouterr())


@pytest.mark.usefixtures("load")
def test_a_run_gets_workers_by_default_and_resumes_on_a_machine_without(project, capsys):
    words = [ON, f"data._target_={__name__}.Labelled", "data.count=40", "loader.batch_size=8"]
    words += ["allow=[augmented_held_out]", "model.hidden=[4]"]
    alone = runner.train([*words, "trainer.epochs=2", "loader.workers=0"], quiet=True)
    runner.train([*words, "trainer.epochs=1", "run.dir=run"])
    assert "train data is loaded by 1 worker" in "".join(capsys.readouterr())
    added_workers.usable_cores = lambda: 1
    resumed = runner.resume("run", ["trainer.epochs=2"], quiet=True)
    assert resumed.metrics["val/loss"] == alone.metrics["val/loss"]
