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
from jax import Array
from jaxtyping import Bool, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.preconditioner import Dense, from_scale
from jmcmc.adaptation.slice import EllipseAdaptation
from jmcmc.core.arrays import any_in_batch, is_traced, matmul, select, to_host
from jmcmc.core.code import as_pytree_callable
from jmcmc.core.inputs import as_float_array, require_callable
from jmcmc.core.noise import Noise, NoiseShape
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Info, PredrawnKernel
from jmcmc.kernels.euclidean import EuclideanKernel, EuclideanState, Landscape, Vector
from jmcmc.kernels.shrinkage import MAX_MISSES, Bracket, Tally, fresh_uniforms, seed_from

_DEGREES_OF_FREEDOM = 6


class _Search(NamedTuple):
    is_searching: Bool[Array, ""]
    angle: Scalar
    """The next to try, or the one that hit the slice."""
    value: Scalar
    bracket: Bracket
    tally: Tally


class EllipticalSlice(EuclideanKernel, PredrawnKernel):
    """Slice sample on an ellipse through the current point and a draw from a Gaussian.

    As for every kernel, ``logdensity`` is the whole target, prior included. The arguments change
    only the speed, never the distribution of the draws.

    Args:
        mean: Of the Gaussian prior: a number, or one for each coordinate.
        scale: Of the prior: a number, one per coordinate, or a Cholesky factor. Without it,
            warm-up fits the mean and the scale to the target.
        loglikelihood: ``loglikelihood(position)``, the target without that prior. The search then
            evaluates only this, and a Metropolis step on the whole target follows.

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
        return NoiseShape(2 * size + _DEGREES_OF_FREEDOM if self.is_fitted else size, 5, dtype)

    def advance(
        self, noise: Noise, logdensity: LogDensity, state: EuclideanState
    ) -> tuple[EuclideanState, Info]:
        landscape, start = self.landscape(logdensity, state.position), state.point
        size, dtype = start.coordinates.size, start.coordinates.dtype
        centred = start.coordinates - self.mean.astype(dtype)
        normal = noise.normal[:size]
        other, whitened = self._coloured_and_whitened(normal, centred)
        squared_radius = jnp.sum(whitened**2)
        variance = jnp.ones((), dtype)
        if self.is_fitted:
            # A Student's t is a Gaussian of random variance, drawn here given the current point.
            variance = (_DEGREES_OF_FREEDOM + squared_radius) / jnp.sum(noise.normal[size:] ** 2)
        excess = variance * jnp.sum(normal**2) - squared_radius
        overlap = jnp.sqrt(variance) * jnp.sum(whitened * normal)

        def on_ellipse(angle: Scalar) -> Vector:
            """Written as a shift, so that a tiny angle gives back the very same point."""
            shift = jnp.sin(angle) * jnp.sqrt(variance) * other
            return start.coordinates + (shift - 2 * jnp.sin(angle / 2) ** 2 * centred)

        def prior_rise(angle: Scalar) -> Scalar:
            growth = jnp.sin(angle) * (jnp.sin(angle) * excess + 2 * jnp.cos(angle) * overlap)
            if not self.is_fitted:
                return -growth / 2
            spread = _DEGREES_OF_FREEDOM + squared_radius
            return -(_DEGREES_OF_FREEDOM + size) / 2 * jnp.log1p(growth / spread)

        if self.loglikelihood is None:
            search = _search(
                lambda angle: landscape.point(on_ellipse(angle)).logdensity,
                lambda angle: start.logdensity + prior_rise(angle),
                noise.uniform[1:],
            )
            end = start._replace(coordinates=on_ellipse(search.angle), logdensity=search.value)
            info = search.tally.info(dtype)
            return select(info.is_accepted, landscape.state(end), state), info

        guide = landscape._replace(logdensity=self.loglikelihood)
        loglikelihood = guide.point(start.coordinates).logdensity
        search = _search(
            lambda angle: guide.point(on_ellipse(angle)).logdensity,
            lambda angle: loglikelihood,
            noise.uniform[1:],
        )
        end = landscape.point(on_ellipse(search.angle))
        expected_rise = search.value - loglikelihood + prior_rise(search.angle)
        log_ratio = end.logdensity - start.logdensity - expected_rise
        return accept_or_reject(
            noise.uniform[0],
            state,
            landscape.state(end),
            log_ratio=jnp.where(search.tally.num_hits > 0, log_ratio, -np.inf),
            logdensity=end.logdensity,
        )

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        chart = self.landscape(logdensity, position).chart
        return EllipseAdaptation(chart) if self.is_fitted else Adaptation()

    def _coloured_and_whitened(self, normal: Vector, centred: Vector) -> tuple[Vector, Vector]:
        """A z and A⁻¹ x, for the Cholesky factor A."""
        log_scale, mixing = self.preconditioner.log_scale, self.preconditioner.mixing
        log_scale = self.log_step_size + (0 if log_scale is None else log_scale)
        scale = jnp.exp(log_scale).astype(centred.dtype)
        if not isinstance(mixing, Dense):
            return scale * normal, centred / scale
        # Both must read only the lower triangle, whatever a gradient step has left above it.
        factor = jnp.tril(mixing.matrix).astype(centred.dtype)
        whitened = jax.scipy.linalg.solve_triangular(factor, centred / scale, lower=True)
        return scale * matmul(normal, factor.T), whitened


def _search(
    evaluate: Callable[[Scalar], Scalar], baseline: Callable[[Scalar], Scalar], uniforms: Array
) -> _Search:
    """Shrink a full turn until ``evaluate`` − ``baseline`` exceeds a random height below zero."""
    log_height, seed = jnp.log(uniforms[0]), seed_from(uniforms[2:])

    def try_angle(search: _Search) -> _Search:
        value = evaluate(search.angle)
        rise = value - baseline(search.angle)
        is_hit = search.is_searching & (rise >= log_height) & (rise < np.inf)
        tally = search.tally.including(search.is_searching, value, True, is_hit)
        is_searching = search.is_searching & ~is_hit & (tally.num_draws < MAX_MISSES)
        bracket = search.bracket.shrunk(search.angle)
        angle = bracket.draw(fresh_uniforms(seed, search.tally, search.angle))
        return _Search(
            is_searching,
            angle=jnp.where(is_searching, angle, search.angle),
            value=jnp.where(is_hit, value, search.value),
            bracket=bracket,
            tally=tally,
        )

    angle = 2 * math.pi * uniforms[1]
    bracket = Bracket(angle - 2 * math.pi, angle)
    first = _Search(jnp.ones((), bool), angle, baseline(angle), bracket, Tally.empty())
    return jax.lax.while_loop(lambda search: any_in_batch(search.is_searching), try_angle, first)
