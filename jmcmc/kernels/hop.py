"""A Metropolis move from one known mode to the matching point of another.

Heating favours wide modes, so replicas rarely enter or leave a narrow one. A hop goes directly.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jmcmc.adaptation.modes import Modes
from jmcmc.adaptation.rungs import NUM_COLD_RUNGS, Observation, TemperingAdaptation
from jmcmc.core.arrays import replace
from jmcmc.core.chart import Chart
from jmcmc.core.target import LogDensity
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Kernel
from jmcmc.kernels.euclidean import EuclideanKernel, EuclideanState, Landscape, Vector
from jmcmc.kernels.gibbs import Gibbs, RandomScan
from jmcmc.kernels.views import Block, conditioned


def hop(
    uniforms: Float[Array, " 2"], modes: Modes, logdensity: LogDensity, state: EuclideanState
) -> tuple[PyTree, Bool[Array, ""]]:
    """The next position, and whether it is in another mode. Any ``modes`` leave the move exact."""
    chart, here = Chart.of(logdensity, state.position), state.point.coordinates
    source, count = _nearest(modes, here), modes.is_found.sum()
    offset = jnp.ceil(uniforms[0] * (count - 1)).astype(source.dtype)
    goal = (source + offset) % jnp.maximum(count, 1)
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


def continuous_block(kernel: Kernel) -> Block | None:
    """All that continuous kernels move. Other parts may be discrete, even if they are floats."""
    if isinstance(kernel, EuclideanKernel):
        return Block(None)
    if not isinstance(kernel, Gibbs | RandomScan):
        return None
    names = [
        name
        for block, inner in zip(kernel.blocks, kernel.kernels, strict=True)
        if _is_continuous(inner)
        for name in block.members
    ]
    return Block(None if None in names else tuple(dict.fromkeys(names))) if names else None


def _is_continuous(kernel: Kernel) -> bool:
    if isinstance(kernel, Gibbs | RandomScan):
        return all(map(_is_continuous, kernel.kernels))
    return isinstance(kernel, EuclideanKernel)


def hop_block(
    uniforms: Float[Array, " 2"],
    modes: Modes,
    logdensity: LogDensity,
    position: PyTree,
    block: Block,
) -> tuple[PyTree, Bool[Array, ""]]:
    """``hop``, with the rest of the position held still."""
    target, part = conditioned(logdensity, position, block), block.pick(position)
    chart = Chart.of(target, part)
    point = Landscape(target, chart, has_gradient=False).point(chart.coordinates(part))
    part, has_hopped = hop(uniforms, modes, target, EuclideanState(part, point))
    return block.put(position, part), has_hopped


class BlockTemperingAdaptation(TemperingAdaptation):
    """For a composite, whose modes are listed in the ``chart`` of its continuous ``block``."""

    block: Block = eqx.field(static=True)

    def prepare(self, kernel: Any) -> Any:
        """Adds no tether, of which exact conditionals would know nothing."""
        return replace(super().prepare(kernel), reference=kernel.reference)

    def observe(self, state: PyTree, info: PyTree) -> Observation:
        assert self.chart is not None
        cold = self.chart.coordinates(self.block.pick(state.rungs.position))[:NUM_COLD_RUNGS]
        observation = TemperingAdaptation.observe(replace(self, chart=None), state, info)
        return observation._replace(cold_coordinates=cold)
