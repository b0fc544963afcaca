"""The harness has power against broken kernels, and keeps its false-failure rate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jmcmc import MAMS, Metropolis, proposals, support
from tests.invariance import assert_invariant, check_invariance


class State(NamedTuple):
    position: object
    cache: object = None


class Move(NamedTuple):
    """A kernel with only ``init`` and ``step``, from ``move(key, position)``."""

    move: object

    def init(self, key, logdensity, position):
        return State(position)

    def step(self, key, logdensity, state):
        return State(self.move(key, state.position)), None


def gamma_logdensity(x):
    return 2 * jnp.log(x) - x


def gamma_draws(rng, n):
    return rng.gamma(3, size=n)


def rescale(key, x):
    return x * jnp.exp(0.8 * jax.random.normal(key))


def normal_logdensity(x):
    return -jnp.sum(x**2) / 2


def normal_draws(rng, n):
    return rng.normal(size=(n, 2))


def assert_rejected(run, reason):
    assert any(problem.startswith(reason) for problem in run.problems), run.problems


@pytest.mark.parametrize(
    "proposal",
    [
        proposals.Symmetric(rescale),
        proposals.Asymmetric(rescale, lambda proposed, *, given: -jnp.log(given)),
        proposals.Asymmetric(rescale, lambda proposed, *, given: -0.85 * jnp.log(proposed)),
    ],
    ids=["missing", "swapped", "slightly wrong"],
)
def test_rejects_a_wrong_hastings_correction(proposal):
    run = check_invariance(Metropolis(proposal), gamma_logdensity, gamma_draws)
    assert_rejected(run, "Not invariant")


def test_rejects_a_missing_jacobian():
    walk = Metropolis(proposals.Symmetric(lambda key, x: x + jax.random.normal(key)))

    class WalkOnLogs:
        def init(self, key, logdensity, position):
            return State(position)

        def step(self, key, logdensity, state):
            def on_logs(free):
                return logdensity(jnp.exp(free))

            free, info = walk.step(key, on_logs, walk.init(key, on_logs, jnp.log(state.position)))
            return State(jnp.exp(free.position)), info

    run = check_invariance(WalkOnLogs(), gamma_logdensity, gamma_draws, support=support.positive)
    assert_rejected(run, "Not invariant")


class TwoBlocks(NamedTuple):
    """Metropolis within Gibbs, where each block caches the density that it last saw."""

    refreshes: bool

    def init(self, key, logdensity, position):
        return State(position, jnp.full(2, logdensity(position)))

    def step(self, key, logdensity, state):
        position, cache = state
        normals = jax.random.normal(key, (2, 3))
        for block, (shift, *pair) in enumerate(normals):
            current = logdensity(position) if self.refreshes else cache[block]
            proposed = position.at[block].add(shift)
            is_accepted = logdensity(proposed) - current > -(pair[0] ** 2 + pair[1] ** 2) / 2
            position = jnp.where(is_accepted, proposed, position)
            cache = cache.at[block].set(jnp.where(is_accepted, logdensity(proposed), current))
        return State(position, cache), None


def test_rejects_a_stale_cache_and_passes_a_fresh_one():
    stale = check_invariance(TwoBlocks(refreshes=False), normal_logdensity, normal_draws)
    assert_rejected(stale, "Not invariant")
    assert_invariant(TwoBlocks(refreshes=True), normal_logdensity, normal_draws)


@pytest.mark.parametrize("signs", [(1, 1), (-1, 1)], ids=["chain", "coordinate"])
def test_rejects_what_is_frozen(signs):
    kernel = Move(lambda key, x: x * np.float32(signs))
    assert_rejected(check_invariance(kernel, normal_logdensity, normal_draws), "Frozen")
    assert_invariant(kernel, normal_logdensity, normal_draws, min_moved=0)


def test_rejects_right_marginals_with_a_wrong_dependence():
    kernel = Move(lambda key, x: x[::-1] * jnp.array([1, jnp.sign(x[0] * x[1])]))
    assert_rejected(check_invariance(kernel, normal_logdensity, normal_draws), "Not invariant")


def test_rejects_a_rare_escape_from_the_support():
    kernel = Move(lambda key, x: jnp.where(x < 5e-4, -1, 1 - x))
    run = check_invariance(
        kernel, lambda x: 0.0, lambda rng, n: rng.random(n), support=support.interval(0, 1)
    )
    assert_rejected(run, "Some chains ended")


def test_passes_an_irreversible_kernel_only_on_its_own_target():
    kernel = Move(lambda key, x: (x + 1) % 3)
    assert_invariant(kernel, lambda x: 0.0, lambda rng, n: rng.integers(3, size=n))
    weights = np.array([0.36, 0.33, 0.31])
    run = check_invariance(
        kernel, lambda x: jnp.log(weights)[x], lambda rng, n: rng.choice(3, n, p=weights)
    )
    assert_rejected(run, "Not invariant")


def test_further_statistics_are_tested():
    """Forcing the parity of three fair bits changes no marginal and no pair."""
    kernel = Move(lambda key, x: jnp.stack([~x[0], ~x[1], x[0] ^ x[1]]))
    problem = kernel, lambda x: 0.0, lambda rng, n: rng.random((n, 3)) < 0.5
    assert_invariant(*problem)
    run = check_invariance(*problem, statistics=lambda x: x.sum() % 2)
    assert_rejected(run, "Not invariant")


def test_false_failures_are_no_commoner_than_stated():
    kernel, rate, num_runs = Move(lambda key, x: -x), 0.1, 20
    options = {"num_chains": 2000, "false_failure_rate": rate}
    failures = sum(
        bool(check_invariance(kernel, normal_logdensity, normal_draws, seed=s, **options).problems)
        for s in range(num_runs)
    )
    assert failures <= stats.binom.isf(1e-4, num_runs, rate)


def test_mams_stays_exact_in_float32_when_its_step_is_far_too_long():
    assert_invariant(MAMS(3, 3, jitter=0.4), normal_logdensity, normal_draws)
