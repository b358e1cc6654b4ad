"""What any reader may misread: codes for a missing value, and labels that differ in case."""

import re
from collections.abc import Sequence

import numpy as np

from runner.common import findings

SAMPLE = 20_000
_CODE = re.compile(r"-?(9{2,}[678]?(\.9+|\.25)?|8{3,}|7{3,}|3276[78]|65535|214748364[78])")


def distinct_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values of a sample, with their counts. The column's extremes are among them."""
    sample = values[:: 1 + len(values) // SAMPLE]
    sample = sample[~np.isnan(sample)]
    ends = np.setdiff1d([np.nanmin(values), np.nanmax(values)], sample)
    return np.unique(np.append(sample, ends), return_counts=True)


def find_codes(distinct: np.ndarray, counts: np.ndarray) -> list[float]:
    """The values at either end that stand apart from the others, as -999 and 9999 tend to."""
    recurs = counts >= max(3, counts.sum() / 500)
    ends = sorted({*range(len(distinct))[:3], *range(len(distinct))[-3:]})
    usual = [place for place in ends if _CODE.fullmatch(f"{distinct[place]:.15g}")]
    found, rest = [], np.delete(distinct, usual)
    for place in usual:
        if len(rest) < 2:
            break
        value, width = distinct[place], rest[-1] - rest[0]
        gap = max(rest[0] - value, value - rest[-1])
        if (gap >= width / 2 and recurs[place] and len(rest) >= 5) or (
            gap >= 3 * width and (recurs[place] or (value < 0 and len(rest) >= 5))
        ):
            found.append(float(value))
    others = ~np.isin(distinct, found)
    value, rest = distinct[others][0], distinct[others][1:]
    if value < 0 and value % 1 == 0 and len(rest) >= 5 and recurs[others][0]:
        gap = rest[0] - value
        # A scale may run from -1 to 5, but then -1 is a step like the others.
        is_step = gap <= np.median(np.diff(rest)) and len(rest) < 10
        if gap >= (rest[-1] - rest[0]) / 2 or (rest[0] >= 0 and not is_step):
            found.append(float(value))
    return sorted(found)


def check_label_case(labels: Sequence[str], where: object, fix: str) -> None:
    """Fail if two labels differ only in case, unless they are single letters or the only two."""
    first = {label.casefold().strip(): label for label in reversed(labels)}
    for label in labels:
        other = first[label.casefold().strip()]
        if other != label and len(label) > 1 and len(first) > 1:
            findings.fail(
                "label_case", f"{where} has both {other!r} and {label!r} as classes. {fix}"
            )
            return
