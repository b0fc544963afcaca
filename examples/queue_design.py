"""Choose a queue's service rates by gradient descent on its exact long-run cost.

Each customer present costs 1 per unit of time, and serving at rate μ costs ``PRICE`` μ². A server
that may change its pace with the length of the queue does better than one that may not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jmcmc import markov

ARRIVAL_RATE = 1.0
PRICE = 0.5


class Design(NamedTuple):
    service_rates: jax.Array
    """With 1, 2, … customers present."""
    cost: jax.Array


def queue(service_rates):
    """The number of customers present. Those who find the room full go away."""
    arrivals = jnp.full_like(service_rates, ARRIVAL_RATE)
    moves = jnp.diag(arrivals, 1) + jnp.diag(service_rates, -1)
    return markov.Rates(moves - jnp.diag(moves.sum(1)))


def running_cost(service_rates):
    """For each number of customers. An idle server is free."""
    return jnp.arange(len(service_rates) + 1) + PRICE * jnp.insert(service_rates, 0, 0) ** 2


def long_run_cost(service_rates):
    return markov.stationary(queue(service_rates)) @ running_cost(service_rates)


def design(capacity, is_steady, num_steps):
    """The best rates, which are all equal if ``is_steady``."""

    def rates_of(log_rates):
        return jnp.exp(jnp.where(is_steady, log_rates.mean(), log_rates))

    # A long queue is so rare that its gradient is tiny. It is still right to its last digits, so
    # following only its sign tunes every rate at the same pace.
    optimizer = optax.sign_sgd(optax.exponential_decay(0.2, num_steps, 1e-4))

    def step(carry, _):
        log_rates, state = carry
        cost, gradient = jax.value_and_grad(lambda x: long_run_cost(rates_of(x)))(log_rates)
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(log_rates, updates), state), Design(rates_of(log_rates), cost)

    start = jnp.full(capacity, np.log(3 * ARRIVAL_RATE))
    _, history = jax.lax.scan(step, (start, optimizer.init(start)), length=num_steps)
    return jax.tree.map(lambda column: column[-1], history)


def main(capacity=30, num_steps=300):
    solve = jax.jit(design, static_argnums=(0, 2))
    steady, responsive = (solve(capacity, is_steady, num_steps) for is_steady in (True, False))
    print(f"One rate, {steady.service_rates[0]:.3f}, costs {steady.cost:.4f}.")
    print(f"A rate for each length costs {responsive.cost:.4f}:")
    print(np.round(np.asarray(responsive.service_rates), 3))
    return steady, responsive


if __name__ == "__main__":
    main()
