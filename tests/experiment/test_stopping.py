"""Stops that meet a hung process, a lost terminal, or the user's own loader."""

import multiprocessing
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import runner

THEIRS = """
import ctypes, os, pathlib, torch, runner
from torch.utils.data import DataLoader

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.x, self.change = torch.randn(16, 6), lambda x: x  # Only a fork can pass this on.

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if os.path.exists("hang") and torch.utils.data.get_worker_info():
            pathlib.Path("hung").touch()
            ctypes.PyDLL(None).sleep(9999)
        return self.change(self.x[index]), index % 2

def loader():
    return DataLoader(Rows(), 4, sampler=range(16), num_workers=1, persistent_workers=True)

class Talk(runner.Hook):
    def on_train_end(self, trainer):
        print("ending", flush=True)
"""
LONG = ["model._target_=own.Net", "+model.outputs=2", "run.dir=run", "trainer.epochs=100000"]


def saving(project, *words, **options):
    """A run that has a checkpoint, and its descendants."""
    project.write("theirs.py", THEIRS)
    process = project.start("train", *LONG, *words, start_new_session=True, **options)
    project.wait_for(lambda: Path("run/weights/last.safetensors").exists() or process.poll())
    assert process.poll() is None, process.communicate()
    return process, psutil.Process(process.pid).children(recursive=True)


def all_gone(project, family):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    project.wait_for(lambda: all(map(gone, family)), seconds=20)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_hung_worker_does_not_block_a_stop(project, own, devices):
    project.env["RUNNER_STOP_SECONDS"] = "0.1"
    words = ["data._target_=theirs.Rows", "loader.workers=1", f"trainer.devices={devices}"]
    process, family = saving(project, *words, stdout=subprocess.DEVNULL)
    Path("hang").touch()
    project.wait_for(Path("hung").exists)
    process.terminate()
    assert "The last checkpoint is whole" in process.communicate(timeout=60)[1]
    assert process.returncode == 143
    all_gone(project, family)
    Path("hang").unlink()
    assert project.read_json("run/result.json")["status"] == "interrupted"
    if devices == 1:
        steps = int(max(Path("run/checkpoints").glob("step-*.safetensors")).stem[5:])
        runner.resume("run", [f"trainer.steps={steps + 1}", "loader.workers=0"], quiet=True)
        assert f"Resuming run from step {steps}." in Path("run/train.log").read_text()


@pytest.mark.slow
def test_a_lost_terminal_saves_with_the_users_own_loader(project, own):
    ours, theirs = pty.openpty()
    words = ["data._target_=theirs.loader", "hooks.talk._target_=theirs.Talk"]
    words += ["hooks.log=null", "hooks.summary=null", "hooks.checkpoint={every:1,unit:step}"]
    process, family = saving(project, *words, stdout=theirs, stderr=theirs)
    os.close(ours)
    os.close(theirs)
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(60) == 129
    result = project.read_json("run/result.json")
    assert (result["status"], result["error"]) == ("interrupted", None)
    assert Path(f"run/checkpoints/step-{result['steps']:08d}.safetensors").exists()
    assert family
    all_gone(project, family)


def test_the_users_persistent_workers_end_with_the_run(project, own):
    project.write("theirs.py", THEIRS)
    before = multiprocessing.active_children()
    runner.train([*LONG, "data._target_=theirs.loader", "trainer.epochs=2"], quiet=True)
    assert set(multiprocessing.active_children()) <= set(before)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1"])
@pytest.mark.parametrize(("before", "steps"), [(signal.SIG_DFL, 7), (signal.SIG_IGN, 20)])
def test_other_signals_save_unless_they_are_ignored(project, own, monkeypatch, name, before, steps):
    monkeypatch.setenv("BREAK", name)
    monkeypatch.setenv("AT", "7")
    former = signal.signal(getattr(signal, name), before)
    try:
        runner.train([*own, "run.dir=run"], quiet=True)
    except KeyboardInterrupt as stop:
        assert stop.exit_code == 128 + getattr(signal, name)
    finally:
        signal.signal(getattr(signal, name), former)
    assert Path(f"run/checkpoints/step-{steps:08d}.safetensors").exists()
    assert project.read_json("run/result.json")["steps"] == steps


STUCK = """
import os, signal, sys, threading, time
from runner.common.processes import signals

signals._SECONDS_AFTER_SECOND = signals._SECONDS_TO_TIDY_UP = 0
with signals.Signals() as handlers:
    handlers.ignore()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # As if it were in native code.
    for _ in range(3):
        signal.raise_signal(signal.SIGTERM)
    if not os.fork():
        time.sleep(0.6)
        signal.raise_signal(signal.SIGTERM)  # This one is not for the parent.
        os._exit(0)
    os.wait()
    time.sleep(0.1)
    print("still saving", flush=True)
    threading.Event().wait()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_only_a_later_signal_counts_as_the_second(project, number):
    command = [sys.executable, "-c", STUCK]
    env = project.env | {"RUNNER_STOP_SECONDS": "inf"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            assert process.stdout.readline() == "still saving\n"
            project.wait_for(lambda: process.send_signal(number) or process.poll(), seconds=30)
        finally:
            process.kill()
    assert process.returncode == 128 + number
