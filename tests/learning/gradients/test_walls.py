"""A wall that moves is refused. Fixed walls, kinks and overflow are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from tests.learning.gradients.probe import validity_of

RNG = np.random.default_rng(0)
NORMAL, UNIFORM = RNG.normal(size=(6000, 30)), RNG.uniform(size=4000)
X = NORMAL[:, 0]
RIDGE = np.stack([X, X + 1e-3 * NORMAL[:, 1]], 1)
WEIGHTS = np.float32(NORMAL[:8, :3])


def cut(is_inside, logdensity):
    return jnp.where(is_inside, logdensity, -jnp.inf)


def gaussian(x):
    return -jnp.sum(x**2) / 2


def naive_logistic(x, theta):
    return jnp.log(1 - jax.nn.sigmoid(theta * x)) + gaussian(x)


MOVING = {
    "uniform": (lambda x, t: jax.scipy.stats.uniform.logpdf(x, 0, t), 2.0, 2 * UNIFORM),
    "tiny": (lambda x, t: cut((x > 0) & (x < t), 0.0), 1e-7, 1e-7 * UNIFORM),
    "at zero": (lambda x, t: cut(x > t, -x / 1e3), 0.0, -1e3 * np.log(UNIFORM)),
    "in the tail": (lambda x, t: gaussian(x) + jnp.log(x < t), 4.0, X[X < 4]),
    "NaN beyond": (
        lambda x, t: cut(x > 0, -jnp.log(t - x) / 2),
        1.0,
        1 - UNIFORM[UNIFORM > 0.01] ** 2,
    ),
    "a hole": (lambda x, t: cut(abs(x) > t, gaussian(x)), 0.3, X[abs(X) > 0.3]),
    "ball": (lambda x, t: cut(x @ x < t, gaussian(x)), 40.0, NORMAL[(NORMAL**2).sum(1) < 40]),
    "among fixed ones": (
        lambda x, t: cut((x > 0).all() & (x[17] < t), gaussian(x)),
        2.5,
        abs(NORMAL[abs(NORMAL[:, 17]) < 2.5]),
    ),
    "on a ridge": (
        lambda x, t: cut(x[0] < t, gaussian(x[0]) + gaussian(1e3 * (x[1] - x[0]))),
        2.5,
        RIDGE[X < 2.5],
    ),
    "beside an integer": (
        lambda x, t: cut(x[1] < t + x[0], gaussian(x[1])),
        1.0,
        (np.zeros((X < 1).sum(), np.int32), X[X < 1]),
    ),
}
STANDING = {
    "fixed wall": (lambda x, t: cut(x / t > 0, -x / t), 1.0, -np.log(UNIFORM)),
    "NaN below zero": (lambda x, t: jnp.log(x) - t * x, 1.0, RNG.gamma(2, size=4000)),
    "kink": (lambda x, t: -abs(x - t), 0.0, RNG.laplace(size=4000)),
    "ReLU": (lambda x, w: gaussian(x) - jax.nn.relu(w @ x).mean(), WEIGHTS, NORMAL[:, :3]),
    "overflow": (lambda x, t: x - jnp.exp(t * x), 1.0, np.log(-np.log(UNIFORM))),
    "rounding": (naive_logistic, 1.0, X - 0.4),
}


def factor_of(logdensity, draws):
    return validity_of(lambda x, theta: 0, logdensity, draws)


@pytest.mark.parametrize("name", MOVING)
def test_moving_walls_are_refused(name):
    logdensity, theta, draws = MOVING[name]
    with pytest.raises(jmcmc.NotDifferentiableError, match="support"):
        jax.grad(factor_of(logdensity, draws))(theta)


@pytest.mark.parametrize("name", STANDING)
def test_other_targets_pass(name):
    logdensity, theta, draws = STANDING[name]
    assert not np.any(jax.grad(factor_of(logdensity, draws))(theta))


def mean_below(upper, tilt):
    def logdensity(x):
        return cut((x > 0) & (x < upper), tilt * x)

    options = {"kernel": jmcmc.RandomWalk(), "num_warmup": 0, "thin": 8}
    return jmcmc.expectation(jax.random.key(0), lambda x: x, logdensity, 0.5, **options).value


def test_only_the_walls_own_parameter_is_refused():
    with pytest.raises(jmcmc.NotDifferentiableError, match="support"):
        jax.grad(mean_below)(1.0, 0.0)
    # The variance of a uniform. Its estimate from 4,000 draws has a standard error near 2%.
    np.testing.assert_allclose(jax.grad(mean_below, 1)(1.0, 0.0), 1 / 12, rtol=0.08)


def test_traced_derivatives_of_every_order_are_nan():
    factor = factor_of(lambda x, t: cut(x < jnp.minimum(t, 1.5), gaussian(x)), X[X < 1])

    def scanned(weight, upper):
        def step(total, shift):
            return total + weight * factor(upper + shift), None

        return jax.lax.scan(step, 0.0, jnp.zeros(2))[0]

    def derivatives(upper):
        mixed = jax.grad(jax.grad(scanned), 1)(1.0, upper)
        return jax.grad(factor)(upper), jax.grad(jax.jacfwd(factor))(upper), mixed

    # Beyond 1.5 the wall stands still.
    for derivative in jax.jit(jax.vmap(derivatives))(np.float32([1, 2])):
        np.testing.assert_array_equal(derivative, [np.nan, 0])
