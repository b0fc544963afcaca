"""Comparing a run's moments with known ones, at tolerances set by its Monte Carlo error."""

import jax.numpy as jnp
import numpy as np

from jmcmc import diagnostics, support

SUPPORT = {"rate": support.positive, "line": support.real}
START = {"rate": 1.0, "line": np.zeros(2)}
CENTRE, SCALES, CORRELATION = np.array([300, -0.02]), np.array([30, 0.01]), 0.95


def whitened(line):
    first, second = ((line[..., i] - CENTRE[i]) / SCALES[i] for i in range(2))
    return first, (second - CORRELATION * first) / (1 - CORRELATION**2) ** 0.5


def awkward(position):
    """A Gamma(3), and a far-off, correlated and badly scaled Gaussian."""
    rate = position["rate"]
    return 2 * jnp.log(rate) - rate - sum(z**2 for z in whitened(position["line"])) / 2


def assert_standard(values, bias=0.0):
    """Mean 0 and variance 1, within 4.5 standard errors and an allowed ``bias``."""
    values = np.asarray(values, float)
    for moment, exact in ((values, 0), (values**2, 1)):
        error = abs(moment.mean((0, 1)) - exact)
        assert np.all(error < 4.5 * diagnostics.mcse(moment) + bias), (exact, error)


def assert_follows_awkward(draws, bias=0.0):
    assert_standard(np.stack([(draws["rate"] - 3) / 3**0.5, *whitened(draws["line"])], -1), bias)
