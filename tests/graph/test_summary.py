import contextlib
import dataclasses
import functools
import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from runner.graph import summarize, summarize_call


class Net(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def layer(graph, scope):
    return next(node for node in graph["nodes"] if node["scope"].endswith(scope))


def test_sequential():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    model[0].requires_grad_(False)
    graph = summarize_call(model, torch.ones(5, 4))
    assert json.loads(json.dumps(graph, allow_nan=False)) == graph
    assert (graph["total_operators"], graph["operators"]) == (3, {"linear": 2, "relu": 1})
    assert (graph["total_layers"], graph["layers"]) == (
        4,
        {"Sequential": 1, "Linear": 2, "ReLU": 1},
    )
    assert (graph["parameters"], graph["trainable"], graph["macs"]) == (58, 18, 48)
    assert layer(graph, "Sequential[model]/Linear[0]/linear")["output_shapes"] == [[5, 8]]
    assert (graph["unused"], graph["not_counted"]) == ([], {})


def assign(x):
    x = x.clone()
    x[0] = 1
    x += 1
    x *= 2
    x /= 2
    x **= 2
    return x.add_(1).relu_()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x: torch.relu(x @ x) + x, {"matmul": 1, "relu": 1, "add": 1}),
        (
            lambda x: (1 + x, 1 - x, 2 * x, 2 / x, 2**x),
            dict.fromkeys(["add", "sub", "mul", "div", "pow"], 1),
        ),
        (lambda x: (x // 2, 2 // x, x % 2, 2 % x), {"floor_divide": 2, "remainder": 2}),
        (
            lambda x: ~((x > 0) & (-x == 1)),
            dict.fromkeys(["gt", "neg", "eq", "bitwise_and", "bitwise_not"], 1),
        ),
        (assign, {"clone": 1, "setitem": 1, "add": 2, "mul": 1, "div": 1, "pow": 1, "relu": 1}),
        (lambda x: (x.size(0), x.shape, x.dtype, x.dim(), len(x), x.numel(), x.data, repr(x)), {}),
        (lambda x: x.T[0].view(x.size(0), -1), {"transpose": 1, "getitem": 1, "view": 1}),
        (lambda x: F.max_pool1d(x, 2, return_indices=True), {"max_pool1d": 1}),
        (lambda x: torch.ops.aten.add.Tensor(x, x), {"add": 1}),
        (lambda x: x.sin() if x.sum().item() > 0 else x.cos(), {"sum": 1, "sin": 1}),
    ],
)
def test_operators_go_by_the_authors_names(body, expected):
    graph = summarize_call(Net(lambda self, x: body(x)), torch.ones(3, 3))
    assert graph["operators"] == expected
    assert graph["not_counted"] == {}


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (nn.LSTM(4, 3), (5, 2, 4), {"lstm": 1}),
        (nn.GRU(4, 3), (5, 4), {"gru": 1}),
        (nn.RNN(4, 3), (5, 2, 4), {"rnn": 1}),
        (nn.LSTMCell(4, 3), (2, 4), {"lstm_cell": 1}),
        (nn.BatchNorm1d(4), (1, 4), {"batch_norm": 1}),
        (nn.ReLU(inplace=True), (1, 4), {"relu": 1}),
    ],
)
def test_a_torch_layer_is_one_operator(model, shape, expected):
    assert summarize_call(model, torch.ones(shape))["operators"] == expected


def test_attention_inside_an_encoder_in_eval_mode():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.tensor([[False] * 3 + [True] * 2] * 2)
    graph = summarize_call(
        nn.TransformerEncoder(block, 3).eval(), torch.ones(2, 5, 8), src_key_padding_mask=padding
    )
    assert graph["operators"] == {
        "linear": 12, "dropout": 9, "add": 6, "layer_norm": 6,
        "scaled_dot_product_attention": 3, "relu": 3,
    }  # fmt: skip
    assert graph["macs"] == 3 * 5 * (4 * 8 * 8 + 2 * 8 * 16 + 2 * 5 * 8)
    assert graph["unused"] == []


