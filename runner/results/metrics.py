"""A run's metrics: what their names say, which to show first, and their values at its best step."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from runner.common.status import Status
from runner.errors import UserError, did_you_mean
from runner.store.metrics import finite, read_rows, row_at
from runner.store.records import Metrics, Result

if TYPE_CHECKING:
    from runner.results.curves import Curves

_LEAST_GAIN = 0.01
_FEWEST_EVALUATIONS = 3


def is_rate(metric: str) -> bool:
    """Whether the metric is `lr`, or a named optimizer's `lr/<name>`."""
    return metric.partition("/")[0] == "lr"


def is_of_optimizer(metric: str) -> bool:
    return metric.partition("/")[0] in ("lr", "grad_norm")


def base_name(metric: str, names: Container[str] = ()) -> str:
    """`val/loss` without its split, and `lr/critic` without its optimizer.

    A validation set's name goes too, as in `val/noisy/accuracy`, if `names` has that set's loss.
    """
    split, _, rest = metric.partition("/")
    if is_of_optimizer(metric):
        return split
    if split not in ("train", "val", "test") or not rest:
        return metric
    which_set, _, within = rest.partition("/")
    return within if within and split != "train" and f"{split}/{which_set}/loss" in names else rest


def mirrors_accuracy(name: str, names: Container[str]) -> bool:
    """Whether the metric is an error rate whose accuracy is among `names` too."""
    return name.endswith("error") and f"{name.removesuffix('error')}accuracy" in names


def repeated_names(rows: Sequence[Metrics], monitored: Container[str] = ()) -> set[str]:
    """The metrics that only repeat another. The first of several sets is plain `test` too.

    The name with the set's stays, unless the plain one is monitored.
    """
    names, repeated = list(dict.fromkeys(name for row in rows for name in row)), set()
    for name in names:
        split, _, base = name.partition("/")
        twin = next((n for n in names if n.split("/", 2)[::2] == [split, base]), None)
        if twin and all(row.get(name) == row.get(twin) for row in rows):
            repeated.add(twin if name in monitored else name)
    return {name for name in repeated if name not in monitored}


def by_split(names: Iterable[str]) -> list[str]:
    """The distinct names: validation's first, then the test's, then training's."""
    order = {"val": 0, "test": 1, "train": 2}
    return sorted(dict.fromkeys(names), key=lambda name: order.get(name.partition("/")[0], 3))


def in_order(names: Iterable[str], monitored: str = "") -> list[str]:
    """The metrics that make curves: the loss and the monitored one first."""
    names = [name for name in names if name != "epoch" and not name.startswith("test/")]

    def rank(name: str) -> tuple[bool, ...]:
        base = base_name(name, names)
        later = base not in ("loss", base_name(monitored, names))
        has_split = name.startswith(("val/", "train/"))
        is_mirror, is_optimizers = mirrors_accuracy(name, names), is_of_optimizer(name)
        return later, later and is_mirror, later and is_optimizers, not has_split, base != "loss"

    return sorted(names, key=rank)


def matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The metrics that `--metric` names: in full, without the split, or by a pattern."""
    known_as = {name: [name, base_name(name), base_name(name, names)] for name in names}
    for name in (name for name in names if f"{name.rpartition('/')[0]}/loss" in names):
        known_as[name].append(name.rpartition("/")[2])  # As for `runner eval --save`.
    chosen = []
    for pattern in (p for each in patterns for p in ([each] if each in names else each.split(","))):
        found = [name for name in names if pattern in known_as[name] or fnmatchcase(name, pattern)]
        if not found:
            raise UserError(f"There is no metric '{pattern}'. {did_you_mean(pattern, names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def to_plot(runs: Mapping[str, Curves], monitored: str, patterns: Sequence[str] = ()) -> list[str]:
    """The metrics that match. By default all, less constant learning rates and duplicate curves."""
    names = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    if patterns:
        return matching(names, patterns)

    def is_informative(name: str) -> bool:
        having = [curves for curves in runs.values() if name in curves]
        if is_rate(name):
            return any(c[name].values.min() < c[name].values.max() for c in having)
        return not (mirrors_accuracy(name, names) or all(_is_copy(name, c) for c in having))

    return [n for n in in_order(names, monitored) if n == monitored or is_informative(n)]


def best_metrics(result: Result) -> Metrics:
    """The metrics of the best step, and the test's, which is scored last with the best weights."""
    if not (best := result.best):
        return {}
    row = row_at(Path(result.dir, "metrics.jsonl"), best["step"]) if result.dir else {}
    found = {name: value for name, value in row.items() if name.startswith("val/")}
    tested = {name: value for name, value in result.metrics.items() if name.startswith("test/")}
    return found | {best["metric"]: best["value"]} | tested


class Progress(NamedTuple):
    metric: str
    since: int
    before: float
    best: float


def late_progress(result: Result) -> Progress | None:
    """What a run gained in its last quarter, if that is over 1% and went on into the last tenth."""
    best = result.best
    if not (result.status is Status.FINISHED and result.dir and best):
        return None
    metric, value = best["metric"], best["value"]
    if value is None or best["step"] < 0.9 * result.steps:
        return None
    rows = read_rows(Path(result.dir, "metrics.jsonl"), from_step=1)
    curve = {int(r["step"] or 0): v for r in rows if (v := finite(r.get(metric))) is not None}
    earlier = [step for step in curve if step <= 0.75 * result.steps]
    if not earlier or len(curve) < _FEWEST_EVALUATIONS:
        return None
    # The earlier value nearest to the best is the best earlier one, in either direction.
    since = min(earlier, key=lambda step: abs(curve[step] - value))
    if abs(curve[since] - value) <= _LEAST_GAIN * abs(curve[since]):
        return None
    return Progress(metric, since, curve[since], value)


def _is_copy(name: str, curves: Curves) -> bool:
    """Whether the curve is recorded under a second name too.

    The first validation set is also plain `val`, and a step's last update is also `train/loss`.
    """
    others, plain = [], f"val/{base_name(name, curves)}"
    if name == "train/loss" and "val/loss" not in curves:
        others = [other for other in curves if fnmatchcase(other, "train/*_loss")]
    elif name.startswith("val/") and name != plain and plain in curves:
        # Compare the losses, as two different sets may have the same accuracy throughout.
        name, others = f"{name.removesuffix(plain[4:])}loss", ["val/loss"]
    values = curves[name].values
    alike = (curves[other].values for other in others if other in curves)
    return any(len(v) == len(values) and (abs(v - values) <= 1e-6 * abs(v)).all() for v in alike)
