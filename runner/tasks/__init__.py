"""Tasks: how one batch becomes a loss, and what the evaluators get to see."""

from runner.common.targets import Targets
from runner.tasks.base import BatchResult, Task, as_result
from runner.tasks.classification import Binary, Classification
from runner.tasks.decoders import Decoder
from runner.tasks.ema import EMA
from runner.tasks.generative import CausalLM, Seq2Seq
from runner.tasks.multilabel import MultiLabel
from runner.tasks.regression import Regression
from runner.tasks.sequences import CTC, Language
from runner.tasks.tagging import Tagging

__all__ = [
    "CTC",
    "EMA",
    "BatchResult",
    "Binary",
    "CausalLM",
    "Classification",
    "Decoder",
    "Language",
    "MultiLabel",
    "Regression",
    "Seq2Seq",
    "Tagging",
    "Targets",
    "Task",
    "as_result",
]
