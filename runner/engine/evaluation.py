"""Scoring held-out data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import SupportsFloat

import torch
from torch import Tensor, nn

from runner.common.artefacts import Artefact
from runner.common.tensors import rng
from runner.common.tensors.devices import autocast, map_tensors
from runner.engine.meter import Series, add_up, checked_name, mean, pooled
from runner.engine.scores import Scores
from runner.errors import ConfigError
from runner.loading import Loader
from runner.tasks import Task, as_result


@dataclass
class Evaluation:
    """Values and artefacts under their full names, such as `val/loss` or `val/noisy/loss`."""

    metrics: dict[str, float] = field(default_factory=dict)
    artefacts: dict[str, Artefact] = field(default_factory=dict)


@contextmanager
def evaluating(model: nn.Module, gradients: bool = False) -> Iterator[None]:
    """Evaluation mode; afterwards each module is in its own former mode, frozen ones included."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.set_grad_enabled(gradients):
            yield
    finally:
        model.train(modes[0][1])  # A module's own `train` may do more, such as unmerge an adapter.
        for module, training in modes:
            module.training = training


def evaluate(
    model: nn.Module,
    task: Task,
    loaders: Mapping[str, Loader],
    scores: Scores,
    precision: str,
    batches: int | None = None,
) -> Evaluation:
    """Score one split's sets, or only the first `batches` of each.

    `loaders` has `val`, say, or else `val/clean` and `val/noisy`, of which the first counts as
    plain `val` too.
    """
    found = Evaluation()
    task.start_split(list(loaders))
    for number, (prefix, loader) in enumerate(loaders.items()):
        task.start_evaluation(prefix)
        values = _score(model, task, loader, scores, precision, batches)
        split = prefix.partition("/")[0]
        for each in (split, prefix) if number == 0 else (prefix,):
            found.metrics |= {f"{each}/{name}": value for name, value in values.items()}
        shown = split if number == 0 else prefix
        artefacts = scores.artefacts() | task.take_artefacts()
        found.artefacts |= {f"{shown}/{name}": each for name, each in artefacts.items()}
    found.metrics = _as_numbers(task.finish_split(found.metrics))
    return found


def _score(
    model: nn.Module,
    task: Task,
    loader: Loader,
    scores: Scores,
    precision: str,
    batches: int | None,
) -> dict[str, float]:
    """The loss, the task's other values and the evaluators' values."""
    options = loader.options
    series: dict[str, Series] = defaultdict(Series, loss=Series())
    scores.reset()
    # The same draws each time: the same weights get the same score, and training isn't disturbed.
    stream = rng.fork_rng(rng.derive_seed(options.seed, "evaluate"), options.device)
    with stream, evaluating(model), _carrying_nothing(task):
        for batch, rows in islice(loader.micro_batches(0), batches):
            task.held_out_rows = rows
            gradients = torch.set_grad_enabled(batch is None or task.evaluate_with_gradients)
            with gradients, autocast(precision, options.device):
                result = as_result(task.evaluate_batch(model, batch), rows)
            task.carried = map_tensors(task.carried, Tensor.detach)
            if not rows:
                continue
            series["loss"].add(result.loss.detach(), result.count)
            for name, value in map_tensors(result.values or {}, Tensor.detach).items():
                series[checked_name(name)].add(value, result.count)
            scores.update(task, result)
        vars(task).pop("held_out_rows", None)  # Or a checkpoint would take it for state.
        task.deferred_checks.raise_failed()
        whole = _as_numbers(task.finish_evaluation())
    own = {name: add_up(values.drain(), [0.0, 0.0]) for name, values in series.items()}
    parts = options.ranks.gather((own, whole))
    totals, whole = pooled([sums for sums, _ in parts]), parts[0][1]
    scores.merge_across(options.ranks)
    return {name: mean(total) for name, total in totals.items()} | scores.compute() | whole


def _as_numbers(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    """A task may give tensors or NumPy's numbers, which no record could store."""
    numbers = {}
    for name, value in (values or {}).items():
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError, RuntimeError):
            kind = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
            raise ConfigError(f"The task's '{name}' must be one number, not {kind}.") from None
    return numbers


@contextmanager
def _carrying_nothing(task: Task) -> Iterator[None]:
    from_training, task.carried = task.carried, None
    try:
        yield
    finally:
        task.carried = from_training
