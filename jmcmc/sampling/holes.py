"""Telling a density that is NaN beyond a wall from one that rounding has riddled with NaN.

Both kinds of proposal are rejected. That is right at a wall. But holes, such as a nearly singular
Cholesky factorisation leaves, take mass away from the part of the target that has them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, cond, is_floating, namespace, to_host
from jmcmc.core.target import Target
from jmcmc.core.trees import take
from jmcmc.kernels.base import infos_in
from jmcmc.kernels.requirement import Requirement

_NUM_PROBES = 128
_MOST_HOLES = 2
_ROUNDING_UNITS = 32
_HOLES = (
    "The log density is NaN at points within rounding error of the draws, so rejecting those has "
    "biased them. Add jitter to nearly singular matrices, or use float64: "
    "jax.config.update('jax_enable_x64', True)."
)


def has_no_holes(target: Target, positions: PyTree, infos: PyTree) -> Requirement:
    """``positions`` has leaves (chains, draws, ...). They are probed only if a NaN was met."""
    flags = to_host([info.is_nan for info in infos_in(infos)])
    if not (flags and target.is_exact):
        return Requirement(np.True_, _HOLES)
    met_nan = namespace(flags).stack([flag.any() for flag in flags]).any()
    is_sound = cond(
        met_nan, lambda: _count_holes(target, positions) <= _MOST_HOLES, lambda: np.True_
    )
    return Requirement(to_host(is_sound), _HOLES)


@jax.jit
def _count_holes(target: Target, positions: PyTree) -> AnyArray:
    num_chains, num_draws = jax.tree.leaves(positions)[0].shape[:2]
    probes = np.arange(_NUM_PROBES)
    chosen = probes % num_chains, probes * num_draws // _NUM_PROBES

    def beside(leaf: AnyArray) -> AnyArray:
        if not is_floating(leaf):
            return leaf
        pattern = jnp.cos(jnp.arange(leaf.size)).reshape(leaf.shape).astype(leaf.dtype)
        return leaf * (1 + _ROUNDING_UNITS * jnp.finfo(leaf.dtype).eps * pattern)

    values = jax.lax.map(target, jax.tree.map(beside, take(positions, chosen)), batch_size=16)
    return jnp.isnan(values).sum()
