"""Put launcher=slurm through preemption, the time limit, scancel, Ctrl-C and kill -9.

    scripts/slurm_local.sh python scripts/check_slurm.py [CHECK ...]

It cancels and preempts jobs, so it runs only on that script's own Slurm. It takes some minutes.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from safetensors.numpy import load_file

from runner.store.run_folder import RunFolder
from runner.sweep.folder import SweepFolder

GATE = """
import pathlib, time
import runner

class Gate(runner.Hook):
    def on_epoch_start(self, trainer):
        notes = trainer.run.folder.parent
        if trainer.counter.epoch == 1:
            (notes / f"held-{trainer.run.folder.name}").touch()
            while not (trainer.signal or (notes / "open").exists()):
                time.sleep(0.05)
"""
RUNNER = [sys.executable, "-m", "runner"]
SETTINGS = ["trainer.epochs=3", "model.dropout=0.1", "trainer.threads=1"]


def start(name: str, *words: str) -> subprocess.Popen[bytes]:
    gate = "+hooks.gate._target_=gate.Gate"
    command = [*RUNNER, "sweep", "launcher=slurm", f"sweep.dir={name}", gate, *SETTINGS, *words]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def jobs() -> list[str]:
    return subprocess.check_output(["squeue", "-h", "-o", "%i", "-S", "i"], text=True).split()


def finishes_exactly(name: str, sweep: subprocess.Popen[bytes], code: int = 0) -> None:
    """Trial 0 was stopped a step after a checkpoint. It must go on from there, exactly."""
    Path(name, "open").touch()
    assert sweep.wait() == code
    resumes = RunFolder(f"{name}/000").read_record()["resumes"]
    assert [each["step"] for each in resumes] == [46]
    ours, whole = (load_file(f"{run}/weights/last.safetensors") for run in (f"{name}/000", "whole"))
    assert all(ours[key].tobytes() == whole[key].tobytes() for key in whole)
    assert not jobs()


def saved(name: str) -> bool:
    return RunFolder(f"{name}/000").read_result().steps == 46


def preemption() -> None:
    sweep = start("preempted")
    wait_for(Path("preempted/held-000").exists)
    (job,) = jobs()
    subprocess.run(["srun", "--partition=high", "--exclusive", "true"], check=True)
    assert saved("preempted")
    finishes_exactly("preempted", sweep)
    assert [path.name for path in Path("preempted/.slurm").glob("*.out")] == [f"{job}_0_log.out"]


def time_limit() -> None:
    sweep = start("limited", "launcher.minutes=2", "launcher.warning_seconds=30")
    wait_for(Path("limited/held-000").exists)
    wait_for(lambda: saved("limited"))
    finishes_exactly("limited", sweep)


def interruption() -> None:
    """With a job still in the queue."""
    sweep = start("stopped", "seed=0,1", "launcher.cpus=2")
    wait_for(Path("stopped/held-000").exists)
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait() == 130
    assert not jobs()
    finishes_exactly("stopped", subprocess.Popen([*RUNNER, "resume", "stopped"]))


def kill_and_scancel() -> None:
    sweep = start("killed", "seed=0,1", "sweep.pruner=median")
    wait_for(lambda: len(list(Path("killed").glob("held-*"))) == 2)
    sweep.kill()
    Path("killed/held-001").unlink()
    old = jobs()
    sweep = subprocess.Popen([*RUNNER, "resume", "killed"])
    wait_for(lambda: saved("killed"))
    wait_for(lambda: len(set(jobs()) - set(old)) == 2)
    subprocess.run(["scancel", jobs()[-1]], check=True)
    finishes_exactly("killed", sweep, code=1)
    assert "was cancelled" in str(SweepFolder("killed").read()["trials"][1]["error"])


def two_ranks_and_a_refusal() -> None:
    command = [*RUNNER, "train", "launcher=slurm", "trainer.epochs=1"]
    subprocess.run([*command, "trainer.devices=2", "sweep.dir=ranks"], check=True)
    assert RunFolder("ranks/000").read_record()["processes"] == 2
    assert subprocess.run([*command, "launcher.partition=none"]).returncode == 2


def main() -> None:
    if "SLURM_LOCAL_STATE" not in os.environ:
        sys.exit(__doc__)
    checks = [preemption, time_limit, interruption, kill_and_scancel, two_ranks_and_a_refusal]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("gate.py").write_text(GATE)
        command = [*RUNNER, "train", *SETTINGS, "run.dir=whole"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        for check in checks:
            if check.__name__ in (sys.argv[1:] or [check.__name__]):
                check()
                print(f"{check.__name__}: passed", flush=True)


if __name__ == "__main__":
    main()
