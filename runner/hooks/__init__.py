"""The built-in hooks."""

from runner.engine.hook_set import Evaluate, Log
from runner.hooks.checkpoint import Checkpoint
from runner.hooks.early_stop import EarlyStop
from runner.hooks.summary import Summary

__all__ = ["Checkpoint", "EarlyStop", "Evaluate", "Log", "Summary"]
