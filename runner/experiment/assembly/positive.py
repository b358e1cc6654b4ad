"""Which of two classes is the positive one, for precision, recall and thresholds."""

import numpy as np

from runner.common import findings
from runner.common.trees import lookup
from runner.config import Config
from runner.data.splits import Splits
from runner.data.targets import is_wrong_positive
from runner.experiment.assembly.labels import read_labels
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


def wants_rare_positive(config: Config, task: type[Task]) -> bool:
    """Whether a reader may give the rare class the id 1. Settings that go by id rule that out."""
    is_by_id = positive_id(config) == 0 or isinstance(lookup(config.tree, "task.loss.weight"), list)
    return issubclass(task, Binary) and not is_by_id


def check_positive_class(config: Config, task: Task, splits: Splits) -> None:
    """Stop if only the order of their names made it so: the rare class is the one to find."""
    classes, data = splits.classes or [], config.settings.data
    is_chosen = positive_id(config) == 0 or data.get("positive") is not None
    is_example = str(data.get("_target_")).startswith("runner.data.bundled.")
    if is_chosen or is_example or not isinstance(task, Binary) or len(classes) != 2:
        return
    if data.get("rare_positive") or (labels := read_labels(splits.train)) is None:
        return
    if is_wrong_positive(classes, share := float(np.mean(labels == 1))):
        findings.fail(
            "positive_class",
            f"The positive class is {classes[1]!r}, which {share:.0%} of the training rows have, "
            "so precision and recall are of that class. For the rare one, set "
            "evaluators.precision_recall.positive_label=0.",
        )
