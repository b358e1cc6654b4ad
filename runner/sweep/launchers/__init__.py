"""Where trials run: `launcher=local|ray|slurm`."""

from runner.sweep.launchers.base import Launcher
from runner.sweep.launchers.local import Local

__all__ = ["Launcher", "Local"]
