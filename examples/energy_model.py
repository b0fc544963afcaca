"""An energy-based model, trained by persistent contrastive divergence.

The gradient of the log likelihood is that of the energy's mean under the model, less its mean over
the data. Chains that persist from step to step supply the first, inside one jitted optax step.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats

import jmcmc

WEIGHTS, MEANS, SPREAD = np.array([0.7, 0.3]), np.array([-1.0, 1.0]), 0.5


class Energy(eqx.Module):
    network: eqx.nn.MLP

    def __init__(self, key):
        self.network = eqx.nn.MLP("scalar", "scalar", 16, 1, activation=jnp.tanh, key=key)

    def __call__(self, x):
        return 4 * self.network(2 * x) + x**2 / 2  # The square keeps the mass finite.


def train(key, data, num_steps, num_chains=256):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, num_steps))
    options = {"kernel": jmcmc.RandomWalk(1.5), "num_warmup": 0, "num_draws": 4, "thin": 2}

    def loss(energy, key, chains):
        samples = jmcmc.sample(key, lambda x: -energy(x), chains, chain_axis=0, **options)
        chains = jax.lax.stop_gradient(samples).draws[:, -1]
        return jax.vmap(energy)(data).mean() - jax.vmap(energy)(chains).mean(), chains

    @eqx.filter_jit
    def step(energy, optimizer_state, chains, number):
        step_key = jax.random.fold_in(key, number)
        gradient, chains = eqx.filter_grad(loss, has_aux=True)(energy, step_key, chains)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return eqx.apply_updates(energy, updates), optimizer_state, chains

    energy = Energy(jax.random.fold_in(key, num_steps))
    carry = energy, optimizer.init(eqx.filter(energy, eqx.is_array)), data[:num_chains]
    for number in np.arange(num_steps):
        carry = step(*carry, number)
    return carry[0]


def main(num_steps=3000, num_rows=5000):
    rng = np.random.default_rng(0)
    data = jnp.asarray(rng.normal(rng.choice(MEANS, num_rows, p=WEIGHTS), SPREAD))
    energy = train(jax.random.key(0), data, num_steps)

    grid = np.linspace(-8, 8, 1601)
    learned = np.exp(-np.asarray(jax.jit(jax.vmap(energy))(grid), float))
    truth = stats.norm.pdf(grid[:, None], MEANS, SPREAD) @ WEIGHTS
    distance = abs(learned / learned.sum() - truth / truth.sum()).sum() / 2
    print(f"Total variation from the density that made the data: {distance:.3f}")
    return distance


if __name__ == "__main__":
    main()
