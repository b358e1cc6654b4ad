"""The facts: what the data tells the config, which refers to them as `${facts.NAME}`.

They become known in three stages:

1. `with_task_fact`, before the data is read, since readers prepare their targets for the task.
2. `with_open_facts`, before the loaders are made: those that a reader or a plug-in adds.
3. `with_batch_facts`, from the first batch: the sizes of the inputs and the outputs.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias, cast

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from runner.common import findings, plugins
from runner.common.tensors import rng
from runner.common.types import Batch, Data
from runner.config import Config
from runner.config.arguments import parameters_of
from runner.config.instantiate import Builder
from runner.data.splits import Splits
from runner.data.targets import Targets
from runner.distributed.ranks import Ranks
from runner.errors import DataError
from runner.experiment.assembly.classes import balanced_weights, wants_rare_positive
from runner.experiment.assembly.warm_start import WarmStart
from runner.experiment.model_files import trained_scale
from runner.loading import Loader, LoadOptions
from runner.loading.by_rank import has_own_rows
from runner.loading.choose import first_batches
from runner.loading.samples import labels_of_batches, read_labels
from runner.tasks import Task, batches
from runner.tasks.inspection import counts_outputs, outputs_for

FactFinder: TypeAlias = Callable[[Splits, Config], object]
"""An entry of a plug-in's `[facts]` table. It returns plain values, which are stored with the run.

It is called only if the config reads `${facts.NAME}`, and the reader hasn't given that fact.
"""

_NOT_FROM_DATA = ("task", "rare_positive", "total_steps")
_MOST_BATCHES_READ = 300


def task_class(config: Config) -> type[Task]:
    """The class of the task, before it is built. Plain `Task` if `_target_` names a function."""
    target = Builder(config).target("task", config.settings.task)
    return target if isinstance(target, type) and issubclass(target, Task) else Task


def with_task_fact(config: Config) -> Config:
    """The config with `facts.task` and `facts.rare_positive`."""
    task = task_class(config)
    return config.with_facts(task=task.targets, rare_positive=wants_rare_positive(config, task))


def with_open_facts(config: Config, splits: Splits) -> Config:
    """The config with the reader's and the plug-ins' facts. A resumed run keeps those it has."""
    known = config.facts
    given = {name: value for name, value in _given_facts(splits).items() if known.get(name) is None}
    config = config.with_facts(**given) if given else config
    config.refuse_unknown_facts()
    for name, entry in plugins.extensions("facts").items():
        if config.facts.get(name) is None and config.reads(f"facts.{name}"):
            value = cast(FactFinder, entry.load())(splits, config)
            config = config.with_facts(**{name: _as_plain(name, value)})
    return config


def with_batch_facts(
    config: Config, splits: Splits, loaders: Mapping[str, Loader], batch: Batch, ranks: Ranks
) -> Config:
    """The config of a new run with the rest of its facts. `batch` is a training batch."""
    facts = _facts_of_batch(config, splits, batch, loaders["train"].options)
    if any(map(has_own_rows, loaders.values())):
        facts = _agreed_facts(facts, splits, ranks)
    if old := WarmStart.of(config):
        facts |= old.target_scale(splits)
    targets = 0 if splits.target_transform else len(splits.target_mean or ())
    if targets and (scale := trained_scale(config, targets)):
        if _is_within_reach(splits, scale):
            findings.decide("The model's head is trained, so the targets take its scale.")
            facts |= {name: (old and old.fact(name)) or own for name, own in scale.items()}
        else:
            findings.decide(
                "The targets are far from the trained head's scale, so they keep theirs."
            )
    return config.with_facts(**facts)


def _is_within_reach(splits: Splits, scale: Mapping[str, list[float]]) -> bool:
    """Whether fine-tuning can take a head from its scale to the targets', unlike to prices, say."""
    mean, std = np.array([splits.target_mean, splits.target_std])
    spread, shift = np.array([std, abs(mean - scale["target_mean"])]) / scale["target_std"]
    return bool(((spread > 0.01) & (spread + shift < 20)).all())


def count_classes(labels: list[np.ndarray], config: Config) -> int:
    """The highest label plus one, and at least 2. The ignored label is no class."""
    ignored = _ignored_label(config)
    return max(2, *(int(each[each != ignored].max(initial=0)) + 1 for each in labels))


def _given_facts(splits: Splits) -> dict[str, object]:
    for name in splits.facts:
        if not str(name).isidentifier() or name in _NOT_FROM_DATA:
            raise DataError(
                f"Splits.facts has {name!r}. A fact's name must be an identifier, and none of: "
                f"{', '.join(_NOT_FROM_DATA)}."
            )
    return {name: _as_plain(name, value) for name, value in splits.facts.items()}


