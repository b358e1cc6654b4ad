import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import runner

WORST = "run/artefacts/val/worst.json"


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
    monkeypatch.setattr("runner.hooks.worst._thumbnails", lambda _: 1 / 0)
    monkeypatch.setattr("runner.display.output.Output.warn", lambda _, text: said.append(text))
    said = []
    assert runner.train(["run.dir=run", "trainer.steps=2"], quiet=True).status == "finished"
    assert said == ["The worst rows weren't found (ZeroDivisionError: division by zero)."]
