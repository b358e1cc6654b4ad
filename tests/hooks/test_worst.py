import base64
import io
import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import runner
from runner.data.array_data import ArrayData
from runner.errors import RunnerWarning
from runner.hooks.worst import worst_rows
from runner.tasks import Classification

WORST = "run/artefacts/val/worst.json"
COUNTING = """
import torch

class Net(torch.nn.Linear):
    rows = [0]

    def __init__(self, features, outputs):
        super().__init__(features, outputs)

    def forward(self, x):
        Net.rows[0] += 0 if self.training else len(x)
        return super().forward(x.flatten(1)) + torch.rand(len(x), 1)
"""


@pytest.mark.slow
def test_rows_and_thumbnails_are_those_of_the_best_weights(project, capsys):
    from runner.data.bundled import digit_images
    from runner.data.splits import SplitPlan

    words = ["trainer.epochs=3", "monitor.mode=max"]  # So that the best is not the last.
    result = runner.train(["run.dir=run", *words])
    assert result.best["step"] < result.steps
    assert "worst" not in capsys.readouterr().out
    images, labels = digit_images()
    np.save("x.npy", images)
    runner.predict("run", "x.npy", "p.jsonl", quiet=True)
    rows = list(map(json.loads, Path("p.jsonl").read_text().splitlines()))
    val = SplitPlan().split(len(labels), labels)["val"].tolist()
    wanted = sorted(val, key=lambda n: rows[n][f"probability_{labels[n]}"])[:12]
    table = project.read_json(WORST)
    assert [row[:3] for row in table["rows"]] == [
        [n, str(labels[n]), str(rows[n]["prediction"])] for n in wanted
    ]
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(table["images"][0]))))
    assert np.abs(picture - images[wanted[0], 0] * 255 / 16).max() <= 1

    runner.train(["run.dir=off", "hooks.worst=null", *words], quiet=True)
    assert not Path("off/artefacts/val/worst.json").exists()
    assert (project.weights("off"), project.rows("off")) == (
        project.weights("run"),
        project.rows("run"),
    )


@pytest.mark.needs("tables")
def test_a_tables_rows_are_named_by_line(project):
    lines = [f"{np.sin(n):.3f},{np.cos(n) * 10:.3f}" for n in range(100)]
    project.write("t.csv", "\n".join(["x,y", "", *lines]))
    words = ["data=table", "data.path=t.csv", "data.target=y", "task=regression"]
    runner.train(["run.dir=run", "trainer.epochs=1", "hooks.worst.rows=3", *words], quiet=True)
    table = project.read_json(WORST)
    assert (table["columns"], len(table["rows"])) == (["line", "true", "predicted", "error"], 3)
    for line, true, predicted, error in table["rows"]:
        assert true == pytest.approx(float(lines[line - 3].split(",")[1]))
        assert error == pytest.approx(predicted - true)


def test_a_failure_only_warns(project, monkeypatch):
    monkeypatch.setattr("runner.hooks.worst._thumbnails", lambda *_: 1 / 0)
    monkeypatch.setattr("runner.display.output.Output.warn", lambda _, text: said.append(text))
    said = []
    assert runner.train(["run.dir=run", "trainer.steps=2"], quiet=True).status == "finished"
    assert said == ["The worst rows weren't found (ZeroDivisionError: division by zero)."]


@pytest.mark.parametrize("own_file", [False, True])
@pytest.mark.needs("tables")
def test_a_tables_rows_show_the_cells_that_the_model_was_given(project, own_file):
    lines = [f'secret{n},0{n % 9}.50,"<b>\n{n % 3}",{n % 2}' for n in range(60)]
    project.write("t.csv", "\n".join(["name,size,kind,y", "units,cm,,", *lines]))
    project.write("v.csv", "\n".join(["Name,Size,Kind,y", *lines[:20]]))
    words = ["data=table", "data.path=t.csv", "data.target=y", "data.skip=2", "data.drop=name"]
    words += ["data.val_path=v.csv"] * own_file
    runner.train(["run.dir=run", "trainer.steps=1", *words], quiet=True)
    table = project.read_json(WORST)
    assert len(table["values"]) == 12
    for (line, *_), values in zip(table["rows"], table["values"], strict=True):
        n = (line - 2) // 2
        assert values == {"size": f"0{n % 9}.50", "kind": f"<b>\n{n % 3}"}


@pytest.mark.needs("tables")
def test_no_values_come_from_a_file_that_was_edited(project):
    from runner.domains.tables.reader import load_table

    file = project.write("t.csv", "x,y\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(40)))
    data = load_table(file, "y").val
    file.write_text(file.read_text().replace("y\n", "y\n7,1\n"))
    with pytest.warns(RunnerWarning, match="without their values: .* has changed"):
        table = worst_rows(torch.nn.Linear(1, 2), Classification(), data)
    assert "values" not in table and len(table["rows"]) == 8


def test_many_classes_take_little_memory():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(4, 10_000), torch.randn(1024, 4), torch.randint(10_000, (1024,))
    tracemalloc.start()
    table = worst_rows(model, Classification(), ArrayData((x, y)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    losses = torch.nn.functional.cross_entropy(model(x), y, reduction="none")
    assert [row[0] for row in table["rows"]] == losses.topk(12).indices.tolist()
    assert peak < 40e6  # All outputs at once would take 82 MB.


@pytest.mark.parametrize(
    "words", [[], ["task.ema=0.9"], ["data=diabetes"], ["loader.batch_size=7"]]
)
def test_the_outputs_of_the_best_evaluation_give_what_another_pass_does(project, words):
    project.write("counting.py", COUNTING)
    words = [*words, "model._target_=counting.Net", "monitor.mode=max", "trainer.epochs=2"]

    def rows_scored(*more):
        rows = sys.modules["counting"].Net.rows
        rows[0] = 0
        runner.train([*words, *more], quiet=True)
        return rows[0]

    runner.train([*words, "run.dir=resumed", "trainer.epochs=1"], quiet=True)
    assert runner.resume("resumed", ["trainer.epochs=2"], quiet=True).epochs == 2
    assert rows_scored("run.dir=run") == rows_scored("hooks.worst=null")
    kept, again = (project.read_json(f"{n}/artefacts/val/worst.json") for n in ("run", "resumed"))
    assert [row[0] for row in kept["rows"]] == [row[0] for row in again["rows"]]
    assert [row[3] for row in kept["rows"]] == pytest.approx([row[3] for row in again["rows"]])


def test_a_limited_validation_leaves_the_search_whole(project):
    for run, limit in (("whole", "null"), ("limited", 1)):
        words = ["trainer.epochs=1", "loader.eval_batch_size=8", f"run.dir={run}"]
        runner.train([*words, f"trainer.limit_val_batches={limit}"], quiet=True)
    whole, limited = (
        project.read_json(f"{n}/artefacts/val/worst.json") for n in ("whole", "limited")
    )
    assert limited["rows"] == whole["rows"]


@pytest.mark.parametrize("channels", [1, 3])
def test_a_thumbnail_holds_the_rows_pixels(channels):
    images = torch.arange(channels * 35, dtype=torch.uint8).view(1, channels, 5, 7)
    data = ArrayData((images, torch.tensor([0])), transform=torch.Tensor.float)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(channels * 35, 2))
    [png] = worst_rows(model, Classification(), data)["images"]
    picture = np.atleast_3d(Image.open(io.BytesIO(base64.b64decode(png))))
    assert np.array_equal(picture, images[0].permute(1, 2, 0))
