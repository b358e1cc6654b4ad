import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.errors import RunnerError, UserError

WITHOUT_RUNNER = """
import json, sys
sys.modules["runner"] = None
import numpy as np, onnxruntime, torch

inside = {"runner.json": ""}
model = torch.export.load("m.pt2", extra_files=inside).module()
session = onnxruntime.InferenceSession("m.onnx")
described = json.loads(inside["runner.json"])
assert json.loads(session.get_modelmeta().custom_metadata_map["runner.json"])["classes"]
assert session.get_inputs()[0].shape == ["batch", 1, 8, 8]
steps = described["preprocessing"]
x = ((np.load("x.npy") - steps["mean"]) / steps["std"]).astype("float32")
for rows in (1, len(x)):
    first = model(torch.from_numpy(x[:rows]))
    second = torch.from_numpy(session.run(None, {"x": x[:rows]})[0])
    print(json.dumps([out.softmax(1)[:, 3].tolist() for out in (first, second)]))
"""
OWN = """
import torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
    def forward(self, x):
        y = super().forward(x.view(len(x), -1))
        return {}
"""


def train(*words):
    return runner.train(["run.dir=run", "trainer.steps=3", *words], quiet=True)


def predictions(source):
    runner.predict("run", source, "p.jsonl", quiet=True)
    return list(map(json.loads, Path("p.jsonl").read_text().splitlines()))


@pytest.mark.needs("vision")
@pytest.mark.slow
def test_files_load_without_runner_and_agree_with_predict(project):
    from runner.data.bundled import digit_images

    train("model=cnn", "model.batch_norm=true", "model.dropout=0.3")
    np.save("x.npy", digit_images()[0][:33])
    assert project.run("export", "run", "--format", "pt2", "-o", "m.pt2", "--json").json["checked"]
    runner.export("run", "m.onnx", quiet=True)
    assert project.read_json("m.onnx.json")["classes"] == list("0123456789")
    wanted = [row["probability_3"] for row in predictions("x.npy")]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_RUNNER], text=True)
    for line, rows in zip(printed.splitlines(), (1, 33), strict=True):
        for found in json.loads(line):
            assert found == pytest.approx(wanted[:rows], abs=1e-5)


@pytest.mark.needs("language", "vision")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "shapes"),
    [
        (["model=resnet", "model.channels=[4]"], [[1, 8, 8]]),
        (["data=digit_sets", "model=spotter", "data.strips=32"], [[1, 8, 32]]),
        (["data=digit_sequences", "data.strips=32", "data.longest=2"], [[1, 8, 16], []]),
        (["data=text", "data.path=t.txt", "data.context=8", "model.depth=1"], [["length"]]),
    ],
)
def test_built_in_models(project, words, shapes):
    """As ONNX, which is made from the same graph as pt2."""
    project.write("t.txt", "some text " * 50)
    train(*words)
    described = runner.export("run", "m.onnx", quiet=True)
    assert [entry["shape"] for entry in described["inputs"]] == [["batch", *s] for s in shapes]


@pytest.mark.slow
def test_regression_is_described_or_given_in_its_units(project):
    train("data=diabetes")
    x = np.array([[50, 1, 30, 90, 180, 110, 45, 4, 4.8, 90]], np.float32)
    np.save("x.npy", x)
    wanted = predictions("x.npy")[0]["prediction"]
    for precious in ("run/weights/best.safetensors", "run/result"):
        with pytest.raises(UserError, match="a file of the run"):
            runner.export("run", precious)
    raw = runner.export("run", "raw.pt2", quiet=True)
    runner.export("run", "units.pt2", predictions=True, quiet=True)
    steps = raw["preprocessing"]
    x = torch.from_numpy((x - steps["mean"]) / steps["std"]).float()
    found = torch.export.load("raw.pt2").module()(x).item() * raw["std"][0] + raw["mean"][0]
    assert found == pytest.approx(wanted, rel=1e-5)
    assert torch.export.load("units.pt2").module()(x).item() == pytest.approx(wanted, rel=1e-5)


@pytest.mark.slow
def test_own_model_that_reads_the_length_of_its_batch(project):
    project.write("own.py", OWN.format("{'logits': y, 'more': x}"))
    train("model._target_=own.Net")
    runner.export("run", "m.pt2", quiet=True)
    assert torch.export.load("m.pt2").module()(torch.zeros(50, 1, 8, 8)).shape == (50, 10)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("y if y.sum() > 0 else -y", r"depends on its input's values(.|\n)*own.py, line 8"),
        ("torch.stack([row * 2 for row in y])", "fixes the batch size"),
        ("y + torch.randn_like(y)", "off the model's"),
        ("y if x.shape[0] > 1 else -y", "batch of 1"),
    ],
)
def test_a_model_that_cannot_be_exported_leaves_nothing(project, returned, message):
    project.write("own.py", OWN.format(returned))
    train("model._target_=own.Net")
    before = set(project.path.iterdir())
    with pytest.raises(RunnerError, match=message) as caught:
        runner.export("run", "out/m.pt2", quiet=True)
    assert len(str(caught.value).splitlines()) <= 3
    assert set(project.path.iterdir()) == before


OWN_FORMAT = """
from runner.inference.exporters import Exporter
from runner.inference.load import load
from runner.inference.output_files import checked_output

class Shapes(Exporter):
    writes_file = True

    def export(self, opened, output):
        path = checked_output(self.options.file, opened.run, b"shapes")
        path.write_text(f"shapes: {[tuple(w.shape) for w in load(opened).model.parameters()]}")
        return {"output": str(path)}
"""


def test_a_package_adds_a_format(project):
    project.write("site/extra/__init__.py", OWN_FORMAT)
    project.write("site/extra/plugin.toml", '[exporters]\nshapes = "extra:Shapes"\nlost = "gone:X"')
    project.register_plugin("site/extra")
    env = project.env | {"PYTHONPATH": str(project.path / "site")}
    assert "shapes|lost" in project.run("export", "--help", env=env).out  # `gone` isn't imported.
    train()
    done = project.run("export", "run", "-o", "m.shapes", "--json", env=env)
    assert Path(done.json["output"]).read_text().endswith("(10,)]")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "zip"}, "must be pt2, onnx.* not 'zip'"),
        ({"format": "pt2"}, "--format is pt2, but m.onnx ends in .onnx"),
        ({"threshold": 0.5}, "needs raw=True"),
        ({"adapter": True}, "needs --format hf"),
        ({"format": "hf", "predictions": True}, "needs --format pt2 or onnx"),
    ],
)
def test_options_that_dont_fit_the_format(project, options, message):
    train()
    with pytest.raises(UserError, match=message):
        runner.export("run", "m.onnx", **options)
