"""What the data tells the config: the `facts` that `${...}` can refer to."""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from runner.common import findings
from runner.common.tensors import rng
from runner.common.types import Batch, Data
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.data.splits import Splits
from runner.data.targets import Targets
from runner.distributed.ranks import Ranks
from runner.errors import DataError
from runner.experiment.assembly import classes
from runner.experiment.assembly.classes import wants_rare_positive
from runner.experiment.assembly.labels import labels_of_batches, read_labels
from runner.loading import LoadOptions
from runner.loading.choose import first_batches
from runner.tasks import Task, batches
from runner.tasks.inspection import counts_outputs, outputs_for

_MOST_BATCHES_READ = 300


def task_class(config: Config) -> type[Task]:
    """What the data is prepared for. A function that makes a task tells nothing beforehand."""
    target = Builder(config).target("task", config.settings.task)
    return target if isinstance(target, type) and issubclass(target, Task) else Task


def with_task_fact(config: Config) -> Config:
    """`facts.task` is known before the data is read, since readers prepare their targets by it."""
    task = task_class(config)
    return config.with_facts(task=task.targets, rare_positive=wants_rare_positive(config, task))


def find_facts(
    splits: Splits, batch: Batch, config: Config, options: LoadOptions
) -> dict[str, object]:
    task, needs_outputs = task_class(config), _needs_outputs(config)
    given = ("outputs", "target_mean", "target_std", "target_transform", "longest_answer")
    needs_outputs = needs_outputs and counts_outputs(task)
    facts = {name: getattr(splits, name) for name in given}
    try:
        inputs, target, weight = batches.unpack(batch)
    except DataError:
        inputs, target, weight = batch, None, None
    # A reader's weights, and those that a dict names, are meant as such.
    is_read = str(config.settings.data["_target_"]).startswith("runner.")
    if weight is not None and _reads_weights(task) and not (is_read or isinstance(batch, Mapping)):
        _check_weights(inputs, target, weight)
    if needs_outputs and not (facts["outputs"] or splits.classes) and batches.is_text(target):
        raise batches.unfit_target(target)
    if (first := batches.first_tensor(inputs)) is not None:
        facts |= {"input_shape": list(first.shape[1:]), "features": math.prod(first.shape[1:])}
    if facts["outputs"] is None and isinstance(target, Tensor):
        if implied := outputs_for(task, target):
            facts["outputs"] = implied
        elif splits.classes:
            facts["outputs"] = len(splits.classes)
        elif needs_outputs:
            facts["outputs"] = _classes_in(splits, target, config, options)
    weights = classes.class_weights(splits, config, facts["outputs"], _ignored_label(config))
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


def _reads_weights(task: type[Task]) -> bool:
    """A task's own code may take a sample's parts for anything."""
    methods = (task.fit_batch, task.fit_step, task.process)
    is_built_in = all(method.__module__.startswith("runner.") for method in methods)
    return is_built_in and task.targets is not Targets.UNCHANGED


def _check_weights(inputs: Batch, target: Batch, weight: Tensor) -> None:
    is_wide = isinstance(target, Tensor) and target.shape[1:].numel() > 1
    kinds = [(each.shape, each.dtype) for each in (inputs, target) if isinstance(each, Tensor)]
    are_alike = len(kinds) == 2 and kinds[0] == kinds[1]
    are_alike = are_alike and not inputs.to_dense().equal(target.to_dense())  # An autoencoder's.
    if _looks_like_row_numbers(weight):
        findings.fail(
            "index_as_weight",
            "A sample's third part is its weight in the loss, but these look like row numbers. "
            "Leave them out. If they are weights, return a dict with the key `weight`.",
        )
    elif (is_wide and (are_alike or not weight.is_floating_point())) or bool((weight < 0).any()):
        findings.fail(
            "inputs_as_target",
            "A sample's three parts are read as (input, target, weight), but these look like two "
            "inputs and a target. Set loader.inputs=2, or return a dict with the key `weight`.",
        )


def _looks_like_row_numbers(weight: Tensor) -> bool:
    """Whole numbers that never repeat. Counts of copies do, and a split may have any order."""
    is_whole = not weight.is_floating_point() or bool((weight == weight.round()).all())
    if len(weight) < 8 or not is_whole or len(weight.unique()) < len(weight):
        return False
    return not weight.is_floating_point() or bool((weight[1:] > weight[:-1]).all())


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
