"""Elliptical slice sampling (Murray, Adams and MacKay, 2010).

Without a Gaussian prior, the ellipses come from a fitted Student's t, whose tails are safer
(Nishihara, Murray and Adams, 2014).
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.preconditioner import Dense, from_scale
from jmcmc.adaptation.slice import EllipseAdaptation
from jmcmc.core.arrays import (
    any_in_batch,
    computed_once,
    is_traced,
    matmul,
    replace,
    select,
    to_host,
)
from jmcmc.core.code import as_pytree_callable
from jmcmc.core.inputs import as_float_array, require_callable
from jmcmc.core.noise import Noise, NoiseShape
from jmcmc.core.staging import stage
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Info, PredrawnKernel, seed_from
from jmcmc.kernels.euclidean import EuclideanKernel, EuclideanState, Landscape, Point, Vector
from jmcmc.kernels.shrinkage import MAX_MISSES, Bracket, Tally, fresh_uniforms

_DEGREES_OF_FREEDOM = 6
_ELLIPSES_PER_CORRECTION = 8


class _Search(NamedTuple):
    is_searching: Bool[Array, ""]
    point: Point
    """The last to hit its slice."""
    log_height: Scalar
    """Of the slice, relative to the density at ``point``."""
    bracket: Bracket
    angle: Scalar
    """The next to try."""
    tally: Tally
    uniforms: Float[Array, "2"]
    """For the angle after that. Drawn ahead, or XLA would copy the generator into each user."""


class EllipticalSlice(EuclideanKernel, PredrawnKernel):
    """Slice sample on an ellipse through the current point and a draw from a Gaussian.

    As for every kernel, ``logdensity`` is the whole target, prior included. The arguments change
    only the speed, never the distribution of the draws.

    Args:
        mean: Of the Gaussian prior: a number, or one for each coordinate.
        scale: Of the prior: a number, one per coordinate, or a Cholesky factor. Without it,
            warm-up fits the mean and the scale to the target.
        loglikelihood: ``loglikelihood(position)``, the target without that prior. A transition then
            takes eight ellipses on this alone, and one Metropolis step on the whole target.

    >>> kernel = EllipticalSlice(scale=jnp.linalg.cholesky(jnp.eye(3) + 1))
    """

    mean: Vector
    loglikelihood: Callable[[PyTree], Any] | None
    is_fitted: bool = eqx.field(static=True)

    uses_gradient: ClassVar[bool] = False

    def __init__(
        self,
        mean: Any = 0.0,
        scale: Any = None,
        *,
        loglikelihood: Callable[[PyTree], Any] | None = None,
    ) -> None:
        mean = to_host(as_float_array("mean", mean))
        if not is_traced(mean) and not np.isfinite(mean).all():
            raise ValueError(f"mean must be finite, but it is {mean}.")
        self.mean = jax.device_put(mean)
        self.preconditioner = from_scale(scale)
        self.log_step_size = jax.device_put(np.zeros((), self.mean.dtype))
        self.is_fitted = scale is None
        if loglikelihood is not None:
            require_callable("loglikelihood", loglikelihood, "loglikelihood(position)")
            if scale is None:
                raise ValueError("loglikelihood needs the scale of the Gaussian prior. Pass scale.")
        self.loglikelihood = loglikelihood and as_pytree_callable(loglikelihood)

    def landscape(self, logdensity: LogDensity, position: PyTree) -> Landscape:
        landscape = super().landscape(logdensity, position)
        if self.mean.shape not in ((), (size := landscape.chart.dimension,)):
            raise ValueError(
                f"mean has shape {self.mean.shape}, but the position has {size} coordinates."
            )
        return landscape

    def noise_shape(self, state: EuclideanState) -> NoiseShape:
        size, dtype = state.point.coordinates.size, state.point.coordinates.dtype
        if self.is_fitted:
            return NoiseShape(2 * size + _DEGREES_OF_FREEDOM, 7, dtype)
        num_ellipses = 1 if self.loglikelihood is None else _ELLIPSES_PER_CORRECTION
        return NoiseShape(num_ellipses * size, 7, dtype)

    def advance(
        self, noise: Noise, logdensity: LogDensity, state: EuclideanState
    ) -> tuple[EuclideanState, Info]:
        landscape = self.landscape(logdensity, state.position)
        if self.loglikelihood is None:
            return self._on_target(noise, landscape, state)
        return self._on_likelihood(noise, landscape, state, self.loglikelihood)

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        chart = self.landscape(logdensity, position).chart
        return EllipseAdaptation(chart) if self.is_fitted else Adaptation()

    def _on_target(
        self, noise: Noise, landscape: Landscape, state: EuclideanState
    ) -> tuple[EuclideanState, Info]:
        """One ellipse, on the target divided by the prior."""
        start = state.point
        size, dtype = start.coordinates.size, start.coordinates.dtype
        normal, whitened = noise.normal[:size], self._whitened(start.coordinates)
        squared_radius = jnp.sum(whitened**2)
        spread = _DEGREES_OF_FREEDOM + squared_radius
        if self.is_fitted:
            # A Student's t is a Gaussian of random variance, drawn here given the current point.
            normal *= jnp.sqrt(spread / jnp.sum(noise.normal[size:] ** 2))
        excess, overlap = jnp.sum(normal**2) - squared_radius, jnp.sum(whitened * normal)

        def prior_rise(angle: Scalar) -> Scalar:
            growth = jnp.sin(angle) * (jnp.sin(angle) * excess + 2 * jnp.cos(angle) * overlap)
            if self.is_fitted:
                return -(_DEGREES_OF_FREEDOM + size) / 2 * jnp.log1p(growth / spread)
            return -growth / 2

        search = self._search(landscape, start, normal[None], noise.uniform[1:], prior_rise)
        info = search.tally.info(dtype)
        return select(info.is_accepted, landscape.state(search.point), state), info

    def _on_likelihood(
        self, noise: Noise, landscape: Landscape, state: EuclideanState, loglikelihood: LogDensity
    ) -> tuple[EuclideanState, Info]:
        """The ellipses are reversible for prior times likelihood, so they make a valid proposal."""
        guide = landscape._replace(logdensity=stage(loglikelihood, state.position))
        coordinates, expected_rise, tally = replace(self, loglikelihood=None)._propose(
            noise, guide, state.point.coordinates
        )
        end = landscape.point(coordinates)
        log_ratio = end.logdensity - state.logdensity - expected_rise
        state, info = accept_or_reject(
            noise.uniform[0],
            state,
            landscape.state(end),
            log_ratio=jnp.where(tally.num_hits == _ELLIPSES_PER_CORRECTION, log_ratio, -np.inf),
            logdensity=end.logdensity,
        )
        return state, info.including(tally.info(coordinates.dtype), jnp.ones((), bool))

    # A kernel that holds a user's code is traced in every run, but this trace is kept.
    @eqx.filter_jit
    def _propose(
        self, noise: Noise, guide: Landscape, coordinates: Vector
    ) -> tuple[Vector, Scalar, Tally]:
        """Where the ellipses lead, and the rise in log prior plus log likelihood."""
        first, normals = guide.point(coordinates), noise.normal.reshape(-1, coordinates.size)
        search = self._search(guide, first, normals, noise.uniform[1:], jnp.zeros_like)
        last = search.point
        before, after = self._whitened(jnp.stack([coordinates, last.coordinates]))
        prior_rise = jnp.sum((before - after) * (before + after)) / 2
        return last.coordinates, last.logdensity - first.logdensity + prior_rise, search.tally

    def _search(
        self,
        landscape: Landscape,
        start: Point,
        normals: Float[Array, "ellipses dimension"],
        uniforms: Float[Array, "6"],
        prior_rise: Callable[[Scalar], Scalar],
    ) -> _Search:
        """On each ellipse in turn, shrink a full turn until an angle hits the slice.

        One loop serves all the ellipses, so under ``vmap`` a chain goes on to its next at once.
        """
        others, seed = self._coloured(normals), seed_from(uniforms[4:])
        mean, num_ellipses = self.mean.astype(others.dtype), len(others)

        def full_turn(uniforms: Float[Array, "2"]) -> tuple[Scalar, Bracket, Scalar]:
            angle = 2 * math.pi * uniforms[0]
            return jnp.log(uniforms[1]), Bracket(angle - 2 * math.pi, angle), angle

        def try_angle(search: _Search) -> _Search:
            current, angle = search.point.coordinates, search.angle
            other = jnp.take(others, search.tally.num_hits, axis=0, mode="clip")
            # Written as a shift, so that a tiny angle gives back the very same point.
            sine, half_sine = computed_once(jnp.sin(angle * np.array([1, 0.5], angle.dtype)))
            point = landscape.point(current + (sine * other - 2 * half_sine**2 * (current - mean)))
            rise = point.logdensity - search.point.logdensity - prior_rise(angle)
            is_hit = search.is_searching & (rise >= search.log_height) & (rise < np.inf)
            tally = search.tally.including(search.is_searching, point.logdensity, True, is_hit)
            bracket = search.bracket.shrunk(angle)
            shrunk = (search.log_height, bracket, bracket.draw(search.uniforms[0]))
            return _Search(
                (tally.num_hits < num_ellipses) & (tally.num_draws < num_ellipses * MAX_MISSES),
                select(is_hit, point, search.point),
                *select(is_hit, full_turn(search.uniforms), shrunk),
                tally,
                fresh_uniforms(seed, tally, search.uniforms),
            )

        first = _Search(
            jnp.ones((), bool), start, *full_turn(uniforms[:2]), Tally.empty(), uniforms[2:4]
        )
        return lax.while_loop(lambda search: any_in_batch(search.is_searching), try_angle, first)

    def _factors(self, dtype: Any) -> tuple[Array, Array | None]:
        """The prior's Cholesky factor, as the scale of each row and a triangle."""
        log_scale, mixing = self.preconditioner.log_scale, self.preconditioner.mixing
        scale = jnp.exp(self.log_step_size + (0 if log_scale is None else log_scale)).astype(dtype)
        # A gradient step may have left something above the diagonal.
        return scale, jnp.tril(mixing.matrix).astype(dtype) if isinstance(mixing, Dense) else None

    def _coloured(self, normals: Array) -> Array:
        scale, triangle = self._factors(normals.dtype)
        return scale * (normals if triangle is None else matmul(normals, triangle.T))

    def _whitened(self, coordinates: Array) -> Array:
        scale, triangle = self._factors(coordinates.dtype)
        scaled = (coordinates - self.mean.astype(scale.dtype)) / scale
        if triangle is None:
            return scaled
        return jax.scipy.linalg.solve_triangular(triangle, scaled.T, lower=True).T
