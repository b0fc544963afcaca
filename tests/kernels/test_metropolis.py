import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc import Metropolis, support
from jmcmc.kernels.proposals import Asymmetric, Independent, Symmetric
from tests.invariance import assert_invariant


def normal(x):
    return -(x**2) / 2


def gamma(x, shape):
    return (shape - 1) * jnp.log(x) - x


def uniform_step(key, x):
    return x + jax.random.uniform(key, minval=-1, maxval=1)


def assert_mean(values, expected):
    """``values`` are independent over their first axis."""
    means = values.reshape(len(values), -1).mean(1, dtype=float)
    assert means.mean() == pytest.approx(expected, abs=5 * means.std() / len(means) ** 0.5)


def test_acceptance_rate_of_uniform_steps(dtype):
    kernel = Metropolis(Symmetric(uniform_step))
    run = assert_invariant(kernel, normal, lambda rng, n: rng.normal(size=n))
    assert run.after.dtype == dtype
    assert_mean(run.info.is_accepted, 0.804583)
    assert_mean(run.info.acceptance_probability, 0.804583)
    assert (run.info.num_evaluations == 1).all()


def test_multiplicative_steps_on_gamma():
    proposal = Asymmetric(
        lambda key, x: x * jnp.exp(0.8 * jax.random.normal(key)),
        lambda proposed, *, given: normal(jnp.log(proposed / given) / 0.8) - jnp.log(proposed),
    )
    run = assert_invariant(
        Metropolis(proposal), gamma, lambda rng, n: rng.gamma(3, size=n), args=(3,), num_steps=20
    )
    assert_mean(run.after, 3)


def test_independent_proposal():
    proposal = Independent(lambda key: 4 * jax.random.exponential(key), lambda x: -x / 4)
    assert_invariant(Metropolis(proposal), gamma, lambda rng, n: rng.gamma(3, size=n), args=(3,))


@pytest.mark.parametrize("declared", [None, support.positive], ids=["NaN", "support"])
def test_proposals_below_zero_are_rejected_and_counted(declared):
    kernel = Metropolis(Symmetric(uniform_step))
    run = assert_invariant(
        kernel, gamma, lambda rng, n: rng.gamma(2, size=n), args=(2,), support=declared
    )
    assert_mean(run.after, 2)
    assert_mean((run.after - 2) ** 2, 2)
    counted, absent = run.info.is_nan, run.info.is_outside
    if declared:
        counted, absent = absent, counted
    assert_mean(counted, (3 / np.e - 1) / 2)
    assert not absent.any()
    assert not (counted & run.info.is_accepted).any()


def test_a_pytree_of_mixed_dtypes(x64):
    def logdensity(x):
        count, (flag, narrow, wide) = x["count"], x["rest"]
        binomial = -jax.lax.lgamma(count + 1.0) - jax.lax.lgamma(6.0 - count)
        return binomial + flag * np.log(3) + normal(narrow - flag) + normal(wide - count)

    def draw(rng, n):
        count, flag = rng.binomial(5, 0.5, n).astype(np.int8), rng.random(n) < 0.75
        return {"count": count, "rest": (flag, np.float32(rng.normal(flag)), rng.normal(count))}

    def propose(key, x):
        steps = jax.random.uniform(key, (4,), minval=-1.5, maxval=1.5)
        flag, narrow, wide = x["rest"]
        rest = (flag ^ (steps[1] > 0), narrow + steps[2], wide + steps[3])
        return {"count": x["count"] + steps[0].round().astype(int), "rest": rest}

    kernel = Metropolis(Symmetric(propose))
    run = assert_invariant(kernel, logdensity, draw, support={"count": support.interval(0, 5)})
    assert [leaf.dtype for leaf in jax.tree.leaves(run.after)] == ["i1", "?", "f4", "f8"]


def first_step(proposal, position, logdensity=lambda x: 0.0):
    kernel = Metropolis(proposal)

    @jax.jit
    def step(key):
        return kernel.step(key, logdensity, kernel.init(key, logdensity, position))

    return step(jax.random.key(0))


def test_a_pole_is_rejected():
    state, info = first_step(Symmetric(lambda key, x: 1 - x), 1.0, lambda x: -jnp.log(x))
    assert state.position == 1 and info.is_nan and not info.is_accepted


def test_a_move_that_cannot_be_reversed_is_rejected():
    forwards = Asymmetric(
        lambda key, x: x + 1, lambda proposed, *, given: jnp.log(proposed == given + 1)
    )
    state, info = first_step(forwards, 0)
    assert state.position == 0 and info.acceptance_probability == 0 and not info.is_nan


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Metropolis(uniform_step), TypeError, r"Symmetric\(draw\)"),
        (lambda: Symmetric(0.5), TypeError, "draw must be a function"),
        (lambda: Independent(uniform_step, None), TypeError, "logdensity must be a function"),
        (lambda: Asymmetric(uniform_step, lambda a, b: 0), TypeError, r"\*, given"),
        (lambda: first_step(Symmetric(uniform_step), 0), TypeError, "write floats"),
        (lambda: first_step(Symmetric(lambda key, x: 1 - x), True), TypeError, "has bool"),
        (lambda: first_step(Symmetric(lambda key, x: (x, x)), 0), TypeError, "The proposal"),
        (lambda: first_step(Symmetric(lambda key, x: x[None]), 0), ValueError, r"shape \(1,\)"),
        (
            lambda: first_step(Independent(lambda key: np.ones(2), normal), np.zeros(2)),
            ValueError,
            "must return a scalar",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
