"""Which of two classes is the positive one, for precision, recall and thresholds."""

import numpy as np

from runner.common import findings
from runner.common.targets import is_wrong_positive
from runner.common.trees import lookup
from runner.common.words import override
from runner.config import Config
from runner.data.splits import Splits
from runner.experiment.build.labels import read_labels
from runner.tasks import Binary, Task


def positive_id(config: Config) -> int:
    chosen = (node.get("positive_label") for node in config.settings.evaluators.values() if node)
    return 0 if 0 in chosen else 1


def positive_class(config: Config, task: Task, classes: list[str] | None) -> str | None:
    """Its name, if the task is binary."""
    if not isinstance(task, Binary):
        return None
    place = positive_id(config)
    return classes[place] if classes and len(classes) == 2 else str(place)


def warn_if_positive_is_common(config: Config, task: Task, splits: Splits) -> None:
    """Stop if only the order of their names made it so: the rare class is usually the one to find.

    A reader that takes `data.positive` has seen to that, but may then have changed the ids.
    """
    classes, data = splits.classes or [], config.settings.data
    is_example = str(data.get("_target_")).startswith("runner.data.bundled.")
    if len(classes) != 2 or is_example or data.get("positive") is not None:
        return
    if "positive" in data:
        from runner.data.table.names import natural  # Its package imports Arrow.

        by_id = positive_id(config) == 0 or isinstance(
            lookup(config.tree, "task.loss.weight"), list
        )
        if by_id and natural(classes[0].strip("'\"")) > natural(classes[1].strip("'\"")):
            findings.fail(
                "positive_class",
                "positive_label and task.loss.weight go by id, and the rarer class "
                f"{classes[1]!r} has the id 1. Say which class is to have it, as in "
                f"{override('data.positive', classes[1])}.",
            )
    elif isinstance(task, Binary) and positive_id(config) == 1:
        labels = read_labels(splits.train)
        share = 0.0 if labels is None else float(np.mean(labels == 1))
        if is_wrong_positive(classes, share):
            findings.fail(
                "positive_class",
                f"The positive class is {classes[1]!r}, which {share:.0%} of the training rows "
                "have, so precision and recall are of that class. For the rare one, set "
                "evaluators.precision_recall.positive_label=0.",
            )
