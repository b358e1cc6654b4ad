"""The metrics of a run's best weights. Those of its result are the latest of each."""

from pathlib import Path

from runner.store.metrics import row_at
from runner.store.records import Metrics, Result


def best_metrics(result: Result) -> Metrics:
    """With those of the test split, which is scored last, but with the best weights."""
    if not (best := result.best):
        return {}
    row = row_at(Path(result.dir, "metrics.jsonl"), best["step"]) if result.dir else {}
    found = {name: value for name, value in row.items() if name.startswith("val/")}
    tested = {name: value for name, value in result.metrics.items() if name.startswith("test/")}
    return found | {best["metric"]: best["value"]} | tested
