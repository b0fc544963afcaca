"""A gradient for any kernel, found by running it with other parameters.

Each chain repeats its transition, on the same random numbers, with the parameters moved at random.
Weighting both by the score of that move gives the gradient of a slightly smoothed objective. Only
``step`` is called, so loops, discrete choices and costs are all seen. The noise grows with the
number of parameters, so a derivative along the path is better where there is one.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import PyTree

from jmcmc.core.target import LogDensity
from jmcmc.kernels.base import Kernel, State
from jmcmc.learning.tuning.batch import Batch, frozen, side_by_side, step_chain
from jmcmc.learning.tuning.moves import costs, has_moved, observed_moves
from jmcmc.learning.tuning.objectives import Moves
from jmcmc.learning.tuning.parameters import split_parameters, tie

_RADIUS = 0.25
_RADIUS_IF_STUCK = 4.0
STUCK_SHARE = 0.03


def trial_moves(
    kernel: Kernel, batch: Batch, advanced: State, report: PyTree, is_tried: PyTree
) -> Moves:
    """Given ``batch.step(kernel)``, and a boolean for each leaf of the parameters."""
    parameters, rest = split_parameters(kernel)
    leaves, structure = jax.tree.flatten(parameters)
    before, num_chains = batch.states.position, len(batch.keys)
    is_stuck = has_moved(before, advanced.position).mean() < STUCK_SHARE
    common_key, *keys = jax.random.split(batch.subkeys(0)[0], 1 + len(leaves))
    # If nothing moves, every scale must shrink at once, which independent trials would never try.
    common = jax.random.normal(common_key, (num_chains, 1))

    shifts, score = [], jnp.zeros(num_chains)
    for key, leaf, is_moved in zip(keys, leaves, jax.tree.leaves(is_tried), strict=True):
        # A matrix adds up a row of its entries, so each moves less.
        row_length = math.prod(leaf.shape[1:])
        radius = jnp.where(is_stuck, _RADIUS_IF_STUCK, _RADIUS / math.sqrt(row_length))
        own = jax.random.normal(key, (num_chains, leaf.size))
        normal = is_moved * jnp.where(is_stuck, common, own)
        shifts.append((radius * normal).astype(leaf.dtype).reshape(num_chains, *leaf.shape))
        score += (normal / radius * (leaf - stop_gradient(leaf)).ravel()).sum(1)

    def step(key: Array, target: LogDensity, state: State, shift: PyTree) -> tuple[State, PyTree]:
        shifted = jax.tree.map(jnp.add, frozen(parameters), shift)
        return step_chain(eqx.combine(shifted, rest), key, target, state)

    tried, tried_report = batch.map(step, tie(structure.unflatten(shifts)))
    return observed_moves(
        side_by_side([before, before]),
        side_by_side([advanced.position, tried.position]),
        # The plain move has a mean score of zero, and cancels most of the other's noise.
        side_by_side([1 - 2 * score, 1 + 2 * score]),
        side_by_side([costs(report, num_chains), costs(tried_report, num_chains)]),
    )
