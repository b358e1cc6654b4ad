"""A user's installed package adds a command and sections of the report."""

import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "stored/format-1/fp16/run"
MANIFEST = """
[commands]
count = { target = "extra.commands:count", help = "Count a run's files." }

[report_sections]
broken = "extra.sections:broken"
silent = "extra.sections:silent"
files = "extra.sections:files"
"""
COMMANDS = """
from pathlib import Path
from runner.cli.command import Debug, Json, Run, reporting
from runner.results.find import find_run

Path("imported").touch()

def count(run: Run, as_json: Json = False, debug: Debug = False):
    with reporting(as_json, debug) as report:
        print("counting")
        report.document({"files": len(list(find_run(run).iterdir()))})
"""
SECTIONS = """
import numpy as np
from runner.display.board import Board
from runner.display.sections import LineChart, Picture, Section

def broken(run):
    run.settings["seed"] = 1

def silent(run):
    return None

def files(run):
    text = f"<b>{run.folder.name}</b> took {run.result.steps} steps, seed {run.settings['seed']}"
    parts = [text, Board(["<i>", "share"], [["<u>", 0.25]]), Picture(np.zeros((4, 4)), "<s>")]
    parts.append(LineChart("Rise", "x", {"<em>": [(0, np.float32(1)), (1, 2)]}))
    if run.rows:
        return Section("<h1>Files", [*parts, "a private row"])
    return Section("<h1>Files", parts, withheld=["the first row"])
"""


@pytest.fixture
def plugin(project):
    project.register_plugin("site/extra")
    project.write("site/extra/__init__.py", "")
    project.write("site/extra/commands.py", COMMANDS)
    project.write("site/extra/sections.py", SECTIONS)
    project.env["PYTHONPATH"] = str(project.path / "site")
    shutil.copytree(STORED, "runs/a")
    return project.write("site/extra/plugin.toml", MANIFEST)


def test_a_command_is_listed_unimported_and_reports_as_ours_do(project, plugin):
    assert "count    Count a run's files." in project.run("--help").out
    tab = {"_RUNNER_COMPLETE": "complete_zsh", "_TYPER_COMPLETE_ARGS": "runner cou"}
    assert '"count"' in project.run(env=project.env | tab).out
    assert not Path("imported").exists()
    done = project.run("count", "runs/a", "--json")
    assert done.json == {"files": len(list(STORED.iterdir()))} and done.err == "counting\n"
    assert project.run("count", "runs/b", code=2).err.startswith("Error: There is no run at")


def test_a_command_that_clashes_or_is_missing_is_a_clear_error(project, plugin):
    plugin.write_text('[commands]\nls = "extra.commands:count"\n')
    assert "`runner ls` is a built-in command" in project.run("ls", code=2).err
    plugin.write_text('[commands]\ncount = "extra.gone:count"\n')
    error = project.run("count", code=None).err
    assert "extra.gone" in error and "Traceback" not in error


def test_a_built_in_command_imports_no_other(project):
    imports = project.run("tag", "--help", env=project.env | {"PYTHONVERBOSE": "1"}).err
    assert "'runner.cli.housekeeping'" in imports
    assert "'runner.cli.training'" not in imports and "'runner.cli.results'" not in imports


@pytest.mark.slow
def test_a_section_keeps_text_as_text_and_a_broken_one_loses_nothing(project, plugin):
    done = project.run("report", "runs/a")
    page = Path("report.html").read_text().partition("<script>")[0]
    steps = project.read_json("runs/a/result.json")["steps"]
    assert f"<p>&lt;b&gt;a&lt;/b&gt; took {steps} steps, seed 0</p>" in page
    assert "<h3>&lt;h1&gt;Files</h3>" in page and ">0.2500</td>" in page
    assert 'alt="&lt;s&gt;" src="data:image/png' in page and '"&lt;em&gt;":[[0.0,1.0]' in page
    assert "<i>" not in page and "<u>" not in page and "silent" not in page
    assert "the first row" in page and "a private row" not in page
    problem = "failed on runs/a: TypeError"
    assert problem in page and f"Warning: The report section 'broken' {problem}" in done.err
    project.run("report", "runs/a", "--rows")
    assert "a private row" in Path("report.html").read_text()
