"""What the data tells the config: the `facts` that `${...}` can refer to."""

import math
import warnings

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from runner.common import rng
from runner.common.targets import GENERATED, Targets
from runner.common.types import Batch, Data
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.data.splits import Splits
from runner.distributed.ranks import Ranks
from runner.errors import DataError, RunnerWarning
from runner.experiment.build import balance
from runner.experiment.build.labels import labels_of_batches, read_labels
from runner.loading import LoadOptions
from runner.loading.choose import first_batches
from runner.tasks import Task, batches

_MOST_BATCHES_READ = 300


def task_class(config: Config) -> type[Task]:
    """What the data is prepared for. A function that makes a task tells nothing beforehand."""
    target = Builder(config).target("task", config.settings.task)
    return target if isinstance(target, type) and issubclass(target, Task) else Task


def with_task_fact(config: Config) -> Config:
    """`facts.task` is known before the data is read, since readers prepare their targets by it."""
    return config.with_facts(task=task_class(config).targets)


def find_facts(
    splits: Splits, batch: Batch, config: Config, options: LoadOptions
) -> dict[str, object]:
    task, needs_outputs = task_class(config), _needs_outputs(config)
    given = ("outputs", "target_mean", "target_std", "target_transform", "longest_answer")
    needs_outputs = needs_outputs and task.targets not in GENERATED  # The model has a vocabulary.
    facts = {name: getattr(splits, name) for name in given}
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
    if task.targets is not Targets.UNCHANGED and _looks_like_two_inputs(inputs, target, weight):
        warnings.warn(
            "A sample's three parts are read as (input, target, weight), but these look like two "
            "inputs and a target. If they are, set loader.inputs=2.",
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
            facts["outputs"] = _classes_in(splits, target, config, options)
    weights = balance.class_weights(splits, config, facts["outputs"], _ignored_label(config))
    return facts | {"class_weights": weights}


def agreed_facts(facts: dict[str, object], splits: Splits, ranks: Ranks) -> dict[str, object]:
    """For data that shards itself, where a process may not have seen every class."""
    everyone = ranks.gather(facts | {"classes": splits.classes})
    for name in everyone[0].keys() - {"outputs", "input_shape", "features"}:
        if any(each.get(name) != everyone[0][name] for each in everyone):
            raise DataError(
                f"The data shards itself, and its {name.replace('_', ' ')} came out differently in "
                "each process. Work that out from all of the data, and give it to each."
            )
    counts = [count for each in everyone if isinstance(count := each["outputs"], int)]
    return {name: everyone[0].get(name) for name in facts} | {"outputs": max(counts, default=None)}


def _needs_outputs(config: Config) -> bool:
    """Counting the classes may take a pass over the data, so it is done only on demand."""
    wanted = parameters_of(Builder(config).target("model", config.settings.model))[0].get("outputs")
    is_required = wanted is not None and wanted.default is wanted.empty
    return (is_required and "outputs" not in config.settings.model) or config.reads("facts.outputs")


def _looks_like_row_numbers(weight: Tensor | None) -> bool:
    if weight is None or weight.is_floating_point() or len(weight) < 8:
        return False
    return bool((weight[1:] > weight[:-1]).all())


def _looks_like_two_inputs(inputs: Batch, target: Batch, weight: Tensor | None) -> bool:
    if weight is None or not (isinstance(inputs, Tensor) and isinstance(target, Tensor)):
        return False
    are_alike = (inputs.shape, inputs.dtype) == (target.shape, target.dtype)
    is_wide = target.shape[1:].numel() > 1
    return (is_wide and (are_alike or not weight.is_floating_point())) or bool((weight < 0).any())


def _classes_in(splits: Splits, target: Tensor, config: Config, options: LoadOptions) -> int:
    if target.dim() == 2 and target.shape[1] > 1 and target.is_floating_point():
        return target.shape[1]
    with rng.fork_rng(0):
        found = [_labels(data, options) for data in splits.sets().values()]
    if any(labels is None for labels in found):
        raise DataError(
            "The targets aren't class ids, so the number of classes is unknown. To predict "
            "numbers, use task=regression. If a sample has several inputs, set loader.inputs."
        )
    known = [labels for labels in found if labels is not None]
    return count_classes([*known, target.cpu().to_dense().long().numpy()], config)


def _labels(data: Data, options: LoadOptions) -> np.ndarray | None:
    dataset = data.dataset if isinstance(data, DataLoader) else data
    is_indexed_by_batch = isinstance(data, DataLoader) and data.batch_sampler is None
    if not is_indexed_by_batch and (labels := read_labels(dataset)) is not None:
        return labels
    return labels_of_batches(first_batches(data, options, _MOST_BATCHES_READ)[0])


def count_classes(labels: list[np.ndarray], config: Config) -> int:
    """The ignored label is no class."""
    ignored = _ignored_label(config)
    return max(2, *(int(each[each != ignored].max(initial=0)) + 1 for each in labels))


def _ignored_label(config: Config) -> object:
    """The task isn't built yet, so its settings are read."""
    task = config.settings.task
    loss = task.get("loss")
    said = (
        task.get("ignore_index"),
        task_class(config).ignore_index,
        loss.get("ignore_index") if isinstance(loss, dict) else None,
    )
    return next((label for label in said if label is not None), None)
