"""Means and variances that are updated draw by draw (Welford, 1962)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_floating, namespace, select


class Moments(NamedTuple):
    """Of one leaf, for each chain."""

    origin: AnyArray
    """The first draw. Far from zero, a running mean would round its small updates away."""
    shift: AnyArray
    """The mean, less the origin."""
    variance: AnyArray

    @classmethod
    def shaped_like(cls, leaf: AnyArray) -> "Moments":
        return cls(*[jax.ShapeDtypeStruct(leaf.shape, _working_dtype(leaf))] * 3)

    @classmethod
    def of(cls, draws: AnyArray) -> "Moments":
        """From stored draws, of shape (chains, draws, ...)."""
        draws = draws.astype(_working_dtype(draws))
        deviations = draws - draws[:, :1]
        # NumPy sums along an inner axis term by term, which float32 cannot afford.
        wide = {"dtype": np.float64} if isinstance(draws, np.ndarray) else {}
        shift, variance = deviations.mean(1, **wide), deviations.var(1, **wide)
        return cls(draws[:, 0], shift.astype(draws.dtype), variance.astype(draws.dtype))

    def including(self, draw: AnyArray, index: AnyArray, is_due: AnyArray) -> "Moments":
        """Add each chain's draw number ``index``, if it ``is_due``. Number 0 starts afresh."""
        draw = draw.astype(self.origin.dtype)
        weight = 1 / (1 + index.astype(draw.dtype))
        weight = weight.reshape(weight.shape + (1,) * (draw.ndim - weight.ndim))
        surprise = draw - self.origin - self.shift
        variance = self.variance + weight * ((1 - weight) * surprise**2 - self.variance)
        updated = Moments(self.origin, self.shift + weight * surprise, variance)
        first = Moments(draw, jnp.zeros_like(draw), jnp.zeros_like(draw))
        return select(is_due, select(index == 0, first, updated), self)

    @property
    def _offsets(self) -> AnyArray:
        """With chains on the last axis, along which NumPy's sums are accurate."""
        return _chains_last(self.origin - self.origin[0] + self.shift)

    def pooled_mean(self) -> AnyArray:
        return self.origin[0] + self._offsets.mean(-1)

    def pooled_variance(self) -> AnyArray:
        return _chains_last(self.variance).mean(-1) + self._offsets.var(-1)


def is_moments(node: Any) -> bool:
    return isinstance(node, Moments)


def including(moments: PyTree, draw: PyTree, index: AnyArray, is_due: AnyArray) -> PyTree:
    return jax.tree.map(lambda leaf, part: part.including(leaf, index, is_due), draw, moments)


def _working_dtype(leaf: AnyArray) -> Any:
    return (
        jnp.promote_types(leaf.dtype, np.float32) if is_floating(leaf) else jnp.result_type(float)
    )


def _chains_last(values: AnyArray) -> AnyArray:
    return namespace(values).moveaxis(values, 0, -1).copy()