def _as_plain(name: str, value: object) -> object:
    """The value as a resumed run will read it back: a tuple becomes a list, say."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise DataError(
            f"facts.{name} is stored with the run, so it must be made of numbers, text, lists and "
            f"dicts. {error}."
        ) from None


def _facts_of_batch(
    config: Config, splits: Splits, batch: Batch, options: LoadOptions
) -> dict[str, object]:
    task = task_class(config)
    needs_outputs = _needs_outputs(config) and counts_outputs(task)
    fields = ("outputs", "target_mean", "target_std", "target_transform")
    facts = {name: getattr(splits, name) for name in fields} | _given_facts(splits)
    try:
        inputs, target, weight = batches.unpack(batch)
    except DataError:
        if needs_outputs and not (facts["outputs"] or splits.classes) and _unpacks_batches(task):
            raise  # The task would refuse this batch too, and that says more than a missing size.
        inputs, target, weight = batch, None, None
    # A weight is meant as one if a dict names it, or if a reader has prepared the samples.
    is_explicit = isinstance(batch, Mapping) or splits.preprocessing is not None
    if weight is not None and not is_explicit and _unpacks_batches(task):
        _check_weights(inputs, target, weight)
    if task.targets == Targets.NUMBERS and splits.preprocessing and _unpacks_batches(task):
        _check_numbers(splits.classes or [])
    if needs_outputs and not (facts["outputs"] or splits.classes) and batches.is_text(target):
        raise batches.unfit_target(target)
    if (first := batches.first_tensor(inputs)) is not None:
        facts.setdefault("input_shape", list(first.shape[1:]))
        facts.setdefault("features", math.prod(first.shape[1:]))
    if facts["outputs"] is None and isinstance(target, Tensor):
        if implied := outputs_for(task, target):
            facts["outputs"] = implied
        elif splits.classes:
            facts["outputs"] = len(splits.classes)
        elif needs_outputs:
            facts["outputs"] = _classes_in(splits, target, config, options)
    if facts.get("class_weights") is None:
        ignored = _ignored_label(config)
        facts["class_weights"] = balanced_weights(splits, config, facts["outputs"], ignored)
    return facts


def _agreed_facts(facts: dict[str, object], splits: Splits, ranks: Ranks) -> dict[str, object]:
    """Merge the processes' facts: with self-sharding data, one may not have seen every class."""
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
    """Whether anything uses `facts.outputs`. Counting the classes may take a pass over the data."""
    wanted = parameters_of(Builder(config).target("model", config.settings.model))[0].get("outputs")
    is_required = wanted is not None and wanted.default is wanted.empty
    return (is_required and "outputs" not in config.settings.model) or config.reads("facts.outputs")


def _unpacks_batches(task: type[Task]) -> bool:
    """Whether the task reads a sample as its inputs, its target and its weight in the loss.

    A class that overrides how a batch is read may take the parts for anything, unless the same
    class sets `standard_batches = True`.
    """
    for name in ("fit_batch", "fit_step", "process"):
        owner = next(kind for kind in task.__mro__ if name in vars(kind))
        if owner is not Task and not vars(owner).get("standard_batches"):
            return False
    return task.targets != Targets.UNCHANGED


def _check_weights(inputs: Batch, target: Batch, weight: Tensor) -> None:
    """Stop if the samples' third part is probably something other than a weight."""
    is_wide = isinstance(target, Tensor) and target.shape[1:].numel() > 1
    kinds = [(each.shape, each.dtype) for each in (inputs, target) if isinstance(each, Tensor)]
    are_alike = len(kinds) == 2 and kinds[0] == kinds[1]
    are_alike = are_alike and not inputs.to_dense().equal(target.to_dense())  # Autoencoder.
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


def _check_numbers(classes: list[str]) -> None:
    """Stop a regression on class ids, such as those of folders named 20 and 35."""
    if odd := [(place, name) for place, name in enumerate(classes) if name != str(place)]:
        findings.fail(
            "classes_as_numbers",
            f"This data's targets are classes, so a regression would learn {odd[0][0]} for "
            f"{odd[0][1]!r}. Use task=classification, or give the numbers through data=arrays or "
            "a Dataset of your own.",
        )


def _looks_like_row_numbers(weight: Tensor) -> bool:
    """Whether these are whole numbers that never repeat, as counts of copies would."""
    is_whole = not weight.is_floating_point() or bool((weight == weight.round()).all())
    if len(weight) < 8 or not is_whole or len(weight.unique()) < len(weight):
        return False
    return not weight.is_floating_point() or bool((weight[1:] > weight[:-1]).all())


def _classes_in(splits: Splits, target: Tensor, config: Config, options: LoadOptions) -> int:
    if target.dim() == 2 and target.shape[1] > 1 and target.is_floating_point():
        return target.shape[1]
    with rng.fork_rng(0):
        found = [_labels(data, splits, options) for data in splits.sets().values()]
    known = [labels for labels in found if labels is not None]
    if len(known) < len(found):
        raise DataError(
            "The targets aren't class ids, so the number of classes is unknown. To predict "
            "numbers, use task=regression. If a sample has several inputs, set loader.inputs."
        )
    return count_classes([*known, target.cpu().to_dense().long().numpy()], config)


def _labels(data: Data, splits: Splits, options: LoadOptions) -> np.ndarray | None:
    dataset = data.dataset if isinstance(data, DataLoader) else data
    is_indexed_by_batch = isinstance(data, DataLoader) and data.batch_sampler is None
    if not is_indexed_by_batch and (labels := read_labels(dataset, splits)) is not None:
        return labels
    return labels_of_batches(first_batches(data, options, _MOST_BATCHES_READ)[0])


def _ignored_label(config: Config) -> object:
    """The label that the task will ignore, from its settings, as it isn't built yet."""
    task = config.settings.task
    loss = task.get("loss")
    candidates = (
        task.get("ignore_index"),
        task_class(config).ignore_index,
        loss.get("ignore_index") if isinstance(loss, dict) else None,
    )
    return next((label for label in candidates if label is not None), None)
