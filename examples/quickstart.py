"""A hierarchical model: how often do a factory's machines fail?

Each machine has its own failure rate, and the rates share a log-normal distribution. So a machine
that has hardly run borrows strength from the others.
"""

import jax
import jax.numpy as jnp
from jax.scipy import stats

import jmcmc

# Made-up records: thousands of hours in service, and failures in that time.
HOURS = [42.0, 18.5, 61.0, 7.5, 33.0, 3.0, 25.5, 50.0]
FAILURES = [9, 2, 21, 0, 5, 2, 11, 6]


def rates(position):
    return jnp.exp(position["log_typical_rate"] + position["spread"] * position["deviation"])


def logdensity(position, hours, failures):
    prior = (
        stats.norm.logpdf(position["log_typical_rate"], scale=2.0)
        + stats.expon.logpdf(position["spread"])
        + stats.norm.logpdf(position["deviation"]).sum()
    )
    return prior + stats.poisson.logpmf(failures, rates(position) * hours).sum()


def main():
    start = {"log_typical_rate": 0.0, "spread": 1.0, "deviation": jnp.zeros(len(HOURS))}
    samples = jmcmc.sample(
        jax.random.key(0),
        logdensity,
        start,
        args=(HOURS, FAILURES),
        support={"spread": jmcmc.support.positive},
        record=lambda position: {"rate": rates(position), "spread": position["spread"]},
    )
    print(samples)
    return samples


if __name__ == "__main__":
    main()
