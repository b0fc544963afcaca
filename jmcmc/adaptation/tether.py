"""The reference that warm-up gives to continuous kernels under tempering, if the user gave none.

A power of a heavy-tailed density has infinite mass, so hot replicas would drift away for good. A
power of a density on positive numbers leans towards large ones, so they would miss small modes.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, namespace, replace
from jmcmc.core.chart import Chart
from jmcmc.core.module import Module
from jmcmc.core.support import Positive, Real
from jmcmc.core.target import Scalar

_SLACK = 1000
_WIDTH_OF_LOGARITHMS = 15


class Tether(Module):
    """A very wide Gaussian for real leaves, a log-normal for positive ones, and flat for others."""

    log_width: AnyArray
    kinds: tuple[type, ...] = eqx.field(static=True)

    @classmethod
    def loose(cls, chart: Chart) -> "Tether":
        return cls(np.array(60, chart.dtype), tuple(map(type, chart.supports)))

    def around(self, coordinates: AnyArray) -> "Tether":
        """One that is far wider than these are large."""
        xp = namespace(coordinates)
        log_width = xp.log(_SLACK * xp.fmax(abs(coordinates).max(), 1))
        return replace(self, log_width=xp.asarray(log_width, self.log_width.dtype))

    def __call__(self, position: PyTree) -> Scalar:
        total = jnp.zeros_like(self.log_width)
        for kind, leaf in zip(self.kinds, jax.tree.leaves(position), strict=True):
            if kind is Real:
                total -= jnp.sum((leaf * jnp.exp(-self.log_width)) ** 2) / 2
            elif kind is Positive:
                total -= jnp.sum(jnp.log(leaf) + (jnp.log(leaf) / _WIDTH_OF_LOGARITHMS) ** 2 / 2)
        return total
