import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import runner
from runner.store.run_folder import RunFolder

LONG = ["run.dir=run", "trainer.epochs=100000"]


def training(project, *overrides):
    """A real run that has begun to step, in a process group of its own."""
    with (project.path / "out.txt").open("w") as out:
        process = project.start("train", *overrides, stdout=out, start_new_session=True)
    project.wait_for(lambda: "best" in Path("out.txt").read_text() or process.poll() is not None)
    return process, psutil.Process(process.pid).children(recursive=True)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_to_the_group_saves_and_leaves_no_process(project, own, number, code):
    process, workers = training(project, *own, *LONG, "loader.workers=2")
    os.killpg(process.pid, number)
    assert (process.communicate()[1], process.returncode) == ("", code)
    result = project.read_json("run/result.json")
    assert result["status"] == "interrupted"
    assert Path(f"run/checkpoints/step-{result['steps']:08d}.safetensors").exists()
    assert "runner resume run" in Path("out.txt").read_text()
    assert len(workers) >= 2
    assert all(map(gone, workers))


@pytest.mark.slow
def test_a_live_run_has_one_writer_and_a_killed_one_reads_as_interrupted(project, own):
    settings = [*own, *LONG, "loader.workers=2", "hooks.checkpoint.every=99999"]
    process, workers = training(project, *settings)
    assert RunFolder("run").lock.is_held()
    assert "in use by another process" in project.run("train", *settings, code=2).err
    process.kill()
    process.wait()
    assert not RunFolder("run").lock.is_held()
    assert project.read_json("run/result.json")["status"] == "interrupted"
    project.wait_for(lambda: all(map(gone, workers)), seconds=10)
    runner.resume("run", ["trainer.epochs=2", "loader.workers=0"], quiet=True)
    assert "starts over" in Path("run/train.log").read_text()
    assert [row["step"] for row in project.rows("run")] == [5, 10]


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once(project):
    project.write(
        "stuck.py",
        "import signal, time, runner\n"
        "class Stuck(runner.Hook):\n"
        "    def on_step_end(self, trainer):\n"
        "        signal.raise_signal(signal.SIGINT)\n"
        "        signal.raise_signal(signal.SIGINT)\n"
        "        time.sleep(999)\n",
    )
    project.run("train", "run.dir=run", "hooks.stuck._target_=stuck.Stuck", code=130)
    assert project.read_json("run/result.json")["status"] == "interrupted"


@pytest.mark.slow
def test_a_full_disk_ends_the_run_and_keeps_the_last_checkpoint(project):
    settings = ["trainer.epochs=1", "run.dir=run"]
    runner.train(settings, quiet=True)
    (checkpoint,) = Path("run/checkpoints").iterdir()
    whole = checkpoint.read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, len(whole) // 2))

    failed = project.run("resume", "run", "trainer.epochs=3", code=1, preexec_fn=limit_file_size)
    assert "The disk is full" in failed.err
    assert "Traceback" not in failed.err
    assert project.read_json("run/result.json")["status"] == "failed"
    assert [path.read_bytes() for path in Path("run/checkpoints").iterdir()] == [whole]
    assert runner.resume("run", quiet=True).epochs == 3


@pytest.mark.slow
def test_chaos():
    script = Path(__file__).parents[2] / "scripts" / "chaos.py"
    command = [sys.executable, script, "--kills=4", "--epochs=15", "--seed=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 kills in" in done.stdout
