"""No derivative through raw draws returns a number."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient

import jmcmc
from jmcmc import NotDifferentiableError

pytestmark = pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")

SHORT = {"num_warmup": 0, "num_draws": 7}
COIN = jmcmc.Metropolis(jmcmc.proposals.Symmetric(lambda key, side: 1 - side))


def normal(shift=0.0, start=0.0, scale=1.0):
    kernel = jmcmc.RandomWalk(scale)
    return jmcmc.sample(
        jax.random.key(0), lambda x: -((x - shift) ** 2) / 2, start, kernel=kernel, **SHORT
    )


def coin(logit):
    return jmcmc.sample(jax.random.key(0), lambda side: logit * side, 0, kernel=COIN, **SHORT)


def bounded(upper):
    support, kernel = jmcmc.support.interval(0, upper), jmcmc.RandomWalk()
    return jmcmc.sample(
        jax.random.key(0), lambda x: 0.0, 0.5, support=support, kernel=kernel, **SHORT
    )


def raw_draws(samples):
    return next(leaf for leaf in jax.tree.leaves(samples) if leaf.shape == (4, 7))


def forward(function):
    return lambda theta: jax.jvp(function, (theta,), (1.0,))[1]


PROGRAMS = {
    "floats": lambda theta: normal(theta).draws.mean(),
    "comparison": lambda theta: (normal(theta).draws > 0).mean(),
    "integers": lambda theta: coin(theta).draws.mean(),
    "start": lambda theta: normal(start=theta).draws.mean(),
    "kernel": lambda theta: normal(scale=theta).info.acceptance_probability.mean(),
    "support": lambda theta: bounded(theta).state.position.mean(),
    "resumed": lambda theta: jmcmc.resume(lambda x: -(x**2), normal(theta), num_draws=7).draws[
        0, 0
    ],
    "after jit": lambda theta: jax.jit(normal)(theta).draws.mean(),
    "inside jit": jax.jit(lambda theta: normal(theta).draws.mean()),
    "vmap inside jit": lambda theta: jax.jit(jax.vmap(normal))(theta * jnp.ones(2)).draws.mean(),
    "vmap": lambda theta: jax.vmap(normal)(theta * jnp.ones(2)).draws.mean(),
    "leaves": lambda theta: raw_draws(normal(theta)).mean(),
    "compared leaves": lambda theta: (raw_draws(normal(theta)) > 0).mean(),
    "integer leaves": lambda theta: raw_draws(coin(theta)).mean(),
    "leaves inside jit": jax.jit(lambda theta: raw_draws(coin(theta)).mean()),
    "leaves after jit": lambda theta: raw_draws(jax.jit(coin)(theta)).mean(),
    "flatten": lambda theta: (jax.tree.flatten_with_path(normal(theta))[0][0][1] > 0).mean(),
}


@pytest.mark.parametrize("mode", [jax.grad, forward])
@pytest.mark.parametrize("program", PROGRAMS)
def test_reading_draws_is_refused(program, mode):
    with pytest.raises(NotDifferentiableError, match=r"jmcmc\.expectation"):
        jax.eval_shape(mode(PROGRAMS[program]), 1.0)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_leaves_that_another_function_lists_are_poisoned(wrap):
    def mean(theta):
        return ravel_pytree(wrap(normal)(theta))[0][:28].mean() + theta

    with pytest.raises(NotDifferentiableError, match="stop_gradient"):
        jax.grad(mean)(1.0)
    assert np.isnan(forward(mean)(1.0))
    assert np.isnan(forward(forward(mean))(1.0))


@pytest.mark.parametrize("read", [lambda samples: samples.draws, raw_draws])
def test_the_guard_outlasts_an_inner_derivative_through_a_scan(read):
    def total(weight, theta):
        def step(carry, start):
            return carry + weight * (read(normal(theta, start)) > 0).mean(), None

        return jax.lax.scan(step, 0.0, jnp.zeros(2))[0]

    with pytest.raises(NotDifferentiableError):
        jax.eval_shape(jax.grad(jax.grad(total), 1), 1.0, 1.0)


def test_draws_as_data_and_unrelated_gradients_work():
    expected = normal(1.0).draws.mean()

    def as_data(theta):
        samples = normal(theta)
        return theta * stop_gradient(samples).draws.mean(), samples

    for derivative in (jax.grad, jax.jacfwd):
        slope, samples = derivative(as_data, has_aux=True)(1.0)
        np.testing.assert_allclose([slope, samples.draws.mean()], expected, rtol=1e-5)
    unrelated = jax.grad(lambda weight: weight * raw_draws(normal(1.0)).mean())(2.0)
    np.testing.assert_allclose(unrelated, expected, rtol=1e-5)


def test_samples_pass_through_transformations_under_a_derivative():
    def carried(theta):
        samples = jax.jit(lambda samples: samples)(eqx.filter_jit(normal)(theta))
        samples = jax.lax.scan(lambda samples, _: (samples, None), samples, length=1)[0]
        return theta * raw_draws(jax.tree.map(stop_gradient, samples)).mean(), samples

    (_, samples), slope = eqx.filter_value_and_grad(carried, has_aux=True)(jnp.ones(()))
    np.testing.assert_allclose(slope, samples.draws.mean(), rtol=1e-5)


@pytest.mark.parametrize("read", [jax.tree.leaves, ravel_pytree])
def test_the_leaves_of_particles_are_guarded(read):
    def total(theta):
        prior = jmcmc.proposals.Independent(jax.random.normal, lambda x: -(x**2) / 2)
        options = {"kernel": jmcmc.RandomWalk(), "num_particles": 256}
        particles = jmcmc.smc(jax.random.key(0), lambda x: theta * x, prior, **options)
        return read(particles)[0].sum()

    with pytest.raises(NotDifferentiableError, match="smc"):
        jax.eval_shape(jax.grad(total), 1.0)


def test_the_problems_of_particles_can_be_read_under_a_derivative():
    def run(theta):
        prior = jmcmc.proposals.Independent(jax.random.normal, lambda x: -(x**2) / 2)
        options = {"kernel": jmcmc.RandomWalk(), "num_particles": 256, "max_stages": 1}
        particles = jmcmc.smc(jax.random.key(0), lambda x: theta * x, prior, **options)
        assert "max_stages" in particles.problems[0]
        return theta

    assert jax.grad(run)(9.0) == 1
