"""The drivers, with their defaults. Their derivatives are timed in ``learning``."""

from functools import cache

import blackjax
import jax
import numpy as np

import jmcmc
from benchmarks import kernels, peers
from benchmarks.interfaces.case import EAGER, KEY, NO_GRAD, Case
from benchmarks.interfaces.targets import finished, of_target, run, skewed
from jmcmc import proposals


def normal_prior(size):
    return proposals.Independent(lambda key: jax.random.normal(key, (size,)), lambda x: -x @ x / 2)


@cache
def blackjax_smc(size):
    return kernels.blackjax_smc(skewed, normal_prior(size), step_size=0.5)


@cache
def tuned_nuts(size):
    adaptation = blackjax.window_adaptation(blackjax.nuts, skewed)
    (state, tuned), _ = jax.jit(adaptation.run)(KEY, np.ones(size))
    return kernels.theirs(blackjax.nuts(skewed, **tuned), np.tile(state.position, (4, 1)), 1000)


NUTS = ("BlackJAX NUTS", lambda size: peers.blackjax_diag(skewed, size, 0, 4, 1000, 1000))
# fmt: off
CASES = [
    of_target("sample", lambda key, theta: run(key, theta).draws, NUTS, NO_GRAD),
    Case(finished, (3, 40), "resume", lambda samples: jmcmc.resume(skewed, samples).draws,
         ("BlackJAX NUTS", lambda samples: tuned_nuts(samples.draws.shape[2])()), NO_GRAD, (4, 2)),
    of_target("sample_until", lambda key, theta: jmcmc.sample_until(
        key, skewed, theta, min_ess=5000, progress=False).draws, None, EAGER),
    of_target("smc", lambda key, theta: jmcmc.smc(
                  key, skewed, normal_prior(len(theta)), args=(theta,)).log_evidence,
              ("BlackJAX", lambda size: blackjax_smc(size)(KEY)), NO_GRAD, (3, 12)),
]
# fmt: on
