import contextlib
import copy
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from runner.graph import summarize_call, untouched


class Restless(nn.Module):
    """Changes all that it can, in either mode."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, max_norm=0.5)
        self.lazy = nn.LazyLinear(4)
        self.norm = nn.LazyBatchNorm1d()
        self.spectral = parametrizations.spectral_norm(nn.Linear(4, 4))
        self.frozen = nn.Dropout(0.5).eval()
        self.rnn = nn.GRU(4, 4)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("rebound", torch.zeros(1), persistent=False)
        self.register_buffer("grown", torch.zeros(1))
        self.register_buffer("links", torch.eye(4).to_sparse())
        self.calls, self.history, self.array = 0, [], np.zeros(1)
        self.state = SimpleNamespace(cache={"sum": torch.zeros(1)})
        self.generator, self.numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)
        self.fails = False

    def forward(self, ids):
        self.calls += 1
        self.history.append(1)
        self.array += 1
        self.state.cache["sum"] += 1
        self.seen += 1
        self.links.mul_(1.5)
        self.rebound = self.rebound + 1
        self.grown.resize_(self.calls + 1).fill_(1)
        self.table.weight.data.mul_(0.9)
        if not hasattr(self, "offset"):
            self.offset = torch.randn(4)
        ids.add_(1).remainder_(5)
        noise = random.random() + np.random.rand() + self.numpy.random() + self.array[0]
        noise = noise + torch.rand(1, generator=self.generator) + self.state.cache["sum"]
        noise = noise + self.seen + self.rebound + self.grown.sum() + len(self.history)
        x = self.rnn(self.frozen(self.spectral(self.norm(self.lazy(self.table(ids))))))[0]
        if self.fails:
            raise KeyError("mistake")
        return (x + self.offset) @ self.links.to_dense() * noise * torch.rand(1)


def train(before):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    model, ids = Restless(), torch.arange(5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for _ in range(3):
        before(model, ids)
        losses.append(model(ids).square().mean())
        losses[-1].backward()
        before(model, ids)
        optimizer.step()
        optimizer.zero_grad()
    return losses, dict(model.state_dict())


def fail(model, ids):
    model.fails = True
    with pytest.raises(KeyError, match="mistake"):
        summarize_call(model, ids)
    model.fails = False


def trial_step(model, ids):
    with untouched(model, ids):
        model.train()(ids).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()


@pytest.mark.parametrize("probe", [summarize_call, fail, trial_step])
def test_training_gives_the_same_bits(probe):
    torch.testing.assert_close(train(probe), train(lambda *_: None), rtol=0, atol=0)


@pytest.mark.parametrize("width", [4, 5], ids=["works", "fails"])
def test_nothing_remains_on_the_modules_or_in_torch(width):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout().eval())
    before = [copy.copy(vars(module)) for module in model.modules()]
    script_call = vars(torch.jit.ScriptFunction)["__call__"]
    with pytest.raises(RuntimeError) if width == 5 else contextlib.nullcontext():
        summarize_call(model, torch.ones(1, width))
    assert [vars(module) for module in model.modules()] == before
    assert pickle.loads(pickle.dumps(model))(torch.ones(2, 4)).requires_grad
    assert torch.backends.mha.get_fastpath_enabled()
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert vars(torch.jit.ScriptFunction)["__call__"] is script_call


def test_a_users_hooks_run_and_stay():
    model = nn.Linear(4, 2)
    model.register_forward_hook(lambda module, args, output: output.sum(1))
    graph = summarize_call(model, torch.ones(3, 4))
    assert graph["operators"] == {"linear": 1, "sum": 1}
    assert graph["nodes"][0]["output_shapes"] == [list(model(torch.ones(3, 4)).shape)] == [[3]]


def test_autocast_still_trains_afterwards():
    model, x = nn.Linear(4, 2), torch.ones(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert summarize_call(model, x)["operators"] == {"linear": 1}
        model(x).sum().backward()
    assert torch.equal(model.weight.grad, torch.full((2, 4), 3.0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_modules_buffers_and_mode_come_back():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))
    state = copy.deepcopy(model.state_dict())
    with untouched(model):
        model(torch.randn(3, 2))
        model.eval()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


def test_expanded_and_inference_tensors_come_back():
    base = torch.zeros(1, 3)
    with torch.inference_mode():
        frozen = torch.zeros(2)
    with untouched(nn.Identity(), base.expand(2, 3), frozen), torch.inference_mode():
        base += 1
        frozen += 1
    assert base.sum() == frozen.sum() == 0


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_a_sparse_tensor_is_written_only_if_it_changed(layout):
    matrix = torch.eye(3).to_sparse(layout=layout)
    version = matrix._version
    with untouched(nn.Identity(), matrix):
        pass
    assert matrix._version == version
    with untouched(nn.Identity(), matrix):
        matrix.values().mul_(2)
    assert torch.equal(matrix.to_dense(), torch.eye(3))
