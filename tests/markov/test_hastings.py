import jax
import numpy as np
import pytest
from scipy import sparse, special

from jmcmc import markov
from tests.markov.chains import SIZE, as_rates, assert_close, birth_death, random_chain

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_detailed_balance_in_every_form(x64):
    for seed in range(5):
        log_weights = 5 * np.random.default_rng(seed).normal(size=SIZE)
        log_weights[seed] = -np.inf
        proposal, weights = random_chain(seed=seed, density=0.7), np.exp(log_weights)
        P = np.asarray(markov.metropolis(log_weights, proposal))
        offered, is_move = weights[:, None] * proposal, ~np.eye(SIZE, dtype=bool)
        assert_close(
            (weights[:, None] * P)[is_move], np.minimum(offered, offered.T)[is_move], 1e-13
        )
        assert_close(P.sum(1), np.ones(SIZE), 1e-14)
    assert_close(markov.metropolis(log_weights, sparse.csr_array(proposal)).toarray(), P, 1e-13)
    assert_close(markov.metropolis(log_weights, as_rates(proposal)).Q, as_rates(P).Q, 1e-13)
    rows, cols = (np.tile(ends, 2) for ends in np.nonzero(proposal))
    repeated = markov.Sparse(rows, cols, proposal[rows, cols] / 2, SIZE)
    assert_close(markov.metropolis(log_weights, repeated).to_scipy().toarray(), P, 1e-13)


def test_the_target_depends_on_the_weights_alone_even_at_ties(x64):
    f = np.cos(np.arange(SIZE))

    @jax.jit
    @jax.grad
    def gradient(arguments):
        return markov.stationary(markov.metropolis(*arguments)) @ f

    for arguments in [(np.zeros(SIZE), birth_death(0.5, 0.5)), (f, random_chain())]:
        mass, (by_weights, by_proposal) = special.softmax(arguments[0]), gradient(arguments)
        assert_close(by_weights, mass * (f - mass @ f), 1e-12)
        assert_close(by_proposal, np.zeros((SIZE, SIZE)), 0, 1e-13)


def test_a_barrier_that_underflows_is_refused_only_if_it_matters():
    log_weights = np.where(np.arange(SIZE) == 5, -200.0, 0)
    with pytest.raises(ValueError, match="float64"):
        markov.metropolis(log_weights, birth_death(0.5, 0.5))
    mass = markov.stationary(markov.metropolis(log_weights, random_chain()))
    assert_close(mass, special.softmax(log_weights), 1e-5, 1e-38)
