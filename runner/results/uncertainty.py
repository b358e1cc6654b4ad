"""Confidence intervals and t tests over seeds and folds. docs/results.md states the method."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple, TypeVar

import numpy as np

from runner.common.words import counted

LEVEL = 0.95
FIRST_LOOK = 3
"""The fewest repeats that are tested, where their number depends on the results."""
_ROUNDING = 1e-7  # A relative spread below float32's precision counts as zero.

_Key = TypeVar("_Key", bound=Hashable)


class Split(NamedTuple):
    """One way to divide the data. Runs on other splits still share most of their rows."""

    name: str = ""
    overlap: float = 0.0
    """The ratio of held-out rows to training rows."""
    noun: str = "split"


class Repeat(NamedTuple):
    """What tells one repeat of a setting from another: its seed and its data split."""

    seed: str
    split: Split


Sample = Mapping[Repeat, np.ndarray]
"""A value for each repeat, or a curve."""
_Terms = list[tuple[np.ndarray, int]]
"""The parts of a mean's variance, each with its degrees of freedom."""


class Verdict(StrEnum):
    CLEAR = "clear"
    BORDERLINE = "borderline"
    """Significant by itself, but not after the correction for multiple comparisons."""
    NOISE = "within_noise"
    TOO_FEW = "too_few_repeats"
    NO_SPREAD = "no_spread"


class Estimate(NamedTuple):
    n: int
    mean: float
    sd: float | None
    interval: tuple[float, float] | None


class Difference(NamedTuple):
    """One sample's mean less another's. If `paired`, over the repeats that they share."""

    mean: float
    paired: bool
    over: str
    verdict: Verdict
    interval: tuple[float, float] | None = None
    p: float | None = None
    p_adjusted: float | None = None


def averaged(values: Iterable[tuple[_Key, float | np.ndarray]]) -> dict[_Key, np.ndarray]:
    """One value for each key, so that runs with the same seed and split count once."""
    by_key = defaultdict(list)
    for key, value in values:
        by_key[key].append(np.asarray(value))
    return {key: np.mean(each, axis=0) for key, each in by_key.items()}


def mean_of(sample: Sample) -> np.ndarray:
    return np.mean(list(sample.values()), axis=0)


def spread_of(sample: Sample) -> np.ndarray:
    return np.std(list(sample.values()), axis=0, ddof=1)


def margin_of(sample: Sample) -> np.ndarray:
    """Half the width of the mean's interval. The sample must have two repeats or more."""
    return _margin(*_standard_error(_variance_terms(sample)))


@np.errstate(all="ignore")
def estimate(sample: Sample) -> Estimate:
    mean = float(mean_of(sample))
    if len(sample) < 2:
        return Estimate(len(sample), mean, None, None)
    margin = float(margin_of(sample)) if _varies(_variance_terms(sample), sample) else None
    interval = None if margin is None else (mean - margin, mean + margin)
    return Estimate(len(sample), mean, float(spread_of(sample)), interval)


