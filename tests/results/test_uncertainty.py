import numpy as np
import pytest
from scipy import stats

from runner.results.uncertainty import Repeat, Split, averaged, difference, estimate

A, B = [0.868, 0.846, 0.890], [0.853, 0.876, 0.830]


def seeds(values, first=0):
    return averaged((Repeat(str(first + n), Split()), value) for n, value in enumerate(values))


def grid(values, first=0):
    """A row for each seed, and a column for each fold."""
    overlap = 1 / (np.shape(values)[1] - 1)
    return averaged(
        (Repeat(str(first + seed), Split(str(fold), overlap, "fold")), value)
        for (seed, fold), value in np.ndenumerate(values)
    )


@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_seeds_give_students_interval_and_the_paired_test(scale):
    a, b = np.multiply(A, scale), np.multiply(B, scale)
    interval = stats.t.interval(0.95, 2, a.mean(), stats.sem(a))
    assert estimate(seeds(a)).interval == pytest.approx(interval, rel=1e-6, abs=0)
    found, expected = difference(seeds(a), seeds(b)), stats.ttest_rel(a, b)
    assert (found.paired, found.verdict, found.over) == (True, "within_noise", "3 seeds")
    assert found.p == found.p_adjusted == pytest.approx(expected.pvalue)
    assert found.interval == pytest.approx(tuple(expected.confidence_interval()), rel=1e-6, abs=0)


def test_only_shared_seeds_are_paired_and_too_few_of_them_give_welchs_test():
    longer = [*B, 0.7, 0.9]
    assert difference(seeds(A), seeds(longer, 1)).p == pytest.approx(
        stats.ttest_rel(A[1:], longer[:2]).pvalue
    )
    expected = stats.ttest_ind(A, longer, equal_var=False)
    for first in (2, 10):
        found = difference(seeds(A), seeds(longer, first))
        assert not found.paired
        assert found.p == pytest.approx(expected.pvalue)
        assert found.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_folds_are_corrected_for_their_overlap_and_pair_across_seeds():
    corrected = stats.ttest_rel(A, B).statistic * np.sqrt((1 / 3) / (1 / 3 + 1 / 2))
    for first in (0, 7):
        found = difference(grid([A]), grid([B], first))
        assert (found.paired, found.over) == (True, "3 folds")
        assert found.p == pytest.approx(2 * stats.t.sf(abs(corrected), 2))


def test_a_seed_that_moves_all_its_folds_counts_once():
    values = np.add.outer(A, np.zeros(5))
    interval = stats.t.interval(0.95, 2, np.mean(A), stats.sem(A))
    assert estimate(grid(values)).interval == pytest.approx(interval)


def test_equal_settings_are_seldom_called_different():
    random, wrong, unadjusted = np.random.default_rng(0), 0, 0
    for _ in range(200):
        values = sorted(random.normal(size=(8, 3)), key=np.mean)
        found = [difference(seeds(each), seeds(values[-1]), among=8) for each in values[:-1]]
        wrong += any(each.verdict == "clear" for each in found)
        unadjusted += any(each.verdict == "borderline" for each in found)
    assert wrong <= 10 < 50 <= unadjusted


def test_what_cannot_be_tested_is_not():
    assert difference(seeds([0.9]), seeds(B)).verdict == "too_few_repeats"
    assert estimate(seeds([0.9]))[2:] == (None, None)
    assert estimate(seeds([0.1] * 3)).interval is None
    # The differences are equal but for rounding, for which SciPy gives p near zero.
    for other in (A, np.add(A, 1 / 360)):
        found = difference(seeds(A), seeds(other))
        assert (found.verdict, found.p) == ("no_spread", None)
    assert difference(seeds([1e308, -1e308]), seeds([1, 2])).p is None
