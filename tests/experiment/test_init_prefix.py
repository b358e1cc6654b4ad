"""`init_prefix`: a part of the old weights."""

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.errors import UserError

NETS = """
from torch import nn

def backbone(width=5):
    return nn.Sequential(nn.Linear(30, width), nn.BatchNorm1d(width), nn.Linear(width, 2))

class Net(nn.Module):
    def __init__(self, names=("backbone",), width=5):
        super().__init__()
        self.names = names
        for name in names:
            self.add_module(name, backbone(width))
        self.head = nn.Linear(2, 2)

    def forward(self, x):
        return self.head(sum(getattr(self, name)(x) for name in self.names))
"""


@pytest.fixture
def old(project):
    """The weights of a larger model, in a checkpoint as Lightning lays it out."""
    project.write("nets.py", NETS)
    names = {}
    exec(NETS, names)
    weights = names["Net"](["backbone", "backbone2"]).state_dict()
    state = {f"model.{key}": value for key, value in weights.items()}
    torch.save({"state_dict": state, "epoch": 3}, "old.ckpt")
    torch.save(weights, "old.pt")
    return weights


def start(*words):
    """The weights that a run begins with."""
    still = [
        "data=breast_cancer",
        "trainer.steps=1",
        "optimizer=sgd",
        "optimizer.lr=0",
        "hooks.summary=null",
    ]
    return load_file(f"{runner.train([*still, *words], quiet=True).dir}/weights/last.safetensors")


@pytest.mark.parametrize(
    ("words", "place"),
    [
        (["model._target_=nets.backbone", "init_from=old.pt", "init_prefix=backbone"], ""),
        (["model._target_=nets.Net", "init_from=old.pt", "init_prefix=backbone."], "backbone."),
        (
            [
                "model._target_=nets.Net",
                "+model.names=[enc]",
                "init_from=old.pt",
                "init_prefix=backbone",
            ],
            "enc.",
        ),
        (
            [
                "model._target_=nets.Net",
                "+model.names=[other,backbone]",
                "init_from=old.ckpt",
                "init_prefix=model.backbone",
            ],
            "backbone.",
        ),
    ],
)
def test_only_that_part_is_taken(old, words, place):
    fresh = start(*(word for word in words if not word.startswith("init_")))
    for key, value in start(*words).items():
        if key.endswith(("weight", "bias")):
            is_taken = key.startswith(place)
            assert value.equal(
                old[f"backbone.{key.removeprefix(place)}"] if is_taken else fresh[key]
            )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["init_from=old.pt", "init_prefix=bakbone"], "Did you mean 'backbone'"),
        (["init_from=old.pt", "init_prefix=x", "init_strict=false"], "backbone, backbone2, head"),
        (["init_from=old.ckpt", "init_prefix=backbone"], "Did you mean 'model.backbone'"),
        (["init_from=old.pt", "init_prefix=backbone", "+model.width=6"], "backbone.0.weight is"),
        (["init_from=old.pt", "init_prefix=backbone", "+model.names=[a,b]"], "several parts"),
        (
            [
                "init_from=old.pt",
                "init_prefix=backbone.1",
                "init_strict=false",
                "+model.width=6",
                "+model.names=[]",
            ],
            "don't fit",
        ),
        (["init_prefix=backbone"], "no effect without init_from"),
    ],
)
def test_a_prefix_that_does_not_fit_stops_the_run(old, words, message):
    with pytest.raises(UserError, match=message):
        start("model._target_=nets.Net", *words)
