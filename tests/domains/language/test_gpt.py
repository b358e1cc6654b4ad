import inspect
import math

import pytest
import torch
import yaml
from torch.nn import functional as F

from runner.common import plugins
from runner.domains.language.gpt import GPT
from runner.errors import ConfigError, DataError

MODERN = {"positions": "rotary", "qk_norm": True, "activation": "relu2", "tie_head": False}


@pytest.mark.parametrize("options", [{}, MODERN])
def test_a_position_sees_only_the_past(options):
    torch.manual_seed(0)
    model, ids = GPT(11, 8, dropout=0.5, **options).eval(), torch.randint(11, (2, 8))
    logits = model(ids)
    assert logits.shape == (2, 8, 11)
    torch.testing.assert_close(model(ids[:, :5]), logits[:, :5])
    ids[:, 0] = (ids[:, 0] + 1) % 11
    assert not torch.allclose(model(ids)[:, -1], logits[:, -1])


def test_the_options_compute_what_their_formulas_say():
    torch.manual_seed(0)
    model, ids = GPT(11, 8, width=8, depth=1, heads=2, **MODERN), torch.randint(11, (6,))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    block, x = model.blocks[0], model.tokens(ids)
    angles = torch.outer(torch.arange(6.0), torch.tensor([1, 0.01]))

    def turned(rows):
        rows = rows / rows.square().mean(1, keepdim=True).sqrt()
        return torch.complex(*rows.chunk(2, 1)) * torch.exp(1j * angles)

    parts, heads = block.attention.qkv(block.norm1(x)).split(4, 1), []
    for query, key, value in (parts[0::2], parts[1::2]):
        scores = (turned(query) @ turned(key).conj().T).real / math.sqrt(4)
        heads.append((scores + torch.full((6, 6), -math.inf).triu(1)).softmax(1) @ value)
    x = x + block.attention.out(torch.cat(heads, 1))
    x = x + block.down(block.up(block.norm2(x)).clamp(min=0) ** 2)
    torch.testing.assert_close(model(ids[None])[0], model.head(model.norm(x)), atol=1e-4, rtol=0)


def test_with_zero_init_the_blocks_pass_their_input_on_and_the_guess_is_uniform():
    model, x = GPT(11, 8, zero_init=True, tie_head=False), torch.randn(2, 8, 64)
    assert all(torch.equal(block(x), x) for block in model.blocks)
    assert not model(torch.randint(11, (2, 8))).any()
    assert GPT(11, 8, zero_init=True).tokens.weight.all()


@pytest.mark.slow
def test_it_starts_near_uniform_and_learns_with_a_tied_head():
    torch.manual_seed(0)
    model, text = GPT(11, 8), torch.arange(36).view(4, 9) % 11
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=3e-3), []
    for _ in range(30):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(text[:, :-1]).transpose(1, 2), text[:, 1:])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(math.log(11), abs=0.2)
    assert losses[-1] < 0.3
    assert model.head.weight is model.tokens.weight


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"width": 30}, "model.width=32"),
        ({"width": 12, "positions": "rotary"}, "model.width=16"),
        ({"positions": "rope"}, "model.positions"),
        ({"activation": "relu"}, "relu2"),
        ({"qk_norm": "yes"}, "model.qk_norm"),
        ({"heads": 0}, "model.heads"),
        ({"depth": 1.5}, "model.depth"),
        ({"vocabulary": None}, "model.vocabulary"),
        ({"dropout": -0.1}, "model.dropout"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        GPT(**{"vocabulary": 5, "context": 4} | arguments)


@pytest.mark.parametrize(
    ("ids", "message"),
    [(torch.ones(2, 4), "data=text"), (torch.ones(2, 5).long(), "model.context=5")],
)
def test_bad_input(ids, message):
    with pytest.raises(DataError, match=message):
        GPT(5, 4)(ids)


def test_the_option_lists_every_argument_with_its_default():
    option = yaml.safe_load((plugins.installed()["language"] / "conf/model/gpt.yaml").read_text())
    parameters = inspect.signature(GPT).parameters
    assert list(option) == ["_target_", *parameters]
    assert all(p.default in (p.empty, option[name]) for name, p in parameters.items())