@np.errstate(all="ignore")
def difference(
    one: Sample,
    other: Sample,
    among: int = 2,
    is_planned: bool = False,
    is_sequential: bool = False,
) -> Difference:
    """Tests `one - other`, where one of the two was picked as the best of `among`.

    With `is_planned`, it was picked before the values were seen, as a baseline is.
    With `is_sequential`, repeats were added until the result was clear, which p must allow for.
    """
    pairs = _paired_differences(one, other)
    if paired := len(pairs) > 1:
        mean, terms, over = float(mean_of(pairs)), _variance_terms(pairs), describe(pairs)
    else:
        mean, over = float(mean_of(one) - mean_of(other)), f"{describe(one)} and {describe(other)}"
        if min(len(one), len(other)) < 2:
            return Difference(mean, paired, over, Verdict.TOO_FEW)
        terms = _variance_terms(one) + _variance_terms(other)
    count = len(pairs) if paired else min(len(one), len(other))
    if is_sequential and count < FIRST_LOOK:
        return Difference(mean, paired, over, Verdict.TOO_FEW)
    # Bonferroni's correction. Without a baseline, any pair could have come out on top.
    tests = max(1, among - 1 if is_planned else among * (among - 1) // 2)
    if not _varies(terms, one, other):
        found = Difference(mean, paired, over, Verdict.NO_SPREAD)
        return _by_signs(found, pairs, tests) if is_sequential and paired else found
    from scipy.special import stdtr  # Quicker to import than scipy.stats, which calls it.

    # The look at n repeats gets 1/2n of the error rate. scripts/bench_seeds.py checks the total.
    looks, (error, freedom) = 2 * count if is_sequential else 1, _standard_error(terms)
    p = min(1.0, float(2 * stdtr(freedom, -abs(mean) / error)) * looks)
    margin, adjusted = float(_margin(error, freedom, looks)), min(1.0, p * tests)
    verdict = Verdict.BORDERLINE if p < 1 - LEVEL else Verdict.NOISE
    verdict = Verdict.CLEAR if adjusted < 1 - LEVEL else verdict
    return Difference(mean, paired, over, verdict, (mean - margin, mean + margin), p, adjusted)


def _by_signs(found: Difference, pairs: Sample, tests: int) -> Difference:
    """A sign test, at half the error rate. Coarse values give a few equal differences by chance."""
    p = 4 * 0.5 ** len(pairs)
    if p < 1 - LEVEL:
        found = found._replace(interval=(found.mean, found.mean))
    if p * tests < 1 - LEVEL and all(each * found.mean > 0 for each in pairs.values()):
        found = found._replace(verdict=Verdict.CLEAR, p_adjusted=p * tests)
    return found


def describe(sample: Sample) -> str:
    """The repeats in words, as in `2 seeds x 5 folds`."""
    seeds, splits = {each.seed for each in sample}, {each.split for each in sample}
    if len(splits) < 2:
        return counted(len(seeds), "seed")
    text = f"{len(splits)} {min(splits).noun}s"
    return f"{len(seeds)} seeds x {text}" if 1 < len(seeds) < len(sample) else text


def _paired_differences(one: Sample, other: Sample) -> Sample:
    """The differences on shared repeats, or else on folds that were run with other seeds."""
    pairs = {repeat: one[repeat] - other[repeat] for repeat in one if repeat in other}
    if len(pairs) > 1:
        return pairs
    ones, others = (_means_by(lambda repeat: repeat.split, each) for each in (one, other))
    return {Repeat("", split): ones[split] - others[split] for split in ones if split in others}


def _means_by(key: Callable[[Repeat], _Key], sample: Sample) -> dict[_Key, np.ndarray]:
    return averaged((key(repeat), value) for repeat, value in sample.items())


def _variance_terms(sample: Sample) -> _Terms:
    def term(means: Mapping[_Key, np.ndarray], overlap: float) -> tuple[np.ndarray, int]:
        variance = np.var(list(means.values()), axis=0, ddof=1)
        return variance * (1 / len(means) + overlap), len(means) - 1

    seeds = _means_by(lambda repeat: repeat.seed, sample)
    splits = _means_by(lambda repeat: repeat.split, sample)
    terms = []
    if len(splits) > 1:  # With Nadeau and Bengio's correction for the rows that they share.
        terms.append(term(splits, max(split.overlap for split in splits)))
    # A seed moves all of its folds alike, which their spread doesn't show.
    if len(seeds) > 1 and (len(splits) == 1 or len(seeds) < len(sample)):
        terms.append(term(seeds, 0))
    return terms


def _varies(terms: _Terms, *samples: Sample) -> bool:
    size = max(abs(float(value)) for sample in samples for value in sample.values())
    return bool(_ROUNDING * size < np.sqrt(sum(variance for variance, _ in terms)) < np.inf)


@np.errstate(all="ignore")
def _standard_error(terms: _Terms) -> tuple[np.ndarray, np.ndarray]:
    """The standard error, and Welch and Satterthwaite's degrees of freedom."""
    total = np.sum([variance for variance, _ in terms], axis=0)
    inverse = np.sum([(variance / total) ** 2 / freedom for variance, freedom in terms], axis=0)
    return np.sqrt(total), np.where(total > 0, 1 / inverse, 1)


def _margin(error: np.ndarray, freedom: np.ndarray, looks: int = 1) -> np.ndarray:
    from scipy.special import stdtrit

    return error * stdtrit(freedom, 1 - (1 - LEVEL) / looks / 2)
