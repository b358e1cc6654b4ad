import io
import json
import re
import subprocess
import sys
from itertools import pairwise
from pkgutil import resolve_name

import pytest
import torch
from rich.cells import cell_len
from rich.console import Console
from torch import nn

from runner.display.graph import fold_layers, render_graph, to_mermaid
from runner.graph import summarize_call

HOSTILE = '[/bold]"<b>`#x;\x1b[2J\n_日本_](u)%%'


def shown(graph, width, depth=3, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    Console(file=file, width=width).print(render_graph(graph, depth))
    file.seek(0)
    return file.read()


def mlp(widths):
    pairs = [(nn.Linear(a, b), nn.ReLU()) for a, b in pairwise(widths)]
    model = nn.Sequential(*(layer for pair in pairs for layer in pair))
    return summarize_call(model, torch.ones(2, widths[0]))


def deep_encoder():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return summarize_call(nn.TransformerEncoder(block, 100), torch.ones(2, 3, 8))


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({HOSTILE: nn.ReLU(), "spare[red]": nn.Linear(2, 2)})

    def forward(self, x):
        return self.parts[HOSTILE](torch.linalg.inv(x))


def test_the_table_lists_operators_first():
    text = shown(mlp([4, 8, 2]), 80)
    assert re.match(r"Graph Summary\nTotal operators: 4\nTotal layers: 5\n", text)
    assert re.findall(r"(\w+) +│ (operator|layer) +│ +(\d+)", text) == [
        ("linear", "operator", "2"),
        ("relu", "operator", "2"),
        ("Linear", "layer", "2"),
        ("ReLU", "layer", "2"),
        ("Sequential", "layer", "1"),
    ]
    assert re.search(r"Linear\[0\] +│ \(2, 8\) +│ +1 │ +40 │ +32 │", text)


def test_the_tree_is_beside_the_table_only_where_there_is_room():
    graph = mlp([4, 8, 2])
    assert re.search(r"Total.*Layer", shown(graph, 160))
    assert not re.search(r"Total.*Layer", shown(graph, 80))


@pytest.mark.parametrize(
    "build",
    [
        lambda: mlp([4] + [8] * 50),
        lambda: mlp(list(range(4, 55))),
        deep_encoder,
        lambda: summarize_call(
            resolve_name("runner.domains.language.gpt.GPT")(5, 4, width=8, depth=100),
            torch.ones(1, 4).long(),
        ),
        lambda: summarize_call(
            resolve_name("runner.domains.vision.models.resnet.ResNet")(
                (1, 8, 8), 2, [2, 4, 6, 8], [3, 4, 40, 3]
            ),
            torch.ones(1, 1, 8, 8),
        ),
    ],
    ids=["mlp", "widening", "encoder", "gpt", "resnet"],
)
@pytest.mark.needs("language", "vision")
def test_a_hundred_layers_fit_a_screen_and_still_add_up(build):
    graph = build()
    assert len(shown(graph, 160).splitlines()) <= 40
    assert len(to_mermaid(graph).splitlines()) <= 60
    for width in (60, 80, 120):
        text = shown(graph, width)
        assert max(map(cell_len, text.splitlines())) <= width
        assert re.search(rf"{graph['parameters']:,}[ │]+{graph['macs']:,}", text)
    for row in fold_layers(graph).walk():
        if row.children and not row.operators:
            assert sum(child.macs for child in row.children) == row.macs
            assert sum(child.parameters for child in row.children) == row.parameters


def test_a_repeating_group_folds_and_different_neighbours_do_not():
    labels = [row.label for row in fold_layers(mlp([4] + [8] * 50 + [2])).children]
    assert labels == [
        "Linear[0]",
        "(ReLU, Linear)[1-98] × 49",
        "ReLU[99]",
        "Linear[100]",
        "ReLU[101]",
    ]


def test_depth():
    graph = summarize_call(nn.Sequential(nn.Sequential(nn.ReLU())), torch.ones(1))
    assert [len(list(fold_layers(graph, d).walk())) for d in (0, 1, 2, None)] == [1, 2, 3, 3]
    assert "ReLU[0]" not in shown(graph, 80, depth=1) + to_mermaid(graph, depth=1)


def test_names_stay_text_and_gaps_are_named():
    graph = summarize_call(Odd(), torch.eye(2))
    text = shown(graph, 200)
    assert r'ReLU[parts.[/bold]"<b>`#x;\x1b[2J\n_日本_](u)%%]' in text
    assert "Unused (6 parameters): Linear[parts.spare[red]]" in text
    assert re.search(r"Odd\[model\].*not counted", text)
    assert "linalg_inv x 1" in shown(graph, 80, encoding="ascii")


def test_mermaid_has_only_quoted_labels_and_edges():
    lines = to_mermaid(summarize_call(Odd(), torch.eye(2))).splitlines()
    assert lines[0] == "flowchart LR"
    assert lines[3].strip() == "n0 --> n1"
    label = re.fullmatch(r' +n1\["(.*?)<br/>relu<br/>\(2, 2\)"\]', lines[2])[1]
    assert not re.search(r'["<>`%\\]|_\]|\]\(|#(?!\d+;)', label)
    decoded = re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label)
    assert decoded == r'ReLU[parts.[/bold]"<b>`#x;\x1b[2J\n_日本_](u)%%]'


def test_it_works_from_the_json_alone():
    code = """
import json, sys, rich
from runner.display.graph import render_graph
rich.print(render_graph(json.load(sys.stdin)))
assert not {"torch", "runner.graph"} & set(sys.modules)
"""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, input=json.dumps(mlp([4, 2])), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Linear[0]" in done.stdout


@pytest.mark.parametrize("width", [80, 120, 200])
def test_training_shows_the_totals_and_the_commonest_of_a_large_model(width):
    kinds = [
        "ReLU",
        "GELU",
        "SiLU",
        "Tanh",
        "ELU",
        "SELU",
        "CELU",
        "Mish",
        "Softplus",
        "Sigmoid",
        "Softsign",
        "Hardtanh",
    ]
    layers = [getattr(nn, kind)() for kind in [*kinds, *["Softsign"] * 4]]
    graph = summarize_call(nn.Sequential(nn.Linear(2, 3), *layers), torch.ones(2, 2))
    texts = []
    for lines in (25, None):
        Console(file=(file := io.StringIO()), width=width).print(render_graph(graph, 3, lines))
        texts.append(file.getvalue())
    short, whole = texts
    assert short.count("\n") <= 25 < whole.count("\n") and "hardtanh" not in short
    assert re.search(r"(?s)Total layers: 18.*softsign +│ operator │ +5", short)
    assert "9 parameters" in short and "hardtanh" in whole