def test_a_module_that_runs_six_times_is_one_layer():
    graph = summarize_call(nn.Sequential(*[nn.Linear(4, 4)] * 6), torch.ones(2, 4))
    assert (graph["layers"]["Linear"], graph["operators"]) == (1, {"linear": 6})
    assert (graph["parameters"], graph["macs"], layer(graph, "Linear[0]")["calls"]) == (20, 96, 6)


def test_a_module_shared_by_two_parents():
    shared = nn.Linear(4, 4)
    graph = summarize_call(
        nn.Sequential(nn.Sequential(shared), nn.Sequential(shared, shared)), torch.ones(2, 4)
    )
    second = layer(graph, "Sequential[1]/Linear[0]")
    assert (second["calls"], second["total_calls"], second["macs"]) == (2, 3, 32)
    assert (second["parameters"], second["shared_parameters"]) == (0, 20)
    assert (graph["total_layers"], graph["parameters"]) == (4, 20)


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 100, bias=False))
    model[1].weight = model[0].weight
    graph = summarize_call(model, torch.zeros(2, 3, dtype=torch.long))
    assert graph["parameters"] == graph["nodes"][0]["parameters"] == 1600
    assert layer(graph, "Linear[1]")["parameters"] == 0


def test_unused_modules_are_listed_apart():
    model = Net(
        lambda self, x: self.experts[int(x.sum() > 0)](x) + self.table.weight,
        experts=nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]),
        table=nn.Embedding(1, 2),
        spare=nn.Sequential(nn.Linear(2, 1)),
        original_module=nn.Linear(2, 2),  # Kept on purpose, so it isn't listed.
    )
    graph = summarize_call(model, torch.ones(1, 2))
    assert graph["layers"] == {"Net": 1, "Linear": 1}
    assert layer(graph, "Linear[experts.1]")["calls"] == 1
    assert [(m["name"], m["parameters"]) for m in graph["unused"]] == [
        ("Linear[experts.0]", 6),
        ("Sequential[spare]", 3),
    ]


def test_the_dropout_that_attention_applies_itself_is_not_unused():
    def attend(self, x):
        rate = self.dropout.p * self.training
        return F.scaled_dot_product_attention(x, x, x, dropout_p=rate)

    def unused(**more):
        attention = Net(attend, dropout=nn.Dropout(), **more)
        model = Net(lambda self, x: self.attention(x), attention=attention, spare=nn.Dropout())
        return [each["path"] for each in summarize_call(model, torch.ones(1, 2, 4))["unused"]]

    assert unused() == ["spare"]
    assert "attention.forgotten" in unused(forgotten=nn.Dropout())


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 2), nn.Linear(2, 4)

    def encode(self, x):
        return self.first.forward(x).tanh()

    def last_layer(self):
        return self.second

    def forward(self, x):
        return self.last_layer()(self.encode(x))


def test_only_what_runs_inside_the_model_counts():
    model, x = Coder(), torch.ones(3, 4)
    graph = summarize(model, lambda: nn.MSELoss()(model(x * 2), model(x)).sqrt(), 3)
    assert graph["operators"] == {"linear": 4, "tanh": 2}
    assert (graph["nodes"][0]["calls"], graph["macs"]) == (2, 32)


def test_methods_and_submodules_called_directly():
    model, x = Coder(), torch.ones(3, 4)
    for forward in (lambda: model.encode(x).sum(), functools.partial(model.encode, x)):
        graph = summarize(model, forward, 3)
        assert graph["operators"] == {"linear": 1, "tanh": 1}
        assert [node["calls"] for node in graph["nodes"]] == [1, 1, 1, 1]
        assert [module["path"] for module in graph["unused"]] == ["second"]
    graph = summarize(model, lambda: model.last_layer()(model.first(x).exp()), 3)
    assert (graph["operators"], graph["nodes"][0]["calls"]) == ({"linear": 2}, 0)


