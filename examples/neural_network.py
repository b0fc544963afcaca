"""A Bayesian neural network by SGHMC: ``python examples/neural_network.py``.

The data have a gap in the middle. The network should be sure where it has data, and unsure there.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmcmc

NOISE = 0.4
WIDTH = 32
GRID = np.linspace(-3, 3, 61)


def truth(x):
    return np.sin(2 * x)


def initial_weights(key):
    keys = jax.random.split(key, 3)
    names = ("slopes", "offsets", "outputs")
    return {name: jax.random.normal(k, (WIDTH,)) for name, k in zip(names, keys, strict=True)}


def network(weights, x):
    hidden = jnp.tanh(2 * (weights["slopes"] * x + weights["offsets"]))
    return 2 * hidden @ weights["outputs"] / WIDTH**0.5


def logprior(weights):
    return -sum(jnp.sum(leaf**2) for leaf in weights.values()) / 2


def loglikelihood(weights, row):
    return -(((row["y"] - network(weights, row["x"])) / NOISE) ** 2) / 2


def main(num_rows=400, num_draws=1000, thin=400):
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], num_rows) * rng.uniform(1, 3, num_rows)
    data = {"x": x, "y": truth(x) + NOISE * rng.normal(size=num_rows)}

    # Large steps find the fit, and small ones then keep the bias low.
    schedule = optax.cosine_decay_schedule(1.7 / num_rows, 10_000, alpha=0.3)
    samples = jmcmc.sample(
        jax.random.key(0),
        jmcmc.Minibatch(logprior, loglikelihood, data, batch_size=64),
        initial_weights,
        kernel=jmcmc.SGHMC(schedule, friction=0.02),
        num_warmup=10_000,
        num_draws=num_draws,
        thin=thin,
        # Weights are not identified, so store and check the predictions.
        record=lambda weights: jax.vmap(network, (None, 0))(weights, GRID),
    )
    predictions = np.reshape(samples.draws, (-1, len(GRID)))
    mean, spread = predictions.mean(0), predictions.std(0)
    print(f"Heating: {samples.info.heating.mean():.2f}\n    x   truth   prediction")
    for index in range(0, len(GRID), 5):
        point = GRID[index]
        print(f"{point:5.1f}  {truth(point):6.2f}  {mean[index]:6.2f} ± {spread[index]:.2f}")
    return mean, spread


if __name__ == "__main__":
    main()
