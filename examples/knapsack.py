"""A knapsack packed by simulated annealing: ``python examples/knapsack.py``.

Annealing seeks the best state, not draws, so it drives a kernel by hand instead of by ``sample``.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc


def anneal(key, values, weights, capacity, num_stages):
    """The packing that one chain ends with."""

    def target(beta):
        return lambda packed: jnp.where(
            packed @ weights <= capacity, beta * packed @ values, -np.inf
        )

    # Once the knapsack is nearly full, only exchanges make progress.
    proposals = (jmcmc.proposals.Flip(), jmcmc.proposals.Swap())
    kernel = jmcmc.Gibbs([jmcmc.Metropolis(move, num_moves=len(values)) for move in proposals])

    def stage(state, inputs):
        key, beta = inputs
        # A state may hold its log density, which is stale once the target has changed.
        state = kernel.refresh(target(beta), state, state.position)
        return kernel.step(key, target(beta), state)[0], None

    keys = jax.random.split(key, num_stages + 1)
    betas = np.geomspace(2, 50, num_stages) / values.mean()
    empty = kernel.init(keys[0], target(betas[0]), np.zeros(len(values), bool))
    return jax.lax.scan(stage, empty, (keys[1:], betas))[0].position


def best_value(values, weights, capacity):
    """The exact answer, by dynamic programming."""
    best = np.zeros(capacity + 1, int)
    for value, weight in zip(values, weights, strict=True):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
    return best[-1]


def main(num_items=50, num_chains=64, num_stages=2000):
    values, weights = np.random.default_rng(0).integers(1, 100, (2, num_items))
    capacity = weights.sum() // 3
    run = jax.jit(jax.vmap(lambda key: anneal(key, values, weights, capacity, num_stages)))
    packings = np.asarray(run(jax.random.split(jax.random.key(0), num_chains)))
    best, exact = packings[np.argmax(packings @ values)], best_value(values, weights, capacity)
    print(f"Items {np.flatnonzero(best)} weigh {best @ weights} of {capacity}.")
    print(f"They are worth {best @ values}, and the best possible is {exact}.")
    return best @ values, exact


if __name__ == "__main__":
    main()
