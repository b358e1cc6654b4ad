"""Tasks: how one batch becomes a loss, and what the evaluators get to see."""

from runner.common.catalogue import lazy_attributes
from runner.data.targets import Targets as Targets
from runner.tasks.base import BatchResult as BatchResult
from runner.tasks.base import SplitEvents as SplitEvents
from runner.tasks.base import Task as Task
from runner.tasks.base import as_result as as_result
from runner.tasks.classification import Binary as Binary
from runner.tasks.classification import Classification as Classification
from runner.tasks.classification import MultiLabel as MultiLabel
from runner.tasks.decoders import Decoder as Decoder
from runner.tasks.ema import EMA as EMA
from runner.tasks.regression import Regression as Regression

__getattr__, __dir__ = lazy_attributes(__name__, {"Adversarial": "adversarial", "CTC": "ctc"})
