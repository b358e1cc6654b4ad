"""Evaluators: metrics of a whole data set, however it is batched. See docs/evaluators.md."""

from typing import TYPE_CHECKING

from runner.common.catalogue import lazy_attributes

if TYPE_CHECKING:
    from runner.evaluators.base import Evaluator as Evaluator
    from runner.evaluators.ctc import CTCEditDistance as CTCEditDistance
    from runner.evaluators.decisions import ClassificationError as ClassificationError
    from runner.evaluators.decisions import ConfusionMatrix as ConfusionMatrix
    from runner.evaluators.decisions import PrecisionRecall as PrecisionRecall
    from runner.evaluators.ranking import AveragePrecision as AveragePrecision
    from runner.evaluators.ranking import LastColumnAUC as LastColumnAUC
    from runner.evaluators.regression import Regression as Regression
    from runner.evaluators.sums import LastColumnSum as LastColumnSum
    from runner.evaluators.sums import Sum as Sum

__getattr__, __dir__ = lazy_attributes(
    __name__,
    {
        "AveragePrecision": "ranking",
        "ClassificationError": "decisions",
        "ConfusionMatrix": "decisions",
        "CTCEditDistance": "ctc",
        "Evaluator": "base",
        "LastColumnAUC": "ranking",
        "LastColumnSum": "sums",
        "PrecisionRecall": "decisions",
        "Regression": "regression",
        "Sum": "sums",
    },
)
