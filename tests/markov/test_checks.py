import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from jmcmc import markov
from tests.markov.chains import assert_close

P = np.array([[0.9, 0.1], [0.3, 0.7]])


@pytest.mark.parametrize(
    "form",
    [
        P.tolist(),
        pd.DataFrame(P),
        np.asfortranarray(P, np.float32),
        sparse.csr_matrix(P),
        sparse.csc_array(P),
        sparse.lil_array(P),
        markov.Sparse([1, 0, 0, 1, 0], [0, 1, 0, 1, 0], [0.3, 0.1, 1.0, 0.7, -0.1], 2),
        markov.Rates([[-1, 1], [3, -3]]),
        markov.Rates(sparse.coo_array([[-1, 1], [3, -3]])),
    ],
)
def test_input_as_users_have_it(form):
    assert_close(markov.stationary(form), [0.75, 0.25], 1e-6)


def test_labels_that_disagree_with_positions_are_refused():
    names = ["sun", "rain"]
    table, start = pd.DataFrame(P, names, names), pd.Series([1.0, 0.0], names)
    assert_close(markov.distribution(table, start, 1), P[0], 1e-6)
    for harmless in (pd.DataFrame(P, columns=[1, 2]), pd.DataFrame(P, [1, 2], ["1", "2"])):
        assert_close(markov.stationary(harmless), [0.75, 0.25], 1e-6)
    for shifted in (table[names[::-1]], pd.DataFrame(P, [0, 1], [1, 2])):
        with pytest.raises(ValueError, match="reindex"):
            markov.stationary(shifted)
    for chain, vector in [(table, start[::-1]), (P, pd.Series([0, 1, 1]).value_counts(True))]:
        for call in (markov.poisson, markov.limiting, lambda P, f: markov.metropolis(f, P)):
            with pytest.raises(ValueError, match="reindex"):
                call(chain, vector)
    with pytest.raises(ValueError, match="labels or positions"):
        markov.hitting_times(pd.DataFrame(P, [1, 2], [1, 2]), 1)


def test_arguments_that_could_be_misread_are_refused():
    with pytest.raises(ValueError, match="For a mask"):
        markov.hitting_times(np.eye(3), [0, 0, 1])
    with pytest.raises(ValueError, match="ravel"):
        markov.estimate(np.array([[0], [1], [0]]), 2, pseudocount=1)
    with pytest.raises(TypeError, match="one column"):
        markov.estimate(pd.DataFrame({"a": [0, 1, 0], "b": [1, 1, 0]}), 2)


def test_rounding_and_integers_are_accepted():
    assert markov.is_ergodic(np.full((3, 3), 1 / 3, np.float32))
    assert markov.is_ergodic([[-1e-17, 1], [0.5, 0.5]])
    assert_close(markov.stationary([[0, 1], [1, 0]]), [0.5, 0.5], 0)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([[0.9, 0.5], [0.1, 0.5]], "transpose"),
        (sparse.csr_array([[0.9, 0.5], [0.1, 0.5]]), "transpose"),
        ([[1, 0], [0.333, 0.666]], "Row 1 of P sums to 0.999"),
        ([[1.1, -0.1], [0, 1]], "Row 0 of P holds -0.1 in column 1"),
        ([[1, 0], [np.nan, 1]], "Row 1 of P holds nan"),
        ([[-1, 1], [1, -1]], "Rates"),
        (markov.Rates(P), "must sum to 0"),
        ([[1, 1e-50], [1e-50, 1]], "float64"),
        (sparse.csr_array([[1, 1e-50], [1e-50, 1]]), "float64"),
        ([[1, 0], [1]], "same length"),
        (np.ones((2, 3)), r"square.*\(2, 3\)"),
        (np.ones((4, 2, 2)) / 2, "vmap"),
    ],
)
def test_bad_chains_are_named(bad, message):
    for function in (markov.stationary, markov.period):
        with pytest.raises(ValueError, match=message):
            function(bad)


def test_a_visible_chain_is_checked_even_under_jit():
    with pytest.raises(ValueError, match="transpose"):
        jax.jit(lambda: markov.stationary(P.T))()
    assert_close(jax.jit(lambda: markov.stationary(P))(), [0.75, 0.25], 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: markov.Sparse([0, 2], [0, 0], [1, 1], 2), "rows holds 2"),
        (lambda: markov.Sparse([0], [0, 1], [1, 1], 2), "one length"),
        (lambda: markov.hitting_times(P, -1), "target holds -1"),
        (lambda: markov.hitting_times(P, []), "at least one state"),
        (lambda: markov.hitting_times(P, [0.5]), "integers"),
        (lambda: markov.hitting_times(P, [True]), "each of the 2 states"),
        (lambda: markov.distribution(P, [0.5, 0.6], 1), "initial.*sum to 1.1"),
        (lambda: markov.distribution(P, 0, 1.5), "whole number"),
        (lambda: markov.distribution(P, 0, -1), "not negative"),
        (lambda: markov.asymptotic_variance(P, [1, np.inf]), "f must be finite"),
        (lambda: markov.mixing_time(P, 0), "epsilon"),
        (lambda: markov.metropolis([0, np.nan], P), "log_weights"),
        (lambda: markov.metropolis([0, 0], P.T), "of proposal sums"),
        (lambda: markov.simulate(0, P, 0, 5), "PRNG key"),
        (lambda: markov.simulate(jax.random.key(0), P, 2, 5), "start holds 2"),
        (lambda: markov.classes(P, "open"), "kind"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "function",
    [
        markov.fundamental_matrix,
        markov.kemeny_constant,
        markov.mixing_time,
        markov.stationary_distributions,
        lambda P: markov.estimate([0, 1], P.shape[0]),
    ],
)
def test_huge_requests_are_refused(function):
    with pytest.raises(ValueError, match="limit"):
        function(sparse.eye_array(10**6))
