"""Real ranks, started by `trainer.devices` and by torchrun, and every way that they can end."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from runner.distributed.environment import find_launcher, first_host
from runner.errors import ConfigError

MINE = """
import os, time
from pathlib import Path
import torch
import runner

RANK = os.environ.get("RANK")


def data():
    x = torch.randn(150, 4)
    return list(zip(x, x.argmax(1)))


class Trouble(Exception):
    pass


class Pause(runner.Hook):
    '''At the step in the file `at`, it waits for `go`, and then does what that says.'''

    def on_step_end(self, trainer):
        if not Path("at").exists() or trainer.counter.step != int(Path("at").read_text()):
            return
        print("printed by rank", RANK)
        Path(f"pid-{RANK}-{os.getpid()}").touch()
        while not Path("go").exists():
            time.sleep(0.01)
        while Path("go").read_text() == "await" and not trainer.signal:
            time.sleep(0.01)
        if Path("go").read_text() == "raise":
            if RANK == "1":
                raise Trouble("the second one is ill")
            time.sleep(600)
"""
RUN = ["data=mine", "+hooks.pause._target_=mine.Pause", "trainer.epochs=5", "model.dropout=0.2"]
RUN += ["hooks.summary=null", "hooks.log.every=3", "loader.workers=1"]
TWO = ["train", *RUN, "trainer.devices=2", "run.dir=run"]


@pytest.fixture
def mine(project):
    project.env["TMPDIR"] = str(project.path)  # A command that is killed can't clear up.
    project.write("mine.py", MINE)
    project.write("conf/data/mine.yaml", "_target_: mine.data")
    return project


def paused(project, step, *words):
    """The command, its ranks' ids and all its descendants, once both ranks wait after `step`."""
    for stale in (project.path / "go", *project.path.glob("pid-*")):
        stale.unlink(missing_ok=True)
    project.write("at", str(step))
    parent = project.start(*words, start_new_session=True)
    project.wait_for(lambda: len([*project.path.glob("pid-*")]) == 2 or parent.poll() is not None)
    assert parent.poll() is None, parent.communicate()
    ranks = [int(path.name.split("-")[2]) for path in sorted(project.path.glob("pid-*"))]
    return parent, ranks, psutil.Process(parent.pid).children(recursive=True)


