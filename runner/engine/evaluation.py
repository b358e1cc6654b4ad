"""One pass over held-out data."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from runner.common import rng
from runner.common.devices import autocast
from runner.engine.meter import Series, add_up, checked_name, mean, pooled
from runner.engine.scores import Scores
from runner.loading import Loader
from runner.tasks import Task, as_result


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode; afterwards each module is in its own former mode, frozen ones included."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[0][1])  # A module's own `train` may do more, such as unmerge an adapter.
        for module, training in modes:
            module.training = training


def evaluate(
    model: nn.Module, task: Task, loader: Loader, scores: Scores, precision: str = "fp32"
) -> dict[str, float]:
    """The loss, the task's other values and the evaluators' values, over the whole data."""
    options = loader.options
    series: dict[str, Series] = defaultdict(Series, loss=Series())
    scores.reset()
    # The same draws each time: the same weights get the same score, and training isn't disturbed.
    with rng.fork_rng(rng.derive_seed(options.seed, "evaluate"), options.device), evaluating(model):
        for batch, rows in loader.micro_batches(0):
            with autocast(precision, options.device):
                result = as_result(task.evaluate_batch(model, batch), rows)
            if not rows:
                continue
            series["loss"].add(result.loss, result.count)
            for name, value in (result.values or {}).items():
                series[checked_name(name)].add(value, result.count)
            scores.update(task, result)
    own = {name: add_up(values.drain(), [0.0, 0.0]) for name, values in series.items()}
    totals = pooled(options.ranks.gather(own))
    scores.merge_across(options.ranks)
    return {name: mean(total) for name, total in totals.items()} | scores.compute()
