"""Refusing the derivatives of an expectation that reweighting would get wrong.

The search runs inside a derivative rule. So values pay nothing for it, and it knows which
parameters each order of derivative is taken in.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_floating, is_traced
from jmcmc.core.guard import NotDifferentiableError, sensitivity
from jmcmc.core.lasting import LastingJvp
from jmcmc.learning.integrand import Integrand
from jmcmc.learning.jumps import moving_jumps
from jmcmc.learning.nudges import Mask
from jmcmc.learning.walls import has_moving_wall

_WALL = (
    "The log density drops to -inf or NaN at a wall that moves with what is being differentiated, "
    "so the gradient would miss the mass that crosses it. Declare the bound with support, as in "
    "support=jmcmc.support.interval(0, theta), or change variables so that the wall stands still."
)
_JUMP = (
    "{name} jumps at a place that moves with what is being differentiated, so the gradient would "
    "miss the mass that crosses it. Smooth the step, as with a sigmoid, or change variables so "
    "that it stands still. A bound in support that moves carries every step along with it."
)
_KINK = (
    "{name} has a kink at a place that moves with what is being differentiated, so a derivative "
    "of order {order} would miss the mass that crosses it. Lower orders are right. Smooth the "
    "kink, as with softplus for relu, or take finite differences of the order below."
)


def validity(integrand: Integrand, draws: PyTree, is_thorough: bool = False) -> AnyArray:
    """The number 1. Where a derivative would be wrong, this one's raises, or if traced is NaN."""
    is_continuous = any(is_floating(leaf) and leaf.size for leaf in jax.tree.leaves(draws))
    if is_continuous and is_traced(integrand):
        return _one((), is_thorough, sensitivity(integrand), integrand, draws)
    return np.ones((), np.float32)


@partial(LastingJvp, num_static=2)
def _one(
    earlier: tuple[Mask, ...], is_thorough: bool, token: Array, integrand: Integrand, draws: PyTree
) -> Array:
    """``earlier`` has the parameters of each derivative that was taken before."""
    return jnp.ones_like(token)


@partial(_one.defjvp, symbolic_zeros=True)
def _one_jvp(
    earlier: tuple[Mask, ...], is_thorough: bool, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    one = _one(earlier, is_thorough, *primals)
    mask = tuple(not isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[1]))
    if not any(mask):
        return one, jnp.zeros_like(one)
    masks = (*earlier, mask)
    integrand, draws = lax.stop_gradient(primals[1:])
    faults = _faults(integrand, draws, masks, is_thorough)
    for message, is_found in faults.items():
        if not is_traced(is_found) and is_found:
            raise NotDifferentiableError(message)
    # The next derivative runs this rule again, for one order more.
    return one, tangents[0] * _zero_unless([*faults.values()], _one(masks, is_thorough, *primals))


@jax.jit
def _zero_unless(faults: list[Array], one: Array) -> Array:
    return one * jnp.where(jnp.array(faults).any(), np.nan, 0)


def _faults(
    integrand: Integrand, draws: PyTree, masks: tuple[Mask, ...], is_thorough: bool
) -> dict[str, Array]:
    """Whether each was found, by its message."""
    faults, order, target = {}, len(masks), integrand.target
    of_target = masks[-1][: len(jax.tree.leaves(target))]
    if order == 1 and any(of_target) and target.is_exact:
        faults[_WALL] = has_moving_wall(target, draws, of_target)
    for name, is_found in moving_jumps(integrand, draws, masks, is_thorough).items():
        faults[(_JUMP if order == 1 else _KINK).format(name=name, order=order)] = is_found
    return faults
