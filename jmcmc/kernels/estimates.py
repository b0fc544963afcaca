"""Targets as a kernel sees them through one random estimate."""

from functools import partial

import jax

from jmcmc.core import noise
from jmcmc.core.arrays import replace
from jmcmc.core.estimated import Estimated
from jmcmc.core.target import LogDensity, Target


def estimate_of(logdensity: LogDensity, seed: noise.Seed, *, is_of_logarithm: bool) -> LogDensity:
    """The estimate that ``seed`` picks, if the target has one that is unbiased on the right scale.

    Otherwise this is the target itself, whose exact value is unbiased on every scale.
    """
    if isinstance(logdensity, Target):
        inner = estimate_of(logdensity.logdensity, seed, is_of_logarithm=is_of_logarithm)
        return replace(logdensity, logdensity=inner)
    if isinstance(logdensity, Estimated) and is_of_logarithm == (logdensity.exact is not None):
        return partial(logdensity.estimate, jax.random.wrap_key_data(seed, impl="threefry2x32"))
    return logdensity


def next_seed(seed: noise.Seed) -> noise.Seed:
    """Independent of the numbers that a ``NoiseShape`` draws from ``seed`` at counter zero."""
    return jax.random.key_data(noise.keys(seed, 1, 0))
