"""Transitions whose statistics can be differentiated in the kernel's parameters.

The chains' positions count as given. A continuous proposal is differentiated along its path; one
that gives its density, by its score, which holds for mixtures, discrete states and walls too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Bool, Float, PyTree

from jmcmc.core.arrays import is_floating, matmul, select
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.core.trees import pooled, take
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Info, Kernel, State, infos_in
from jmcmc.kernels.euclidean import EuclideanKernel
from jmcmc.kernels.metropolis import Metropolis
from jmcmc.kernels.nuts import NUTS
from jmcmc.kernels.positions import conform
from jmcmc.kernels.proposals import Independent
from jmcmc.learning.tuning.batch import Batch, frozen
from jmcmc.learning.tuning.objectives import Moves, flattened, power_of_step
from jmcmc.learning.tuning.parameters import HAS_ACCEPT_STEP, HAS_DENSITY, mean_log_step

TINY = 1e-30

_LOG_IMPOSSIBLE = -1e9
_LEAST_RATE = 1e-3
_NUM_TRIES = 8
_POOR_CHANCE = 0.03
_CHAINS_FOR_EACH_DIMENSION = 4


def path_moves(kernel: Kernel, batch: Batch, advanced: State, report: PyTree) -> Moves:
    """From what a kernel's ``Info`` says of each accept step, given ``batch.step(kernel)``."""
    info = merged(report)
    is_valid = ~(info.is_outside | info.is_nan | info.is_divergent).any(1)
    is_valid &= (info.acceptance_probability > 0).any(1)
    # Zero times the NaN derivative of an invalid proposal is NaN, so a valid one stands in for it.
    stand_ins = jnp.where(is_valid, np.arange(len(is_valid)), is_valid.argmax())
    moved, repeated = batch.of_chains(stand_ins).step(frozen(kernel, unless=is_valid.any()))
    info = merged(repeated)

    before, after = batch.states.position, select(is_valid, moved.position, advanced.position)
    chances = jnp.where(is_valid[:, None], info.acceptance_probability, 0)
    acceptance = chances.mean()
    log_acceptance = jnp.log(acceptance + TINY)
    weights = _decision_weights(chances, info.is_accepted).prod(1)
    is_built_in = isinstance(kernel, HAS_ACCEPT_STEP)
    dimension = (batch.states.point.coordinates if is_built_in else flattened(before)).shape[1]
    log_cost = jnp.log(costs(report, len(is_valid)).mean())
    if isinstance(kernel, NUTS):  # It goes as far at any step size, at a cost of 1 / step.
        log_step = mean_log_step(kernel, dimension)
        entropy, log_cost, weights = jnp.zeros(()), -log_step, jnp.ones_like(weights)
    elif isinstance(kernel, HAS_ACCEPT_STEP) and getattr(kernel, "fixed_num_steps", 1) == 1:
        log_step = entropy = mean_log_step(kernel, dimension)
    else:
        entropy = _net_spread(before, after, weights) - log_acceptance / 2
        log_step = kernel.log_step_size if isinstance(kernel, EuclideanKernel) else entropy
    moves = Moves(before, after, weights, acceptance, log_acceptance, entropy, dimension, log_cost)
    return _with_walls(moves, is_valid, log_step)


def observed_moves(before: PyTree, after: PyTree, weights: Array, costs: Array) -> Moves:
    """From positions alone, with every derivative in ``weights``. To move counts as to accept."""
    dimension = flattened(before).shape[1]
    acceptance = jnp.mean(weights * has_moved(before, after))
    log_acceptance = jnp.log(acceptance + TINY)
    # The spread has counted the rejections, which the speed measure must not count again.
    entropy = _net_spread(before, after, weights) - log_acceptance / power_of_step(dimension)
    log_cost = jnp.log(jnp.mean(weights * costs))
    return Moves(before, after, weights, acceptance, log_acceptance, entropy, dimension, log_cost)


def has_moved(before: PyTree, after: PyTree) -> Bool[Array, " moves"]:
    return flattened(jax.tree.map(jnp.not_equal, before, after)).any(1)


def merged(report: PyTree) -> Info:
    """Every ``Info`` in it, with axes (chains, accept steps)."""
    return jax.tree.map(
        lambda *parts: jnp.hstack([part.reshape(len(part), -1) for part in parts]),
        *infos_in(report),
    )


def costs(report: PyTree, num_chains: int) -> Float[Array, " chains"]:
    """The evaluations in each chain's transition: at least one, even if none is reported."""
    counts = merged(report).num_evaluations.sum(1) if infos_in(report) else np.zeros(num_chains)
    return jnp.maximum(counts, 1).astype(np.float32)


