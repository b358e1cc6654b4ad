"""Running Lightning's modules and data modules in runner's loop. Nothing here imports Lightning."""

from runner.integrations.lightning.task import LightningTask

__all__ = ["LightningTask"]
