import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc.sampling import devices
from tests.sampling.targets import KEY, MEAN, START, assert_mean, assert_same, normal


@jax.jit
def compiled(key, mean):
    return jmcmc.sample(key, lambda x: normal(x, mean), START, progress=True)


def test_a_compiled_run_is_tuned_checked_and_silent(capfd):
    samples = compiled(KEY, MEAN)
    assert samples.ok
    assert_mean(samples.draws, MEAN)
    assert capfd.readouterr().err == ""


def test_a_compiled_run_that_cannot_start_is_nan():
    samples = compiled(KEY, MEAN * np.nan)
    assert not samples.ok
    assert np.isnan(samples.draws).all()


@pytest.mark.parametrize(
    ("kernel", "in_turn"), [(jmcmc.MAMS(), True), (jmcmc.HMC(), False), (jmcmc.NUTS(), False)]
)
def test_each_member_of_a_batch_is_tuned_and_judged_alone(kernel, in_turn, monkeypatch):
    monkeypatch.setattr(devices, "maps_in_turn", lambda: in_turn)
    scales = np.array([1e-3, np.nan, 1, 1e3], np.float32)

    def run(key, scale):
        return jmcmc.sample(key, lambda x: normal(x / scale), START, kernel=kernel)

    batch = jax.vmap(run)(jax.random.split(KEY, 4), scales)
    assert_same(batch.ok, np.isfinite(scales))
    assert np.isnan(batch.draws[1]).all()
    for index in (0, 2, 3):
        assert_mean((batch.draws[index] / scales[index] - MEAN) ** 2, 1)
    np.testing.assert_allclose(batch.mean, batch.draws.mean((1, 2)), rtol=1e-4)
    with pytest.raises(ValueError, match="batch of runs"):
        batch.summary()


def test_resume_runs_in_a_scan():
    def follow(samples, mean):
        samples = jmcmc.resume(normal, samples, args=(mean,))
        return samples, samples.draws

    first = jmcmc.sample(KEY, normal, START, args=(MEAN,))
    _, draws = jax.lax.scan(follow, first, jnp.stack([MEAN + 1, MEAN + 2]))
    assert_mean(draws[1, :, 20:], MEAN + 2)
