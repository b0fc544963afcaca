"""Where chains start."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import AnyArray, is_floating, namespace, to_host
from jmcmc.core.code import Function
from jmcmc.core.inputs import as_array_tree, as_count
from jmcmc.core.staging import stage
from jmcmc.core.target import Target
from jmcmc.core.trees import num_scalars
from jmcmc.sampling.engine import POSITIONS_COUNTER, Started


def initial_positions(
    seed: noise.Seed,
    initial_position: Any,
    num_chains: int | None,
    chain_axis: int | None,
    default_num_chains: Callable[[int], int],
) -> PyTree:
    """One position for each chain, along a leading axis."""
    if num_chains is not None:
        num_chains = as_count("num_chains", num_chains)
    if _is_function(initial_position):
        if chain_axis is not None:
            raise ValueError(
                "chain_axis must be None when initial_position is a function of a key."
            )
        draw = stage(lambda key: _as_position(initial_position(key)), _example_key())
        num_chains = num_chains or default_num_chains(num_scalars(draw.output))
        return to_host(_draw_positions(draw, seed, num_chains))
    position = to_host(_as_position(initial_position))
    xp = namespace(position)
    if chain_axis is None:
        chains = (num_chains or default_num_chains(num_scalars(position)),)
        return jax.tree.map(lambda leaf: xp.broadcast_to(leaf, chains + leaf.shape), position)
    lengths = {
        f"initial_position{jax.tree_util.keystr(path)}": leaf.shape[chain_axis:][:1]
        for path, leaf in jax.tree.leaves_with_path(position)
    }
    (length, *others) = set(lengths.values())
    if others or length in ((), (0,)):
        raise ValueError(
            f"With chain_axis={chain_axis}, every leaf needs one entry for each chain along that "
            f"axis, but their lengths are {lengths}."
        )
    if num_chains not in (None, *length):
        raise ValueError(
            f"num_chains is {num_chains}, but initial_position holds {length[0]} chains. "
            "Leave num_chains out."
        )
    return jax.tree.map(lambda leaf: xp.moveaxis(leaf, chain_axis, 0), position)


def _is_function(value: Any) -> bool:
    """A network is callable too, but it is a position."""
    is_plain = jax.tree_util.all_leaves([value]) or isinstance(value, jax.tree_util.Partial)
    return callable(value) and is_plain


def _as_position(value: Any) -> PyTree:
    # A network's activation functions are leaves, but they are not to be sampled.
    value = jax.tree.map(lambda leaf: Function(leaf) if callable(leaf) else leaf, value)
    position = as_array_tree("initial_position", value)
    if not num_scalars(position):
        raise ValueError(
            f"initial_position must hold at least one number, but it is {value!r:.80}."
        )
    return position


def _example_key() -> jax.Array:
    words: AnyArray = np.zeros(2, np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@partial(jax.jit, static_argnums=2)
def _draw_positions(draw: Callable[..., PyTree], seed: noise.Seed, num_chains: int) -> PyTree:
    return jax.vmap(draw)(noise.keys(seed, POSITIONS_COUNTER, np.arange(num_chains)))


def explain_invalid(started: Started, positions: PyTree, target: Target) -> str:
    """Why the first invalid chain cannot start. All values must be concrete."""
    invalid = np.flatnonzero(~started.is_valid)
    chain, others = invalid[0], len(invalid) - 1
    where = f"chain {chain}" + (f" (and {others} more)" if others else "")
    leaves = jax.tree.leaves_with_path(to_host(positions))
    for (path, leaf), support in zip(leaves, to_host(target.supports), strict=True):
        name, value = f"position{jax.tree_util.keystr(path)}", leaf[chain]
        shown = np.array2string(np.asarray(value), threshold=8)
        if is_floating(value) and not np.isfinite(value).all():
            return f"The start of {where} is not finite: {name} is {shown}."
        if not np.all(support.contains(value)):
            return (
                f"The start of {where} is outside its support: {name} is {shown}. Give a "
                "constrained value that is not on the boundary."
            )
    for requirement in started.requirements:
        if np.isfinite(started.logdensity[chain]) and not requirement.is_met[chain].all():
            return f"The kernel cannot start {where}. {requirement.message}"
    return (
        f"The log density is {started.logdensity[chain]} at the start of {where}. Start where it "
        "is finite, declare bounds with support, and check the data for NaN."
    )
