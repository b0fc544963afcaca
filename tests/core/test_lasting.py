import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc import markov, variates


def chain(t):
    return jnp.array([[1 - t, t], [0.3, 0.7]])


def spread(t):
    draws = variates.inverse_transform(jax.random.key(0), 1, cdf=lambda x: jax.nn.sigmoid(t * x))
    return draws[0] / jax.lax.stop_gradient(t * draws[0])


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (lambda t: markov.stationary(chain(t))[1], lambda t: t / (t + 0.3)),
        (lambda t: markov.hitting_times(chain(t), 1)[0], lambda t: 1 / t),
        (spread, lambda t: 1 / t),
    ],
)
def test_second_derivatives_through_a_loop(function, formula):
    """In the second term only the outer derivative meets the function."""

    def curvature(f):
        def total(inner, outer):
            return jax.lax.map(lambda x: f(inner * x) + inner * f(outer * x), jnp.ones(2)).sum()

        return jax.jit(jax.grad(lambda t: jax.grad(total)(t, t)))(0.2)

    np.testing.assert_allclose(curvature(function), curvature(formula), rtol=1e-4)