def test_a_layer_that_fails_and_is_caught_leaves_the_scopes_right():
    def body(self, x):
        with contextlib.suppress(RuntimeError):
            self.wide(x)
        return self.narrow(x)

    graph = summarize_call(
        Net(body, wide=nn.Linear(9, 1), narrow=nn.Linear(4, 1)), torch.ones(2, 4)
    )
    assert graph["nodes"][-1]["scope"] == "Net[model]/Linear[narrow]/linear"


def test_a_pass_that_misses_the_model_is_an_error():
    with pytest.raises(ValueError, match="without running Coder"):
        summarize(Coder(), lambda: torch.ones(1) + 1, 1)


def test_structured_inputs_and_outputs():
    @dataclasses.dataclass
    class Pair:
        a: object
        b: object

    model = Net(
        lambda self, pair: {"y": Pair(self.fc(pair.b["x"]), (None, pair.b["x"]))},
        fc=nn.Linear(4, 2),
    )
    graph = summarize_call(model, pair=Pair("text", {"x": torch.ones(3, 4)}))
    assert graph["nodes"][0]["output_shapes"] == [[3, 2], [3, 4]]
    assert (graph["samples"], graph["macs"]) == (3, 8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        torch.jit.script,
        lambda part: torch.jit.trace(part, torch.ones(2, 4)),
        pytest.param(lambda part: torch.compile(part, backend="eager"), marks=pytest.mark.slow),
        pytest.param(lambda part: part.compile(backend="eager") or part, marks=pytest.mark.slow),
        torch.fx.symbolic_trace,
        lambda part: Net(lambda self, x: checkpoint(self.part, x, use_reentrant=False), part=part),
        lambda part: Net(lambda self, x: checkpoint(self.part, x, use_reentrant=True), part=part),
    ],
    ids=["script", "trace", "compile", "compile in place", "fx", "checkpoint", "reentrant"],
)
def test_wrapped_models_and_submodules(wrap):
    part = wrap(nn.Sequential(nn.Linear(4, 3), nn.ReLU()))
    for model in (part, nn.Sequential(part)):
        graph = summarize_call(model, torch.ones(2, 4))
        assert graph["operators"] == {"linear": 1, "relu": 1}
        assert (graph["macs"], graph["parameters"], graph["unused"]) == (12, 15, [])
        assert "OptimizedModule" not in json.dumps(graph)
        assert all(module.training for module in model.modules())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_function():
    @torch.jit.script
    def square(x):
        return x @ x

    graph = summarize_call(Net(lambda self, x: square(x)), torch.ones(3, 3))
    assert (graph["operators"], graph["macs"]) == ({"matmul": 1}, 9)


@pytest.mark.slow
def test_an_exported_program():
    x = torch.ones(2, 4)
    graph = summarize_call(torch.export.export(nn.Linear(4, 3), (x,)).module(), x)
    assert (graph["operators"], graph["macs"]) == ({"linear": 1}, 12)


def test_parametrized_and_lazy_layers_keep_their_class_names():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 3)), nn.LazyLinear(2))
    graph = summarize_call(model, torch.ones(2, 4))
    assert graph["operators"] == {"linear": 2, "weight_norm": 1}
    assert graph["layers"]["Linear"] == 2
    assert (graph["parameters"], graph["macs"], graph["unused"]) == (26, 18, [])


def test_a_model_that_differentiates_in_its_forward_pass():
    def slope(self, x):
        x.requires_grad_(True)
        return torch.autograd.grad(self.fc(x).sum(), x, create_graph=True)[0]

    x = torch.ones(2, 4)
    graph = summarize_call(Net(slope, fc=nn.Linear(4, 1)), x)
    assert (graph["macs"], graph["not_counted"], x.requires_grad) == (4, {"grad": 1}, False)


@pytest.mark.slow
def test_it_loads_no_slow_module():
    code = """
import sys, torch
import runner.graph
model = torch.nn.Sequential(
    torch.nn.TransformerEncoderLayer(4, 2), torch.jit.script(torch.nn.Tanh()), torch.nn.LSTM(4, 4)
)
assert runner.graph.summarize_call(model, torch.ones(2, 3, 4))["operators"]["tanh"] == 1
print([m for m in ("torch._dynamo", "sympy", "torch.utils.flop_counter") if m in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr
