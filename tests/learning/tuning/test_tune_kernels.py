"""``tune`` on each kind of kernel, from a poor start. Blocks share one compiled program."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from benchmarks.tuning import OwnWalk, ess_per_evaluation
from jmcmc import proposals, tune

KEY = jax.random.key(0)
SCALES = np.float32([0.1, 1, 5])
FACTOR = np.float32([[2, 0], [1.9, 0.2]])
WHITENER = np.linalg.inv(FACTOR)


def normal(x):
    return -jnp.sum(x**2) / 2


def whitened_steps(kernel):
    """The lengths of a kernel's axes, in units of the correlated target's."""
    axes = np.exp(kernel.log_step_size + kernel.preconditioner.log_scale)[:, None]
    return np.linalg.svdvals(WHITENER @ (axes * np.asarray(kernel.preconditioner.mixing.matrix)))


@pytest.fixture(scope="module")
def tuned():
    kernels = {
        "slice": jmcmc.Slice(1e3, scale=np.eye(2)),
        "ellipses": jmcmc.EllipticalSlice(np.zeros(2), np.eye(2) / 10),
        "own": OwnWalk(jnp.full(3, 6.0)),
        "langevin": jmcmc.SGLD(1e-5, scale=np.ones(3)),
        "bits": jmcmc.Metropolis(proposals.InformedFlip(rate=0.01)),
        "walkers": eqx.tree_at(lambda each: each.log_step_size, jmcmc.Ensemble(), jnp.float32(-3)),
        "length": jmcmc.HMC(0.01),
    }

    def logdensity(at):
        correlated = normal(WHITENER @ at["slice"]) + normal(WHITENER @ (at["ellipses"] - 30))
        scaled = normal(at["own"] / SCALES) + normal(at["langevin"] / SCALES - 100)
        return correlated + scaled + at["bits"].sum() + normal(at["walkers"]) + normal(at["length"])

    sizes = {"slice": 2, "ellipses": 2, "bits": 8}
    start = {name: np.zeros(sizes.get(name, 3)) for name in kernels}
    start["ellipses"] += 28
    kernel, _ = tune(KEY, jmcmc.Gibbs(kernels), logdensity, start, num_steps=800, num_chains=64)
    return dict(zip(kernels, kernel.kernels, strict=True))


def test_slices_fit_the_covariance_at_a_cheap_width(tuned):
    steps = whitened_steps(tuned["slice"])  # The cost is within 10% of its least from 2 to 10.
    assert 2 < steps.min() < steps.max() < min(1.2 * steps.min(), 10)


def test_ellipses_fit_the_target(tuned):
    kernel = tuned["ellipses"]
    assert kernel.preconditioner.mixing.matrix[0, 1] == 0
    np.testing.assert_allclose(whitened_steps(kernel), 1, atol=0.1)
    np.testing.assert_allclose(WHITENER @ (kernel.mean - 30), 0, atol=0.1)


def test_a_kernel_with_only_init_and_step_is_freed_and_scaled(tuned):
    ratios = np.exp(tuned["own"].inner.log_scale) / SCALES / (2.38 / 3**0.5)
    assert np.all(abs(np.log(ratios)) < 0.4)


def test_langevin_steps_grow_to_the_allowed_heating(tuned):
    kernel = tuned["langevin"]
    steps = np.exp(kernel.log_step_size + kernel.preconditioner.log_scale) / SCALES
    np.testing.assert_allclose(steps**2 / 4, 0.03, rtol=0.25)


def test_choices_that_have_no_path_are_tuned(tuned):
    rate = jax.nn.sigmoid(tuned["bits"].proposal.logit_rate)
    assert rate / (2 - rate) > 2 / 3  # The ESS of a draw of independent bits. It began at 0.005.
    assert 0.7 < tuned["walkers"].step_size < 1.4
    assert tuned["length"].num_steps <= 2 and 0.5 < tuned["length"].step_size < 1.6


@pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")  # The poor kernel does not mix.
def test_a_scan_tunes_nuts_and_favours_the_slow_block():
    def logdensity(at):
        return normal(at["fast"] / SCALES) + normal(at["slow"])

    nuts = jmcmc.NUTS(0.01, scale=np.ones(3), max_depth=4)
    kernel = jmcmc.RandomScan([("fast", nuts), ("slow", jmcmc.RandomWalk())], [20, 1])
    start = {"fast": np.zeros(3), "slow": np.zeros(3)}
    tuned, history = tune(KEY, kernel, logdensity, start, num_steps=500, num_chains=64)
    nuts = tuned.kernels[0]
    ratios = np.exp(nuts.log_step_size + nuts.preconditioner.log_scale) / SCALES
    assert 0.5 < ratios.min() < ratios.max() < min(1.2 * ratios.min(), 2)
    assert jax.nn.softmax(tuned.log_weights)[1] > 0.6
    before, after = (
        ess_per_evaluation(each, logdensity, history.positions) for each in (kernel, tuned)
    )
    assert after > 20 * before


def test_a_ladder_evens_out_between_its_ends_and_each_rung_is_tuned():
    kernel = jmcmc.ParallelTempering(jmcmc.MALA(0.01), inverse_temperatures=[1, 0.9, 0.8, 0.008])
    tuned, _ = tune(KEY, kernel, normal, np.zeros(2), num_steps=400, num_chains=64)
    betas = tuned.inverse_temperatures
    np.testing.assert_allclose(betas, [1, 0.2, 0.04, 0.008], rtol=0.1)  # Geometric, for a Gaussian.
    assert betas[-1] == pytest.approx(0.008, rel=1e-4)
    steps = tuned.kernel.step_size * betas**0.5
    assert 1 < steps.min() < steps.max() < min(1.15 * steps.min(), 2)
