"""What a user's own reader, module or plug-in can add to the assembly of a run."""

import re
import subprocess
import sys
import textwrap

import pytest
import torch
import yaml
from safetensors.torch import load_file

import runner
from runner.errors import ConfigError, DataError

MINE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset
from runner.data.splits import Splits

def read(facts=None, shift=0.0):
    x = torch.randn(48, 3, generator=torch.Generator().manual_seed(0)) + shift
    data = TensorDataset(x, (x[:, 0] > shift).long())
    usual = {"rate": 8, "key": "${x}", "bands": (1, 2)}
    return Splits(data, TensorDataset(*data[:8]), facts=facts or usual, vouched=["val"])

def read_objects():
    return read({"rate": torch.ones(1)})

class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("calls", torch.zeros(2))
    def fit_to_data(self, splits):
        self.mean.copy_(splits.train.tensors[0].mean(0))
        self.calls[0] += 1
    def adapt_to_data(self, splits):
        self.calls[1] += 1
    def forward(self, x):
        return x - self.mean

def net(outputs, key, width=4, bands=None):
    assert key == "${x}"
    return nn.Sequential(nn.Sequential(Centre()), nn.Linear(3, width), nn.Linear(width, outputs))
"""
OWN = ["data._target_=mine.read", "model._target_=mine.net", "trainer.steps=2"]


@pytest.fixture
def train(project):
    project.write("mine.py", MINE)
    return lambda run, *words: runner.train([*OWN, f"run.dir={run}", *words], quiet=True)


def test_a_readers_facts_reach_the_config_and_are_kept(project, train):
    words = ["model.width=${facts.rate}", "loader.batch_size=${facts.rate}"]
    words += ["model.bands=${oc.select:facts.absent,7}"]
    train("a", *words)
    config = yaml.safe_load((project.path / "a/config.yaml").read_text())
    assert (config["model"]["width"], config["loader"]["batch_size"]) == (8, 8)
    assert (config["model"]["bands"], config["facts"]["bands"]) == (7, [1, 2])
    assert train("a", *words).steps == 2  # The same command finds its run.
    project.run("rerun", "a", "run.dir=b")
    assert project.weights("a") == project.weights("b")
    assert runner.resume("a", ["trainer.steps=3"], quiet=True).steps == 3
    project.run("eval", "a")
    assert (
        "Did you mean ${facts.rate}?"
        in project.run("eval", "a", "model.width=${facts.rat}", code=2).err
    )


@pytest.mark.parametrize("key", ["model.width", "loader.batch_size"])
def test_a_misspelt_fact_is_refused(project, train, key):
    with pytest.raises(ConfigError, match=r"(?s)can't be resolved.*Did you mean \$\{facts.rate\}"):
        train("a", f"{key}=${{facts.rat}}")
    with pytest.raises(ConfigError, match=r"Did you mean \$\{facts.features\}"):
        runner.train(["loader.batch_size=${facts.featurs}"], quiet=True)


def test_facts_that_a_run_could_not_keep_are_refused(train):
    with pytest.raises(DataError, match="facts.rate is stored with the run"):
        train("a", "data._target_=mine.read_objects")
    with pytest.raises(DataError, match="Splits.facts has 'total_steps'"):
        train("a", "+data.facts={total_steps: 3}")


def test_a_submodule_is_fitted_to_the_data_of_a_new_run_only(project, train):
    train("a", "data.shift=5")
    runner.resume("a", ["trainer.steps=3"], quiet=True)
    first = load_file("a/weights/last.safetensors")
    assert first["0.0.calls"].tolist() == [1, 0]
    torch.testing.assert_close(first["0.0.mean"], torch.full((3,), 5.0), atol=0.5, rtol=0)
    train("b", "init_from=a", "data.shift=0")
    second = load_file("b/weights/last.safetensors")
    assert second["0.0.calls"].tolist() == [1, 1]
    assert second["0.0.mean"].equal(first["0.0.mean"])


PLUGIN = """
import os
from torch import nn
from runner.experiment.assembly.transforms import ModelTransform

def hidden(splits, config):
    print("hidden was asked for")
    return len(splits.train) // 8

class Gain(ModelTransform):
    key, depends_on = "gain", ("model.width",)

    def apply(self, context, stored):
        gain = stored or float(os.environ["GAIN"])
        print("gain is", gain)
        context.model.register_forward_hook(lambda module, inputs, output: gain * output)
        return gain

    def describe(self, state):
        return f"times {state}"
"""


@pytest.mark.slow
def test_a_plug_ins_fact_and_transform(project, train):
    project.write("site/extra/__init__.py", PLUGIN)
    manifest = '[facts]\nhidden = "extra:hidden"\n[model_transforms]\ngain = "extra:Gain"'
    project.write("site/extra/plugin.toml", manifest)
    project.register_plugin("site/extra")
    script = """
        import os, sys, runner
        sys.path.append("site")
        from runner.cli.main import main
        for gain, line in enumerate(sys.argv[1:], 2):
            os.environ["GAIN"] = str(gain)
            print("next command")
            sys.argv[1:] = line.split()
            try:
                main()
            except SystemExit as end:
                assert not end.code
    """
    own = " ".join(OWN)
    commands = {
        f"train {own} run.dir=a model.width=${{facts.hidden}}": 2,
        "resume a trainer.steps=3": 2,
        "eval a": 2,
        "rerun a run.dir=b": 2,
        "rerun a run.dir=c model.width=5": 6,
    }
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *commands], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    said = done.stdout.split("next command")[1:]
    assert [float(re.search(r"gain is (\S+)", each)[1]) for each in said] == [*commands.values()]
    assert ["hidden was asked for" in each for each in said] == [True, False, False, True, False]
    assert "times 2.0" in done.stdout + done.stderr
    record = project.read_json("a/run.json")
    assert (record["gain"], record["config"]["model"]["width"]) == (2, 6)


def test_packing_is_refused_for_a_model_that_no_transform_packs(train):
    with pytest.raises(ConfigError, match="no way to skip padding"):
        train("a", "loader.pack=true")
