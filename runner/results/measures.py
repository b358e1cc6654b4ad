"""The metrics of a run's best weights, which are what `eval` gives and `predict` uses."""

from collections.abc import Iterable

from runner.results.entries import RunEntry
from runner.store.metrics import finite, row_at
from runner.store.records import Metrics


def at_best(run: RunEntry) -> Metrics:
    """Those of the last weights if there are no best. One that wasn't measured then is None."""
    values = {name: v for name, v in run.metrics.items() if name.startswith(("val/", "test/"))}
    if run.best is None:
        return values
    if run.best["step"] != run.steps:
        row = row_at(run.path / "metrics.jsonl", run.best["step"])
        # The test is run last, but on the best weights.
        values |= {name: finite(row.get(name)) for name in values if name.startswith("val/")}
    return values | {run.best["metric"]: run.best["value"]}


def by_split(names: Iterable[str]) -> list[str]:
    """Each once: validation's first, then the test's, then training's."""
    order = {"val": 0, "test": 1, "train": 2}
    return sorted(dict.fromkeys(names), key=lambda name: order.get(name.partition("/")[0], 3))
