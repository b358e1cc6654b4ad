import json
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from runner.cli.main import app
from runner.common.files.locks import FolderLock
from runner.errors import UserError
from runner.store.removal import Removal

pytestmark = pytest.mark.slow


def run(*words, code=0):
    done = CliRunner().invoke(app, list(map(str, words)))
    assert done.exit_code == code, done.output
    return done.output


def names(*conditions):
    lines = run("ls", *conditions).splitlines()[1:]
    return {line.split()[1] for line in lines if not line.startswith(("Unless", "1 run"))}


def test_tags_and_notes_go_on_runs_sweeps_and_live_runs(project, runs):
    config = runs["deep"] / "config.yaml"
    config.write_text(config.read_text().replace("tags: []", "tags: [paper, 2]"))
    (lock := FolderLock(runs["slow"])).acquire()
    run("tag", "slow", "grid", "paper")
    run("note", "slow", "[bold]first[/] \x1b[2J")
    lock.release()
    assert names("tag=paper") == {"slow", "grid", "deep"}
    assert names("tag=2") == {"deep"} and names("tag!=pap*") == {"fast"}
    assert names("note=*first*") == {"slow"} and names("tag=nothing") == set()
    assert "Tags: paper\nNote: [bold]first[/] \\x1b[2J" in run("show", "slow")
    listed = project.run("ls", "name=grid", "--json").json[0]
    assert listed["tags"] == project.run("show", "grid", "--json").json["tags"] == ["paper"]
    tagged = project.run("tag", "deep", "paper", "--remove", "--json").json
    assert tagged[0]["tags"] == ["2"] and names("tag=paper") == {"slow", "grid"}
    run("note", "slow", "")
    assert "Note:" not in run("show", "slow")
    assert "no run at" in run("tag", "fast", "missing", "x", code=2) and names("tag=x") == set()
    assert "comma" in run("tag", "fast", "a,b", code=2)


def test_tags_given_at_once_are_all_kept(project, runs):
    started = [project.start("tag", "fast", f"t{number}") for number in range(4)]
    assert [process.wait() for process in started] == [0] * 4
    assert all(names(f"tag=t{number}") == {"fast"} for number in range(4))


def test_versions_of_code_are_told_apart(runs, edit):
    def version(digest, step):
        files = {"net.py": digest, "same.py": "0"}
        return {"digest": digest * 16, "step": step, "folder": f"code-{digest}", "files": files}

    edit(runs["slow"] / "run.json", code=[version("a", 0), version("b", 40)])
    edit(runs["fast"] / "run.json", code=[version("c", 0)])
    assert "bbbbbbbb (2 versions)" in run("ls") and "cccccccc" in run("ls")
    assert names("code=aaa*") == {"slow"}
    assert "bbbbbbbb from step 40, in code-b; differs in net.py\n" in run("show", "slow")


@pytest.mark.skipif(os.name != "posix", reason="needs a terminal")
def test_rm_lists_and_asks(project, runs):
    refused = project.run("rm", "fast", code=2, stdin=-3)
    assert runs["fast"].name in refused.out and " kB" in refused.out and "--yes" in refused.err
    for answer, code in (("\n", 1), ("y\n", 0)):
        assert runs["fast"].exists()
        keyboard, terminal = os.openpty()
        os.write(keyboard, answer.encode())
        project.run("rm", "fast", code=code, stdin=terminal)
        os.close(keyboard), os.close(terminal)
    assert names() == {"slow", "deep", "grid"}


def test_rm_refuses_what_must_stay(project, runs):
    project.write("other/run.json", '{"status": "COMPLETED"}')
    project.write("mine/config.yaml", "a: 1"), project.write("mine/metrics.jsonl", "")
    project.write("fast/data.csv", "a")
    Path("link").symlink_to(runs["deep"])
    shutil.copytree(runs["fast"], runs["deep"] / "inner")
    (lock := FolderLock(runs["slow"])).acquire()
    before = sorted(project.path.rglob("*"))
    for name, reason in {
        "slow": "running",
        "runs": "not a run",
        ".": "not a run",
        "fast": "not a run",
        "other": "not a run",
        "mine": "not a run",
        "link": "is a link",
        "deep": "holds another run",
        "runs/grid/001": "is a trial",
    }.items():
        assert reason in run("rm", runs["fast"], name, "--yes", code=2)
    assert "Name the runs" in run("rm", "--yes", "--checkpoints", code=2)
    assert "nothing to remove" in run("rm", "--status", "running", "--yes")
    lock.release()
    (lock := FolderLock(runs["grid"] / "001")).acquire()
    assert "running" in run("rm", "grid", "--yes", code=2)
    lock.release()
    assert sorted(project.path.rglob("*")) == before


def test_rm_by_status_follows_no_link(project, runs, edit):
    kept = project.write("data/rows.csv", "a")
    (runs["slow"] / "data").symlink_to(kept.parent)
    Path("runs/0-latest").symlink_to(runs["slow"])
    for folder in (runs["slow"], runs["grid"] / "001"):
        edit(folder / "result.json", status="failed")
    removed = project.run("rm", "--status", "failed", "--yes", "--json").json["removed"]
    assert [each["dir"] for each in removed] == [str(runs["slow"])]
    assert kept.exists() and not runs["slow"].exists() and (runs["grid"] / "001").exists()
    run("rm", "grid", "runs/grid/001", "--yes")
    assert names() == {"fast", "deep"}


def test_rm_can_take_only_checkpoints(project, runs):
    folders = (runs["fast"], runs["grid"] / "000")
    files = ("checkpoints/step-00000001.safetensors", "weights/last.safetensors")
    made = [project.write(folder / file, "x" * 1000) for file in files for folder in folders]
    shutil.rmtree(runs["grid"] / ".shared", ignore_errors=True)
    made.append(project.write(runs["grid"] / ".shared/0/a/0-1" / files[0], "x" * 1000))
    assert "Removed 3.0 kB" in run("rm", "fast", "grid", "slow", "--checkpoints", "--yes")
    assert [path.exists() for path in made] == [False, False, True, True, False]


def test_a_run_that_changes_while_the_user_is_asked_stays(runs):
    planned = Removal.plan(runs["fast"], only_checkpoints=False)
    shutil.rmtree(runs["fast"])
    shutil.copytree(runs["slow"], runs["fast"])
    with pytest.raises(UserError, match="changed since"):
        planned.carry_out()
    assert json.loads((runs["fast"] / "run.json").read_text())["name"] == "slow"


def test_cache_gives_its_size_and_prunes(project, monkeypatch):
    project.env["RUNNER_CACHE"] = str(project.path / "cache")
    entry = project.write(f"cache/prepared/table-{'a' * 32}/0.npy", "x" * 5000)
    download = project.write("cache/downloads/mnist/images.gz", "x" * 70)
    sizes = project.run("cache", "--json").json
    assert (sizes["bytes"], sizes["download_bytes"]) == (5000, 70) and entry.exists()
    assert "Removed 5.0 kB" in project.run("cache", "--prune").out
    assert download.exists() and not entry.parent.exists()
