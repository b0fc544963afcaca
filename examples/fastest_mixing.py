"""Finite chains, improved by exact gradients: there is no sampling here.

The fastest symmetric chain on a path of n states has a spectral gap of 1 − cos(π / n).
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jmcmc import markov


def minimise(loss, start, num_steps):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, num_steps), b2=0.9)

    def step(carry, _):
        parameters, optimizer_state = carry
        value, gradient = jax.value_and_grad(loss)(parameters)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (parameters + updates, optimizer_state), value

    start = jnp.asarray(start)
    return np.asarray(jax.lax.scan(step, (start, optimizer.init(start)), length=num_steps)[1])


def fastest_path(num_states, num_steps):
    """The gap at each step. The Metropolis rule keeps the chain symmetric."""
    states = np.arange(num_states)
    is_near = abs(states[:, None] - states) <= 1

    def loss(logits):
        proposal = jax.nn.softmax(logits, where=is_near)
        return -markov.spectral_gap(markov.metropolis(np.zeros(num_states), proposal))

    return -minimise(loss, np.random.default_rng(0).normal(size=is_near.shape), num_steps)


def best_proposal(log_weights, values, num_steps):
    """The asymptotic variance of a mean at each step. Each length of jump has its own chance."""
    states = np.arange(len(values))

    def loss(logits):
        proposal = jax.nn.softmax(logits[abs(states[:, None] - states)])
        return markov.asymptotic_variance(markov.metropolis(log_weights, proposal), values)

    return minimise(loss, -2.0 * states, num_steps)


def main(num_states=10, num_steps=3000):
    gaps, optimum = fastest_path(num_states, num_steps), 1 - np.cos(np.pi / num_states)
    print(f"Spectral gap: from {gaps[0]:.5f} to {gaps[-1]:.5f}; the optimum is {optimum:.5f}")

    values = np.linspace(-1.5, 1.5, num_states)
    log_weights = -3 * (values**2 - 1) ** 2
    variances = best_proposal(log_weights, values, num_steps)
    independent = np.average(values**2, weights=np.exp(log_weights))
    print(
        f"Asymptotic variance in a double well: from {variances[0]:.3f} to {variances[-1]:.3f}; "
        f"independent draws give {independent:.3f}"
    )
    return (gaps[-1], optimum), (variances[0], variances[-1], independent)


if __name__ == "__main__":
    main()
