"""Transitions whose statistics can be differentiated in the kernel's parameters.

The chains' positions count as given. A continuous proposal is differentiated along its path; one
that gives its density, by its score, which holds for mixtures, discrete states and walls too.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, PyTree

from jmcmc.core.arrays import is_floating, matmul, select
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import CHAIN_AXIS, Info, Kernel, State, infos_in
from jmcmc.kernels.euclidean import EuclideanKernel
from jmcmc.kernels.gibbs import RandomScan
from jmcmc.kernels.metropolis import Metropolis, conform
from jmcmc.kernels.nuts import NUTS
from jmcmc.kernels.proposals import Independent
from jmcmc.learning.integrand import pooled, take
from jmcmc.learning.objectives import Moves, flattened
from jmcmc.learning.parameters import COMPOSITE, HAS_DENSITY, mean_log_step

_TINY = 1e-30
_LOG_IMPOSSIBLE = -1e9
_NUM_TRIES = 8
_POOR_CHANCE = 0.03
_CHAINS_FOR_EACH_DIMENSION = 4

for_each_chain = partial(jax.vmap, axis_name=CHAIN_AXIS)


class Transition(NamedTuple):
    moves: Moves
    states: State
    """After it."""
    info: PyTree


def make_moves(keys: Array, kernel: Kernel, target: LogDensity, states: State) -> Transition:
    if isinstance(kernel, Metropolis):
        return _proposal_moves(keys, kernel, target, states)
    return _kernel_moves(keys, kernel, target, states)


def _kernel_moves(keys: Array, kernel: Kernel, target: LogDensity, states: State) -> Transition:
    """For any kernel, from what its ``Info`` says of each accept step."""
    is_euclidean = isinstance(kernel, EuclideanKernel)

    def step(kernel: Kernel, key: Array, state: State) -> tuple[State, PyTree]:
        if not is_euclidean:  # Its caches may depend on its parameters.
            state = kernel.refresh(target, state, state.position)
        return kernel.step(key, target, state)

    advanced, report = for_each_chain(partial(step, _frozen(kernel)))(keys, states)
    info = _merged(report)
    is_valid = ~(info.is_outside | info.is_nan | info.is_divergent).any(1)
    is_valid &= (info.acceptance_probability > 0).any(1)
    # Zero times the NaN derivative of an invalid proposal is NaN, so a valid one stands in for it.
    stand_ins = jnp.where(is_valid, np.arange(len(keys)), is_valid.argmax())
    guarded = _frozen(kernel, unless=is_valid.any())
    moved, repeated = for_each_chain(partial(step, guarded))(*take((keys, states), stand_ins))
    info = _merged(repeated)

    before, after = states.position, select(is_valid, moved.position, advanced.position)
    chances = jnp.where(is_valid[:, None], info.acceptance_probability, 0)
    acceptance = chances.mean()
    log_acceptance = jnp.log(acceptance + _TINY)
    weights = _decision_weights(chances, info.is_accepted).prod(1) * _scan_weights(kernel, report)
    dimension = states.point.coordinates.shape[1] if is_euclidean else flattened(before).shape[1]
    if isinstance(kernel, NUTS):  # It goes as far at any step size, at a cost of 1 / step.
        log_step = mean_log_step(kernel, dimension)
        entropy, weights = log_step / 2, jnp.ones_like(weights)
    elif isinstance(kernel, EuclideanKernel) and getattr(kernel, "fixed_num_steps", 1) == 1:
        log_step = entropy = mean_log_step(kernel, dimension)
    else:
        entropy = _spread(before, after, weights) - log_acceptance / 2
        log_step = kernel.log_step_size if isinstance(kernel, EuclideanKernel) else entropy
    moves = Moves(before, after, weights, acceptance, log_acceptance, entropy, dimension)
    return Transition(_with_walls(moves, is_valid, log_step), advanced, report)


def _merged(report: PyTree) -> Info:
    """With axes (chains, accept steps)."""
    if not (infos := infos_in(report)):
        raise TypeError(
            "To be tuned, a kernel's step must return a jmcmc.Info, which gives the "
            "probability of accepting. Or wrap a proposal in jmcmc.Metropolis."
        )
    return jax.tree.map(
        lambda *parts: jnp.hstack([part.reshape(len(part), -1) for part in parts]), *infos
    )


def _scan_weights(kernel: Kernel, report: PyTree) -> Any:
    """Ones, with the derivative of the chance of each choice that a ``RandomScan`` made."""
    if not isinstance(kernel, COMPOSITE):
        return 1
    weights = math.prod(map(_scan_weights, kernel.kernels, report.blocks))
    if isinstance(kernel, RandomScan):
        log_chances = jax.nn.log_softmax(kernel.log_weights)[report.chosen]
        weights *= jnp.exp(log_chances - stop_gradient(log_chances))
    return weights


def _proposal_moves(
    keys: Array, kernel: Metropolis, target: LogDensity, states: State
) -> Transition:
    """For ``Metropolis``, whose proposals can be seen even when they are rejected.

    A network could give up a whole region for longer steps elsewhere, so acceptance is judged at
    each position apart, from several tries.
    """
    proposal = kernel.proposal
    has_density = isinstance(proposal, HAS_DENSITY)

    def log_proposal(proposed: PyTree, given: PyTree) -> Scalar:
        assert isinstance(proposal, HAS_DENSITY)
        if isinstance(proposal, Independent):
            return proposal.logdensity(proposed)
        return proposal.logdensity(proposed, given=given)

    def step(key: Array, state: State) -> tuple:
        draw_key, accept_key = jax.random.split(key)
        drawn, log_correction = proposal.propose(draw_key, state.position)
        drawn, score = conform(drawn, state.position, "The proposal"), jnp.zeros(())
        if has_density:
            drawn = stop_gradient(drawn)
        is_valid = jnp.isfinite(target(stop_gradient(drawn)) + log_correction)
        proposed: State = kernel.init(key, target, select(is_valid, drawn, state.position))
        if has_density:
            score = log_proposal(drawn, state.position)
            log_correction = log_proposal(state.position, proposed.position) - score
        # Staying put is always accepted, but it is no move.
        changes = jax.tree.leaves(jax.tree.map(jnp.not_equal, proposed.position, state.position))
        is_move = jnp.stack([change.any() for change in changes]).any()
        log_ratio = proposed.logdensity - state.logdensity + log_correction
        log_ratio = jnp.where(is_move, log_ratio, _LOG_IMPOSSIBLE)
        uniform = 1 - jax.random.uniform(accept_key, dtype=log_ratio.dtype)
        state, info = accept_or_reject(
            uniform, state, proposed, log_ratio=log_ratio, logdensity=proposed.logdensity
        )
        return state, info, drawn, jnp.clip(log_ratio, _LOG_IMPOSSIBLE, 0), score, is_valid

    tries = jax.vmap(lambda key: jax.random.split(key, _NUM_TRIES))(keys)
    outcome = jax.vmap(jax.vmap(step, (0, None)))(tries, states)
    tried, info, drawn, log_chances, scores, is_valid = outcome
    before = jax.tree.map(lambda leaf: jnp.repeat(leaf, _NUM_TRIES, 0), states.position)
    dimension = flattened(before).shape[1]
    # Normalising cancels the terms that a proposal's density may leave out.
    changes = scores - stop_gradient(scores)
    weights = changes.size * jax.nn.softmax(changes, axis=None)
    log_shares = jax.nn.log_softmax(changes, axis=1)

    # Where every try is hopeless, slopes are huge and say little, and steps must shrink.
    chances = stop_gradient(info.acceptance_probability.mean(1))
    hope = chances / (chances + _POOR_CHANCE)
    damping = stop_gradient(jnp.maximum(np.log(_POOR_CHANCE) - log_chances.max(1), 1))
    log_chances = _with_slope(log_chances, log_chances / damping[:, None])
    log_acceptance = _with_slope(
        jnp.log(chances + _TINY), jax.nn.logsumexp(log_shares + log_chances, axis=1)
    )
    if has_density:
        entropy = -jnp.sum(jnp.exp(log_shares) * stop_gradient(scores), 1) / dimension
        is_valid = jnp.ones_like(is_valid)  # The score sees walls.
    else:
        entropy = _spread(before, pooled(drawn), weights.ravel())
    if any(map(is_floating, jax.tree.leaves(before))):
        entropy = _with_slope(entropy, (1.5 * hope - 0.5) * entropy)
    entropy = entropy.mean()
    acceptance = jnp.mean(weights * info.acceptance_probability)
    weights *= _decision_weights(info.acceptance_probability, info.is_accepted)
    after = pooled(tried.position)
    moves = Moves(
        before, after, weights.ravel(), acceptance, log_acceptance.mean(), entropy, dimension
    )
    first = stop_gradient(take((tried, info), np.s_[:, 0]))
    return Transition(_with_walls(moves, is_valid.ravel(), entropy), *first)


def _with_slope(value: Array, source: Array) -> Array:
    """``value``, with the derivative of ``source``."""
    return stop_gradient(value) + (source - stop_gradient(source))


def _frozen(tree: PyTree, unless: Any = None) -> PyTree:
    """Without derivatives. Choosing by ``unless`` stops even those that are NaN."""

    def freeze(leaf: Any) -> Any:
        if not (isinstance(leaf, jax.Array) and is_floating(leaf)):
            return leaf
        still = stop_gradient(leaf)
        return still if unless is None else jnp.where(unless, leaf, still)

    return jax.tree.map(freeze, tree)


def _decision_weights(chances: Array, is_accepted: Array) -> Array:
    """The probability of each decision that was taken, over the same without its derivative."""
    probability = jnp.where(is_accepted, chances, 1 - chances)
    still = stop_gradient(probability)
    return 1 + (probability - still) / jnp.where(still > 0, still, np.inf)


def _with_walls(moves: Moves, is_valid: Bool[Array, " chains"], log_step: Scalar) -> Moves:
    """Add what no path can feel: that the rate of hitting walls is proportional to the step."""
    log_inside = jnp.log((is_valid.sum() + 0.1) / (len(is_valid) + 0.1))
    change = log_inside * (log_step - stop_gradient(log_step))
    return moves._replace(
        acceptance=moves.acceptance * jnp.exp(change),
        log_acceptance=moves.log_acceptance + change,
        weights=moves.weights * jnp.exp(change),
    )


def _spread(before: PyTree, after: PyTree, weights: Float[Array, " chains"]) -> Scalar:
    """The mean log standard deviation of a jump, less the part that its start predicts.

    A trajectory that always ends at the mirror image of its start jumps far, but is not random.
    """
    starts = flattened(before)
    jumps, starts = flattened(after) - starts, starts - starts.mean(0)
    num_chains, dimension = starts.shape
    starts /= jnp.sqrt((starts**2).sum(0) + _TINY)
    if num_chains < _CHAINS_FOR_EACH_DIMENSION * dimension:
        jumps -= starts * stop_gradient((starts * jumps).sum(0))
        return jnp.log(matmul(weights, jumps**2) / num_chains + _TINY).mean() / 2
    identity = np.eye(dimension, dtype=starts.dtype)
    gram = matmul(starts.T, starts) + 1e-5 * identity
    jumps -= matmul(starts, stop_gradient(jnp.linalg.solve(gram, matmul(starts.T, jumps))))
    covariance = matmul(jumps.T * weights, jumps) / num_chains
    return (
        jnp.linalg.slogdet(covariance + identity * (1e-5 * covariance + _TINY))[1] / dimension / 2
    )
