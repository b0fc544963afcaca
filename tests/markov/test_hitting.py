import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc import markov
from tests.markov.chains import (
    SIZE,
    Exact,
    as_rates,
    as_sparse,
    assert_close,
    awkward,
    birth_death,
    clusters,
    two_closed_classes,
)

CHAINS = {name: P for name, P in awkward().items() if "transient" not in name}


def gradient_of(visits, values, start, stopped):
    slopes = visits[start][:, None] * (values - values[:, None])
    slopes[stopped] = 0
    return slopes


def test_hitting_times_and_their_gradients(x64):
    gradient = jax.jit(jax.grad(lambda P: markov.hitting_times(P, SIZE - 1)[0]))
    for name, P in CHAINS.items():
        visits = Exact(P).visits([SIZE - 1])
        times = visits[:, :-1].sum(1)
        for form in (P, as_sparse(P), as_rates(P)):
            assert_close(markov.hitting_times(form, [SIZE - 1]), times, 1e-13, 1e-60, name)
        assert_close(gradient(P), gradient_of(visits, times, 0, -1), 1e-10, 1e-60, name)


def test_hitting_probabilities_and_their_gradients(x64):
    gradient = jax.jit(jax.grad(lambda P: markov.hitting_probabilities(P, 1)[5]))
    for name, P in CHAINS.items():
        P = P.copy()
        P[-1] = np.eye(SIZE)[-1]
        visits = Exact(P).visits([1, SIZE - 1])
        for form in (P, as_sparse(P)):
            chances = markov.hitting_probabilities(form, np.arange(SIZE) == 1)
            assert_close(chances, visits[:, 1], 1e-13, 1e-80, name)
        if "random" in name or "clusters" in name:
            assert_close(
                gradient(P), gradient_of(visits, visits[:, 1], 5, [1, -1]), 1e-10, 1e-60, name
            )


def test_a_target_that_may_never_be_reached(x64):
    P = two_closed_classes()
    for form in (P, as_sparse(P)):
        times = markov.hitting_times(form, {8})
        assert np.isinf(times[:8]).all() and times[8] == 0 and (times[9:] > 1).all()
        assert np.isfinite(markov.hitting_times(form, [4, 8])).all()
        np.testing.assert_array_equal(markov.hitting_probabilities(form, 0)[4:], 0)


def test_absorption_and_return(x64):
    P = two_closed_classes()
    visits = Exact(P).visits(np.arange(4, SIZE))
    expected = np.stack([visits[:, 4:8].sum(1), visits[:, 8:].sum(1)], 1)
    for form in (P, as_sparse(P)):
        assert_close(markov.absorption_probabilities(form), expected, 1e-13, 1e-80)
        times = markov.return_times(form)
        assert np.isinf(times[:4]).all()
        assert_close(times[8:], 1 / Exact(P[8:, 8:]).stationary(), 1e-13)
    rates = markov.Rates(as_sparse(np.array([[-1, 1], [4, -4]])))
    assert_close(markov.return_times(rates), [1.25, 1.25], 1e-15)


def test_a_time_beyond_the_float_range_is_refused():
    P = birth_death(1e-6, 0.5).astype(np.float32)
    for order, top in ((np.s_[:], SIZE - 1), (np.s_[::-1], 0)):
        with pytest.raises(ValueError, match="float64"):
            markov.hitting_times(P[order, order], top)
        np.testing.assert_array_equal(markov.hitting_probabilities(P[order, order], top), 1)


def test_a_traced_target_out_of_range_gives_nan(x64):
    times = jax.vmap(markov.hitting_times, (None, 0))(clusters(0.1), np.array([0, SIZE]))
    assert np.isfinite(times[0]).all() and np.isnan(times[1]).all()


def test_both_kinds_of_derivative_in_a_batch_of_small_chains(x64):
    chains = np.random.default_rng(0).dirichlet(np.ones(4), (3, 4))

    def times(P):
        return markov.hitting_times(P, 3)[:3]

    def plain(P):
        generator = P - jnp.diag(P.sum(1))
        return jnp.linalg.solve(-generator[:3, :3], np.ones(3))

    ours, exact = (jax.jit(jax.vmap(jax.hessian(f)))(chains) for f in (times, plain))
    np.testing.assert_allclose(ours, exact, rtol=1e-9, atol=1e-9)
