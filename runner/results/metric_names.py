"""Which metrics to plot, and in what order."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from runner.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from runner.results.curves import Curves


def is_rate(metric: str) -> bool:
    """Whether it is `lr`, or a named optimizer's `lr/<name>`."""
    return metric.partition("/")[0] == "lr"


def is_of_optimizer(metric: str) -> bool:
    return metric.partition("/")[0] in ("lr", "grad_norm")


def base_name(metric: str, names: Container[str] = ()) -> str:
    """`val/loss` without its split, and `lr/critic` without its optimizer.

    With the run's other `names`, one of several sets is known by its loss, and goes too.
    """
    split, _, rest = metric.partition("/")
    if is_of_optimizer(metric):
        return split
    if split not in ("train", "val", "test") or not rest:
        return metric
    which_set, _, within = rest.partition("/")
    return within if within and split != "train" and f"{split}/{which_set}/loss" in names else rest


def mirrors_accuracy(name: str, names: Container[str]) -> bool:
    """Whether it is an error rate whose accuracy is among `names` too."""
    return name.endswith("error") and f"{name.removesuffix('error')}accuracy" in names


def in_order(names: Iterable[str], monitored: str = "") -> list[str]:
    """The metrics that make curves: the loss and the monitored one first."""
    names = [name for name in names if name != "epoch" and not name.startswith("test/")]

    def rank(name: str) -> tuple[bool, ...]:
        base = base_name(name, names)
        later = base not in ("loss", base_name(monitored, names))
        has_split = name.startswith(("val/", "train/"))
        return (
            later,
            later and mirrors_accuracy(name, names),
            later and is_of_optimizer(name),
            not has_split,
            base != "loss",
        )

    return sorted(names, key=rank)


def matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The metrics that `--metric` names: in full, without the split, or by a pattern."""
    chosen = []
    for pattern in (p for each in patterns for p in ([each] if each in names else each.split(","))):
        found = [
            n
            for n in names
            if pattern in (n, base_name(n), base_name(n, names)) or fnmatchcase(n, pattern)
        ]
        if not found:
            raise UserError(f"There is no metric '{pattern}'. {did_you_mean(pattern, names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def to_plot(runs: Mapping[str, Curves], monitored: str, patterns: Sequence[str] = ()) -> list[str]:
    """Without `patterns`, all but constant learning rates, and what another curve tells."""
    names = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    if patterns:
        return matching(names, patterns)

    def is_telling(name: str) -> bool:
        having = [curves for curves in runs.values() if name in curves]
        if is_rate(name):
            return any(c[name].values.min() < c[name].values.max() for c in having)
        return not (mirrors_accuracy(name, names) or all(_is_copy(name, c) for c in having))

    return [name for name in in_order(names, monitored) if name == monitored or is_telling(name)]


def _is_copy(name: str, curves: Curves) -> bool:
    """The first validation set is also plain `val`, and a step's last update also `train/loss`."""
    others, plain = [], f"val/{base_name(name, curves)}"
    if name == "train/loss" and "val/loss" not in curves:
        others = [other for other in curves if fnmatchcase(other, "train/*_loss")]
    elif name.startswith("val/") and name != plain and plain in curves:
        # By the loss, as two sets may well have the same accuracy throughout.
        name, others = f"{name.removesuffix(plain[4:])}loss", ["val/loss"]
    values = curves[name].values
    alike = (curves[other].values for other in others if other in curves)
    return any(len(v) == len(values) and (abs(v - values) <= 1e-6 * abs(v)).all() for v in alike)
