"""A thousand posteriors at once: simulation-based calibration of a logistic regression.

    python examples/many_posteriors.py

Each data set is simulated from coefficients drawn from the prior. If the sampler is right, the
central 90% interval of a posterior holds the true coefficient in 90% of them.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc

NUM_ROWS, NUM_COEFFICIENTS = 30, 3


def logdensity(coefficients, predictors, outcomes):
    logits = predictors @ coefficients
    return jnp.sum(outcomes * logits - jax.nn.softplus(logits)) - jnp.sum(coefficients**2) / 2


def simulate(num_data_sets):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(num_data_sets, NUM_COEFFICIENTS))
    predictors = rng.normal(size=(num_data_sets, NUM_ROWS, NUM_COEFFICIENTS))
    logits = np.einsum("srk,sk->sr", predictors, truth)
    return truth, predictors, (rng.logistic(size=logits.shape) < logits).astype(float)


@jax.jit
@jax.vmap
def fit(key, predictors, outcomes, truth):
    """Only what is returned is kept: here, the share of the posterior below the truth."""
    start = jnp.zeros(NUM_COEFFICIENTS)
    samples = jmcmc.sample(key, logdensity, start, args=(predictors, outcomes), num_draws=250)
    return (samples.draws < truth).mean((0, 1)), samples.ok


def main(num_data_sets=1000):
    truth, predictors, outcomes = simulate(num_data_sets)
    predictors[0, 0, 0] = np.nan  # This spoils the first fit, and no other.
    keys = jax.random.split(jax.random.key(0), num_data_sets)
    ranks, ok = map(np.asarray, fit(keys, predictors, outcomes, truth))
    coverage = (abs(ranks[ok] - 0.5) < 0.45).mean(0)
    print(f"Fits that failed their checks: {np.flatnonzero(~ok)}")
    print(f"Coverage of the 90% intervals: {coverage.round(3)}")
    return coverage, ok


if __name__ == "__main__":
    main()
