"""The stock hooks, and those that plug-ins add."""

from typing import TYPE_CHECKING

from runner.common.catalogue import lazy_attributes
from runner.engine.hook_set import Evaluate as Evaluate
from runner.engine.hook_set import Log as Log

if TYPE_CHECKING:
    from runner.hooks.checkpoint import Checkpoint as Checkpoint
    from runner.hooks.early_stop import EarlyStop as EarlyStop
    from runner.hooks.summary import Summary as Summary

__getattr__, __dir__ = lazy_attributes(
    __name__, {"Checkpoint": "checkpoint", "EarlyStop": "early_stop", "Summary": "summary"}
)
