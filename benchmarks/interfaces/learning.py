"""Gradients of expectations, and tuning. No peer has these."""

import jax.numpy as jnp
import numpy as np

import jmcmc
from benchmarks.interfaces.case import EAGER, NO_GRAD
from benchmarks.interfaces.targets import of_target, skewed
from jmcmc import objectives


def mean(theta, key):
    start = np.ones(len(theta))
    return jmcmc.expectation(key, jnp.sum, skewed, start, args=(theta,), progress=False)


def check(key, theta):
    return jmcmc.check_gradient(key, lambda x, _: x.sum(), skewed, theta, theta, progress=False)


def tune(key, theta):
    options = {"args": (theta,), "objective": objectives.speed_measure, "num_steps": 500}
    return jmcmc.tune(key, jmcmc.MALA(), skewed, np.ones(len(theta)), **options)[0]


def loss(key, theta):
    kernel, positions = jmcmc.MALA(0.2 * theta[0]), np.ones((16, len(theta)))
    return jmcmc.tuning_loss(key, kernel, skewed, positions, objective=objectives.jump_distance)[0]


def slope(key, theta):
    return jmcmc.differentiate(mean)(theta, key)


CASES = [
    of_target("expectation", lambda key, theta: mean(theta, key).value),
    of_target(
        "differentiate", lambda *pair: slope(*pair).stderr, smooth=lambda *pair: slope(*pair).value
    ),
    of_target("check_gradient", check, modes=EAGER),
    of_target("tune", tune, modes=NO_GRAD),
    of_target("tuning_loss", loss),
]
