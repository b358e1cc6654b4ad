import pytest
import torch
from torch import nn, ones
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

from runner.graph import summarize, summarize_call


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def einsum(equation):
    return Apply(lambda *operands: torch.einsum(equation, *operands))


PACKED = pack_padded_sequence(ones(5, 3, 4), [2, 5, 3], enforce_sorted=False)
CASES = {
    "linear": (nn.Linear(4, 3), ones(2, 5, 4)),
    "conv1d": (nn.Conv1d(4, 6, 3, stride=2, groups=2), ones(2, 4, 11)),
    "depthwise": (nn.Conv2d(4, 4, 3, groups=4, padding=2, dilation=2), ones(2, 4, 7, 6)),
    "reflect": (nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), ones(2, 5, 5)),
    "conv3d": (nn.Conv3d(2, 3, (1, 2, 3)), ones(2, 2, 4, 4, 4)),
    "transposed1d": (nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2), ones(2, 4, 5)),
    "transposed2d": (nn.ConvTranspose2d(2, 3, 4, stride=2, padding=1), ones(2, 2, 5, 4)),
    "transposed3d": (nn.ConvTranspose3d(2, 3, 2, stride=2), ones(1, 2, 3, 3, 3)),
    "lstm": (nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3), ones(5, 2, 4)),
    "gru": (nn.GRU(4, 6, 3, batch_first=True, bias=False), ones(2, 5, 4)),
    "rnn": (nn.RNN(4, 6, nonlinearity="relu", bidirectional=True), ones(5, 4)),
    "packed": (nn.LSTM(4, 6, 2, bidirectional=True), PACKED),
    "lstm_cell": (nn.LSTMCell(4, 6), ones(2, 4)),
    "gru_cell": (nn.GRUCell(4, 6), ones(4)),
    "rnn_cell": (nn.RNNCell(4, 6), ones(2, 4)),
    "broadcast": (Apply(torch.matmul), ones(2, 1, 3, 4), ones(5, 4, 6)),
    "reflected": (Apply(lambda a, b: b.__rmatmul__(a)), ones(3, 4), ones(4, 6)),
    "keywords": (Apply(lambda a, b: torch.bmm(input=a, mat2=b)), ones(2, 3, 4), ones(2, 4, 5)),
    "addmm": (Apply(torch.addmm), ones(5), ones(3, 4), ones(4, 5)),
    "baddbmm": (Apply(torch.baddbmm), ones(5), ones(2, 3, 4), ones(2, 4, 5)),
    "tensordot": (Apply(torch.tensordot), ones(2, 3, 4), ones(3, 4, 5)),
    "inner": (Apply(torch.inner), ones(2, 4), ones(3, 4)),
    "einsum": (einsum("bhqd, bhkd -> bhqk"), ones(2, 3, 4, 5), ones(2, 3, 6, 5)),
    "ellipsis": (einsum("...ij,...jk"), ones(2, 1, 3, 4), ones(5, 4, 6)),
    "chain": (einsum("ij,jk,kl->il"), ones(2, 3), ones(3, 4), ones(4, 5)),
    "presummed": (einsum("ij,jk->i"), ones(2, 3), ones(3, 4)),
    "grouped_query": (
        Apply(lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True)),
        *(ones(2, 4, 3, 8), ones(2, 2, 5, 8), ones(2, 2, 5, 6)),
    ),
    "self_attention": (nn.MultiheadAttention(8, 2), *[ones(5, 2, 8)] * 3),
    "cross_attention": (
        nn.MultiheadAttention(8, 2, kdim=3, vdim=4, add_bias_kv=True, add_zero_attn=True),
        *(ones(5, 2, 8), ones(7, 2, 3), ones(7, 2, 4)),
    ),
    "transformer": (nn.Transformer(8, 2, 2, 2, 16, batch_first=True), ones(2, 5, 8), ones(2, 3, 8)),
}


@pytest.mark.filterwarnings("ignore:.*oneDNN")
@pytest.mark.parametrize("case", CASES)
def test_macs_agree_with_torchs_flop_counter(case, monkeypatch):
    model, *inputs = CASES[case]
    graph = summarize(model, lambda: model(*inputs), samples=1)
    # The counter is blind to fused CPU kernels.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*inputs)
    assert 2 * graph["macs"] == counter.get_total_flops() > 0
    assert graph["not_counted"] == {}


@pytest.mark.parametrize(
    ("model", "inputs", "macs"),
    [
        (nn.LSTM(10, 20, batch_first=True), [ones(3, 5, 10)], 12_000),
        (nn.LSTM(10, 20), [ones(5, 3, 10)], 12_000),
        (nn.LSTM(10, 20), [ones(5, 10)], 12_000),
        (nn.LSTM(10, 20), [pack_padded_sequence(ones(6, 2, 10), [6, 4])], 12_000),
        (Apply(F.scaled_dot_product_attention), [ones(1, 12, 64, 64)] * 3, 6_291_456),
        (nn.Bilinear(3, 4, 5), [ones(2, 3), ones(2, 4)], 5 * (3 * 4 + 4)),
        (Apply(torch.mv), [ones(2, 7), ones(7)], 7),
        (Apply(torch.addbmm), [ones(2, 5), ones(3, 2, 4), ones(3, 4, 5)], 3 * 4 * 5),
        (Apply(torch.sparse.mm), [torch.eye(4).to_sparse(), ones(4, 6)], 6),
        (einsum("ij,ij->ij"), [ones(2, 3)] * 2, 0),
    ],
)
def test_macs_a_sample(model, inputs, macs):
    graph = summarize_call(model, *inputs)
    assert (graph["macs"], graph["not_counted"]) == (macs, {})


@pytest.mark.parametrize(
    ("function", "name"),
    [(torch.linalg.inv, "linalg_inv"), (torch.vmap(lambda row: row @ row), "matmul")],
)
def test_an_unknown_cost_is_not_zero(function, name):
    graph = summarize_call(nn.Sequential(Apply(function), nn.Linear(3, 3)), torch.eye(3))
    assert graph["not_counted"] == {name: 1}
    assert next(node for node in graph["nodes"] if node["name"] == name)["macs"] is None
    assert graph["macs"] == graph["nodes"][-1]["macs"] > 0
