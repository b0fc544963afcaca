"""What slice samplers share: a bracket that shrinks towards the current point (Neal, 2003)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Int

from jmcmc.core import noise
from jmcmc.core.target import Scalar
from jmcmc.kernels.accept import is_nan_density
from jmcmc.kernels.base import Info

MAX_MISSES = 100
"""After so many, the chain stays put. That is exact: the reverse move would miss as often."""


class Bracket(NamedTuple):
    """Offsets on either side of the current point."""

    lower: Scalar
    upper: Scalar

    def draw(self, uniform: Scalar) -> Scalar:
        return self.lower + uniform * (self.upper - self.lower)

    def shrunk(self, miss: Scalar) -> "Bracket":
        is_below = miss < 0
        return Bracket(jnp.where(is_below, miss, self.lower), jnp.where(is_below, self.upper, miss))


class Tally(NamedTuple):
    """What the evaluations of one transition found."""

    num_evaluations: Int[Array, ""]
    num_draws: Int[Array, ""]
    """From a bracket. Other evaluations are of its ends."""
    num_hits: Int[Array, ""]
    is_outside: Bool[Array, ""]
    is_nan: Bool[Array, ""]

    @classmethod
    def empty(cls) -> "Tally":
        zero, no = jnp.zeros((), np.int32), jnp.zeros((), bool)
        return cls(zero, zero, zero, no, no)

    def including(
        self, counts: Array, logdensity: Scalar, is_draw: ArrayLike, is_hit: Array
    ) -> "Tally":
        found = (True, is_draw, is_hit, logdensity == -np.inf, is_nan_density(logdensity))
        return Tally(*(old + (counts & new) for old, new in zip(self, found, strict=True)))

    def info(self, dtype: Any) -> Info:
        return Info(
            is_accepted=self.num_hits > 0,
            acceptance_probability=self.num_hits.astype(dtype) / self.num_draws,
            is_outside=self.is_outside,
            is_nan=self.is_nan,
            is_divergent=jnp.zeros((), bool),
            num_evaluations=self.num_evaluations,
        )


def fresh_uniforms(seed: noise.Seed, tally: Tally, like: Array) -> Array:
    counters = np.arange(like.size).reshape(like.shape)
    return noise.uniform(noise.threefry(seed, tally.num_evaluations, counters), like.dtype)
