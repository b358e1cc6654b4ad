import json
import os
import shutil
import subprocess
import sys

import pytest

TRAIN = """
import runner
short = ["trainer.epochs=3", "hooks.log.every=10"]
runner.train([*short, "run.name=slow", "split.test=0.1", "+evaluators=confusion_matrix"])
runner.train([*short, "run.name=fast", "optimizer.lr=0.01"])
runner.train(["trainer.steps=2", "run.name=deep", "model=deep"])
from runner.cli.main import app
app(["sweep", "optimizer.lr=0.0001,0.01,0.001", "trainer.epochs=1", "sweep.dir=runs/grid"])
"""


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Three real runs and a real sweep, made once."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "conf/model").mkdir(parents=True)
    deep = "{_target_: runner.models.mlp.MLP, hidden: [4, 5, 6, 7, 8, 9]}"
    (folder / "conf/model/deep.yaml").write_text(deep)
    env = os.environ | {"OMP_NUM_THREADS": "1", "RUNNER_CACHE": str(folder / "cache")}
    done = subprocess.run([sys.executable, "-c", TRAIN], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()
    return folder / "runs"


@pytest.fixture
def runs(project, trained):
    """The folders of a copy of them in the project, by name."""
    shutil.copytree(trained, project.path / "runs", ignore=shutil.ignore_patterns("*.safetensors"))
    records = (project.path / "runs").glob("*/run.json")
    named = {json.loads(file.read_text())["name"]: file.parent for file in records}
    return named | {"grid": project.path / "runs" / "grid"}


@pytest.fixture
def edit():
    """Lays values over those of a JSON file."""

    def change(file, **values):
        file.write_text(json.dumps(json.loads(file.read_text()) | values))

    return change


@pytest.fixture
def hostile(runs, edit):
    """The run `slow`, with one text wherever a user's words can stand. Returns the text."""
    text = '=1+1 [bold]x[/] </script><img src=x onerror="window.hit=1">%{x}<b>&amp;\x1b[2J'
    run = runs["slow"]
    edit(run / "run.json", name=text, overrides=[f"run.name={text}"])
    metrics = json.loads((run / "result.json").read_text())["metrics"] | {f"val/{text}": 1.0}
    edit(run / "result.json", status="failed", error=text, metrics=metrics)
    edit(run / "artefacts/val/confusion_matrix.json", labels=[text, *"123456789"])
    table = {"format": 1, "kind": "table", "columns": [text], "rows": [[text]], "name": text}
    (run / "artefacts/words.json").write_text(json.dumps(table | {"images": ['"><script>']}))
    graph = json.loads((run / "graph.json").read_text())
    graph["nodes"][0]["name"] = text
    edit(run / "graph.json", **graph)
    with (run / "config.yaml").open("a") as file:
        file.write(f"comment: {json.dumps(text)}\n")
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 120, "epoch": 3, f"val/{text}": 1.0}) + "\n")
    return text
