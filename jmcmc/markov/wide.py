"""Elimination in which every number has its own integer exponent, so that nothing underflows.

It is slow, and serves chains whose wells are parted by a barrier below the floating-point range.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

_EXPONENT_OF_ZERO = -(2**29)


class _Wide(NamedTuple):
    mantissa: Array
    exponent: Array

    def normalised(self, keep: Array | bool = True) -> "_Wide":
        mantissa, shift = jnp.frexp(jnp.where(keep, self.mantissa, 0))
        return _Wide(mantissa, jnp.where(mantissa == 0, _EXPONENT_OF_ZERO, self.exponent + shift))

    def in_units(self, exponent: Array) -> Array:
        """The value over 2^exponent, for an exponent no less than its own."""
        limits = np.finfo(self.mantissa.dtype)
        biased = jnp.maximum(self.exponent - exponent + (limits.maxexp - 1), 0)
        bits = biased.astype(f"int{limits.bits}") << limits.nmant
        return self.mantissa * lax.bitcast_convert_type(bits, self.mantissa.dtype)

    def at(self, index: object) -> "_Wide":
        return _Wide(self.mantissa[index], self.exponent[index])

    def plus(self, other: "_Wide") -> "_Wide":
        exponent = jnp.maximum(self.exponent, other.exponent)
        return _Wide(self.in_units(exponent) + other.in_units(exponent), exponent)

    def times(self, other: "_Wide") -> "_Wide":
        return _Wide(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def over(self, other: "_Wide") -> "_Wide":
        return _Wide(self.mantissa / other.mantissa, self.exponent - other.exponent)

    def total(self) -> "_Wide":
        exponent = self.exponent.max()
        return _Wide(self.in_units(exponent).sum(), exponent)


@jax.jit
def stationary(weights: Float[Array, "n n"]) -> Float[Array, " n"]:
    """The stationary distribution, or NaN if there are several."""
    size = len(weights)
    state = jnp.arange(size + 1, dtype=np.int32)

    def eliminate(block: _Wide, k: Array) -> tuple[_Wide, tuple[_Wide, _Wide, Array]]:
        exits = block.at(k).normalised(state > k)
        is_closed = (exits.mantissa == 0).all()
        exits = exits.plus(_wide((is_closed & (state == size)).astype(weights.dtype)))
        pivot, entries = exits.total(), block.at(np.s_[:, k]).normalised(state[:size] > k)
        entries, jumps = lax.optimization_barrier((entries, exits.over(pivot).normalised()))
        return block.plus(entries.at(np.s_[:, None]).times(jumps)), (entries, pivot, is_closed)

    def settle(mass: _Wide, step: tuple[Array, tuple[_Wide, _Wide, Array]]) -> tuple[_Wide, None]:
        k, (entries, pivot, is_closed) = step
        inflow = mass.times(entries).total().plus(_wide(is_closed.astype(weights.dtype)))
        own = inflow.over(pivot).normalised()
        return jax.tree.map(lambda old, new: old.at[k].set(new), mass, own), None

    _, steps = lax.scan(eliminate, _wide(jnp.pad(weights, ((0, 0), (0, 1)))), state[:size])
    mass, _ = lax.scan(
        settle, _wide(jnp.zeros_like(weights[0])), (state[:size], steps), reverse=True
    )
    relative = mass.in_units(mass.exponent.max())
    return jnp.where(steps[2].sum() == 1, relative / relative.sum(), jnp.nan)


def _wide(value: Array) -> _Wide:
    return _Wide(value, jnp.zeros(value.shape, np.int32)).normalised()
