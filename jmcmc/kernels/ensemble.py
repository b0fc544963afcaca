"""The stretch move (Goodman and Weare, 2010) and differential evolution (ter Braak, 2006).

The walkers are the chains. Each half of them moves in turn, guided by the other half, which stands
still (Foreman-Mackey, Hogg, Lang and Goodman, 2013).
"""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.ensemble import EnsembleAdaptation
from jmcmc.adaptation.preconditioner import Preconditioner, log_of_positive
from jmcmc.core.arrays import select
from jmcmc.core.noise import Noise, NoiseShape
from jmcmc.core.staging import Staged
from jmcmc.core.target import LogDensity, Scalar, Target
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import CHAIN_AXIS, Info, PredrawnKernel
from jmcmc.kernels.euclidean import EuclideanKernel, EuclideanState, Landscape, Point, Vector

_KICK_PROBABILITY = 0.04
_JUMP_PROBABILITY = 0.1
_LOG_KICK_RANGE = math.log(1e8)


class Ensemble(EuclideanKernel, PredrawnKernel):
    """Move each chain along differences between other chains, so that no scale need be known.

    By default ``sample`` runs four chains for each coordinate, and at least 32. Both moves keep
    the chains in the space that they span, so one move in 25 is a random kick along one axis:
    the chains may all start at one point.

    Args:
        stretch_probability: The share of stretch moves. The rest are differential evolution,
            which is faster on most targets, and can jump between modes that hold chains.
        max_stretch: A stretch scales the distance to a partner by at most this factor.

    >>> kernel = Ensemble(stretch_probability=1.0)
    """

    stretch_probability: float = eqx.field(static=True)
    max_stretch: float = eqx.field(static=True)

    uses_gradient: ClassVar[bool] = False

    def __init__(self, *, stretch_probability: float = 0.1, max_stretch: float = 2.0) -> None:
        if not 0 <= stretch_probability <= 1:
            raise ValueError(
                f"stretch_probability must be from 0 to 1, but it is {stretch_probability}."
            )
        if not 1 < max_stretch < math.inf:
            raise ValueError(f"max_stretch must be finite and above 1, but it is {max_stretch}.")
        self.stretch_probability, self.max_stretch = float(stretch_probability), float(max_stretch)
        self.log_step_size = log_of_positive("step_size", 1.0)
        self.preconditioner = Preconditioner()

    def default_num_chains(self, size: int) -> int:
        return max(32, 4 * size)

    def noise_shape(self, state: EuclideanState) -> NoiseShape:
        return NoiseShape(0, 5, state.point.coordinates.dtype)

    def advance(
        self, noise: Noise, logdensity: LogDensity, state: EuclideanState
    ) -> tuple[EuclideanState, Info]:
        landscape = self.landscape(logdensity, state.position)
        count = self._num_walkers(landscape.chart.dimension)
        is_first = lax.axis_index(CHAIN_AXIS) < count // 2

        def move(half: slice, others: slice, point: Point) -> tuple[Point, Info]:
            partners = lax.all_gather(point.coordinates, CHAIN_AXIS)[others]
            coordinates, log_jacobian = self._propose(noise.uniform[1:], point, partners)
            proposed = Point(coordinates, _logdensity(landscape, coordinates, half), None)
            return accept_or_reject(
                noise.uniform[0],
                point,
                proposed,
                log_ratio=proposed.logdensity - point.logdensity + log_jacobian,
                logdensity=proposed.logdensity,
            )

        first, second = slice(0, count // 2), slice(count // 2, count)
        early = move(first, second, state.point)
        late = move(second, first, select(is_first, early[0], state.point))
        point, info = select(is_first, early, late)
        return landscape.state(point), info

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        return EnsembleAdaptation(self.landscape(logdensity, position).chart.dimension)

    def _propose(
        self, uniforms: Float[Array, "4"], point: Point, partners: Float[Array, "half dimension"]
    ) -> tuple[Vector, Scalar]:
        """The proposal, and its Hastings correction. No choice depends on the moving walker."""
        kind, size, first_choice, second_choice = uniforms
        current, (count, dimension) = point.coordinates, partners.shape
        index = _choose(first_choice, count)
        partner = partners[index]
        difference = partner - partners[(index + 1 + _choose(second_choice, count - 1)) % count]

        stretch = (1 + (self.max_stretch - 1) * size) ** 2 / self.max_stretch
        gamma = (
            self.step_size.astype(size.dtype) * 2.38 / math.sqrt(2 * dimension) * (0.7 + 0.6 * size)
        )
        gamma = jnp.where(kind > 1 - _JUMP_PROBABILITY * (1 - self.stretch_probability), 1, gamma)
        kick = jnp.sign(size - 0.5) * jnp.exp(-_LOG_KICK_RANGE * abs(2 * size - 1))
        kick *= (np.arange(dimension) == _choose(second_choice, dimension)) * (1 + abs(partner))

        is_kick = kind <= _KICK_PROBABILITY
        stretch_limit = _KICK_PROBABILITY + (1 - _KICK_PROBABILITY) * self.stretch_probability
        is_stretch = ~is_kick & (kind <= stretch_limit)
        shift = jnp.where(is_stretch, (stretch - 1) * (current - partner), gamma * difference)
        log_jacobian = jnp.where(is_stretch, (dimension - 1) * jnp.log(stretch), 0)
        return current + jnp.where(is_kick, kick, shift), log_jacobian

    def _num_walkers(self, dimension: int) -> int:
        try:
            count = lax.axis_size(CHAIN_AXIS)
        except NameError:
            raise ValueError(
                "Ensemble moves many chains together. Run it with jmcmc.sample, or map its step "
                f"over chains with jax.vmap(..., axis_name={CHAIN_AXIS!r})."
            ) from None
        least = max(4, 2 * dimension)
        if count < least:
            raise ValueError(
                f"Ensemble needs at least {least} chains for {dimension} coordinates, but there "
                f"are {count}. Pass num_chains={self.default_num_chains(dimension)}."
            )
        return count


def _choose(uniform: Scalar, count: int) -> Array:
    return jnp.ceil(uniform * count).astype(np.int32) - 1


def _logdensity(landscape: Landscape, coordinates: Vector, half: slice) -> Scalar:
    """At each walker's own coordinates. It is right for those in ``half``."""
    target = landscape.logdensity
    if not (isinstance(target, Target) and isinstance(target.logdensity, Staged)):
        return landscape.point(coordinates).logdensity
    # All walkers share this target, so vmap computes these once, and spares the other half.
    values = jax.vmap(landscape.point)(lax.all_gather(coordinates, CHAIN_AXIS)[half]).logdensity
    return jnp.take(values, lax.axis_index(CHAIN_AXIS) - half.start, mode="clip")
