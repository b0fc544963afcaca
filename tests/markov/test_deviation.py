import jax
import numpy as np
import pytest

from jmcmc import markov
from tests.markov.chains import SIZE, Exact, as_rates, as_sparse, assert_close, awkward, clusters

pytestmark = pytest.mark.usefixtures("quick_compilation")

F = np.cos(np.arange(SIZE))


def variance(exact):
    mass = exact.stationary()
    centred = F - mass @ F
    return mass @ (centred * (2 * exact.deviation() @ F - centred))


def test_against_exact_arithmetic(x64):
    for name, P in awkward().items():
        if "reversed" in name:
            continue
        exact = Exact(P)
        deviation = exact.deviation()
        scale = 1e-14 * float(abs(deviation).max())
        assert_close(markov.poisson(as_sparse(P), F), deviation @ F, 1e-12, scale, name)
        assert_close(markov.asymptotic_variance(P, F), variance(exact), 1e-12, 0, name)
        assert_close(markov.kemeny_constant(as_sparse(P)), np.trace(deviation), 1e-13, 0, name)
        assert_close(markov.fundamental_matrix(P), deviation + exact.stationary(), 1e-12, scale)


def test_two_states_in_continuous_time(x64):
    rates = as_rates(np.array([[0.0, 1], [3, 0]]))
    assert_close(markov.asymptotic_variance(rates, lambda state: state), 2 * 3 / 4**3, 1e-14)


def test_gradients_on_a_stiff_chain(x64):
    P, step = clusters(1e-14), 2.0**-130
    slopes = jax.jit(
        jax.grad(lambda P: markov.asymptotic_variance(P, F) + markov.kemeny_constant(P))
    )(P)
    base = Exact(P)
    for row, col in [(0, 1), (5, 6), (2, 9)]:
        nudged = Exact(P)
        nudged.generator[row, [col, row]] += [step, -step]
        after, before = (variance(one) + np.trace(one.deviation()) for one in (nudged, base))
        assert_close(slopes[row, col], (after - before) / step, 1e-10)
