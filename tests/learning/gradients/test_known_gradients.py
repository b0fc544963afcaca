"""Known derivatives, for every exact kernel, within four of their own standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jmcmc
from jmcmc import differentiate, expectation, proposals

KEY = jax.random.key(0)
THETAS = np.float32([1.5, 2, 0, 2, 1, 0.3])
MILLS = stats.norm.pdf(1) / stats.norm.cdf(1)
SLOPES = [3, special.polygamma(1, 2), 1, 0.5, MILLS * (1 + MILLS), 1]


def six_targets(x, theta):
    """A scale, a skew, a mixture, two moving bounds and a kink. One run covers them all."""
    (wide, skewed, mixed), (_, cut, kinked) = x["smooth"], x["rough"]
    mixture = jnp.logaddexp(theta[2] - (mixed - 2) ** 2 / 2, -((mixed + 2) ** 2) / 2)
    smooth = -((wide / theta[0]) ** 2) / 2 + theta[1] * skewed - jnp.exp(skewed) + mixture
    return smooth - cut**2 / 2 - abs(kinked - theta[5])


def moments(x):
    return jnp.concatenate([x["smooth"].at[0].power(2), x["rough"]])


def step(key, x):
    smooth, rough = 0.8 * jax.random.normal(key, (2, 3))
    return {"smooth": x["smooth"] + smooth, "rough": x["rough"] + rough}


CONTINUOUS = [
    (jmcmc.MAMS(), 1),
    (jmcmc.NUTS(), 2),
    (jmcmc.HMC(), 1),
    (jmcmc.MALA(), 4),
    (jmcmc.Barker(), 1),
    (jmcmc.RandomWalk(), 16),
    (jmcmc.Slice(), 2),
    (jmcmc.EllipticalSlice(), 1),
    (jmcmc.Ensemble(), 6),
    (jmcmc.Metropolis(proposals.Symmetric(step)), 32),
    (jmcmc.Gibbs([("smooth", jmcmc.RandomWalk()), ("rough", jmcmc.Slice())]), 6),
    (jmcmc.RandomScan([jmcmc.RandomWalk(), jmcmc.Barker()]), 4),
    (jmcmc.ParallelTempering(jmcmc.RandomWalk(), inverse_temperatures=[1, 0.6]), 2),
    (jmcmc.Transport(jmcmc.RandomWalk(), jmcmc.CouplingFlow(KEY, 6, num_layers=1)), 16),
]


@pytest.mark.parametrize(("kernel", "thin"), CONTINUOUS, ids=lambda item: type(item).__name__)
def test_continuous_targets(kernel, thin):
    def estimate(theta):
        upper = jnp.append(theta[3:5], np.inf)
        return expectation(
            KEY,
            moments,
            six_targets,
            {"smooth": [0.5] * 3, "rough": [0.5] * 3},
            args=(theta,),
            support={"rough": jmcmc.support.interval([0, -np.inf, -np.inf], upper)},
            kernel=kernel,
            thin=thin,
            num_chains=32,
            num_draws=2000,
        )

    slopes = differentiate(estimate)(THETAS)
    errors = abs(slopes.value - np.diag(SLOPES)) - 1e-5
    assert slopes.ok and slopes.stderr.max() < 0.1
    assert (np.diag(errors) < 4 * np.diag(slopes.stderr)).all(), slopes
    # The 420 zeros of all kernels share one false-failure rate.
    assert (errors < stats.t.isf(0.005 / 420, df=31) * slopes.stderr).all(), slopes


def bonds(spins):
    return spins * sum(jnp.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))


def energy(spins):
    return -bonds(spins).sum() / 2


CHESSBOARD = np.indices((4, 4)).sum(0) % 2
DISCRETE = {
    "Flip": lambda beta: jmcmc.Metropolis(proposals.Flip()),
    "InformedFlip": lambda beta: jmcmc.Metropolis(proposals.InformedFlip()),
    "Sitewise": lambda beta: jmcmc.Sitewise(
        proposals.Flip(), lambda spins: beta * bonds(spins), CHESSBOARD
    ),
    "ParallelTempering": lambda beta: jmcmc.ParallelTempering(
        jmcmc.Metropolis(proposals.Flip()), inverse_temperatures=[1, 0.6]
    ),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_ising_heat_capacity(name):
    def mean_energy(beta):
        options = {"kernel": DISCRETE[name](beta), "num_chains": 32, "num_draws": 1000}
        options["thin"] = 1 if name == "ParallelTempering" else 32
        return expectation(KEY, energy, lambda s: -beta * energy(s), -np.ones((4, 4)), **options)

    slope = differentiate(mean_energy)(0.4)
    assert slope.ok and abs(slope.value + 13.000244 / 0.4**2) < 4 * slope.stderr < 8
