"""One stage of tempered sequential Monte Carlo: move the particles, then reweight and resample.

Particles live in groups of equal size, which resample apart. The first few groups are pilots: they
alone choose temperatures, tune the kernel and decide when to stop moving, and they are left out of
the result. Given the pilots, the other groups are independent, and each one's evidence is unbiased.

Each particle offers two candidates for resampling: where it was after half its moves, and after all
of them. Either alone would be valid, and the pair lowers the variance at no further evaluation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp
from jaxtyping import Float, Int, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.core import noise
from jmcmc.core.arrays import AnyArray, cast_like
from jmcmc.core.code import Code
from jmcmc.core.target import LogDensity, Scalar, Target
from jmcmc.core.trees import leading_size, take
from jmcmc.kernels.accept import is_nan_density
from jmcmc.kernels.base import CHAIN_AXIS, State
from jmcmc.kernels.requirement import Requirement, requirements_in

NUM_PILOT_GROUPS = 4
NUM_GROUPS = 16

_FIRST_COUNTER = np.uint32(2)
"""Lower ones draw from the prior, and pool the groups."""
_GAIN = np.float32(0.4)
_NUM_BISECTIONS = 24
_LOG_SMALLEST_INCREMENT = -70.0


class Population(NamedTuple):
    """What passes from stage to stage."""

    kernel: PyTree
    """Its arrays only."""
    positions: PyTree
    beta: Float[AnyArray, ""]
    """The power of the likelihood in the distribution of ``positions``."""
    log_evidence: Float[AnyArray, " groups"]


class Report(NamedTuple):
    """What the moves of a stage showed."""

    observations: PyTree
    """The adaptation's, of the pilots."""
    num_moves: Int[AnyArray, ""]
    drift: Scalar
    """The largest change in a mean, in standard errors."""
    logdensity_size: Scalar
    requirements: list[Requirement]
    """The kernel's, of the particles as the stage found them."""


class _Moves(NamedTuple):
    kernel: PyTree
    states: State
    infos: PyTree


class _Snapshot(NamedTuple):
    positions: PyTree
    features: Float[Array, "particles features"]
    """The log likelihood, the log prior, and some of the position's scalars."""


class _Progress(NamedTuple):
    moves: _Moves
    num_moves: Array
    halfway: _Snapshot
    features: Float[Array, "particles features"]
    is_spreading: Array


class _Tempered(eqx.Module):
    logprior: LogDensity
    loglikelihood: LogDensity
    beta: Scalar

    def __call__(self, position: PyTree) -> Scalar:
        tempered = jnp.where(self.beta > 0, self.beta * self.loglikelihood(position), 0)
        return self.logprior(position) + tempered


