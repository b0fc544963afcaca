"""A Metropolis move from one known mode to the matching point of another.

Heating favours wide modes, so replicas rarely enter or leave a narrow one. A hop goes directly.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jmcmc.adaptation.modes import Modes
from jmcmc.core.chart import Chart
from jmcmc.core.target import LogDensity
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.euclidean import EuclideanState, Vector


def hop(
    uniforms: Float[Array, " 2"], modes: Modes, logdensity: LogDensity, state: EuclideanState
) -> tuple[PyTree, Bool[Array, ""]]:
    """The next position, and whether it is in another mode. Any ``modes`` leave the move exact."""
    chart, here = Chart.of(logdensity, state.position), state.point.coordinates
    source, count = _nearest(modes, here), modes.is_found.sum()
    goal = (source + jnp.ceil(uniforms[0] * (count - 1)).astype(source.dtype)) % jnp.maximum(
        count, 1
    )
    log_stretch = modes.log_widths[goal] - modes.log_widths[source]
    there = modes.centres[goal] + jnp.exp(log_stretch) * (here - modes.centres[source])
    is_reversible = (count > 1) & (_nearest(modes, there) == goal)
    value = jnp.where(is_reversible, chart.logdensity(logdensity, there), -jnp.inf)
    position, info = accept_or_reject(
        uniforms[1],
        state.position,
        chart.position(there),
        log_ratio=value - state.logdensity + log_stretch.sum(),
        logdensity=value,
    )
    return position, info.is_accepted


def _nearest(modes: Modes, coordinates: Vector) -> Int[Array, ""]:
    whitened = (coordinates - modes.centres) * jnp.exp(-modes.log_widths)
    misfits = jnp.sum(whitened**2 / 2 + modes.log_widths, 1)
    return jnp.argmin(jnp.where(modes.is_found, misfits, jnp.inf))
