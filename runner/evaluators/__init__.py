"""Evaluators: values of a whole set, whatever its batches. See docs/evaluators.md."""

from runner.common import plugins
from runner.evaluators.auc import LastColumnAUC
from runner.evaluators.average_precision import AveragePrecision
from runner.evaluators.base import Evaluator
from runner.evaluators.classification_error import ClassificationError
from runner.evaluators.confusion_matrix import ConfusionMatrix
from runner.evaluators.ctc import CTCEditDistance
from runner.evaluators.precision_recall import PrecisionRecall
from runner.evaluators.regression import Regression
from runner.evaluators.sums import LastColumnSum, Sum
from runner.evaluators.torch_metric import TorchMetric

__all__ = [
    "AveragePrecision",
    "CTCEditDistance",
    "ClassificationError",
    "ConfusionMatrix",
    "Evaluator",
    "LastColumnAUC",
    "LastColumnSum",
    "PrecisionRecall",
    "Regression",
    "Sum",
    "TorchMetric",
]


def __getattr__(name: str) -> object:
    return plugins.from_catalogue(__name__, name)
