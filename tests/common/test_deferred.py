"""Deferred tensors against an ordinary build from the same seed."""

import copy

import pytest
import torch
from torch import nn

from runner.common.tensors import deferred
from runner.distributed.fsdp import build_deferred, make_real, warn_if_held_whole
from runner.errors import RunnerWarning
from runner.graph import summarize_call
from runner.store.weights import read_weights, write_weights

WIDE = 128


def started(start):
    def build():
        model = nn.Sequential(nn.Linear(WIDE, 2 * WIDE), nn.Linear(2 * WIDE, WIDE))
        with torch.no_grad():
            for layer in model:
                start(layer.weight)
        return model

    return build


def tied():
    model = nn.Sequential(nn.Embedding(200, WIDE, padding_idx=3), nn.Linear(WIDE, 200))
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.ones(WIDE, WIDE).tril())
    return model


def copied_then_changed():
    first = nn.Linear(WIDE, WIDE)
    second = copy.deepcopy(first)
    second.weight.data.mul_(2)
    first.weight.data += second.weight.data
    return nn.Sequential(first, second)


def with_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return nn.ParameterList([torch.rand(WIDE, WIDE) / 3])
    finally:
        torch.set_default_dtype(torch.float32)


DEFERRED = {
    "transformer": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(WIDE, 2, WIDE, batch_first=True), 2
    ),
    "lstm": lambda: nn.LSTM(WIDE, WIDE),
    "tied": tied,
    "copied": copied_then_changed,
    "default dtype": with_default_dtype,
    "converted": lambda: nn.Linear(WIDE, WIDE).to(torch.bfloat16),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDE, WIDE)),
    "orthogonal": started(nn.init.orthogonal_),
    "truncated": started(nn.init.trunc_normal_),
    "eye": started(nn.init.eye_),
    "from its values": started(lambda w: w.div_(w.std().item())),
    "in parts": started(lambda w: [part.normal_(n) for n, part in enumerate(w.chunk(4))]),
    "own generator": started(lambda w: w.normal_(generator=torch.Generator().manual_seed(1))),
    "new data": started(lambda w: setattr(w, "data", torch.randn(w.shape[::-1]).T)),
}
WHOLE = {
    "through numpy": started(lambda w: w.detach().numpy().fill(3)),
    "from numpy": started(lambda w: w.copy_(torch.from_numpy(torch.rand(w.shape).numpy()))),
    "row by row": started(lambda w: [row.normal_() for row in w]),
    "shared storage": started(lambda w: w.set_(torch.randn(w.shape))),
    "data of an ordinary one": lambda: nn.ParameterList(
        [setattr(w := nn.Parameter(torch.empty(0)), "data", torch.randn(WIDE, WIDE)) or w]
    ),
}


def assert_builds_alike(build, inspect):
    def seeded():
        torch.manual_seed(0)
        return build()

    wanted, next_draw = seeded(), torch.rand(1)
    model = build_deferred(seeded)
    inspect(model)
    make_real(model.modules())
    assert torch.rand(1) == next_draw
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    assert len(list(model.parameters())) == len(list(wanted.parameters()))
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", DEFERRED)
def test_weights_take_no_memory_and_get_the_values_of_an_ordinary_build(name):
    def inspect(model):
        large = [weight for weight in model.parameters() if weight.numel() >= WIDE**2]
        assert large and all(map(deferred.is_deferred, large))

    assert_builds_alike(DEFERRED[name], inspect)


@pytest.mark.parametrize("name", WHOLE)
def test_what_cannot_be_deferred_is_built_whole_with_a_warning(name):
    with pytest.warns(RunnerWarning, match="built whole"):
        assert_builds_alike(WHOLE[name], warn_if_held_whole)


def test_a_summary_is_the_same_and_undoes_writes_and_leaves_the_weights_deferred():
    def build():
        return nn.Sequential(nn.Embedding(200, WIDE, max_norm=1), DEFERRED["transformer"]())

    def inspect(model):
        with torch.random.fork_rng():
            rows = torch.arange(6).view(2, 3)
            assert summarize_call(model, rows) == summarize_call(build(), rows)
        warn_if_held_whole(model)
        assert deferred.is_deferred(model[0].weight)

    assert_builds_alike(build, inspect)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_a_file_is_loaded_without_being_held(tmp_path, name):
    saved, path = tied().state_dict(), tmp_path / name
    torch.save(saved, path) if path.suffix == ".pt" else write_weights(path, saved, 0)
    model = build_deferred(tied)
    model.load_state_dict(read_weights(path, lazily=True))
    assert deferred.is_deferred(model[0].weight)
    make_real(model.modules())
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
