import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import optuna
import psutil
import pytest

import runner
from runner.errors import ConfigError
from runner.sweep.launchers import ray
from runner.sweep.search import STUDY_NAME, storage_at

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

NODES = """
import sys, threading
from runner.sweep.launchers.ray import private_nodes

with private_nodes():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster.add_node(num_cpus=1, include_dashboard=False, _system_config=quick)
    worker = cluster.add_node(num_cpus=1)
raylet = worker.all_processes["raylet"][0].process
threading.Thread(target=raylet.wait, daemon=True).start()  # Its workers take a zombie for alive.
print(cluster.address, raylet.pid, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def ray_home(toy):
    """Short, as Ray's sockets lie in it."""
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        toy.env |= {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        toy.env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        toy.env.pop("RAY_ADDRESS", None)
        yield


def assert_private(pid):
    family = psutil.Process(pid).children(recursive=True)
    assert not [each for each in family if "dashboard/dashboard.py" in " ".join(each.cmdline())]
    hosts = {link.laddr.ip for each in family for link in each.net_connections("inet")}
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    return family


@pytest.mark.slow
def test_ray_survives_the_loss_of_a_worker(toy, ray_home):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", NODES], env=toy.env, **pipes) as nodes:
        address, raylet = nodes.stdout.readline().split()
        assert address.startswith("127.0.0.1:")
        words = ["seed=0,1,2", "model.fault=none,none,segfault", "sweep.paired=[seed,model.fault]"]
        words += ["hooks.gate.seeds=[0,1]", "optimizer.lr=${oc.env:RATE}", "sweep.dir=s"]
        words += ["sweep.pruner=median", "launcher=ray", f"launcher.address={address}", "--json"]
        sweep = toy.start("sweep", *words, env=toy.env | {"RATE": "0.05"})
        toy.wait_for(lambda: toy.notes.is_held(0, 1) or sweep.poll() is not None)
        assert sweep.poll() is None, sweep.communicate()
        assert_private(nodes.pid)
        # From here on, only the code that was shipped will do.
        shutil.move("parts.py", "parts.kept")
        parents = [
            [each.pid for each in psutil.Process(toy.notes.starts(n)[0][0]).parents()]
            for n in (0, 1)
        ]
        (lost,) = (number for number in (0, 1) if int(raylet) in parents[number])
        os.kill(int(raylet), signal.SIGKILL)
        toy.wait_for(lambda: not toy.notes.is_alive(lost))
        toy.notes.touch("open")
        _, shown = sweep.communicate(timeout=200)
    assert sweep.returncode == 1, shown
    assert f"Trial {lost} will be resumed" in shown
    stored = toy.stored("s")
    assert toy.statuses(stored) == ["finished", "finished", "failed"]
    assert "SIGSEGV" in stored["trials"][2]["error"]
    assert toy.notes.steps(lost) == [0, 4]
    study = optuna.load_study(
        study_name=STUDY_NAME, storage=storage_at(toy.path / "s/optuna.journal")
    )
    assert [list(trial.intermediate_values) for trial in study.trials[:2]] == [[1, 2, 3, 4]] * 2
    assert "working_dir_files" in toy.notes.starts(lost)[1][-1]
    shutil.move("parts.kept", "parts.py")
    assert toy.weights(runner.train([f"seed={lost}"], quiet=True).dir) == toy.weights(f"s/00{lost}")


@pytest.mark.slow
def test_ray_starts_a_private_cluster_and_saves_on_sigterm(toy, ray_home):
    del toy.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], toy.env["RAY_USAGE_STATS_ENABLED"]
    toy.write("data/.gitignore", "*.csv")
    toy.write("data/rows.csv", "a,b")
    words = ["launcher=ray", "launcher.ship=[data]", "hooks.gate.seeds=[0]", "sweep.dir=s"]
    sweep = toy.start("train", *words)
    toy.wait_for(lambda: toy.notes.is_held(0) or sweep.poll() is not None)
    assert sweep.poll() is None, sweep.communicate()
    family = assert_private(sweep.pid)
    assert list(Path(toy.env["RAY_TMPDIR"]).rglob("data/rows.csv"))
    assert psutil.Process(toy.notes.starts(0)[0][0]).environ()["CUDA_VISIBLE_DEVICES"] == ""
    sweep.terminate()
    assert sweep.wait(100) == 143
    assert toy.read_json("s/000/result.json")["steps"] == 5
    toy.wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family), 30)
    assert toy.statuses(runner.sweep.resume("s", ["launcher=local"], quiet=True)) == ["finished"]


def test_shipping_takes_code_and_leaves_results_and_environments(project):
    for name in ("a.py", "pkg/b.py", "data/x.csv", "big.bin", ".git/c.py", "env/pyvenv.cfg"):
        project.write(f"home/{name}", "")
    for name in ("env/d.py", "runs/one/run.json", "runs/one/code/a.py"):
        project.write(f"home/{name}", "")
    home, there = project.path / "home", project.path / "there"
    names = ray.stage_files(home, ["data"], there)
    assert sorted(names) == ["a.py", "data/x.csv", "pkg/b.py"]
    assert ray._has_same_files(home, there, names)
    project.write("home/a.py", "stale")
    assert not ray._has_same_files(home, there, names)
    with pytest.raises(ConfigError, match="not in the working folder"):
        ray.stage_files(home, ["../there"], there)


@pytest.mark.slow
def test_a_preempted_job_saves_requeues_and_resumes(toy):
    pytest.importorskip("submitit")
    toy.env["TOKEN"] = "hunter2-secret"
    words = ["model.fault=none,kill", "hooks.gate.seeds=[0]", "run.name=${oc.env:TOKEN}"]
    words += ["launcher=slurm", "launcher.cluster=local", "sweep.jobs=2", "sweep.dir=s"]
    sweep = toy.start("sweep", *words)
    toy.wait_for(lambda: toy.notes.is_held(0) or sweep.poll() is not None)
    assert sweep.poll() is None, sweep.communicate()
    trial = psutil.Process(toy.notes.starts(0)[0][0])
    for process in (trial, trial.parent()):  # Slurm warns every process of the job.
        process.send_signal(signal.SIGUSR2)
    toy.wait_for(lambda: not toy.notes.is_alive(0))
    toy.notes.touch("open")
    assert sweep.wait(200) == 1
    stored = toy.stored("s")
    assert toy.statuses(stored) == ["finished", "failed"]
    assert "SIGKILL" in stored["trials"][1]["error"]
    assert toy.notes.steps(0) == [0, 5]
    assert toy.weights(runner.train(quiet=True).dir) == toy.weights("s/000")
    files = [path for path in (toy.path / "s").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def test_cluster_mistakes_name_the_fix(toy, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", str(toy.path))
    for words, said in [
        ("hydra/launcher=submitit_slurm", "Use launcher=slurm"),
        ("launcher=slurm", "launcher.cluster=local"),
        ("launcher=slurm launcher.minutes=1", "no time to train"),
        ("launcher=slurm launcher.partiton=x", "Did you mean 'launcher.partition'"),
        ("launcher=slurm +launcher.qos=x", "launcher.qos is no argument"),
        ("launcher=ray launcher.cpus=0", "above 0"),
    ]:
        with pytest.raises(ConfigError, match=said):
            runner.sweep.run(words.split(), quiet=True)
    assert not (toy.path / "runs").exists()
