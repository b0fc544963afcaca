import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmcmc
from examples import neural_network
from jmcmc import SGHMC, SGLD, Minibatch
from tests.invariance import assert_invariant
from tests.kernels.moments import START, SUPPORT, assert_follows_awkward, assert_standard, awkward

KEY = jax.random.key(0)
ALLOWED_BIAS = 0.05
ROWS = np.random.default_rng(0).normal(50, 1, (2000, 2))


def location(rows=ROWS, loglikelihood=lambda x, row: -jnp.sum((row - x) ** 2) / 2):
    return Minibatch(lambda x: 0.0, loglikelihood, rows, batch_size=50)


def standardised(draws, rows=ROWS):
    return (np.asarray(draws, float) - rows.mean(0)) * len(rows) ** 0.5


@pytest.mark.parametrize(("kernel", "time_step"), [(SGLD(0.32), 0.8), (SGHMC(0.5), 0.5)])
def test_exact_gradients_leave_a_gaussian_invariant(kernel, time_step):
    def init(key, target, position):
        # Half a kick behind the position, so correlated with it.
        state = kernel.init(key, target, position)
        velocity = (1 - time_step**2 / 4) ** 0.5 * state.velocity + time_step / 2 * position
        return state._replace(velocity=velocity)

    assert_invariant(
        kernel,
        lambda x: -x @ x / 2,
        lambda rng, n: rng.normal(size=(n, 4)),
        init=init,
        num_chains=20_000,
    )


def test_defaults_suffice_on_a_whole_density():
    samples = jmcmc.sample(KEY, awkward, START, kernel=SGLD(), support=SUPPORT)
    assert_follows_awkward(samples.draws, ALLOWED_BIAS)


@pytest.mark.parametrize("kernel", [SGLD, SGHMC])
def test_defaults_suffice_on_minibatches(kernel):
    samples = jmcmc.sample(KEY, location(), np.zeros(2), kernel=kernel())
    assert_standard(standardised(samples.draws), ALLOWED_BIAS)


def test_heating_predicts_the_bias():
    options = {"kernel": SGLD(1e-5), "thin": 50, "num_draws": 4000, "num_warmup": 500}
    samples = jmcmc.sample(KEY, location(), ROWS.mean(0), **options)
    heating = float(samples.info.heating.mean())
    assert heating > 0.35
    assert_standard(standardised(samples.draws) / (1 + heating) ** 0.5, bias=0.02)


@pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")
def test_a_given_step_size_reads_only_minibatches():
    rows_read = []

    def loglikelihood(x, row):
        jax.debug.callback(rows_read.append, row)
        return -jnp.sum((row - x) ** 2) / 2

    options = {"kernel": SGLD(1e-6), "num_chains": 1, "num_warmup": 0, "num_draws": 3}
    jmcmc.sample(KEY, location(ROWS, loglikelihood), ROWS.mean(0), **options)
    jax.effects_barrier()
    assert len(rows_read) == 50 * (1 + 3)


@pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")
def test_resume_continues_the_schedule_and_follows_new_data():
    kernel = SGHMC(optax.linear_schedule(2e-4, 6e-4, 500))
    options = {"kernel": kernel, "num_warmup": 0}
    whole = jmcmc.sample(KEY, location(), ROWS.mean(0), num_draws=2000, **options)
    first = jmcmc.sample(KEY, location(), ROWS.mean(0), num_draws=1000, **options)
    rest = jmcmc.resume(location(), first)
    np.testing.assert_array_equal(rest.draws, whole.draws[:, 1000:])
    # The shift of 45 standard deviations decays by ε² n / friction = 0.7% a step.
    moved = jmcmc.resume(location(ROWS + 1), first)
    assert abs(standardised(moved.draws[:, -1], ROWS + 1)).max() < 6


def test_an_unstable_step_size_is_reported():
    with pytest.warns(jmcmc.SamplingWarning, match="diverge"):
        jmcmc.sample(KEY, lambda x: -(x**2) / 2, 1.0, kernel=SGLD(3.0), num_warmup=0)


def test_a_minibatch_target_is_exact_when_called_and_unbiased_when_estimated():
    data = {"y": [1.0, 2.0, 6.0], "weight": np.array([1, 1, 2])}
    target = Minibatch(lambda x, c: -c * x, lambda x, row, c: row["weight"] * row["y"] * x, data, 2)
    assert target(1.0, 5.0) == 10
    keys = jax.random.split(KEY, 10_000)
    estimates = jax.jit(jax.vmap(lambda key: target.estimate(key, 1.0, 5.0)))(keys)
    assert abs(estimates.mean() - 10) < 4.5 * estimates.std() / 100


def test_bad_settings():
    with pytest.raises(ValueError, match="one row for each observation"):
        location({"x": np.ones(3), "y": np.ones(4)})
    with pytest.raises(ValueError, match="friction"):
        SGHMC(friction=0)
    with pytest.raises(ValueError, match="step_size"):
        SGLD(-1)


@pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")
def test_the_network_is_sure_only_where_it_has_data():
    mean, spread = neural_network.main(num_rows=300, num_draws=200, thin=20)
    grid = neural_network.GRID
    has_data, is_gap = abs(abs(grid) - 2) < 0.8, abs(grid) < 0.4
    assert abs(mean - neural_network.truth(grid))[has_data].max() < neural_network.NOISE
    assert spread[is_gap].mean() > 3 * spread[has_data].mean()
