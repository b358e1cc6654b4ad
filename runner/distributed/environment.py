"""What torchrun and srun tell a process through its environment. Nothing here imports torch."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from runner.errors import ConfigError

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


@dataclass(frozen=True)
class Launcher:
    """The program that started this process, and this process's place among the others."""

    name: str
    rank: int
    size: int
    local_rank: int
    per_node: int | None
    address: str
    port: int

    @property
    def on_loopback(self) -> bool:
        return self.address == "localhost" or self.address.startswith("127.")

    def check(self, devices: int) -> None:
        """Refuse a `trainer.devices` that disagrees with the launcher's number of processes."""
        if devices not in (1, self.size, self.per_node):
            raise ConfigError(
                f"trainer.devices is {devices}, but {self.name} started {self.size} processes. "
                f"Set trainer.devices={self.size}, or have {self.name} start {devices}."
            )


def find_launcher() -> Launcher | None:
    """The launcher, or None unless this is one of several processes started together."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _torchrun() if _number("WORLD_SIZE") > 1 else None
    # SLURM_NTASKS won't do: a batch script has it too, and runs only once.
    if "SLURM_PROCID" in os.environ and _number("SLURM_STEP_NUM_TASKS", 1) > 1:
        return None if _typed_in_srun_shell() else _srun()
    return None


def _typed_in_srun_shell() -> bool:
    """Whether this runs under the shell of `srun --pty bash`, and so in the first task alone.

    An srun that is typed there passes SLURM_PTY_PORT on, but gives its own tasks no terminal.
    """
    task = _number("SLURM_TASK_PID", 0)
    if "SLURM_PTY_PORT" not in os.environ or task == os.getpid():
        return False
    try:
        return Path(f"/proc/{task}/fd/0").readlink().is_relative_to("/dev/pts")
    except OSError:
        return True


def _torchrun() -> Launcher:
    return Launcher(
        "torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else "the launcher",
        _number("RANK"),
        _number("WORLD_SIZE"),
        _number("LOCAL_RANK", 0),
        _number("LOCAL_WORLD_SIZE", 0) or None,
        _text("MASTER_ADDR"),
        _number("MASTER_PORT"),
    )


def _srun() -> Launcher:
    address = os.environ.get("MASTER_ADDR") or (
        LOOPBACK
        if _number("SLURM_STEP_NUM_NODES", 0) == 1
        else first_host(_text("SLURM_STEP_NODELIST"))
    )
    # Steps that share a node must not share a port. Linux hands out only higher ones.
    port = 20000 + (_number("SLURM_JOB_ID", 0) * 101 + _number("SLURM_STEP_ID", 0)) % 12000
    per_node = re.match(r"\d+", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return Launcher(
        "srun",
        _number("SLURM_PROCID"),
        _number("SLURM_STEP_NUM_TASKS"),
        _number("SLURM_LOCALID", 0),
        int(per_node[0]) if per_node else None,
        address,
        _number("MASTER_PORT", port),
    )


def first_host(hosts: str) -> str:
    """The first host of a Slurm node list: `gpu[03-05,09],big1` gives gpu03."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _text(name: str) -> str:
    if not os.environ.get(name):
        raise ConfigError(
            f"The environment says that this is one of several processes, but {name} is not set. "
            "Set it, or unset WORLD_SIZE and SLURM_STEP_NUM_TASKS to train alone."
        )
    return os.environ[name]


def _number(name: str, default: int | None = None) -> int:
    if default is not None and not os.environ.get(name):
        return default
    if not (text := _text(name)).isdecimal():
        raise ConfigError(f"The environment variable {name} must be a whole number, not '{text}'.")
    return int(text)
