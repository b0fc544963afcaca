"""What the cases that run chains share. Their sizes are dimensions."""

from functools import cache

import jax.numpy as jnp
import numpy as np

import jmcmc
from benchmarks.interfaces.case import ALL, KEY, Case


def skewed(x, theta=1.0):
    """Log-gamma coordinates, each tied to the next."""
    return jnp.sum(3 * theta * x - jnp.exp(x)) - jnp.sum(jnp.diff(x) ** 2) / 2


def of_target(name, call, peer=None, modes=ALL, sizes=(3, 40), smooth=None):
    """``call`` and ``smooth`` take a key and a parameter for each coordinate; a peer, the size."""

    def unpacked(function):
        return function and (lambda pair: function(*pair))

    peer_of_pair = peer and (peer[0], lambda pair: peer[1](len(pair[1])))
    case = Case(lambda size: (KEY, np.ones(size)), sizes, name, unpacked(call), peer_of_pair, modes)
    return case._replace(batch_sizes=(4, 2), smooth=unpacked(smooth))


def run(key, theta, **options):
    return jmcmc.sample(key, skewed, np.ones(len(theta)), args=(theta,), progress=False, **options)


@cache
def finished(size):
    return run(KEY, np.ones(size))
