"""Evaluators: values of a whole set, whatever its batches. See docs/evaluators.md."""

from runner.evaluators.auc import LastColumnAUC
from runner.evaluators.average_precision import AveragePrecision
from runner.evaluators.base import Evaluator
from runner.evaluators.chunk import Chunk
from runner.evaluators.classification_error import ClassificationError
from runner.evaluators.confusion_matrix import ConfusionMatrix
from runner.evaluators.ctc import CTCEditDistance
from runner.evaluators.iou import IoU
from runner.evaluators.perplexity import Perplexity
from runner.evaluators.precision_recall import PrecisionRecall
from runner.evaluators.regression import Regression
from runner.evaluators.sums import LastColumnSum, Sum
from runner.evaluators.text_match import TextMatch
from runner.evaluators.torch_metric import TorchMetric

__all__ = [
    "AveragePrecision",
    "CTCEditDistance",
    "Chunk",
    "ClassificationError",
    "ConfusionMatrix",
    "Evaluator",
    "IoU",
    "LastColumnAUC",
    "LastColumnSum",
    "Perplexity",
    "PrecisionRecall",
    "Regression",
    "Sum",
    "TextMatch",
    "TorchMetric",
]