def proposal_moves(kernel: Metropolis, batch: Batch) -> tuple[Moves, State]:
    """For ``Metropolis``, whose proposals can be seen even when they are rejected.

    A network could give up a whole region for longer steps elsewhere, so acceptance is judged at
    each position apart, from several tries. The states returned are those after the first.
    """
    proposal = kernel.proposal
    has_density = isinstance(proposal, HAS_DENSITY)

    def log_proposal(proposed: PyTree, given: PyTree) -> Scalar:
        assert isinstance(proposal, HAS_DENSITY)
        if isinstance(proposal, Independent):
            return proposal.logdensity(proposed)
        return proposal.logdensity(proposed, given=given)

    def step(key: Array, target: LogDensity, state: State) -> tuple:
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

    def try_steps(key: Array, target: LogDensity, state: State) -> tuple:
        return jax.vmap(lambda key: step(key, target, state))(jax.random.split(key, _NUM_TRIES))

    tried, info, drawn, log_chances, scores, is_valid = batch.map(try_steps)
    before = jax.tree.map(lambda leaf: jnp.repeat(leaf, _NUM_TRIES, 0), batch.states.position)
    dimension = flattened(before).shape[1]
    # Normalising cancels the terms that a proposal's density may leave out.
    changes = scores - stop_gradient(scores)
    weights = changes.size * jax.nn.softmax(changes, axis=None)
    log_shares = jax.nn.log_softmax(changes, axis=1)

    # Where every try is hopeless, slopes are huge and say little, and steps must shrink.
    chances = stop_gradient(info.acceptance_probability.mean(1))
    hope = chances / (chances + _POOR_CHANCE)
    damping = stop_gradient(jnp.maximum(np.log(_POOR_CHANCE) - log_chances.max(1), 1))
    log_chances = with_slope(log_chances, log_chances / damping[:, None])
    log_acceptance = with_slope(
        jnp.log(chances + TINY), jax.nn.logsumexp(log_shares + log_chances, axis=1)
    )
    if has_density:
        entropy = -jnp.sum(jnp.exp(log_shares) * stop_gradient(scores), 1) / dimension
        is_valid = jnp.ones_like(is_valid)  # The score sees walls.
    else:
        entropy = _spread(before, pooled(drawn), weights.ravel())
    if any(map(is_floating, jax.tree.leaves(before))):
        entropy = with_slope(entropy, (1.5 * hope - 0.5) * entropy)
    entropy = entropy.mean()
    acceptance = jnp.mean(weights * info.acceptance_probability)
    weights *= _decision_weights(info.acceptance_probability, info.is_accepted)
    after = pooled(tried.position)
    moves = Moves(
        before, after, weights.ravel(), acceptance, log_acceptance.mean(), entropy, dimension
    )
    return _with_walls(moves, is_valid.ravel(), entropy), stop_gradient(take(tried, np.s_[:, 0]))


def with_slope(value: Array, source: Array) -> Array:
    """``value``, with the derivative of ``source``."""
    return stop_gradient(value) + (source - stop_gradient(source))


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


def deviations(before: Array, after: Array) -> tuple[Array, Array]:
    """Distances from the mean, which a jump to the far side of it leaves as they were."""
    return abs(before - before.mean(0)), abs(after - before.mean(0))


def times_to_forget(before: Array, after: Array, weights: Array) -> Float[Array, " columns"]:
    """Twice the variance over the mean squared jump, up to a cap: 1 / (1 − r) at correlation r."""
    squared_jumps = matmul(weights, (after - before) ** 2) / len(before)
    variance = before.var(0)
    is_varied = variance > 0
    ratio = squared_jumps / jnp.where(is_varied, 2 * variance, 1)
    return jnp.where(is_varied, 1 / (ratio + _LEAST_RATE), 1)


def _net_spread(before: PyTree, after: PyTree, weights: Float[Array, " moves"]) -> Scalar:
    """Half the mean log ESS of coordinates and deviations, if the chain were an autoregression.

    At a correlation r that ESS is (1 − r) / (1 + r), and the square of the spread goes as 1 − r².
    """
    before, after = flattened(before), flattened(after)
    correlation = jnp.maximum(1 - 1 / times_to_forget(before, after, weights), -1)
    of_coordinates = _spread(before, after, weights) - jnp.log1p(abs(correlation)).mean()
    times = times_to_forget(*deviations(before, after), weights)
    of_deviations = -jnp.log(jnp.maximum(2 * times - 1, 1)).mean() / 2
    return (of_coordinates + of_deviations) / 2


def _spread(before: PyTree, after: PyTree, weights: Float[Array, " moves"]) -> Scalar:
    """The mean log standard deviation of a jump, less the part that its start predicts.

    A trajectory that always ends at the mirror image of its start jumps far, but is not random.
    """
    starts = flattened(before)
    jumps, starts = flattened(after) - starts, starts - starts.mean(0)
    num_chains, dimension = starts.shape
    starts /= jnp.sqrt((starts**2).sum(0) + TINY)
    if num_chains < _CHAINS_FOR_EACH_DIMENSION * dimension:
        jumps -= starts * stop_gradient((starts * jumps).sum(0))
        return jnp.log(matmul(weights, jumps**2) / num_chains + TINY).mean() / 2
    identity = np.eye(dimension, dtype=starts.dtype)
    gram = matmul(starts.T, starts) + 1e-5 * identity
    jumps -= matmul(starts, stop_gradient(jnp.linalg.solve(gram, matmul(starts.T, jumps))))
    covariance = matmul(jumps.T * weights, jumps) / num_chains
    return jnp.linalg.slogdet(covariance + identity * (1e-5 * covariance + TINY))[1] / dimension / 2
