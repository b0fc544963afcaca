"""Warm-up for kernels that use gradients: climb, then fit a preconditioner and a trajectory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation import fisher, length
from jmcmc.adaptation.base import Adaptation, Schedule, Update, Window, lag_one_correlation
from jmcmc.adaptation.climb import climb
from jmcmc.adaptation.preconditioner import MAX_DENSE_DIMENSION, Preconditioner
from jmcmc.adaptation.step_size import acceptance_surplus
from jmcmc.core.arrays import AnyArray, all_finite, cast_like, namespace, replace, select
from jmcmc.core.chart import Chart

_MAX_FITTED_CHAINS = 128
_SPACING_BETWEEN_WALLS = 16
# Below this many steps, a trajectory keeps its length while the step size is nudged. Above it, the
# cost of a window stays bounded however far the step size falls.
_LOG_ELASTIC_STEPS = math.log(32)
# One step cannot make a quarter turn, and two that are longer than they need be overshoot it.
_LOG_FEWEST_STEPS = math.log(2)
_LOG_NEARLY_NORMAL_LENGTH = math.log(2.5)
_SMALL_STEP = 0.15
"""Times the usual step. Smooth targets, even curved ones, stay above twice this."""
_LEAST_ACCEPTANCE = 0.25


class Observation(NamedTuple):
    coordinates: AnyArray
    gradient: AnyArray
    hit_wall: AnyArray


class GradientAdaptation(Adaptation):
    """For a kernel with ``log_step_size``, ``preconditioner`` and ``jitter``.

    Its state has a ``point`` with a gradient. With ``tunes_length`` it has ``log_num_steps`` too.
    """

    chart: Chart
    target_acceptance: float = eqx.field(static=True)
    jitter: float = eqx.field(static=True)
    tunes_length: bool = eqx.field(static=True)
    stops_at_walls: bool = eqx.field(static=True, default=False)
    """Whether a wall cuts a trajectory short, so that between walls the chains only diffuse."""

    def schedule(self, num_chains: int) -> Schedule:
        fitted = min(self.chart.dimension, MAX_DENSE_DIMENSION)
        first = max(16, math.ceil(2 * fitted / min(num_chains, _MAX_FITTED_CHAINS)))
        last = max(32, 2 * first, 256 // num_chains)
        closing = max(16, 128 // num_chains)
        rows = last if num_chains < _MAX_FITTED_CHAINS else closing
        return Schedule(first, last, longest=max(512, 2 * last), closing=closing, rows=rows)

    def prepare(self, kernel: Any) -> Any:
        dtype = self.chart.dtype
        kernel = replace(
            kernel,
            log_step_size=kernel.log_step_size.astype(dtype),
            preconditioner=kernel.preconditioner.completed(
                self.chart.dimension, dtype, low_rank=True
            ),
            jitter=self.jitter if kernel.jitter is None else kernel.jitter,
        )
        if self.tunes_length:
            return replace(kernel, log_num_steps=kernel.log_num_steps.astype(dtype))
        return kernel

    def start(
        self, kernel: Any, states: PyTree, init: Callable[[PyTree], PyTree]
    ) -> tuple[Any, PyTree]:
        point, log_scale = climb(lambda x: init(self.chart.position(x)).point, states.point)
        mixing = kernel.preconditioner.mixing
        preconditioner = Preconditioner(log_scale, mixing and mixing.identity())
        log_step_size = np.log(0.7 * self.chart.dimension**-0.25)
        started = self._retuned(kernel, preconditioner, log_step_size, math.log(math.pi / 2))
        return started, states._replace(
            position=self.chart.position(point.coordinates), point=point
        )

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        target = jnp.where(infos.is_divergent, self.target_acceptance, self._affordable(kernel))
        surplus = acceptance_surplus(infos.acceptance_probability, target)
        # Smaller steps do not avoid a wall; only shorter trajectories do. So walls count for less,
        # and over half of the trajectories may end beyond one.
        hit_wall = _hit_wall(infos)
        change = gain * jnp.where(hit_wall, jnp.maximum(surplus, -0.7), surplus).mean()
        if not self.tunes_length:
            return replace(kernel, log_step_size=kernel.log_step_size + change)
        before = kernel.log_num_steps
        compensated = before - gain * jnp.where(hit_wall, 0, surplus).mean()
        has_floor = (before > _LOG_FEWEST_STEPS - 0.01) & ~hit_wall.any()
        excess = jnp.where(
            has_floor & (gain > 0), jnp.maximum(_LOG_FEWEST_STEPS - compensated, 0), 0
        )
        is_elastic = jnp.maximum(compensated, before) < _LOG_ELASTIC_STEPS
        return replace(
            kernel,
            log_step_size=kernel.log_step_size + change - excess,
            log_num_steps=jnp.where(is_elastic, compensated + excess, before),
        )

    def _affordable(self, kernel: Any) -> AnyArray:
        """The acceptance to aim at. No step avoids a jump or a rounding error in the density, so
        a step that has fallen far below the whitened scale is allowed more rejections."""
        shortfall = _SMALL_STEP * self.chart.dimension**-0.25 / kernel.step_size
        rejection = (1 - self.target_acceptance) * jnp.maximum(shortfall, 1)
        return jnp.maximum(1 - rejection, min(_LEAST_ACCEPTANCE, self.target_acceptance))

    def observe(self, state: PyTree, info: PyTree) -> Observation:
        return Observation(state.point.coordinates, state.point.gradient, _hit_wall(info))

    def log_volume(self, kernel: Any, window: Window) -> AnyArray:
        xp = namespace(window)
        draw_spread, gradient_spread = (
            xp.sqrt(window.mean(window.deviations(values) ** 2, axis=1))
            for values in window.observations[:2]
        )
        walls = _walls(window, axis=1)[:, None]
        return fisher.log_scales(draw_spread, gradient_spread, walls).sum(1)

    def update(self, kernel: Any, window: Window) -> Update:
        window = window.of_first_chains(_MAX_FITTED_CHAINS)
        xp = namespace(window)
        coordinates, dimension = window.observations.coordinates, self.chart.dimension
        count = window.is_used.sum().astype(coordinates.dtype)
        draws, gradients = (
            window.deviations(values).reshape(-1, dimension) / xp.sqrt(count)
            for values in window.observations[:2]
        )
        walls = _walls(window)
        fit = fisher.fit(kernel.preconditioner, draws, gradients, count, walls)

        # The step size is limited by the whitened gradients, whose change we can measure.
        pulled = [part.pull(gradients) for part in (kernel.preconditioner, fit.preconditioner)]
        before, after = ((forces**2).sum() + walls for forces in pulled)
        log_step_size = kernel.log_step_size + xp.log(before / after) / 2
        log_step_size = xp.fmin(log_step_size, math.log(1.5 * dimension**-0.25))
        log_length = xp.log(length.trajectory_length(fit.whitened, pulled[1], count))
        is_long_enough = True
        if self.tunes_length:
            is_walled = walls > 0.5
            most_steps = kernel.log_num_steps + xp.where(is_walled, 0, math.log(8))
            log_length = xp.minimum(log_length, log_step_size + xp.maximum(most_steps, 1))
            log_length = xp.minimum(log_length, log_step_size + math.log(length.MAX_STEPS))
            is_long_enough = log_length - log_step_size < xp.maximum(kernel.log_num_steps + 0.7, 2)
        # Width that remains means a target far from normal, which a short window misjudges.
        is_long_enough &= (log_length < _LOG_NEARLY_NORMAL_LENGTH) | (count * window.stride >= 512)
        retuned = self._retuned(kernel, fit.preconditioner, log_step_size, log_length)

        moves = ((coordinates[:, 1:] != coordinates[:, :-1]).any(2) & window.is_used[:, 1:]).sum()
        is_usable = all_finite(retuned) & (moves > 1.2 * min(dimension, MAX_DENSE_DIMENSION) + 2)
        # Even independent draws leave the least overlap at the lower Marchenko-Pastur edge.
        coverage = (
            fit.least_overlap / (1 - xp.sqrt(min(dimension, MAX_DENSE_DIMENSION) / count)) ** 2
        )
        # Between walls the gradients say nothing of the width, so chains must be seen to cross it.
        crossings = xp.where(walls > 0.15, _crossings(window), np.inf)
        return Update(
            select(is_usable, retuned, kernel),
            is_settled=is_usable & is_long_enough & (coverage > 0.4) & (crossings > 10),
            is_lost=~is_usable | (coverage < 0.01) | (crossings < 2),
        )

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        window = window.of_first_chains(_MAX_FITTED_CHAINS)
        if not self.tunes_length:
            is_diffusing = self.stops_at_walls & (_walls(window) > 0.5)
            return namespace(window).where(is_diffusing, _SPACING_BETWEEN_WALLS, 1)
        correlation = lag_one_correlation(window, window.observations.coordinates)
        xp = namespace(window)
        num_steps = xp.maximum(xp.exp(kernel.log_num_steps), 1)
        # Between walls the chains only diffuse, too slowly for so short a window to measure.
        correlation = xp.where(_walls(window) > 0.5, 1, correlation)
        return length.transitions_to_forget(correlation, num_steps, xp.exp(kernel.log_step_size))

    def _retuned(
        self, kernel: Any, preconditioner: Preconditioner, log_step_size: Any, log_length: Any
    ) -> Any:
        retuned = replace(kernel, preconditioner=preconditioner, log_step_size=log_step_size)
        if self.tunes_length:
            log_num_steps = namespace(log_length).maximum(
                log_length - log_step_size, _LOG_FEWEST_STEPS
            )
            retuned = replace(
                retuned, log_step_size=log_length - log_num_steps, log_num_steps=log_num_steps
            )
        return cast_like(retuned, kernel)


def _hit_wall(info: PyTree) -> AnyArray:
    return (info.is_outside | info.is_nan) & ~info.is_divergent


def _crossings(window: Window) -> AnyArray:
    """How often the slowest coordinate forgets its past in the window. Free diffusion gives 3."""
    persistence = lag_one_correlation(window, window.observations.coordinates)
    slowest = namespace(persistence).nan_to_num(persistence, nan=1).max()
    return window.is_used.sum(1).max() * (1 - slowest)


def _walls(window: Window, axis: int | tuple[int, ...] = (0, 1)) -> AnyArray:
    """From 0 to 1: how much the chains are confined by walls."""
    observations = window.observations
    rate = window.mean(observations.hit_wall.astype(observations.coordinates.dtype), axis)
    return namespace(rate).minimum(3 * rate, 1)
