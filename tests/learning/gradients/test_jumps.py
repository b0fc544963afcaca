"""A derivative is refused at just the order at which a moving jump or kink would make it wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from tests.learning.gradients.probe import validity_of

RNG = np.random.default_rng(0)
NORMAL, LAPLACE = np.float32(RNG.normal(size=(4000, 30))), RNG.laplace(size=4000)
X = NORMAL[:, 0]


def identity(x, t):
    return x


def gaussian(x, t):
    return -jnp.sum(x**2) / 2


def huber(x):
    return jnp.sum(jnp.where(abs(x) < 1, x**2 / 2, abs(x) - 0.5))


def network(activation):
    return lambda x, t: gaussian(x, t) - activation(NORMAL[:50] @ x + t).mean()


@jax.custom_vjp
def reverse_only(x):
    return x


reverse_only.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))


def in_a_loop(x, t):
    return jax.lax.fori_loop(0, 30, lambda index, count: count + (x[index] > t), 0)


# Each has f, the log density, theta, draws, and the first order that is wrong.
FAULTY = {
    "a rare event": (lambda x, t: x @ x > t, gaussian, 60.0, NORMAL, 1),
    "a step at zero, on a large scale": (lambda x, t: x > t, lambda x, t: 0.0, 0.0, 1e4 * X, 1),
    "argmax": (lambda x, t: jnp.argmax(x.at[0].add(t)), gaussian, 1.0, NORMAL, 1),
    "a loop": (in_a_loop, gaussian, 1.0, NORMAL, 1),
    "density": (identity, lambda x, t: gaussian(x, t) + 0.1 * (x[3] > t), 0.3, NORMAL, 1),
    "many small steps": (lambda x, t: (x + LAPLACE > t).mean(), gaussian, 0.3, X / 10, 1),
    "Laplace": (identity, lambda x, t: -abs(x - t), 0.0, LAPLACE, 2),
    "hinge": (lambda x, t: jnp.maximum(reverse_only(x - t), 0), gaussian, 0.5, X, 2),
    "ReLU": (identity, network(jax.nn.relu), 0.1, NORMAL, 2),
    "leaky ReLU": (identity, network(jax.nn.leaky_relu), 0.1, NORMAL, 2),
    "many small kinks": (identity, lambda x, t: -abs(x + LAPLACE - t).sum(), 0.0, X / 10, 2),
    "Huber": (identity, lambda x, t: -huber(x - t), 0.0, LAPLACE, 3),
}
# Each has the highest order to try.
SOUND = {
    "a kink that stands still": (identity, lambda x, t: -abs(x / t), 1.0, LAPLACE, 2),
    "a step that only grows": (lambda x, t: t * (x / (1 + t**2) > 0), gaussian, 0.05, X, 2),
    "softplus": (identity, network(jax.nn.softplus), 0.1, NORMAL, 2),
    "rounding": (identity, lambda x, t: (-3e5 - huber(x - t)) + 3e5, 0.1, NORMAL, 1),
    "half precision": (identity, lambda x, t: -99 * huber(jnp.bfloat16(x - t)), 0.3, X, 1),
    "a stopped threshold": (lambda x, t: x > jax.lax.stop_gradient(t), gaussian, 0.0, X, 1),
    "a step in an integer": (lambda x, t: x[0] > t, lambda x, t: 0.0, 0.5, (np.int32(X), X), 1),
}


def derivative(function, order):
    return function if order == 0 else jax.grad(derivative(function, order - 1))


@pytest.mark.parametrize("name", FAULTY)
def test_the_first_wrong_order_is_refused(name):
    f, logdensity, theta, draws, order = FAULTY[name]
    message = "jumps" if order == 1 else f"derivative of order {order}"
    with pytest.raises(jmcmc.NotDifferentiableError, match=message):
        derivative(validity_of(f, logdensity, draws), order)(theta)


@pytest.mark.parametrize("name", SOUND)
def test_sound_derivatives_pass(name):
    f, logdensity, theta, draws, order = SOUND[name]
    assert derivative(validity_of(f, logdensity, draws), order)(theta) == 0


def test_a_moving_bound_carries_steps_with_it():
    def up_to(theta):
        return jmcmc.support.interval(0, theta)

    factor = validity_of(lambda x, t: x < 0.3, lambda x, t: 0.0, RNG.uniform(size=999), up_to)
    with pytest.raises(jmcmc.NotDifferentiableError, match="f jumps"):
        jax.grad(factor)(1.0)


def test_under_tracing_only_the_wrong_entry_of_a_hessian_is_nan():
    def second_moment(shift, scale):
        def logdensity(x):
            return -abs(x - shift) / scale

        options = {"kernel": jmcmc.RandomWalk(3.0), "num_warmup": 0, "thin": 16, "num_chains": 64}
        return jmcmc.expectation(jax.random.key(0), jnp.square, logdensity, 0.0, **options)

    in_shift = jmcmc.differentiate(second_moment)
    twice = jax.jit(jmcmc.differentiate(in_shift))(1.0, 1.0)
    assert np.isnan(twice.value) and not twice.ok
    # The moment is shift² + 2 scale².
    mixed = jax.jit(jmcmc.differentiate(lambda scale: in_shift(1.0, scale)))(1.0)
    assert abs(mixed.value) < 4 * mixed.stderr < 1
