"""Tasks: how one batch becomes a loss, and what the evaluators get to see."""

from runner.common.catalogue import lazy_attributes
from runner.data.targets import Targets
from runner.tasks.adversarial import Adversarial
from runner.tasks.base import BatchResult, SplitEvents, Task, as_result
from runner.tasks.classification import Binary, Classification, MultiLabel
from runner.tasks.ctc import CTC
from runner.tasks.decoders import Decoder
from runner.tasks.ema import EMA
from runner.tasks.regression import Regression

__all__ = [
    "CTC",
    "EMA",
    "Adversarial",
    "BatchResult",
    "Binary",
    "Classification",
    "Decoder",
    "MultiLabel",
    "Regression",
    "SplitEvents",
    "Targets",
    "Task",
    "as_result",
]


__getattr__, __dir__ = lazy_attributes(__name__, {})
