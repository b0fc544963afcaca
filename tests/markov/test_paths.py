import jax
import numpy as np
import pytest
from scipy import sparse, stats

import jmcmc
from jmcmc import markov
from tests.markov.chains import SIZE, as_rates, assert_close, random_chain

P = random_chain(density=0.4)
KEY = jax.random.key(0)


def assert_follows(paths, P):
    paths = np.asarray(paths)
    counts = np.zeros(P.shape)
    np.add.at(counts, (paths[..., :-1], paths[..., 1:]), 1)
    expected = counts.sum(1, keepdims=True) * P
    assert not counts[P == 0].any()
    assert stats.chisquare(counts[P > 0], expected[P > 0], ddof=len(P) - 1).pvalue > 1e-5


@pytest.mark.parametrize(
    ("start", "steps"), [(3, 100_000), (np.arange(1300).reshape(2, -1) % SIZE, 150)]
)
def test_paths_follow_the_chain(start, steps):
    paths = markov.simulate(KEY, P, start, steps)
    assert paths.shape == (*np.shape(start), steps + 1)
    np.testing.assert_array_equal(paths[..., 0], start)
    assert_follows(paths, P)
    assert len(np.unique(np.reshape(paths, (-1, steps + 1)), axis=0)) == np.size(start)


def test_sparse_paths_follow_the_chain():
    assert_follows(markov.simulate(KEY, sparse.csc_array(P), 0, 100_000), P)


def test_bad_members_of_a_batch_give_no_states():
    starts = np.eye(SIZE)[[4, 4, 4]] * [[1], [1], [2]]
    paths = jax.vmap(lambda P, start: markov.simulate(KEY, P, start, 5))(
        np.stack([P, 2 * P, P]), starts
    )
    assert paths[0, 0] == 4 and (paths[0] >= 0).all() and (paths[1:] == -1).all()


def test_continuous_time_round_trip():
    rates = as_rates(P)
    path = markov.simulate(KEY, rates, np.zeros(100, int), 1000)
    moves = P - np.diag(np.diag(P))
    assert_follows(path.states, moves / moves.sum(1, keepdims=True))
    waits = np.diff(path.times) * moves.sum(1)[path.states[:, :-1]]
    assert stats.kstest(waits.ravel(), "expon").pvalue > 1e-5
    exposure = np.bincount(np.ravel(path.states[:, :-1]), np.diff(path.times).ravel())
    estimated = markov.estimate(path, SIZE).Q
    assert (abs(estimated - rates.Q) <= 5 * np.sqrt(abs(rates.Q) / exposure[:, None])).all()
    assert_close(markov.estimate(path, SIZE, sparse=True).Q.to_scipy().toarray(), estimated, 1e-4)
    with pytest.raises(jmcmc.NotDifferentiableError):
        jax.grad(lambda Q: markov.simulate(KEY, markov.Rates(Q), 0, 1).times[1])(rates.Q)


def test_absorption_in_continuous_time():
    path = markov.simulate(KEY, markov.Rates(sparse.csr_array([[-2, 2], [0, 0]])), 0, 3)
    np.testing.assert_array_equal(path.states, [0, 1, 1, 1])
    np.testing.assert_array_equal(np.isinf(path.times), [False, False, True, True])
    assert_close(markov.estimate(path, 2).Q, np.array([[-1, 1], [0, 0]]) / path.times[1], 1e-6)


def test_jump_times_never_step_back_in_float32():
    """Long stays make the short ones smaller than the rounding of the time."""
    stiff = markov.Rates(np.float32([[-1e-3, 1e-3], [1e3, -1e3]]))
    assert (np.diff(markov.simulate(jax.random.key(0), stiff, 0, 2000).times) >= 0).all()


@pytest.mark.parametrize("size", [SIZE, 250])
def test_a_lone_path_is_the_first_of_several(size):
    """Small and large tables are read in different ways."""
    chain = np.random.default_rng(0).dirichlet(np.full(size, 0.5), size)
    lone, several = (markov.simulate(KEY, chain, start, 500) for start in (1, [1, 0]))
    np.testing.assert_array_equal(lone, several[0])