class Stage(eqx.Module):
    prior: Target
    loglikelihood: LogDensity
    code: Code
    adaptation: Adaptation
    ess_fraction: Float[AnyArray, ""]
    max_moves: Int[AnyArray, ""]

    def __call__(
        self, seed: noise.Seed, index: AnyArray, population: Population
    ) -> tuple[Population, Report]:
        """Stage 0 only looks at the prior, so that stage 1 can move on it with a tuned kernel."""
        counter = _FIRST_COUNTER + index
        stage_seed = jnp.stack(noise.threefry(seed, counter, 0))
        max_moves = jnp.where(index == 0, 1, self.max_moves)
        last, report = self._move(stage_seed, population, max_moves)
        kernel, states, infos = last.moves
        observations = jax.vmap(self.adaptation.observe)(*_pilots((states, infos)))
        candidates, loglikelihood = jax.tree.map(
            _interleaved,
            (last.halfway.positions, last.halfway.features[:, 0]),
            (states.position, last.features[:, 0]),
        )

        loglikelihood = jnp.where(is_nan_density(loglikelihood), -np.inf, loglikelihood)
        beta = _next_beta(_pilots(loglikelihood), population.beta, self.ess_fraction)
        beta = jnp.where(index == 0, 0, beta)
        increment = beta - population.beta
        log_weights = jnp.where(increment > 0, increment * loglikelihood, 0)
        log_weights = log_weights.reshape(len(population.log_evidence), -1)
        num_groups, size = log_weights.shape
        groups = np.arange(num_groups)
        uniforms = noise.uniform(noise.threefry(seed, counter, 1 + groups), log_weights.dtype)
        parents = jax.vmap(resample, (0, 0, None))(uniforms, log_weights, size // 2)
        parents = (parents + size * groups[:, None]).ravel()
        positions = take(candidates, parents)
        log_evidence = population.log_evidence + (logsumexp(log_weights, 1) - np.log(size))
        advanced = cast_like(Population(kernel, positions, beta, log_evidence), population)
        return advanced, report._replace(observations=observations)

    def _move(
        self, seed: noise.Seed, population: Population, max_moves: Array
    ) -> tuple[_Progress, Report]:
        """Double the number of moves until the particles get no further from where they began."""
        tempered = _Tempered(self.prior.logdensity, self.loglikelihood, population.beta)
        target = Target(tempered, self.prior.support)

        def for_each(method: Callable[..., Any], counter: AnyArray, tree: PyTree) -> Any:
            keys = noise.keys(seed, counter, lax.iota(np.uint32, leading_size(tree)))
            return jax.vmap(lambda key, one: method(key, target, one), axis_name=CHAIN_AXIS)(
                keys, tree
            )

        @jax.jit  # So that asking for its shapes does not trace it twice.
        def step(counter: AnyArray, kernel: PyTree, states: State) -> _Moves:
            states, infos = for_each(self.code.join(kernel).step, counter, states)
            nudged = self.adaptation.nudge(kernel, _pilots(infos), _GAIN)
            return _Moves(cast_like(nudged, kernel), states, infos)

        def double(progress: _Progress) -> _Progress:
            stop = jnp.clip(2 * progress.num_moves, 1, max_moves).astype(np.uint32)
            moves = lax.fori_loop(
                progress.num_moves, stop, lambda time, old: step(time + 1, *old[:2]), progress.moves
            )
            features = jax.vmap(self._features)(moves.states)
            is_spreading = _is_spreading(*_pilots((start, progress.features, features)))
            halfway = _Snapshot(progress.moves.states.position, progress.features)
            return _Progress(moves, stop, halfway, features, is_spreading & (stop < max_moves))

        kernel, zero = population.kernel, jnp.zeros((), np.uint32)
        states = for_each(self.code.join(kernel).init, zero, population.positions)
        infos = jax.tree.map(jnp.zeros_like, step.eval_shape(zero, kernel, states).infos)
        start = jax.vmap(self._features)(states)
        snapshot = _Snapshot(states.position, start)
        first = _Progress(_Moves(kernel, states, infos), zero, snapshot, start, jnp.ones((), bool))
        last = lax.while_loop(lambda progress: progress.is_spreading, double, first)

        change = (last.features - start)[:, 1:]
        drift = abs(change.mean(0)) / jnp.sqrt((change**2).mean(0) / len(change))
        loglikelihood, logprior = last.features[:, 0], last.features[:, 1]
        size = abs(logprior + population.beta * loglikelihood)
        mean_size = size.mean(where=size < np.inf)
        return last, Report(
            None, last.num_moves, jnp.nanmax(drift), mean_size, requirements_in(states)
        )

    def _features(self, state: State) -> Array:
        densities = [self.loglikelihood(state.position), self.prior.logdensity(state.position)]
        return jnp.concatenate([jnp.stack(densities), Adaptation().observe(state, None)])


def _pilots(tree: PyTree) -> PyTree:
    def head(leaf: Array) -> Array:
        return leaf[: len(leaf) // (NUM_PILOT_GROUPS + NUM_GROUPS) * NUM_PILOT_GROUPS]

    return jax.tree.map(head, tree)


def _interleaved(first: Array, second: Array) -> Array:
    return jnp.stack([first, second], 1).reshape(-1, *first.shape[1:])


def _is_spreading(start: Array, halfway: Array, end: Array) -> Array:
    """Whether the second half of the moves took some feature clearly further from its start.

    Unlike a correlation, this ends even when modes keep particles apart. A random walk's distance
    grows by 41%; at 15%, a Gaussian's correlation with its start has fallen to 0.1.
    """
    earlier, later = (jnp.nan_to_num(abs(now - start), posinf=0) for now in (halfway, end))
    surplus = later - 1.15 * earlier
    is_growing = surplus.mean(0) > 2 * surplus.std(0) / np.sqrt(len(surplus))
    return is_growing.any() | ((later[:, 2:] > 0).any(1).mean() < 0.25)


def _next_beta(loglikelihood: Array, beta: Scalar, ess_fraction: Scalar) -> Scalar:
    """The largest step that keeps this fraction of the particles with a likelihood effective."""
    centred = loglikelihood - loglikelihood.max()
    wanted = ess_fraction * (centred > -np.inf).sum()

    def bisect(_: Any, bounds: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        middle = (bounds[0] + bounds[1]) / 2
        weights = jnp.exp(jnp.exp(middle) * centred)
        is_too_far = weights.sum() ** 2 < wanted * (weights**2).sum()
        return jnp.where(is_too_far, bounds[0], middle), jnp.where(is_too_far, middle, bounds[1])

    zero = jnp.zeros_like(beta)
    bounds = lax.fori_loop(0, _NUM_BISECTIONS, bisect, (zero + _LOG_SMALLEST_INCREMENT, zero))
    return jnp.minimum(beta + jnp.exp(bounds[1]), 1)


def resample(uniform: Scalar, log_weights: Array, count: int) -> Int[Array, " count"]:
    """Systematic resampling. If no particle has any weight, all count alike."""
    highest = log_weights.max()
    cumulative = jnp.cumsum(jnp.exp(jnp.where(highest > -np.inf, log_weights - highest, 0)))
    points = (jnp.arange(count) + uniform) / count * cumulative[-1]
    return jnp.minimum(jnp.searchsorted(cumulative, points), len(cumulative) - 1)