def all_end(project, processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    project.wait_for(lambda: all(map(is_gone, processes)), seconds=30)


# torchrun itself, but with its store on loopback: left alone, that listens on every interface.
TORCHRUN = """
import socket
from torch.distributed import TCPStore, run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

def on_loopback(host, port, size, serves, *more, **options):
    listener = socket.create_server((host, port)).detach() if serves else None
    return TCPStore(host, port, size, serves, *more, **options, master_listen_fd=listener)

static_tcp_rendezvous.TCPStore = on_loopback
run.main()
"""


def torchrun(project, *words):
    """Two nodes of one process each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-c", TORCHRUN, "--nnodes=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    nodes = [
        subprocess.Popen([*launcher, f"--node-rank={n}", "-m", "runner", *words], **pipes)
        for n in range(2)
    ]
    try:
        return [(*node.communicate(timeout=200), node.returncode) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


@pytest.mark.slow
def test_a_run_survives_every_ending_and_has_the_bits_of_one_under_torchrun(mine):
    parent, ranks, family = paused(mine, 6, *TWO, "--json")
    assert len(family) > 2  # With the loaders' workers.
    for process in (psutil.Process(parent.pid), *family):
        assert {link.laddr.ip for link in process.net_connections()} <= {"127.0.0.1"}
    assert "in use by another process" in mine.run("resume", "run", code=2).err
    os.kill(ranks[1], signal.SIGKILL)
    mine.write("go", "")
    out, err = parent.communicate(timeout=60)
    assert (parent.returncode, json.loads(out)["status"]) == (1, "failed")
    assert "Process 1 was killed by signal 9" in mine.read_json("run/result.json")["error"]
    assert "Traceback" not in err
    all_end(mine, family)

    parent, ranks, family = paused(mine, 9, "resume", "run")
    for pid in ranks:  # One Ctrl-C that reaches every process, and is passed on as well.
        os.killpg(pid, signal.SIGINT)
    os.killpg(parent.pid, signal.SIGINT)
    time.sleep(0.3)
    mine.write("go", "")
    out, err = parent.communicate(timeout=60)
    assert (parent.returncode, err) == (130, "")
    assert [out.count(text) for text in ("printed by", "Resuming", "runner resume run")] == [1] * 3
    assert (mine.path / "run/checkpoints/step-00000009.safetensors").exists()
    all_end(mine, family)

    parent, ranks, family = paused(mine, 14, *TWO)
    parent.kill()
    all_end(mine, family)
    assert mine.read_json("run/result.json")["status"] == "interrupted"

    parent, ranks, family = paused(mine, 17, "resume", "run")
    mine.write("next", "await").rename("go")
    parent.terminate()
    parent.communicate(timeout=60)
    assert (parent.returncode, mine.read_json("run/result.json")["steps"]) == (143, 17)

    (mine.path / "at").unlink()
    assert mine.run("resume", "run", "--json").json["status"] == "finished"
    first, second = torchrun(mine, "train", *RUN, "run.dir=unbroken", "--json")
    assert (first[2], second[2]) == (0, 0), (first, second)
    assert (json.loads(first[0])["steps"], second[0]) == (20, "")
    assert "val/loss" in first[1]
    assert "val/loss" not in second[1]
    assert mine.weights("run") == mine.weights("unbroken")
    assert mine.rows("run") == mine.rows("unbroken")


@pytest.mark.slow
def test_a_script_without_a_guard_gets_the_exception_of_another_rank(mine):
    script = f"""
import runner
open("starts", "a").write("x")
try:
    runner.train({TWO[1:]})
except Exception as error:
    import mine
    print("caught", type(error) is mine.Trouble)
"""
    for name, text in {"script.py": script, "at": "6", "go": "raise"}.items():
        mine.write(name, text)
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=200
    )
    assert "caught True" in done.stdout, done
    assert 'raise Trouble("the second one is ill")' in done.stderr
    assert (mine.path / "starts").read_text() == "x"
    result = mine.read_json("run/result.json")
    assert (result["status"], result["error"]) == ("failed", "Trouble: the second one is ill")


@pytest.mark.slow
def test_under_torchrun_a_busy_first_process_reports_the_error_of_another_node(mine):
    mine.write("at", "6")
    mine.write("go", "raise")
    first, second = torchrun(mine, "train", *RUN, "run.dir=run")
    assert 0 not in (first[2], second[2])
    assert 'raise Trouble("the second one is ill")' in first[1]
    result = mine.read_json("run/result.json")
    assert (result["status"], result["steps"]) == ("failed", 6)
    assert result["error"] == "Trouble: the second one is ill"


STEP = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "77"}
SRUN = STEP | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "gpu[03-04]"}


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        (STEP, None),  # A batch script.
        (STEP | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (SRUN, (5, 8, 1, "gpu03")),
        (SRUN | {"SLURM_PTY_PORT": "1"}, None),  # Typed into `srun --pty bash`.
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, None),
        (
            SRUN | {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "head", "MASTER_PORT": "1"},
            (3, 4, 0, "head"),
        ),
    ],
)
def test_the_environment_tells_which_launcher_there_is(monkeypatch, variables, wanted):
    monkeypatch.setattr(os, "environ", variables)
    found = find_launcher()
    assert (found and (found.rank, found.size, found.local_rank, found.address)) == wanted


def test_half_an_environment_names_what_is_missing(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "2"})
    with pytest.raises(ConfigError, match="MASTER_ADDR is not set"):
        find_launcher()


@pytest.mark.parametrize(
    ("hosts", "first"), [("a,b", "a"), ("n[07,09-11],m1", "n07"), ("r[1-2]-g[3,4].x", "r1-g3.x")]
)
def test_the_first_of_slurms_hosts(hosts, first):
    assert first_host(hosts) == first
