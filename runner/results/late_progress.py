"""Whether a run was still improving when its budget ended."""

from pathlib import Path
from typing import NamedTuple

from runner.common.status import Status
from runner.store.metrics import finite, read_rows
from runner.store.records import Result

_LEAST_GAIN = 0.01
_FEWEST_EVALUATIONS = 3


class Progress(NamedTuple):
    metric: str
    since: int
    before: float
    best: float


def late_progress(result: Result) -> Progress | None:
    """The gain of the run's last quarter, if it is over 1% and lasted into the last tenth."""
    best = result.best
    if not (result.status is Status.FINISHED and result.dir and best):
        return None
    metric, value = best["metric"], best["value"]
    if value is None or best["step"] < 0.9 * result.steps:
        return None
    rows = read_rows(Path(result.dir, "metrics.jsonl"))
    curve = {int(r["step"] or 0): v for r in rows if (v := finite(r.get(metric))) is not None}
    earlier = [step for step in curve if step <= 0.75 * result.steps]
    if not earlier or len(curve) < _FEWEST_EVALUATIONS:
        return None
    # The nearest to the best is the best of them, whichever way is better.
    since = min(earlier, key=lambda step: abs(curve[step] - value))
    if abs(curve[since] - value) <= _LEAST_GAIN * abs(curve[since]):
        return None
    return Progress(metric, since, curve[since], value)
