"""Where trials run: `launcher=local|ray|slurm`."""

from runner.sweep.launchers.base import Launcher
from runner.sweep.launchers.local import Local
from runner.sweep.launchers.ray import Ray
from runner.sweep.launchers.slurm import Slurm

__all__ = ["Launcher", "Local", "Ray", "Slurm"]
