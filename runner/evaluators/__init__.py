"""Evaluators: values of a whole set, whatever its batches. See docs/evaluators.md."""

from runner.evaluators.base import Evaluator
from runner.evaluators.classification_error import ClassificationError

__all__ = ["ClassificationError", "Evaluator"]
