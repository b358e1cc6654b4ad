import csv
import io
import json
import shutil
import subprocess
import sys

import pytest

from runner.common.files.locks import FolderLock

pytestmark = pytest.mark.slow  # The runs that these read take a while to train.

LOOK = """
import sys
from runner.cli.main import app
for line in sys.argv[1:]:
    app(line.split(), standalone_mode=False)
print("imported:", sorted({"torch", "hydra", "omegaconf", "pandas", "trap"} & set(sys.modules)))
"""


def test_show_has_the_result_curves_artefacts_and_graph(project, runs):
    out = project.run("show", "slow").out
    result = project.read_json(runs["slow"] / "result.json")
    assert f"{result['metrics']['test/accuracy']:.4f}" in out
    for part in ("o train/loss", "val/accuracy by step", "test/confusion_matrix", "Graph Summary"):
        assert part in out
    assert "\x1b" not in out
    shown = project.run("show", "slow", "--json", "-m", "loss").json
    assert {key: shown[key] for key in result} == result | {"dir": str(runs["slow"])}
    rows = [row for row in project.rows(runs["slow"]) if "val/loss" in row]
    assert shown["curves"]["val/loss"] == {
        "step": [row["step"] for row in rows],
        "value": [row["val/loss"] for row in rows],
    }
    assert "Did you mean 'val/loss'" in project.run("show", "slow", "-m", "val/los", code=2).err


def test_a_moved_sweep_shows_its_leaderboard(project, runs):
    shutil.move(runs["grid"], project.path / "moved")
    out = project.run("show", "moved").out
    assert out.index("│ 0.01 ") < out.index("│ 0.001 ") < out.index("│ 0.0001 ")
    assert "Folder: moved/001" in out


def test_damaged_parts_are_left_out(project, runs, edit):
    run = runs["slow"]
    edit(run / "graph.json", nodes=[])
    edit(run / "artefacts/val/confusion_matrix.json", rows=[[1, 2]])
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n[1]\n{"step": 999, "val/lo')
    for words in (["show"], ["report"]):
        done = project.run(*words, "slow")
        assert done.err.count("Warning: ") == 3, done.err
        assert "2 skipped" in done.err
    assert "test/confusion_matrix" in project.run("show", "slow").out


def test_follow_tells_each_change_and_ends_with_the_run(project, runs, edit):
    run = runs["fast"]
    edit(run / "result.json", status="interrupted")
    lock = FolderLock(run)
    assert lock.acquire()
    process = project.start("show", "fast", "--follow")
    assert process.stdout.readline().startswith("step 135/135")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 140, "epoch": 3, "val/loss": 0.0123}\n')
    assert "best val/loss 0.0123" in process.stdout.readline()
    edit(run / "result.json", status="finished")
    lock.release()
    assert "fast  finished" in process.stdout.read()
    assert process.wait() == 0


def test_compare_marks_the_best_in_each_direction(project, runs):
    results = [project.read_json(runs[name] / "result.json") for name in ("slow", "fast")]
    compared = project.run("compare", "slow", "fast", "--json").json
    assert compared["settings"] == {
        "evaluators": [["classification_error", "confusion_matrix"], ["classification_error"]],
        "split.test": [0.1, 0.0],
        "optimizer.lr": [0.001, 0.01],
    }
    for name, better in (("val/accuracy", max), ("val/error", min), ("train/loss", min)):
        values = [result["metrics"][name] for result in results]
        assert compared["metrics"][name] == values
        assert compared["best"][name] == [values.index(better(values))]
    out = project.run("compare", "slow", "fast").out
    assert f"* {results[1]['metrics']['val/accuracy']:.4f}" in out
    assert "* slow  o fast" in out


def test_compare_writes_a_sweeps_trials_as_csv(project, runs):
    rows = list(csv.DictReader(io.StringIO(project.run("compare", "grid", "--csv").out)))
    trials = sorted(project.read_json("runs/grid/sweep.json")["trials"], key=lambda t: t["value"])
    assert [(float(row["optimizer.lr"]), float(row["best val/loss"])) for row in rows] == [
        (trial["params"]["optimizer.lr"], trial["value"]) for trial in trials
    ]


def test_users_text_stays_text(project, runs, hostile):
    project.env |= {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": "400"}
    for words in (["ls"], ["show", runs["slow"], "-m", "*"], ["compare", runs["slow"], "fast"]):
        out = project.run(*words).out
        assert "\x1b[1m" in out
        assert "[bold]x[/]" in out
        assert "\x1b[2J" not in out
    rows = list(csv.reader(io.StringIO(project.run("compare", runs["slow"], "fast", "--csv").out)))
    assert rows[1][1] == rows[1][rows[0].index("comment")] == "'" + hostile.replace("\x1b", "\\x1b")


def test_an_ascii_terminal_gets_ascii(project, runs):
    project.env |= {"PYTHONIOENCODING": "ascii", "COLUMNS": "60"}
    out = project.run("show", "fast", "-m", "val/loss").out
    plot = out[out.index("val/loss by step") :].splitlines()[:15]
    assert "\\u" not in out
    assert sum("*" in line for line in plot) > 5
    assert max(map(len, plot)) <= 60


def test_reading_imports_resolves_and_writes_nothing(project, runs):
    project.write("trap.py", "open('sprung', 'w')")
    config = runs["slow"] / "config.yaml"
    text = config.read_text().replace("runner.models.mlp.MLP", "trap.Net")
    config.write_text(text + "token: ${oc.env:TOKEN}\n")
    (runs["deep"] / "config.yaml").write_text("a: !!python/module:trap ''\n")

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in (project.path / "runs").rglob("*")}

    before = snapshot()
    lines = ["ls", "show slow", "show grid", "compare slow fast deep", "report slow deep grid"]
    done = subprocess.run(
        [sys.executable, "-c", LOOK, *lines],
        env=project.env | {"TOKEN": "hunter22"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.endswith("imported: []\n")
    for text in (done.stdout, (project.path / "report.html").read_text()):
        assert "${oc.env:TOKEN}" in text
        assert "hunter22" not in text
    assert snapshot() == before
    assert not (project.path / "sprung").exists()


def test_a_sweep_leads_to_no_folder_outside_it(project, runs, edit):
    sweep = json.loads((runs["grid"] / "sweep.json").read_text())
    edit(runs["grid"] / "sweep.json", best=sweep["best"] | {"dir": str(runs["slow"])})
    compared = project.run("compare", "grid", "fast", "--json").json
    assert compared["runs"][0]["dir"] == str(runs["grid"] / "001")
