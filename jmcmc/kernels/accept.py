"""The Metropolis-Hastings accept rule, shared by every kernel that has one."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool

from jmcmc.core.arrays import select
from jmcmc.core.target import Scalar
from jmcmc.kernels.base import Info

T = TypeVar("T")


def is_nan_density(logdensity: Scalar) -> Bool[Array, ""]:
    """NaN or +inf. A chain that accepted +inf would never move again."""
    return ~(logdensity < jnp.inf)


def accept_or_reject(
    uniform: Scalar,
    current: T,
    proposed: T,
    *,
    log_ratio: Scalar,
    logdensity: Scalar,
    is_divergent: ArrayLike = False,
    num_evaluations: ArrayLike = 1,
) -> tuple[T, Info]:
    """Move to ``proposed`` with probability min(1, exp(log_ratio)).

    ``uniform`` is on (0, 1], and ``logdensity`` is that of the proposal.
    """
    is_outside = logdensity == -jnp.inf
    is_nan = is_nan_density(logdensity) | (jnp.isnan(log_ratio) & ~is_outside)
    probability = jnp.exp(jnp.minimum(jnp.where(is_nan | is_outside, -jnp.inf, log_ratio), 0))
    is_accepted = uniform <= probability
    info = Info(
        is_accepted=is_accepted,
        acceptance_probability=probability,
        is_outside=is_outside,
        is_nan=is_nan,
        is_divergent=jnp.asarray(is_divergent),
        num_evaluations=jnp.asarray(num_evaluations, np.int32),
    )
    return select(is_accepted, proposed, current), info
