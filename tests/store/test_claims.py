"""A process whose folder is taken away leaves whatever is at that path alone."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import runner
from runner.common.files.atomic import replacing
from runner.common.files.json_files import write_json
from runner.common.files.locks import FolderLostError
from runner.errors import RunnerWarning
from runner.store.media import MediaFiles
from runner.store.metrics import MetricsFile
from runner.store.run_folder import RunFolder, remove
from runner.store.weights import write_tensors

SWAP = """
import subprocess, runner

class Swap(runner.Hook):
    def __init__(self, command):
        super().__init__()
        self.command = command

    def on_step_end(self, trainer):
        if trainer.counter.step == 12 and trainer.ranks.is_main:
            subprocess.run(self.command, shell=True, check=True)
"""


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def shell(command):
    subprocess.run(command, shell=True, check=True)


@pytest.mark.parametrize(
    "command",
    ["rm -rf exp; mkdir exp", "mv exp old; cp -r old exp", "rm -rf exp", "mv exp old; touch exp"],
)
def test_no_kind_of_write_reaches_what_took_the_folders_place(project, command):
    with RunFolder("exp") as folder:
        folder.log.write_text("ours")
        metrics = MetricsFile(folder.metrics)
        shell(command)
        before = contents(project.path)
        for write in (
            lambda: write_json(folder.result, {}),
            lambda: metrics.append({"step": 1}),
            lambda: folder.write_artefact("val/table", {"kind": "table"}),
            lambda: remove(folder.log),
            lambda: write_tensors(folder.weights("last"), {}, {}),
            lambda: MediaFiles(folder.path).add(
                "a", {"kind": "text", "text": "", "caption": ""}, 1
            ),
        ):
            with pytest.raises(FolderLostError, match="removed, moved or replaced"):
                write()
        folder.discard()
        assert contents(project.path) == before
        Path("exp2").write_text("Other paths are not affected.")
    metrics.close()


def test_a_write_under_way_does_not_land_in_the_new_folder(project):
    with (
        RunFolder("exp") as folder,
        pytest.raises(FolderLostError),
        replacing(folder.result) as partial,
    ):
        partial.write_text("old")
        shell("mv exp old; cp -r old exp; echo new > exp/result.json")
    assert folder.result.read_text() == "new\n"


@pytest.mark.parametrize("passed", ["pickled", "inherited"])
def test_another_process_is_held_to_the_same_folder(project, passed):
    script = (
        "import sys, pickle, runner.common.files.atomic; kept = pickle.load(sys.stdin.buffer)\n"
    )
    script += "import pathlib; runner.common.files.atomic.write_text(pathlib.Path('exp/out'), '')"
    with RunFolder("exp") as folder:
        sent = pickle.dumps(folder if passed == "pickled" else None)
        env = project.env if passed == "pickled" else dict(os.environ)

    def write():
        command = [sys.executable, "-c", script]
        return subprocess.run(command, input=sent, env=env, capture_output=True)

    assert write().returncode == 0
    shutil.rmtree("exp")
    with RunFolder("exp"):
        assert b"removed, moved or replaced" in write().stderr
    assert not Path("exp/out").exists()


@pytest.mark.slow
def test_a_run_stops_when_another_takes_its_place_and_resumes_where_it_went(project, own):
    project.write("swap.py", SWAP)
    runner.train([*own, "run.dir=whole"], quiet=True)
    runner.train([*own, "run.dir=new", "seed=1", "trainer.epochs=2"], quiet=True)
    before = contents(project.path / "new")
    command = "'test -e moved || (mv exp moved; cp -r new exp)'"
    words = [
        "hooks.swap._target_=swap.Swap",
        f"hooks.swap.command={command}",
        "loggers=[csv,tensorboard]",
    ]
    done = project.run("train", *own, *words, "run.dir=exp", code=1)
    assert "exp was removed, moved or replaced" in done.err and "Traceback" not in done.err
    assert contents(project.path / "exp") == before
    runner.resume("moved", quiet=True)
    assert project.weights("moved") == project.weights("whole")


def test_two_writers_of_one_file_each_leave_their_own_content(tmp_path):
    path = tmp_path / ("long" * 60 + ".csv")
    with pytest.warns(RunnerWarning, match="Another command wrote"), replacing(path) as slow:
        slow.write_text("slow")
        with replacing(path) as quick:
            quick.write_text("quick")
        assert path.read_text() == "quick"
    assert path.read_text() == "slow" and list(tmp_path.iterdir()) == [path]
