"""A large model's best weights wait on disk. That must change nothing that is stored."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import runner
from runner.hooks import Checkpoint
from runner.store import snapshot
from runner.store.snapshot import SharedCopies
from runner.store.weights import write_tensors


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["task.ema=0.5"]])
def test_a_resumed_run_stores_what_one_with_all_in_memory_does(project, monkeypatch, more):
    # So high a rate leaves the best weights behind the last ones.
    words = ["optimizer.lr=0.3", "split.test=0.2", "monitor.mode=max", *more]
    whole = runner.train([*words, "trainer.epochs=5", "run.dir=whole"], quiet=True)
    assert whole.best["step"] < whole.steps * 3 / 5
    monkeypatch.setattr(snapshot, "LARGE", 0)
    monkeypatch.setattr(snapshot, "_CHUNK", 1000)
    runner.train([*words, "trainer.epochs=3", "run.dir=parts"], quiet=True)
    parts = runner.resume("parts", ["trainer.epochs=5"], quiet=True)
    assert parts.metrics == whole.metrics
    for which in ("best", "last"):
        assert project.weights("parts", which) == project.weights("whole", which)


def test_a_trainers_state_holds_real_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "LARGE", 0)
    data = TensorDataset(torch.randn(8, 3), torch.arange(8) % 2)
    saver, monitor = Checkpoint(tmp_path), runner.Monitor("val/loss", "max")
    trainer = runner.Trainer(nn.Linear(3, 2), hooks={"saver": saver}, monitor=monitor, device="cpu")
    trainer.fit(data, data, epochs=3)
    assert isinstance(saver.best["weight"], snapshot.Spilled)
    best = trainer.state_dict()["hooks"]["saver"]["best"]
    assert torch.equal(best["weight"], load_file(tmp_path / "weights/best.safetensors")["weight"])


def test_the_library_reads_a_streamed_file(tmp_path):
    tensors = {
        "odd": torch.tensor([True, False, True]),
        "half": torch.randn(3, 5).bfloat16(),
        "one": torch.tensor(2.5, dtype=torch.float64),
        "none": torch.ones(0, 2),
    }
    state = dict(tensors)
    snapshot.spill(state, tmp_path)
    write_tensors(tmp_path / "file", state | {"kept": torch.arange(3)}, {"a": "é"})
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors | {"kept": torch.arange(3)})
    torch.testing.assert_close(copy.deepcopy(state), tensors)


def test_a_copy_is_shared_only_while_every_bit_is_the_same():
    copies, tensor = SharedCopies(), torch.zeros(2**18)
    first = copies(tensor)
    assert copies(tensor.detach()) is first
    tensor.data[7] = -0.0
    assert copies(tensor)[7].signbit() and not first[7].signbit()
