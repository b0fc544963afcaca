"""What one transition of all chains says of a kernel that is not a composite."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import PyTree

from jmcmc.adaptation.langevin import TARGET_HEATING
from jmcmc.adaptation.preconditioner import Dense
from jmcmc.core.arrays import cast_like, replace
from jmcmc.core.target import Scalar
from jmcmc.core.trees import nodes_in
from jmcmc.kernels.base import Kernel, State, infos_in
from jmcmc.kernels.elliptical import EllipticalSlice
from jmcmc.kernels.ensemble import Ensemble
from jmcmc.kernels.euclidean import EuclideanKernel
from jmcmc.kernels.langevin import LangevinKernel
from jmcmc.kernels.metropolis import Metropolis
from jmcmc.kernels.proposals import InformedFlip
from jmcmc.kernels.pseudo_marginal import PseudoMarginal
from jmcmc.kernels.random_walk import RandomWalk
from jmcmc.kernels.slice import Slice
from jmcmc.learning.tuning.batch import Batch
from jmcmc.learning.tuning.moves import (
    TINY,
    has_moved,
    merged,
    path_moves,
    proposal_moves,
    with_slope,
)
from jmcmc.learning.tuning.objectives import Moves, Objective
from jmcmc.learning.tuning.parameters import HAS_ACCEPT_STEP, mean_log_step, split_parameters, tie
from jmcmc.learning.tuning.trials import STUCK_SHARE, trial_moves

_HAS_NO_PATH = Slice | EllipticalSlice | Ensemble | InformedFlip
"""Their parameters act through choices that a derivative along the path would miss."""
_FIRST_ACCEPTANCE = 0.5
_STRIDE_IF_STUCK = 0.25


class Assessment(NamedTuple):
    loss: Scalar
    gradient: PyTree
    """Like the kernel's parameters."""
    rough: PyTree
    """The parameters, a step nearer to sensible scales. Far from those, gradients say nothing."""
    acceptance: Scalar
    states: State
    """After the transition."""
    info: PyTree = None


def assess_alone(kernel: Kernel, batch: Batch, objective: Objective) -> Assessment:
    """Each parameter gets the least noisy gradient that is sound for it."""
    parameters, _ = split_parameters(kernel)
    has_parameters, has_path = bool(jax.tree.leaves(parameters)), not nodes_in(kernel, _HAS_NO_PATH)
    if isinstance(kernel, Metropolis) and has_parameters and has_path:

        def judge_proposal(kernel: Metropolis) -> tuple[Scalar, tuple]:
            moves, states = proposal_moves(kernel, batch)
            return loss_of(objective, moves, batch), (moves.acceptance, states)

        loss, gradient, (acceptance, states) = value_and_gradient(judge_proposal, kernel)
        return Assessment(loss, gradient, parameters, acceptance, states)

    states, info = batch.step(kernel)
    if infos_in(info):
        acceptance = merged(info).acceptance_probability.mean()
    else:
        acceptance = has_moved(batch.states.position, states.position).mean()
    zeros = jax.tree.map(jnp.zeros_like, parameters)
    result = Assessment(jnp.zeros(()), zeros, parameters, acceptance, states, info)
    if not has_parameters:
        return result
    if isinstance(kernel, LangevinKernel):
        return _by_heating(kernel, batch, result)
    if isinstance(kernel, EllipticalSlice):
        return _by_fit(kernel, result)
    if jax.tree.leaves(nodes_in(parameters, LangevinKernel)):
        raise TypeError(
            "SGLD and SGHMC cannot be tuned inside a kernel of your own, where nothing would "
            "oppose the bias of a longer step. Tune them first, and hold the result in a closure."
        )

    def judge(make_moves: Callable[..., Moves], *more: Any) -> tuple[Scalar, PyTree]:
        def loss(kernel: Kernel) -> tuple[Scalar, None]:
            return loss_of(objective, make_moves(kernel, batch, states, info, *more), batch), None

        return value_and_gradient(loss, kernel)[:2]

    loss, gradient = result.loss, zeros
    if has_path := has_path and bool(infos_in(info)):
        loss, gradient = judge(path_moves)
    elif isinstance(kernel, Slice) and isinstance(kernel.preconditioner.mixing, Dense):
        gradient = _axes_gradient(kernel, states.point.coordinates)
    if not (has_path and _is_smooth(kernel)):
        is_tried = jax.tree.map(lambda leaf: ~leaf.any(), gradient)
        trial_loss, trial_gradient = judge(trial_moves, is_tried)
        gradient = jax.tree.map(jnp.add, gradient, trial_gradient)
        loss = loss if has_path else trial_loss
    rough = _towards_even_odds(parameters, acceptance, info)
    if not (has_path or isinstance(kernel, Slice)):  # Only the trials know which way is out.
        stride = _STRIDE_IF_STUCK * (acceptance < STUCK_SHARE)
        rough = jax.tree.map(lambda leaf, slope: leaf - stride * jnp.sign(slope), rough, gradient)
    return result._replace(loss=loss, gradient=gradient, rough=rough)


def _is_smooth(kernel: Kernel) -> bool:
    """Whether the path is known to depend on every parameter."""
    if isinstance(kernel, PseudoMarginal):
        return True
    return isinstance(kernel, HAS_ACCEPT_STEP) and getattr(kernel, "log_num_steps", None) is None


