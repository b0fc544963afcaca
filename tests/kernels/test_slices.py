"""Slice, EllipticalSlice and Barker."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc import Barker, EllipticalSlice, Slice
from jmcmc.core.noise import Noise
from tests.invariance import assert_invariant
from tests.kernels.moments import START, SUPPORT, assert_follows_awkward, assert_standard, awkward
from tests.kernels.test_continuous import constrained, skewed, walled

KEY = jax.random.key(0)
FACTOR = np.array([[0.8, 0, 0], [0.5, 0.7, 0], [0.4, -0.3, 1.1]])


def two_intervals(x):
    return jnp.where(((x > 0) & (x < 1)) | ((x > 1.5) & (x < 4)), 0.0, -jnp.inf)


def draw_two_intervals(rng, n):
    x = rng.uniform(0, 3.5, n)
    return x + 0.5 * (x > 1)


def with_mass_above_the_diagonal(kernel):
    return jax.tree.map(lambda leaf: leaf + 0.3 if leaf.ndim == 2 else leaf, kernel)


CASES = {
    "slice with few steps": (Slice(0.5, scale=FACTOR, max_steps=3), skewed(3)),
    "slice at walls": (Slice(), walled()),
    "slice across a gap": (Slice(0.9), (two_intervals, draw_two_intervals, None)),
    "barker": (Barker(0.8, scale=FACTOR), skewed(3)),
    "barker at walls": (Barker(), walled()),
    "fitted ellipse": (EllipticalSlice(), constrained()),
    "fitted ellipse at walls": (EllipticalSlice(mean=[0.5, 1.0]), walled()),
    "given ellipse": (with_mass_above_the_diagonal(EllipticalSlice(1.0, FACTOR)), skewed(3)),
    "ellipse with a wrong likelihood": (
        EllipticalSlice(1.0, 2.0, loglikelihood=lambda x: -jnp.sum((x - 2) ** 2) / 4),
        skewed(3),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_invariance(name):
    kernel, (logdensity, draw, support) = CASES[name]
    assert_invariant(kernel, logdensity, draw, support=support, num_chains=20_000, num_steps=3)


def test_the_right_likelihood_is_never_rejected():
    precision = np.linalg.inv(FACTOR @ FACTOR.T)
    covariance = np.linalg.inv(precision + np.eye(3))
    run = assert_invariant(
        EllipticalSlice(1.0, FACTOR, loglikelihood=lambda x: -x @ x / 2),
        lambda x: -x @ x / 2 - (x - 1) @ precision @ (x - 1) / 2,
        lambda rng, n: rng.multivariate_normal(covariance @ precision.sum(1), covariance, n),
        num_chains=20_000,
    )
    assert run.info.acceptance_probability.min() > 0.999


def test_a_likelihood_follows_its_data_without_compiling_again(caplog):
    def loglikelihood(x):
        return -jnp.sum((x - observed) ** 2) / 2

    def run():
        kernel = EllipticalSlice(scale=1.0, loglikelihood=loglikelihood)
        return jmcmc.sample(KEY, lambda x: loglikelihood(x) - x @ x / 2, np.zeros(2), kernel=kernel)

    observed = np.zeros(2)
    run()
    observed = np.array([2.0, -1.0])
    with jax.log_compiles():
        samples = run()
    assert "Compiling" not in caplog.text
    assert samples.info.acceptance_probability.min() > 0.999
    assert_standard((samples.draws - observed / 2) * 2**0.5)


@pytest.mark.parametrize("kernel", [Slice, Barker, EllipticalSlice])
def test_defaults_suffice(kernel):
    samples = jmcmc.sample(KEY, awkward, START, kernel=kernel(), support=SUPPORT)
    assert_follows_awkward(samples.draws)


def test_a_sweep_takes_one_evaluation_at_a_time_and_then_rests():
    calls = []

    def logdensity(x):
        jax.debug.callback(lambda: calls.append(1))
        return -x @ x / 2

    kernel, noise = Slice(), Noise(jnp.zeros(0), jnp.linspace(0.2, 0.7, 6))
    state = kernel.init(KEY, logdensity, jnp.ones(3))
    extend = jax.jit(lambda sweep: kernel.extend(logdensity, state, sweep))
    sweep, count = kernel.begin(noise, logdensity, state), 0
    while sweep.is_growing:
        sweep, count = extend(sweep), count + 1
    jax.effects_barrier()
    assert len(calls) == 1 + count == 1 + sweep.tally.num_evaluations
    assert (sweep.point.coordinates != 1).all()
    later = sweep
    for _ in range(120):
        later = extend(later)
    results = (kernel.finish(logdensity, state, end) for end in (later, sweep))
    jax.tree.map(np.testing.assert_array_equal, *results)


def lone_point(x):
    return jnp.where(x == 0, 0.0, jnp.nan)


@pytest.mark.parametrize(
    "kernel", [Slice(), EllipticalSlice(), EllipticalSlice(scale=1.0, loglikelihood=lone_point)]
)
def test_a_search_among_nans_ends_where_it_began(kernel):
    state, info = jax.jit(lambda: kernel.step(KEY, lone_point, kernel.init(KEY, lone_point, 0.0)))()
    assert state.position == 0
    assert info.is_nan


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Slice(-1), "width must be positive"),
        (lambda: Slice([1.0, 2.0]), "width must be one number"),
        (lambda: Slice(max_steps=0), "max_steps"),
        (lambda: Barker(jitter=0), "jitter"),
        (lambda: EllipticalSlice(loglikelihood=jnp.sum), "Pass scale"),
        (lambda: EllipticalSlice(scale=np.ones((2, 2))), "cholesky"),
        (lambda: EllipticalSlice(mean=np.nan), "mean must be finite"),
        (lambda: jmcmc.sample(KEY, jnp.sum, np.ones(3), kernel=EllipticalSlice([0, 1])), "mean"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()
