import jax
import numpy as np
import pytest
from numpy.linalg import matrix_power

from jmcmc import markov
from tests.markov.chains import SIZE, as_sparse, assert_close, random_chain, two_closed_classes

pytestmark = pytest.mark.usefixtures("quick_compilation")

P = two_closed_classes()


def long_run_average(P):
    return matrix_power(P, 400) @ (np.eye(SIZE) + P) / 2


@pytest.mark.parametrize("form", [np.asarray, as_sparse], ids=["dense", "sparse"])
def test_a_limit_exists_unless_the_start_keeps_cycling(form, x64):
    chain, average = form(P), long_run_average(P)
    assert_close(markov.limiting(chain, 0, time_average=True), average[0], 1e-12, 1e-40)
    for initial in (np.eye(SIZE)[9], np.eye(SIZE)[4:6].mean(0)):
        assert_close(markov.limiting(chain, initial), initial @ average, 1e-12)
    for start in (0, 4):
        with pytest.raises(ValueError, match=r"period 2.*time_average=True"):
            markov.limiting(chain, start)


def test_under_vmap(x64):
    aperiodic = (P + np.eye(SIZE)) / 2
    limits = jax.jit(jax.vmap(markov.limiting, (0, None)))(np.stack([P, aperiodic]), 0)
    assert np.isnan(limits[0]).all()
    assert_close(limits[1], long_run_average(P)[0], 1e-12, 1e-40)


def test_gradient(x64):
    f = np.cos(np.arange(SIZE))
    slopes = jax.grad(lambda P: markov.limiting(P, 0, time_average=True) @ f)(P)
    direction = P * random_chain(seed=1)
    direction -= P * direction.sum(1, keepdims=True)
    expected = (long_run_average(P + 1e-20j * direction)[0] @ f).imag * 1e20
    assert_close((slopes * direction).sum(), expected, 1e-9)
