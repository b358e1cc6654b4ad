"""Which metrics to plot, and in what order."""

from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from runner.errors import UserError, did_you_mean
from runner.results.curves import Curves


def base_name(metric: str) -> str:
    """`val/loss` without its split."""
    split, _, rest = metric.partition("/")
    return rest if split in ("train", "val", "test") and rest else metric


def mirrors_accuracy(name: str, names: Container[str]) -> bool:
    """Whether it is an error rate whose accuracy is among `names` too."""
    return name.endswith("error") and f"{name.removesuffix('error')}accuracy" in names


def in_order(names: Iterable[str], monitored: str = "") -> list[str]:
    """The metrics that make curves: the loss and the monitored one first."""
    names = [name for name in names if name != "epoch" and not name.startswith("test/")]

    def rank(name: str) -> tuple[bool, ...]:
        later = base_name(name) not in ("loss", base_name(monitored))
        has_split = name.startswith(("val/", "train/"))
        return (
            later,
            later and mirrors_accuracy(name, names),
            not has_split,
            base_name(name) != "loss",
        )

    return sorted(names, key=rank)


def matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The metrics that `--metric` names: in full, without the split, or by a pattern."""
    chosen = []
    for pattern in (p for each in patterns for p in ([each] if each in names else each.split(","))):
        found = [n for n in names if pattern in (n, base_name(n)) or fnmatchcase(n, pattern)]
        if not found:
            raise UserError(f"There is no metric '{pattern}'. {did_you_mean(pattern, names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def to_plot(runs: Mapping[str, Curves], monitored: str, patterns: Sequence[str] = ()) -> list[str]:
    """Without `patterns`, all but a constant learning rate and errors that mirror an accuracy."""
    names = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    if patterns:
        return matching(names, patterns)
    lr_moves = any(np.ptp(curves["lr"].values) for curves in runs.values() if "lr" in curves)
    return [
        name
        for name in in_order(names, monitored)
        if (name != "lr" or lr_moves) and (name == monitored or not mirrors_accuracy(name, names))
    ]
