"""Sums of terms by index that keep their digits in float32.

A scatter adds in sequence, which puts a million equal terms out by half a percent. A crowded index
therefore deals its terms among spare slots, which are summed afterwards.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jmcmc.core.arrays import AnyArray

_TERMS_PER_SLOT = 512
_GOLDEN = np.uint32(2654435769)  # Its multiples spread evenly, whatever the stride of the terms.


def summer(index: Int[AnyArray, " terms"], size: int, dtype: Any) -> Callable[[Array], Array]:
    """A linear function from terms to their ``size`` totals. Make it once for a loop."""
    num_spares = len(index) // _TERMS_PER_SLOT
    if dtype != np.float32 or not num_spares:
        return lambda terms: jax.ops.segment_sum(terms, index, size)
    index = lax.optimization_barrier(jnp.asarray(index))  # XLA folds constants very slowly.
    shares = jax.ops.segment_sum(jnp.ones_like(index), index, size) // _TERMS_PER_SLOT
    ends = jnp.cumsum(shares, dtype=index.dtype)
    owners = jnp.searchsorted(ends, jnp.arange(num_spares, dtype=index.dtype), side="right")
    fractions = jnp.arange(len(index), dtype=np.uint32) * _GOLDEN
    turn = lax.mulhi(fractions, shares[index].astype(np.uint32) + 1).astype(index.dtype)
    slots = jnp.where(turn == 0, index, size + ends[index] - turn)

    def total(terms: Array) -> Array:
        partial = jax.ops.segment_sum(terms, slots, size + num_spares)
        return partial[:size].at[owners].add(partial[size:], mode="drop")

    return total


def total(terms: Array, index: Int[AnyArray, " terms"], size: int) -> Array:
    return summer(index, size, terms.dtype)(terms)