def loss_of(objective: Objective, moves: Moves, batch: Batch) -> Scalar:
    whole = moves._replace(before=batch.whole(moves.before), after=batch.whole(moves.after))
    value = objective(whole)
    if jnp.shape(value) != ():
        raise ValueError(
            f"objective must return a scalar, but it returned shape {jnp.shape(value)}. "
            "Average over moves with moves.mean."
        )
    return -value


def value_and_gradient(
    loss: Callable[[Any], tuple[Scalar, Any]], kernel: Any
) -> tuple[Scalar, PyTree, Any]:
    """The loss, its gradient in the parameters, and the function's second result."""
    parameters, rest = split_parameters(kernel)

    def evaluate(parameters: PyTree) -> tuple[Scalar, tuple]:
        results = loss(eqx.combine(parameters, rest))
        return results[0], results

    try:
        gradient, (value, other) = jax.grad(evaluate, has_aux=True)(parameters)
    except ValueError:  # A trajectory whose length varies can be differentiated only forwards.
        gradient, (value, other) = jax.jacfwd(evaluate, has_aux=True)(parameters)
    # One overflow would otherwise stay in an optimiser's averages for good.
    gradient = jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf**2), leaf, 0), gradient)
    return value, tie(cast_like(gradient, parameters)), other


def _towards_even_odds(parameters: PyTree, acceptance: Scalar, info: PyTree) -> PyTree:
    if isinstance(parameters, HAS_ACCEPT_STEP | Slice):
        return _stretched(parameters, acceptance - _FIRST_ACCEPTANCE)
    if isinstance(parameters, PseudoMarginal) and isinstance(parameters.kernel, RandomWalk):
        # Noise rejects even the shortest steps, so they are compared with standing still.
        chances = info.transition.acceptance_probability
        moving, still = (chances.mean(where=mask) for mask in (~info.is_redraw, info.is_redraw))
        surplus = jnp.nan_to_num(moving / (moving + still) - _FIRST_ACCEPTANCE / 2)
        return replace(parameters, kernel=_stretched(parameters.kernel, surplus))
    return parameters


def _stretched(kernel: EuclideanKernel, change: Scalar) -> EuclideanKernel:
    old = kernel.log_step_size
    return replace(kernel, log_step_size=old + jnp.clip(change, -0.5, 0.5).astype(old.dtype))


def _by_heating(kernel: LangevinKernel, batch: Batch, result: Assessment) -> Assessment:
    """Nothing is rejected, so these take the longest steps that heat no more than warm-up's do."""
    # The mean gradient is zero in equilibrium. Until then it would keep steps too short to arrive.
    point = batch.states.point
    centred = point._replace(gradient=point.gradient - point.gradient.mean(0))
    batch = batch._replace(states=batch.states._replace(point=centred))

    def loss(kernel: LangevinKernel) -> tuple[Scalar, Scalar]:
        excess = batch.step(kernel)[1].heating.mean() / TARGET_HEATING
        return _balance(excess, -mean_log_step(kernel, batch.states.velocity.shape[1])), excess

    value, gradient, excess = value_and_gradient(loss, kernel)
    rough = _stretched(result.rough, -jnp.log(excess + TINY) / 4)
    return result._replace(loss=value, gradient=gradient, rough=rough)


def _by_fit(kernel: EllipticalSlice, result: Assessment) -> Assessment:
    """Ellipses are best drawn from the target itself, so they are fitted to the chains."""
    coordinates = result.states.point.coordinates
    value, gradient, excess = value_and_gradient(
        lambda kernel: _cross_entropy(kernel, coordinates - kernel.mean), kernel
    )
    mean = coordinates.mean(0 if kernel.mean.shape else None).astype(kernel.mean.dtype)
    rough = replace(_stretched(result.rough, jnp.log(excess + TINY) / 4), mean=mean)
    return result._replace(loss=value, gradient=gradient, rough=rough)


def _axes_gradient(kernel: Slice, coordinates: Array) -> PyTree:
    """A matrix has too many entries for trials, so it is fitted to the chains. The width is not."""

    def loss(kernel: Slice) -> tuple[Scalar, Scalar]:
        axes = replace(kernel, log_step_size=jnp.zeros_like(kernel.log_step_size))
        return _cross_entropy(axes, coordinates - coordinates.mean(0))

    return value_and_gradient(loss, kernel)[1]


def _cross_entropy(kernel: EuclideanKernel, offsets: Array) -> tuple[Scalar, Scalar]:
    """Of the Gaussian that the kernel's scale describes; and the mean square that it whitens to."""
    mixing = kernel.preconditioner.mixing
    scales = replace(kernel.preconditioner, mixing=None).push(jnp.ones_like(offsets[0]))
    whitened = offsets / (kernel.step_size * scales)
    if isinstance(mixing, Dense):
        whitened = jnp.linalg.solve(mixing.matrix, whitened.T)
    mean_square = jnp.mean(whitened**2)
    return _balance(mean_square, mean_log_step(kernel, offsets.shape[1])), mean_square


def _balance(mean_square: Scalar, log_volume: Scalar) -> Scalar:
    """Least where the mean square is 1. Far above that, huge slopes would stall an optimiser."""
    loss = mean_square / 2 + log_volume
    return with_slope(loss, loss / stop_gradient(jnp.maximum(mean_square / 2, 1)))
