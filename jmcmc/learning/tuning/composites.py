"""Judging a composite: each kernel inside on the target that it sees, and then the mixture itself.

The parts' losses add up. Weights, ladders and maps each add a loss of their own.
"""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import PyTree

from jmcmc.adaptation import ladder
from jmcmc.adaptation.rungs import over_rungs
from jmcmc.adaptation.tether import Tether
from jmcmc.core.arrays import replace, select
from jmcmc.core.chart import Chart
from jmcmc.core.staging import shape_of
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.core.trees import take
from jmcmc.kernels.base import Kernel, State, infos_in
from jmcmc.kernels.euclidean import EuclideanKernel, EuclideanState
from jmcmc.kernels.gibbs import Gibbs, RandomScan
from jmcmc.kernels.tempering import ParallelTempering
from jmcmc.kernels.transport import Transport
from jmcmc.kernels.transport_maps import CouplingFlow, InvertibleMap
from jmcmc.kernels.views import conditioned, tempered
from jmcmc.learning.tuning.assessment import Assessment, assess_alone, loss_of, value_and_gradient
from jmcmc.learning.tuning.batch import Batch, side_by_side
from jmcmc.learning.tuning.moves import deviations, observed_moves, times_to_forget
from jmcmc.learning.tuning.objectives import Moves, Objective, flattened, speed_measure
from jmcmc.learning.tuning.parameters import split_parameters, within_ends

_LEAST_SHARE = 0.02
"""Of an equal weight. A kernel that seems useless may be the only one to reach somewhere."""
_ROUGH_GAIN = 0.1


def assess(kernel: Kernel, batch: Batch, objective: Objective) -> Assessment:
    if isinstance(kernel, Gibbs):
        return _assess_gibbs(kernel, batch, objective)
    if isinstance(kernel, RandomScan):
        return _assess_scan(kernel, batch, objective)
    if isinstance(kernel, ParallelTempering):
        return _assess_tempering(kernel, batch, objective)
    if isinstance(kernel, Transport):
        return _assess_transport(kernel, batch, objective)
    return assess_alone(kernel, batch, objective)


def _assess_block(
    kernel: Gibbs | RandomScan, index: int, batch: Batch, objective: Objective
) -> Assessment:
    """Its states are those of the composite."""
    block, inner, states = kernel.blocks[index], kernel.kernels[index], batch.states
    view = partial(conditioned, block=block)
    part = batch.inside(index, inner, states.blocks[index], block.pick(states.position), view)
    result = assess(inner, part, objective)
    return result._replace(states=kernel.with_block(index, states, result.states))


def _together(kernel: Gibbs | RandomScan, parts: list[Assessment], states: State) -> Assessment:
    parameters, _ = split_parameters(kernel)
    return Assessment(
        loss=jnp.stack([part.loss for part in parts]).sum(),
        gradient=replace(parameters, kernels=tuple(part.gradient for part in parts)),
        rough=replace(parameters, kernels=tuple(part.rough for part in parts)),
        acceptance=jnp.stack([part.acceptance for part in parts]).mean(),
        states=states,
    )


def _assess_gibbs(kernel: Gibbs, batch: Batch, objective: Objective) -> Assessment:
    parts = []
    for index in range(len(kernel.blocks)):
        parts.append(_assess_block(kernel, index, batch, objective))
        batch = batch._replace(states=parts[-1].states)
    return _together(kernel, parts, batch.states)


def _assess_scan(kernel: RandomScan, batch: Batch, objective: Objective) -> Assessment:
    """Every chain makes every kernel's move, so the weights' gradient needs no random choice."""
    count = len(kernel.blocks)
    parts = [_assess_block(kernel, index, batch, objective) for index in range(count)]
    before = side_by_side([batch.states.position] * count)
    after = side_by_side([part.states.position for part in parts])

    def loss(log_weights: Array) -> tuple[Scalar, None]:
        log_shares = jax.nn.log_softmax(log_weights) + np.log(count)
        weights = jnp.tile(jnp.exp(log_shares), len(batch.keys))
        moves = observed_moves(before, after, weights, jnp.ones_like(weights))
        penalty = jnp.sum(jax.nn.relu(np.log(_LEAST_SHARE) - log_shares) ** 2)
        if objective is speed_measure:
            return _log_time_to_forget(moves) + penalty, None
        return loss_of(objective, moves, batch) + penalty, None

    value, gradient, _ = value_and_gradient(loss, kernel.log_weights)
    chosen, states = jax.vmap(kernel.choose)(batch.keys), batch.states
    for index, part in enumerate(parts):
        states = select(chosen == index, part.states, states)
    result = _together(kernel, parts, states)
    gradient = replace(result.gradient, log_weights=gradient)
    return result._replace(loss=result.loss + value, gradient=gradient)


def _log_time_to_forget(moves: Moves) -> Scalar:
    """Its root mean square over coordinates and their deviations.

    The speed measure's geometric mean would give a slow block no more turns than a fast one.
    """
    sides = flattened(moves.before), flattened(moves.after)
    times = jnp.hstack(
        [times_to_forget(*pair, moves.weights) for pair in (sides, deviations(*sides))]
    )
    return jnp.log(jnp.mean(times**2)) / 2


