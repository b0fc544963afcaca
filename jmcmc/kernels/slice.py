"""Slice sampling with stepping out and shrinkage (Neal, 2003), along each whitened axis in turn.

The paper's nested loops are flattened into ``begin``, ``extend`` and ``finish``, where ``extend``
is one evaluation of the density. So under ``vmap`` each chain goes on to its next axis at once.
"""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.preconditioner import Dense, from_scale, log_of_positive
from jmcmc.adaptation.slice import SliceAdaptation
from jmcmc.core.arrays import select
from jmcmc.core.inputs import as_count
from jmcmc.core.noise import Noise, NoiseShape, Seed
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.kernels.base import Info, StepwiseKernel, seed_from
from jmcmc.kernels.euclidean import EuclideanKernel, EuclideanState, Point, Vector
from jmcmc.kernels.shrinkage import MAX_MISSES, Bracket, Tally, fresh_uniforms

Count = Int[Array, ""]


class Line(NamedTuple):
    """The search along one axis. Offsets are from the current point, in units of the width."""

    log_height: Scalar
    """Of the slice, relative to the density at the current point."""
    bracket: Bracket
    steps_below: Count
    """How much further the bracket may step out."""
    steps_above: Count
    num_misses: Count


class Sweep(NamedTuple):
    is_growing: Bool[Array, ""]
    """Whether the sweep needs further evaluations."""
    point: Point
    axis: Count
    line: Line
    tally: Tally
    seed: Seed
    uniforms: Float[Array, "4"]
    """For the next evaluation. Drawn ahead, or XLA would copy the generator into each user."""


class Slice(EuclideanKernel, StepwiseKernel):
    """Along each axis, draw uniformly from where the density exceeds a random height.

    It needs no gradient, and forgives a bad width. A transition takes about five evaluations for
    each coordinate. Warm-up turns the axes to fit the target's covariance.

    Args:
        width: Of the first bracket, in units of ``scale``.
        scale: A number, one per coordinate, or a Cholesky factor, whose columns are the axes.
        max_steps: A bracket steps out to at most this many widths.

    ``Info.acceptance_probability`` is the fraction of draws from brackets that hit the slice.

    >>> kernel = Slice(width=2.0)
    """

    max_steps: int = eqx.field(static=True)

    uses_gradient: ClassVar[bool] = False

    def __init__(self, width: Any = 4.0, *, scale: Any = None, max_steps: int = 32) -> None:
        self.log_step_size = log_of_positive("width", width)
        if self.log_step_size.shape:
            raise ValueError("width must be one number. Pass sizes for each coordinate as scale.")
        self.preconditioner = from_scale(scale)
        self.max_steps = as_count("max_steps", max_steps)

    def noise_shape(self, state: EuclideanState) -> NoiseShape:
        return NoiseShape(0, 6, state.point.coordinates.dtype)

    def begin(self, noise: Noise, logdensity: LogDensity, state: EuclideanState) -> Sweep:
        """A sweep at its first axis. It holds all that the transition needs from ``noise``."""
        return Sweep(
            is_growing=jnp.ones((), bool),
            point=state.point,
            axis=jnp.zeros((), np.int32),
            line=self._line(noise.uniform[1:4]),
            tally=Tally.empty(),
            seed=seed_from(noise.uniform[4:]),
            uniforms=noise.uniform[:4],
        )

    def extend(self, logdensity: LogDensity, state: EuclideanState, sweep: Sweep) -> Sweep:
        """One evaluation. Once the sweep has ended, its result stays as it is."""
        line, (lower, upper) = sweep.line, sweep.line.bracket
        is_below = line.steps_below > 0
        is_above = ~is_below & (line.steps_above > 0)
        is_draw = ~is_below & ~is_above
        offset = jnp.where(is_below, lower, upper)
        offset = jnp.where(is_draw, line.bracket.draw(sweep.uniforms[0]), offset)

        coordinates = sweep.point.coordinates
        shift = offset * self._direction(sweep.axis, coordinates)
        point = self.landscape(logdensity, state.position).point(coordinates + shift)
        rise = point.logdensity - sweep.point.logdensity
        is_in_slice = (rise >= line.log_height) & (rise < np.inf)

        widened = Bracket(lower - (is_below & is_in_slice), upper + (is_above & is_in_slice))
        line = Line(
            log_height=line.log_height,
            bracket=select(is_draw, line.bracket.shrunk(offset), widened),
            steps_below=jnp.where(is_below & is_in_slice, line.steps_below - 1, 0),
            steps_above=jnp.where(is_above & ~is_in_slice, 0, line.steps_above - is_above),
            num_misses=line.num_misses + is_draw,
        )
        is_hit = sweep.is_growing & is_draw & is_in_slice
        ends_line = is_hit | (line.num_misses >= MAX_MISSES)
        tally = sweep.tally.including(sweep.is_growing, point.logdensity, is_draw, is_hit)
        return Sweep(
            is_growing=sweep.is_growing & (sweep.axis + ends_line < coordinates.size),
            point=select(is_hit, point, sweep.point),
            axis=sweep.axis + ends_line,
            line=select(ends_line, self._line(sweep.uniforms[1:]), line),
            tally=tally,
            seed=sweep.seed,
            uniforms=fresh_uniforms(sweep.seed, sweep.tally, sweep.uniforms),
        )

    def finish(
        self, logdensity: LogDensity, state: EuclideanState, sweep: Sweep
    ) -> tuple[EuclideanState, Info]:
        """The end of the sweep. ``state`` is the one that it began at."""
        landscape = self.landscape(logdensity, state.position)
        return landscape.state(sweep.point), sweep.tally.info(sweep.point.logdensity.dtype)

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        return SliceAdaptation(self.landscape(logdensity, position).chart)

    def _line(self, uniforms: Float[Array, "3"]) -> Line:
        """A random height, a bracket placed at random, and a random division of the steps."""
        height, placement, division = uniforms
        steps_below = jnp.ceil(division * self.max_steps).astype(np.int32) - 1
        return Line(
            log_height=jnp.log(height),
            bracket=Bracket(-placement, 1 - placement),
            steps_below=steps_below,
            steps_above=self.max_steps - 1 - steps_below,
            num_misses=jnp.zeros((), np.int32),
        )

    def _direction(self, axis: Count, like: Vector) -> Vector:
        preconditioner = self.preconditioner
        if isinstance(preconditioner.mixing, Dense) and preconditioner.log_scale is not None:
            column = jnp.take(preconditioner.mixing.matrix, axis, axis=1, mode="clip")
            direction = column * jnp.exp(preconditioner.log_scale)
        else:
            direction = preconditioner.push((np.arange(like.size) == axis).astype(like.dtype))
        return (self.step_size * direction).astype(like.dtype)
