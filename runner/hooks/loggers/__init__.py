"""Hooks that send a run's config, metrics and artefacts to a tracker."""

from runner.hooks.loggers.csv import CSV

__all__ = ["CSV"]
