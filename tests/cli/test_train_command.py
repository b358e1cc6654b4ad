import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import tomllib
from pathlib import Path

import pytest
from rich.cells import cell_len

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_wheel_trains_the_default_run_in_an_empty_folder(project, tmp_path_factory):
    built = tmp_path_factory.mktemp("wheel")
    python = [sys.executable, "-m"]
    subprocess.run(
        [*python, "hatchling", "build", "-t", "wheel", "-d", built], cwd=ROOT, check=True
    )
    install = ["pip", "install", "-q", "--no-deps", "--no-index", "--target", built / "site"]
    subprocess.run([*python, *install, *built.glob("*.whl")], check=True)
    env = project.env | {"PYTHONPATH": str(built / "site"), "PYTHONVERBOSE": "1"}
    done = subprocess.run(
        [built / "site/bin/runner", "train"], env=env, capture_output=True, text=True, check=True
    )
    assert str(built / "site/runner/engine") in done.stderr
    assert str(ROOT / "runner") not in done.stderr
    for heavy in ("torch._dynamo", "sklearn", "optuna", "pyarrow", "sympy"):
        assert f"import '{heavy}'" not in done.stderr

    (run,) = Path("runs").iterdir()
    result = project.read_json(run / "result.json")
    assert (result["status"], result["steps"], result["epochs"]) == ("finished", 900, 20)
    assert result["metrics"]["val/accuracy"] >= 0.96
    assert (run / "train.log").read_text() == done.stdout
    assert "\x1b" not in done.stdout
    for expected in ("Graph Summary", "Total operators", "val/accuracy", "* best", str(run)):
        assert expected in done.stdout
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        "step-00000855.safetensors",
        "step-00000900.safetensors",
    ]
    record = project.read_json(run / "run.json")
    assert (record["format"], record["threads"], record["command"]) == (1, 1, ["runner", "train"])
    assert {"versions", "git", "device", "data", "resumes"} <= record.keys()
    assert [row["step"] for row in project.rows(run) if "lr" in row] == list(range(50, 901, 50))


@pytest.mark.parametrize("words", [["--help"], ["config"], ["train", "--cfg", "job"]])
def test_looking_at_the_config_does_not_import_torch(project, words):
    done = project.run(*words, env=project.env | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert re.search(r"\| +typer$", done.err, re.MULTILINE)
    assert not re.search(r"\| +(torch|numpy)$", done.err, re.MULTILINE)
    assert "train" in done.out


@pytest.mark.slow
def test_config_lists_options_and_takes_flags_in_any_order(project):
    project.write("conf/model/mine.yaml", "# My [bold]own[/bold] model\n_target_: my.Net")
    listed = project.run("config", "--options").out
    assert re.search(r"^model=mine +My \[bold\]own\[/bold\] model$", listed, re.MULTILINE)
    assert re.search(r"^scheduler=cosine +A linear warm-up", listed, re.MULTILINE)
    config = project.run("config", "seed=3", "--json", "model=mine", "~hooks.log").json
    assert (config["seed"], config["model"]) == (3, {"_target_": "my.Net"})


@pytest.mark.slow
def test_a_mistake_is_a_few_lines_and_exit_2(project):
    done = project.run("train", "--trainer.epoch=3", code=2)
    assert done.err == (
        "Error: There is no flag --trainer.epoch. Settings are key=value. "
        "Did you mean trainer.epochs=3?\n"
    )
    assert "Traceback" in project.run("train", "model=nope", "--debug", code=2).err


@pytest.mark.slow
def test_an_exception_shows_the_users_frames_and_json_has_stdout_to_itself(project):
    project.write(
        "mine.py",
        "import os, torch\n"
        "print('from Python'); os.system('echo from a child')\n"
        "class Rows(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 9\n"
        "    def __getitem__(self, index):\n"
        "        if torch.utils.data.get_worker_info():\n"
        "            torch.ones(2) @ torch.ones(3)\n"
        "        return torch.ones(2), index % 2\n",
    )
    done = project.run("train", "data._target_=mine.Rows", "loader.workers=1", "--json", code=1)
    assert done.json["status"] == "failed"
    assert done.json["error"].startswith("RuntimeError: inconsistent tensor size")
    assert done.json == project.read_json(Path(done.json["dir"], "result.json"))
    assert re.findall(r'File ".*/(.*)", line (\d+)', done.err) == [("mine.py", "7")]


@pytest.mark.slow
def test_runs_started_together_do_not_collide(project):
    started = [project.start("train", "trainer.steps=1", "run.name=same") for _ in range(3)]
    assert [process.wait() for process in started] == [0, 0, 0]
    assert len(list(Path("runs").glob("*-same-*/result.json"))) == 3


@pytest.mark.needs("vision")
@pytest.mark.slow
def test_a_dry_run_and_a_summary_write_nothing(project):
    assert project.run("train", "--dry-run", "--json", "model=cnn").json["steps"] == 1
    graph = project.run("summary", "data=diabetes", "--json").json
    assert (graph["operators"], graph["total_layers"]) == ({"linear": 2, "relu": 1}, 4)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("columns", [80, 160])
@pytest.mark.slow
def test_on_a_terminal_there_is_a_bar_and_everything_fits(project, columns):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 40, columns, 0, 0))
    words = ["train", "data=breast_cancer", "run.dir='[red]x'", "trainer.epochs=3"]
    env = project.env | {"TERM": "xterm-256color"}
    process = project.start(*words, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    raw = b""
    with pytest.raises(OSError):  # How a terminal tells that the other end has closed.
        while True:
            raw += os.read(ours, 65536)
    assert process.wait() == 0
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", raw.decode())
    assert re.search(r"step \d+/45 .*loss .*steps/s .*left", text)
    assert max(map(cell_len, re.split(r"[\r\n]", text))) <= columns
    assert "[red]x" in text
    assert "\x1b" not in Path("[red]x/train.log").read_text()
    assert "Graph Summary" in project.run("summary", "[red]x", "--depth", "1").out
    assert project.run("summary", "[red]x", "--format", "mermaid").out.startswith("flowchart")


def test_the_pins_cover_the_dependencies():
    pins = dict(re.findall(r"(?m)^([\w.-]+)==(.+)$", (ROOT / "pins.txt").read_text().lower()))
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", line)[0] for line in needed} <= pins.keys()
