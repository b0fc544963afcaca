"""A diagonal change of basis in which a chain's slowest eigenvalues are well conditioned.

A drift over n states makes them exponentially sensitive to rounding. It vanishes once each state's
rates in and out have equal sums (Osborne, 1960), which is when the sum of all rates is least.
LAPACK's own balancing looks at one state at a time, and misses a drift that is spread evenly.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcmc.core.arrays import replace
from jmcmc.markov import dense, graph, linear
from jmcmc.markov.chain import Chain, Mask, PerEdge, PerState, SparseChain

_MAX_STEPS = 200


def log_scale(chain: Chain) -> PerState:
    """The s for which ``rates[i, j] * exp(s[i] - s[j])`` is balanced within each class."""
    root = graph.find_classes(chain).root
    is_within = chain.at_source(root) == chain.at_target(root)
    log_rates = jnp.log(jnp.where(is_within, chain.weights, 0))

    def newton_step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, scale, _ = carry
        rates = jnp.exp(log_rates - chain.differences(scale))
        is_root = root == chain.states
        surplus = jnp.where(is_root, 0, chain.sum_in(rates) - chain.sum_out(rates))
        step = _undirected_potential(chain, rates, is_root, surplus)
        # Damped by the fastest growth of any rate, a step always lowers a sum of exponentials.
        growth = jnp.where(rates > 0, -chain.differences(step), 0).max(initial=1e-6)
        step = jnp.where(jnp.isfinite(step).all(), step * jnp.log1p(growth) / growth, 0)
        return count + 1, scale + step, jnp.ptp(step)

    zeros = jnp.zeros(chain.num_states, chain.dtype)
    start: tuple[Array, ...] = jnp.int32(0), zeros, zeros[0] + 1
    _, scale, _ = lax.while_loop(
        lambda carry: (carry[0] < _MAX_STEPS) & (carry[2] > 0.1), newton_step, start
    )
    return _aligned(chain, scale, root, ~is_within & (chain.values > 0))


def rescaled(matrix: Array, log_scale: PerState) -> Array:
    """``matrix`` in that basis. The derivative in a far entry of 0 is capped, to stay finite."""
    most = np.log(np.finfo(matrix.dtype).max) * jnp.where(matrix == 0, 0.5, 0.99)
    return matrix * jnp.exp(jnp.minimum(log_scale[:, None] - log_scale, most))


def _undirected_potential(
    chain: Chain, rates: PerEdge, is_root: Mask, source: PerState
) -> PerState:
    if not isinstance(chain, SparseChain):
        return dense.potential_without_tiles(rates + rates.T, is_root, source)
    rows, cols = jnp.append(chain.rows, chain.cols), jnp.append(chain.cols, chain.rows)
    both_ways = replace(chain, rows=rows, cols=cols, values=jnp.tile(rates, 2))
    return linear.solver_of(both_ways, is_root).potential(source)


def _aligned(chain: Chain, scale: PerState, root: graph.Labels, is_between: PerEdge) -> PerState:
    """Shift whole classes until no rate from one to another is magnified."""
    entered = jnp.broadcast_to(chain.at_target(root), is_between.shape).ravel()

    def shift(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        excess = jnp.where(is_between, -chain.differences(carry[0]), 0).ravel()
        shortfall = jnp.maximum(jax.ops.segment_max(excess, entered, len(root)), 0)
        return carry[0] + shortfall[root], shortfall.max() > 1

    return lax.while_loop(lambda carry: carry[1], shift, (scale, jnp.bool(True)))[0]
