"""Classes in the config: which of two is the positive one, and `task.loss.weight=balanced`."""

import numpy as np

from runner.common import findings
from runner.common.trees import lookup
from runner.config import Config
from runner.config.settings import Node
from runner.data.splits import Splits
from runner.data.targets import is_wrong_positive
from runner.errors import ConfigError, DataError
from runner.loading.samples import read_labels
from runner.tasks import Task


def positive_id(config: Config) -> int:
    """The positive class of two: 1, unless an evaluator has `positive_label: 0`."""
    chosen = (node.get("positive_label") for node in config.settings.evaluators.values() if node)
    return 0 if 0 in chosen else 1


def positive_class(config: Config, task: Task, classes: list[str] | None) -> str | None:
    """The positive class's name, if the task has one."""
    if not _has_positive_class(task):
        return None
    place = positive_id(config)
    return classes[place] if classes and len(classes) == 2 else str(place)


def wants_rare_positive(config: Config, task: type[Task]) -> bool:
    """Whether a reader may give the rare class the id 1. Settings that go by id rule that out."""
    is_by_id = positive_id(config) == 0 or isinstance(lookup(config.tree, "task.loss.weight"), list)
    return _has_positive_class(task) and not is_by_id


def check_positive_class(config: Config, task: Task, splits: Splits) -> None:
    """Stop if the common class is the positive one only because its name sorts last."""
    classes, data = splits.classes or [], config.settings.data
    is_set = data.get("positive") is not None or data.get("rare_positive")
    is_chosen = splits.positive_chosen or is_set or positive_id(config) == 0
    if is_chosen or not _has_positive_class(task) or len(classes) != 2:
        return
    if (labels := read_labels(splits.train, splits)) is None:
        return
    if is_wrong_positive(classes, share := float(np.mean(labels == 1))):
        findings.fail(
            "positive_class",
            f"The positive class is {classes[1]!r}, which {share:.0%} of the training rows have, "
            "so precision and recall are of that class. For the rare one, set "
            "evaluators.precision_recall.positive_label=0.",
        )


def balanced_weights(
    splits: Splits, config: Config, outputs: object, ignored: object
) -> list[float] | None:
    """Weights under which each class counts equally, if a loss asks for `balanced`.

    A class gets rows / (classes * rows of the class). The `pos_weight` of a single logit or of a
    label is negative rows / positive rows. A class or label that no training row has gets 1.
    """
    if not (asked := _balanced_losses(config)):
        return None
    loss, node, key = asked[0]
    labels = read_labels(splits.train, splits)
    if labels is None or config.settings.facts.task == "regression":
        raise DataError(f"task.{loss}.{key}=balanced needs classes or labels as the targets.")
    if key == "pos_weight" or _is_binary(node):
        labels = labels.reshape(len(labels), -1)
        positive, negative = (labels == 1).sum(0), (labels == 0).sum(0)
        return np.where(positive * negative > 0, negative / positive.clip(1), 1).tolist()
    kept = labels[(labels >= 0) & (labels != ignored)]
    size = outputs if isinstance(outputs, int) else 0
    counts = np.bincount(kept.astype(np.int64), minlength=size)[: size if size > 1 else None]
    each = counts.sum() / (np.count_nonzero(counts) * counts.clip(1))
    return np.where(counts > 0, each, 1).tolist()


def task_with_weights(config: Config) -> Node:
    """The `task` section, with numbers in place of `balanced`."""
    task, weights = dict(config.settings.task), config.settings.facts.class_weights
    for loss, node, key in _balanced_losses(config):
        if weights is None:
            raise ConfigError(
                f"task.{loss}.{key}=balanced is counted when training starts, and this run began "
                "without it. Give a list of numbers."
            )
        task[loss] = node | {key: None} | {"pos_weight" if _is_binary(node) else key: weights}
    return task


def _balanced_losses(config: Config) -> list[tuple[str, Node, str]]:
    """The key and node of each loss that asks for `balanced`, and the argument that does."""
    return [
        (loss, node, key)
        for loss in ("loss", "val_loss")
        if isinstance(node := config.settings.task.get(loss), dict)
        for key in ("weight", "pos_weight")
        if str(node.get(key)).lower() == "balanced"
    ]


def _is_binary(loss: Node) -> bool:
    """Whether `loss` is BCE with logits, whose `weight` is by row and `pos_weight` by class."""
    return str(loss.get("_target_")).endswith("BCEWithLogitsLoss")


def _has_positive_class(task: Task | type[Task]) -> bool:
    return getattr(task, "has_positive_class", False)
