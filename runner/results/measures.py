"""The metrics of a run's best weights, which are what `eval` gives and `predict` uses."""

from collections.abc import Iterable

from runner.results.entries import RunEntry
from runner.results.metric_names import is_of_optimizer
from runner.store.metrics import MetricsReader, finite
from runner.store.records import Metrics


def at_best(run: RunEntry) -> Metrics:
    """Those of the last weights if there are no best. One that wasn't measured then is None."""
    values = {name: value for name, value in run.metrics.items() if _is_of_weights(name)}
    if run.best is None:
        return values
    # The test is run last, but on the best weights.
    earlier = [name for name in values if not name.startswith("test/")]
    if run.best["step"] != run.steps:
        row = _row_at(run, run.best["step"])
        values |= {name: finite(row.get(name)) for name in earlier}
    return {run.best["metric"]: None} | values | {run.best["metric"]: run.best["value"]}


def by_split(names: Iterable[str]) -> list[str]:
    """Each once: validation's first, then the test's, then training's."""
    order = {"val": 0, "test": 1, "train": 2}
    return sorted(dict.fromkeys(names), key=lambda name: order.get(name.partition("/")[0], 3))


def _is_of_weights(name: str) -> bool:
    """A training metric is an average over steps, so no one set of weights has it."""
    return not (name.startswith("train/") or is_of_optimizer(name))


def _row_at(run: RunEntry, step: int) -> Metrics:
    reader, digits, row = MetricsReader(run.path / "metrics.jsonl"), str(step).encode(), {}
    for block in reader.new_blocks():
        likely = (line for line in block.splitlines() if digits in line.partition(b",")[0])
        for found, values in reader.rows_in(b"\n".join(likely)):
            if found == step:
                row.update(values)
    return row