def with_rungs(kernel: Kernel, target: LogDensity, positions: PyTree) -> Kernel:
    """With the arrays that ``tune`` fills: for tempering, a ladder and a kernel for each rung."""
    position = shape_of(positions, leading_axes=1)
    if isinstance(kernel, Transport):
        chart = Chart.of(target, position)
        latents = jnp.zeros((1, chart.dimension), chart.dtype)
        inner = with_rungs(kernel.kernel, kernel.latent_target(target, position), latents)
        return replace(kernel, kernel=inner)
    if not isinstance(kernel, ParallelTempering) or kernel.swaps_left is not None:
        return kernel
    log_gaps, reference = jnp.asarray(kernel.first_gaps(position)), kernel.reference
    if isinstance(kernel.kernel, EuclideanKernel) and reference is None and not kernel.keeps_ends:
        chart = Chart.of(target, position)
        reference = Tether.loose(chart).around(chart.coordinates(positions))
    arrays, rest = eqx.partition(kernel.kernel, eqx.is_inexact_array)
    rungs = jax.tree.map(lambda leaf: jnp.stack([leaf] * (len(log_gaps) + 1)), arrays)
    kernel = replace(kernel, kernel=eqx.combine(rungs, rest), swaps_left=jnp.zeros((), np.int32))
    return replace(kernel, log_gaps=log_gaps, reference=reference)


def _assess_tempering(kernel: ParallelTempering, batch: Batch, objective: Objective) -> Assessment:
    def assess_rung(
        inner: Kernel, number: Array, beta: Scalar, rung: State, replica: PyTree
    ) -> Assessment:
        view = partial(tempered, inverse_temperature=beta, reference=kernel.reference)
        result = assess(inner, batch.inside(number, inner, rung, replica, view), objective)
        return result._replace(states=None, info=None)

    betas = kernel.inverse_temperatures
    own = jax.tree.map(
        lambda leaf: leaf.swapaxes(0, 1), (batch.states.rungs, batch.states.replicas)
    )
    numbers = np.arange(len(betas), dtype=np.uint32)
    rungs = over_rungs(assess_rung, kernel.kernel, numbers, betas, *own, is_stacked=True)
    states, info = batch.step(kernel)
    parameters, _ = split_parameters(kernel)
    gradient, rough = (replace(parameters, kernel=part) for part in (rungs.gradient, rungs.rough))

    # A round trip is quickest when all swaps are equally likely. Where none is accepted its time
    # has no slope, so the gradient is that of the distance to the ladder that would even them out.
    rejection = 1 - info.swap_probability.mean(0)
    log_round_trip = jnp.log1p(jnp.sum(rejection / jnp.maximum(1 - rejection, 1e-3)))
    if (log_gaps := parameters.log_gaps) is not None:
        excess = log_gaps - ladder.respaced(log_gaps, rejection, kernel.keeps_ends)
        gradient = replace(gradient, log_gaps=excess)
        rough = within_ends(replace(rough, log_gaps=log_gaps - _ROUGH_GAIN * excess), parameters)
    loss = rungs.loss.sum() + log_round_trip
    return Assessment(loss, gradient, rough, rungs.acceptance[0], states)


def _assess_transport(kernel: Transport, batch: Batch, objective: Objective) -> Assessment:
    """The map is fitted to the chains by maximum likelihood."""
    states = batch.states
    # All chains' targets have one chart, and only that and the map are read of this one.
    space = kernel.latent_target(batch.target_of(take(batch.contexts, 0)), take(states.position, 0))
    points = jax.vmap(space.latent)(states.position)
    latents = batch.inside(0, kernel.kernel, states.latent, points, kernel.latent_target)
    inner = assess(kernel.kernel, latents, objective)
    coordinates = space.chart.coordinates(states.position)
    scores, trust = _scores(latents.states, inner.info)

    def cross_entropy(map: InvertibleMap) -> tuple[Scalar, Scalar]:
        points, log_dets = jax.vmap(map.inverse_and_log_det)(coordinates)
        value = jnp.mean((points**2).sum(1) / 2 - log_dets)
        # By Stein's identity this has a mean gradient of zero. It cancels all the noise in the
        # gradient of a perfect fit, which can therefore be reached.
        control = jnp.mean((scores * points).sum(1) + log_dets)
        return value + trust * control, stop_gradient(value)

    _, gradient, value = value_and_gradient(cross_entropy, kernel.map)
    advanced = jax.vmap(space.state)(inner.states)
    # A poor map may overflow at a chain's position, which must not be lost for that.
    advanced = select(jnp.isfinite(flattened(advanced.position)).all(1), advanced, states)
    rough, _ = split_parameters(kernel)
    if isinstance(rough.map, CouplingFlow):
        flow = rough.map.standardised(space.chart.coordinates(advanced.position))
        rough = replace(rough, map=flow)
    return Assessment(
        loss=inner.loss + value,
        gradient=replace(rough, kernel=inner.gradient, map=gradient),
        rough=replace(rough, kernel=inner.rough),
        acceptance=inner.acceptance,
        states=advanced,
    )


def _scores(latents: State, info: PyTree) -> tuple[Any, Any]:
    """The latent target's gradients, and a weight for them: 1 if it is a standard normal."""
    if not isinstance(latents, EuclideanState) or latents.point.gradient is None:
        return 0, 0
    scores, (info,) = latents.point.gradient, infos_in(info)
    has_wall = (info.is_outside | info.is_nan).any()
    return scores, ~has_wall / (1 + jnp.mean((scores + latents.position) ** 2))
