import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import matrix_power
from scipy import linalg, special

from jmcmc import markov
from tests.markov.chains import SIZE, as_sparse, assert_close, birth_death, periodic, random_chain

pytestmark = pytest.mark.usefixtures("quick_compilation")

P = birth_death(0.2, 0.3) * 0.99 + 0.01 * random_chain()
Q = 7 * (P - np.eye(SIZE))


def test_steps(x64):
    steps = np.array([[40, 0], [1, 7]])
    expected = [[matrix_power(P, count)[2] for count in row] for row in steps]
    for form in (P, as_sparse(P)):
        assert_close(markov.distribution(form, 2, steps), expected, 1e-13)
    traced = jax.jit(markov.distribution)
    assert_close(traced(P, np.eye(SIZE)[2], steps), expected, 1e-13)
    assert np.isnan(traced(P, np.eye(SIZE)[2], -steps)[1]).all()


def test_very_many_steps_do_not_drift():
    mass = markov.distribution([[1, 1e-17], [2e-17, 1]], 0, 10**17)
    assert_close(mass[1], (1 - np.exp(-3)) / 3, 1e-5)
    with pytest.raises(ValueError, match="limit is"):
        markov.distribution(as_sparse(P), 0, 10**12)


def test_continuous_time(x64):
    times = np.array([30.0, 0, 0.01])
    expected = [linalg.expm(Q * time)[2] for time in times]
    for form in (Q, as_sparse(Q)):
        assert_close(markov.distribution(markov.Rates(form), 2, times), expected, 1e-11, 1e-16)


@pytest.mark.parametrize("form", [lambda P: P, as_sparse], ids=["dense", "sparse"])
def test_gradients(form, x64):
    def ours(P, time):
        rates = markov.Rates(form(P - np.eye(SIZE)))
        return markov.distribution(form(P), 2, 40)[5] + markov.distribution(rates, 2, time)[3]

    def reference(P, time):
        return matrix_power(P, 40)[2, 5] + linalg.expm((P - np.eye(SIZE)) * time)[2, 3]

    slopes, rate = jax.jit(jax.grad(ours, (0, 1)))(P, 40.0)
    direction = random_chain(seed=1) - np.eye(SIZE)
    expected = reference(P + 1e-20j * direction, 40 + 1e-20j).imag * 1e20
    assert_close((slopes * direction).sum() + rate, expected, 1e-9)
    np.testing.assert_array_equal(jnp.diagonal(slopes), 0)


def test_mixing_time_is_the_first_time_within_epsilon(x64):
    mass = np.asarray(markov.stationary(P))

    def distance(power):
        return np.abs(power - mass).sum(1).max() / 2

    for epsilon in (0.9, 0.25, 1e-6):
        time = int(markov.mixing_time(P, epsilon))
        assert distance(matrix_power(P, time)) <= epsilon < distance(matrix_power(P, time - 1))
    assert markov.mixing_time(as_sparse(P), 1e-6) == time
    assert_close(distance(linalg.expm(Q * float(markov.mixing_time(markov.Rates(Q))))), 0.25, 1e-9)
    assert markov.mixing_time(periodic(3)) == np.inf


def test_mixing_time_of_sparse_rates_and_its_gradient(x64):
    def ours(up, epsilon):
        rates = markov.Sparse([0, 0, 1, 1], [0, 1, 0, 1], [-up, up, 3, -3], 2)
        return markov.mixing_time(markov.Rates(rates), epsilon)

    def exact(up, epsilon):
        return jnp.log(3 / (up + 3) / epsilon) / (up + 3)

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(1.0, 0.1) for f in (ours, exact))
    assert_close(jax.tree.leaves(found), jax.tree.leaves(expected), 1e-10)


def test_seven_riffle_shuffles(x64):
    """A deck's rising sequences are the carries of binary addition, run backwards."""
    cards = 52
    eulerian = np.eye(cards)[0]
    for count in range(2, cards + 1):
        rises = np.arange(cards)
        eulerian = eulerian * (rises + 1) + np.roll(eulerian, 1) * np.maximum(count - rises, 0)
    now, later = np.ogrid[:cards, :cards]
    carries = special.comb(cards + 1, 2 * later - now + 1) / 2.0**cards
    assert_close(markov.stationary(carries), eulerian / eulerian.sum(), 1e-12)
    riffle = carries.T * eulerian / eulerian[:, None]
    assert_close(markov.total_variation(riffle, 0, 7), 0.334061, 2e-6)
