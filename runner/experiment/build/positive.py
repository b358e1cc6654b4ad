"""Which of two classes is the positive one, for precision, recall and thresholds."""

import numpy as np

from runner.config import Config
from runner.data.splits import Splits
from runner.errors import warn
from runner.experiment.build.labels import read_labels
from runner.tasks import Binary, Task

_YES = ("1", "1.0", "true", "yes", "y", "t", "positive")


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
    """If only the order of their names made it so: the rare class is usually the one to find."""
    classes, data = splits.classes or [], config.settings.data
    is_chosen = positive_id(config) == 0 or data.get("positive") is not None
    is_example = str(data.get("_target_")).startswith("runner.data.bundled.")
    if is_chosen or is_example or not isinstance(task, Binary) or len(classes) != 2:
        return
    if classes[1].lower() in _YES or (labels := read_labels(splits.train)) is None:
        return
    if (share := float(np.mean(labels == 1))) > 0.6:
        fix = "evaluators.precision_recall.positive_label=0."
        if "positive" in data:
            from runner.data.table.names import override  # Its package imports Arrow.

            other, same = (override("positive", name) for name in classes)
            fix = f"{other}, or confirm with {same}."
        warn(
            f"The positive class is {classes[1]!r}, which {share:.0%} of the training rows have, "
            f"so precision and recall are of that class. For the rare one, set {fix}"
        )
