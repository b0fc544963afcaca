"""Every continuous kernel, as given and without warm-up."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc import support
from jmcmc.adaptation.preconditioner import LowRank, Preconditioner
from jmcmc.kernels.hmc import HMC
from jmcmc.kernels.mala import MALA
from jmcmc.kernels.mams import MAMS
from jmcmc.kernels.nuts import NUTS
from jmcmc.kernels.random_walk import RandomWalk
from tests.invariance import assert_invariant

KERNELS = [RandomWalk, MALA, HMC, MAMS, NUTS]


class Problem(NamedTuple):
    logdensity: object
    draw: object
    support: object = None


def skewed(dimension):
    """Running sums of logs of Gamma(3) variables: skewed and correlated."""

    def logdensity(x):
        logs = jnp.diff(x, prepend=0)
        return jnp.sum(3 * logs - jnp.exp(logs))

    return Problem(logdensity, lambda rng, n: np.log(rng.gamma(3, size=(n, dimension))).cumsum(1))


def walled():
    """A half-normal that is −inf below zero, and a Gamma(2) that is NaN there."""

    def logdensity(x):
        return jnp.where(x[0] > 0, -(x[0] ** 2) / 2 + jnp.log(x[1]) - x[1], -jnp.inf)

    return Problem(
        logdensity, lambda rng, n: np.stack([abs(rng.normal(size=n)), rng.gamma(2, size=n)], 1)
    )


def constrained():
    concentration = np.array([2.0, 3.0, 1.5])

    def logdensity(x):
        return (
            (2 * jnp.log(x["scale"]) - x["scale"])
            + (jnp.log(x["share"] + 1) + 2 * jnp.log(3 - x["share"]))
            + jnp.sum((concentration - 1) * jnp.log(x["weights"]))
            - jnp.sum(x["cuts"] ** 2) / 2
            + (3 * jnp.log(x["factor"][1, 1]) + 2 * jnp.log(x["factor"][2, 2]))
        )

    def draw(rng, n):
        # The correlations of six normal observations of three variables are LKJ(2).
        rows = rng.normal(size=(n, 3, 6))
        rows /= np.linalg.norm(rows, axis=2, keepdims=True)
        return {
            "scale": rng.gamma(3, size=n),
            "share": 4 * rng.beta(2, 3, n) - 1,
            "weights": rng.dirichlet(concentration, n),
            "cuts": np.sort(rng.normal(size=(n, 2))),
            "factor": np.linalg.cholesky(rows @ rows.swapaxes(1, 2)),
        }

    supports = {
        "scale": support.positive,
        "share": support.interval(-1, 3),
        "weights": support.simplex,
        "cuts": support.ordered,
        "factor": support.correlation_cholesky,
    }
    return Problem(logdensity, draw, supports)


# Neither fits the target well, so that a transposed or omitted factor would show.
DENSE = np.array([[0.7, 0, 0], [0.3, 0.5, 0], [0.9, -0.2, 0.6]])
LOW_RANK = Preconditioner(
    np.log(np.linspace(0.3, 0.6, 6, dtype=np.float32)),
    LowRank(np.linalg.qr(np.vander(np.arange(6, dtype=np.float32), 2))[0], np.float32([1, 0.3])),
)
# Steps are long enough to be rejected often: that is where a wrong correction shows.
CASES = {
    "RandomWalk, d = 1": (lambda: RandomWalk(1.5), skewed(1), 32),
    "RandomWalk, dense": (lambda: RandomWalk(DENSE), skewed(3), 64),
    "RandomWalk, walls": (lambda: RandomWalk([1.0, 2.0]), walled(), 32),
    "RandomWalk, supports": (lambda: RandomWalk(0.4), constrained(), 32),
    "MALA, d = 1": (lambda: MALA(0.9), skewed(1), 64),
    "MALA, dense": (lambda: MALA(0.7, scale=DENSE, jitter=0.5), skewed(3), 32),
    "MALA, walls": (lambda: MALA(1.0), walled(), 32),
    "HMC, d = 2": (lambda: HMC(0.5, 3, jitter=0.4), skewed(2), 32),
    "HMC, low rank": (lambda: HMC(0.5, scale=LOW_RANK), skewed(6), 64),
    "HMC, walls": (lambda: HMC(0.4, 3), walled(), 64),
    "MAMS, d = 1": (lambda: MAMS(0.8, 3), skewed(1), 32),
    "MAMS, d = 2": (lambda: MAMS(0.6, 3), skewed(2), 32),
    "MAMS, dense": (lambda: MAMS(0.7, 2, scale=DENSE, jitter=0.4), skewed(3), 64),
    "MAMS, low rank": (lambda: MAMS(0.6, scale=LOW_RANK, jitter=0.4), skewed(6), 32),
    "MAMS, walls": (lambda: MAMS(0.4, 3), walled(), 32),
    "MAMS, supports": (lambda: MAMS(0.6, 3), constrained(), 64),
    "NUTS, d = 1": (lambda: NUTS(0.7, max_depth=4), skewed(1), 32),
    "NUTS, dense": (lambda: NUTS(0.45, scale=DENSE, max_depth=5, jitter=0.5), skewed(3), 64),
    "NUTS, low rank": (lambda: NUTS(0.5, scale=LOW_RANK, max_depth=2), skewed(6), 32),
    "NUTS, walls": (lambda: NUTS(0.3, max_depth=4), walled(), 32),
    "NUTS, supports": (lambda: NUTS(0.5, max_depth=3), constrained(), 32),
}


@pytest.mark.parametrize("case", CASES)
def test_invariance(case):
    make_kernel, (logdensity, draw, supports), bits = CASES[case]
    with jax.enable_x64(bits == 64):
        run = assert_invariant(make_kernel(), logdensity, draw, support=supports, num_chains=30_000)
    assert jax.tree.leaves(run.after)[0].dtype == f"float{bits}"
    assert 0.1 < run.info.acceptance_probability.mean() < 0.95
    if "walls" in case:
        assert run.info.is_outside.any() and run.info.is_nan.any()


def normal(x):
    return -jnp.sum(x**2) / 2


def test_acceptance_rate_of_gaussian_steps():
    run = assert_invariant(RandomWalk(2.4), normal, lambda rng, n: rng.normal(size=n))
    rates = run.info.is_accepted.mean(1)
    assert rates.mean() == pytest.approx(0.442284, abs=5 * rates.std() / len(rates) ** 0.5)


def test_mala_is_the_langevin_proposal():
    """On a standard normal, a step of √2 forgets the position: it proposes from N(0, 2)."""
    run = assert_invariant(MALA(2**0.5), normal, lambda rng, n: rng.normal(size=n), num_steps=1)
    is_accepted = run.info.is_accepted[:, 0]
    expected = np.minimum(np.exp((run.before**2 - run.after**2) / 4), 1)[is_accepted]
    np.testing.assert_allclose(run.info.acceptance_probability[is_accepted, 0], expected, atol=1e-4)


@pytest.mark.parametrize("kernel", KERNELS)
def test_each_leaf_keeps_its_dtype(kernel, x64):
    position = {"narrow": np.ones(2, np.float32), "wide": np.float64(1)}

    def logdensity(x):
        return normal(x["narrow"]) + normal(x["wide"])

    def first_two_states(key):
        state = kernel().init(key, logdensity, position)
        return state, kernel().step(key, logdensity, state)[0]

    first, second = jax.eval_shape(first_two_states, jax.random.key(0))
    assert first == second
    assert [leaf.dtype for leaf in jax.tree.leaves(second.position)] == [np.float32, np.float64]


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_float32_chain_with_float64_data_stays_float32(kernel, x64):
    def first_two_states(key):
        def logdensity(x):
            return normal(x - np.ones(2, np.float64))

        state = kernel().init(key, logdensity, np.ones(2, np.float32))
        return state, kernel().step(key, logdensity, state)[0]

    first, second = jax.eval_shape(first_two_states, jax.random.key(0))
    assert first == second
    assert second.position.dtype == np.float32


def test_refresh_follows_a_new_target_and_position():
    kernel = HMC()
    state = kernel.init(jax.random.key(0), normal, np.zeros(2, np.float32))
    state = jax.jit(lambda: kernel.refresh(lambda x: 4 * normal(x), state, np.float32([1, 2])))()
    assert state.logdensity == -10
    np.testing.assert_array_equal(state.point.gradient, [-4, -8])


@pytest.mark.parametrize("kernel", KERNELS)
def test_starts_that_do_not_fit(kernel):
    key = jax.random.key(0)
    with pytest.raises(TypeError, match=r"position\['n'\].*Write floats"):
        kernel().init(key, lambda x: normal(x["n"]), {"n": 3})
    with pytest.raises(ValueError, match="scale is for 2 coordinates, but the position has 3"):
        kernel(scale=[1, 2]).init(key, normal, np.zeros(3))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (0, "scale must be positive"),
        ([1, -1], "scale must be positive"),
        (np.nan, "scale must be positive"),
        (np.ones((2, 3)), "square Cholesky factor"),
        ([[2, 1], [1, 2]], "lower triangular"),
        ([[1, 0], [np.nan, 1]], "scale must be"),
    ],
)
def test_bad_scales(kernel, scale, message):
    with pytest.raises(ValueError, match=message):
        kernel(scale=scale)


@pytest.mark.parametrize("kernel", KERNELS[1:])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("step_size", 0),
        ("step_size", np.inf),
        ("step_size", [0.1, 0.2]),
        ("jitter", 1),
        ("jitter", -0.1),
        ("target_acceptance", 0),
        ("target_acceptance", 80),
    ],
)
def test_bad_settings(kernel, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        kernel(**{name: value})


@pytest.mark.parametrize(("kernel", "name"), [(HMC, "num_steps"), (NUTS, "max_depth")])
def test_bad_counts(kernel, name):
    with pytest.raises(ValueError, match=f"{name} must be at least 1"):
        kernel(**{name: 0})
    with pytest.raises(TypeError, match=f"{name} must be a whole number"):
        kernel(**{name: 2.5})
