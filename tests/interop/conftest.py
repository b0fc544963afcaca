import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc


@pytest.fixture(scope="session")
def funnel():
    """A run with nested names and divergences."""

    def logdensity(position):
        scale, x = position["log_scale"], position["group"]["x"]
        return -(scale**2) / 8 - jnp.sum(x**2) * jnp.exp(-2 * scale) / 2 - x.size * scale

    start = {"log_scale": 0.0, "group": {"x": np.ones(2)}}
    with pytest.warns(jmcmc.SamplingWarning, match="divergence"):
        return jmcmc.sample(
            jax.random.key(0), logdensity, start, kernel=jmcmc.HMC(0.4), num_warmup=0, num_draws=300
        )
