"""Goodness-of-fit checks. Each fails a correct sampler with probability ``FALSE_FAILURE``."""

import numpy as np
from scipy import stats

FALSE_FAILURE = 1e-5
Z = stats.norm.isf(FALSE_FAILURE / 2)


def assert_follows(draws, cdf):
    assert stats.kstest(np.asarray(draws, np.float64).ravel(), cdf).pvalue > FALSE_FAILURE


def assert_frequencies(indices, weights):
    weights = np.asarray(weights, np.float64)
    counts = np.bincount(np.asarray(indices, int).ravel(), minlength=len(weights))
    assert not counts[weights == 0].any()
    expected = counts.sum() * weights / weights.sum()
    assert stats.chisquare(counts[weights > 0], expected[weights > 0]).pvalue > FALSE_FAILURE


def assert_mean(draws, expected):
    draws = np.asarray(draws, np.float64)
    assert abs(draws.mean() - expected) < Z * draws.std() / np.sqrt(draws.size)


def assert_covers(estimate, truth):
    """Standard errors come from at least 32 replicates, so the bound is Student's."""
    assert estimate.ok
    bound = stats.t.isf(FALSE_FAILURE / 2, 31) * np.asarray(estimate.stderr)
    assert np.all(abs(np.asarray(estimate.value) - truth) <= bound)
