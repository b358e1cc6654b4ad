"""What the data tells the config: the `facts` that `${...}` can refer to."""

import math
import warnings

from torch import Tensor
from torch.utils.data import DataLoader

from runner.common import rng
from runner.common.targets import Targets
from runner.common.types import Batch
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.data.splits import Splits
from runner.errors import DataError, RunnerWarning
from runner.experiment.build.labels import read_labels
from runner.tasks import Task, batches


def task_class(config: Config) -> type[Task]:
    """What the data is prepared for. A function that makes a task tells nothing beforehand."""
    target = Builder(config).target("task", config.settings.task)
    return target if isinstance(target, type) and issubclass(target, Task) else Task


def with_task_fact(config: Config) -> Config:
    """`facts.task` is known before the data is read, since readers prepare their targets by it."""
    return config.with_facts(task=task_class(config).kind)


def find_facts(splits: Splits, batch: Batch, config: Config) -> dict[str, object]:
    task, needs_outputs = task_class(config), _needs_outputs(config)
    facts = {name: getattr(splits, name) for name in ("outputs", "target_mean", "target_std")}
    try:
        inputs, target, weight = batches.unpack(batch)
    except DataError:
        inputs, target, weight = batch, None, None
    if task.targets is not Targets.UNCHANGED and _looks_like_row_numbers(weight):
        warnings.warn(
            "A sample's third part is its weight in the loss, but these look like row numbers. "
            "If they are, leave them out; if they are weights, return them as floats.",
            RunnerWarning,
            stacklevel=1,
        )
    if needs_outputs and not (facts["outputs"] or splits.classes) and batches.is_text(target):
        raise batches.unfit_target(target)
    if (first := batches.first_tensor(inputs)) is not None:
        facts |= {"input_shape": list(first.shape[1:]), "features": math.prod(first.shape[1:])}
    if facts["outputs"] is None and isinstance(target, Tensor):
        if implied := task.outputs_for(target):
            facts["outputs"] = implied
        elif splits.classes:
            facts["outputs"] = len(splits.classes)
        elif needs_outputs:
            facts["outputs"] = _count_classes(splits, target)
    return facts


def _needs_outputs(config: Config) -> bool:
    """Counting the classes may take a pass over the data, so it is done only on demand."""
    wanted = parameters_of(Builder(config).target("model", config.settings.model))[0].get("outputs")
    is_required = wanted is not None and wanted.default is wanted.empty
    return (is_required and "outputs" not in config.settings.model) or config.reads("facts.outputs")


def _looks_like_row_numbers(weight: Tensor | None) -> bool:
    if weight is None or weight.is_floating_point() or len(weight) < 8:
        return False
    return bool((weight[1:] > weight[:-1]).all())


def _count_classes(splits: Splits, target: Tensor) -> int:
    if target.dim() == 2 and target.shape[1] > 1 and target.is_floating_point():
        return target.shape[1]
    with rng.fork_rng(0):
        found = [
            read_labels(data.dataset if isinstance(data, DataLoader) else data)
            for data in splits.sets().values()
        ]
    if any(labels is None for labels in found):
        raise DataError(
            "The targets aren't class ids, so the number of classes is unknown. "
            "To predict numbers, use task=regression."
        )
    return max(2, *(int(labels.max()) + 1 for labels in found if labels is not None))
