"""Hooks that send a run's config, metrics and artefacts to a tracker."""

from runner.hooks.loggers.csv import CSV
from runner.hooks.loggers.mlflow import MLflow
from runner.hooks.loggers.tensorboard import TensorBoard
from runner.hooks.loggers.wandb import WandB

__all__ = ["CSV", "MLflow", "TensorBoard", "WandB"]
