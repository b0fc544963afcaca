"""Derivatives that are vetted as they are taken, where only the numbers can tell if they are right.

The search for faults runs inside a derivative rule. So values pay nothing for it, and it knows
which parameters each order of derivative is taken in.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_traced
from jmcmc.core.guard import NotDifferentiableError
from jmcmc.core.lasting import LastingJvp

Mask = tuple[bool, ...]
"""For each leaf of a pytree, whether it is being differentiated."""

FindFaults = Callable[[PyTree, tuple[Mask, ...]], dict[str, AnyArray]]
"""Given the parameters and each derivative's mask, whether the last has a fault, by its message.
It must be hashable, and equal from call to call."""


def vetted_zero(find_faults: FindFaults, parameters: PyTree) -> AnyArray:
    """Zero. A derivative in ``parameters`` that has a fault raises, or under tracing is NaN."""
    return _zero(find_faults, (), parameters) if is_traced(parameters) else np.zeros((), np.float32)


@partial(LastingJvp, num_static=2)
def _zero(find_faults: FindFaults, earlier: tuple[Mask, ...], parameters: PyTree) -> Array:
    return jnp.zeros((), np.float32)


@partial(_zero.defjvp, symbolic_zeros=True)
def _zero_jvp(
    find_faults: FindFaults, earlier: tuple[Mask, ...], primals: Any, tangents: Any
) -> tuple[Array, Array]:
    leaves = jax.tree.leaves(tangents)
    masks = (*earlier, tuple(not isinstance(leaf, SymbolicZero) for leaf in leaves))
    faults = find_faults(jax.lax.stop_gradient(primals[0]), masks)
    for message, is_found in faults.items():
        if not is_traced(is_found) and is_found:
            raise NotDifferentiableError(message)
    moves = [leaf for leaf, is_moving in zip(leaves, masks[-1], strict=True) if is_moving]
    rate = _zero(find_faults, masks, *primals)  # The next derivative runs this rule on it.
    return _zero(find_faults, earlier, *primals), _tangent([*faults.values()], rate, moves)


@jax.jit
def _tangent(faults: list[Array], rate: Array, moves: list[Array]) -> Array:
    total = sum(jnp.sum(move).astype(np.float32) for move in moves)
    return total * (rate * jnp.where(jnp.array(faults).any(), np.nan, 1))
