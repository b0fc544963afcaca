"""Simulating paths of a chain."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jmcmc.core import guard, noise
from jmcmc.core.arrays import (
    AnyArray,
    is_floating,
    is_traced,
    replace,
    spoil,
    to_host,
    without_derivative,
)
from jmcmc.core.inputs import as_array, as_count, as_key
from jmcmc.markov import checks
from jmcmc.markov.chain import Chain, SparseChain, are_states, as_states
from jmcmc.variates import alias

_DRAWS_AT_ONCE, _PATHS_AT_ONCE = 2**15, 2**9
# Beyond this a lone path waits for memory, and a branch lets the CPU fetch ahead.
_STATES_IN_CACHE = 200


class _Mover(NamedTuple):
    move: Callable[[Array, Any], Array]
    """The next state, given the present one and what ``prepare`` made of 64 random bits."""
    prepare: Callable[[alias.Words], Any] = tuple
    """The part of a move that needs no state, and so is done for many steps at once."""


class JumpPath(NamedTuple):
    """A path in continuous time, which enters ``states[k]`` at ``times[k]``.

    After absorption the state repeats, and the times are infinite.
    """

    states: Int[Array, "*paths length"]
    times: Float[Array, "*paths length"]


def simulate(key: Any, P: Any, start: Any, num_steps: int) -> Any:
    """Paths of shape ``(*start.shape, num_steps + 1)``, the start included.

    ``start`` is a state, an integer array of states, or a floating distribution to draw one state
    from. For ``Rates`` the steps are jumps, and the result is a ``JumpPath``. A path of a bad
    traced chain or start is all −1.
    """
    key, chain = as_key(key), checks.read(P, start=start)
    num_steps = as_count("num_steps", num_steps, 0)
    start = as_array("start", start)
    if is_floating(start) and start.ndim:
        start = checks.read_initial("start", start, chain)
    else:
        start = as_states("start", start, chain.num_states)
    if isinstance(chain, SparseChain) and not is_traced(chain.rows):
        if (np.diff(rows := to_host(chain.rows)) < 0).any():
            chain = _sorted(chain, np.argsort(rows, kind="stable"))
    elif isinstance(chain, SparseChain):
        chain = _sorted(chain, jnp.argsort(chain.rows))
    path = _simulate(key, without_derivative(chain), start, num_steps)
    if not chain.is_continuous:
        return path
    message = "Jump times have no derivative in the rates. Use distribution or hitting_times."
    return path._replace(
        times=guard.refuse_derivative(path.times, guard.sensitivity(chain), message)
    )


def _sorted(chain: SparseChain, order: AnyArray) -> SparseChain:
    return replace(
        chain, rows=chain.rows[order], cols=chain.cols[order], values=chain.values[order]
    )


@partial(jax.jit, static_argnums=3)
def _simulate(key: Array, chain: Chain, start: Array, num_steps: int) -> Any:
    seed, is_valid = noise.seed_of(key), chain.is_valid
    if is_floating(start):
        is_valid &= ~jnp.isnan(start).any()
        start = alias.draw(alias.build(start), noise.threefry(seed, 0, 0)).astype(np.int32)
    is_valid &= are_states(start, chain.num_states)
    lanes = jnp.arange(start.size, dtype=np.uint32).reshape(start.shape)
    mover = _mover(chain, is_lone=start.size == 1)
    states = _walk(mover, seed, start.ravel(), is_valid.ravel(), num_steps)
    states = states.reshape(*start.shape, num_steps + 1)
    if not chain.is_continuous:
        return states
    words = noise.threefry(seed, ~jnp.arange(num_steps, dtype=np.uint32), lanes[..., None])
    exits = chain.sum_out(chain.weights)[states[..., :-1]]
    waits = jnp.where(exits > 0, -jnp.log(noise.uniform(words, chain.dtype)) / exits, np.inf)
    times = jnp.cumsum(jnp.pad(waits, [(0, 0)] * start.ndim + [(1, 0)]), axis=-1)
    times = lax.cummax(times, start.ndim)  # XLA sums in blocks, whose roundings can step back.
    return JumpPath(states, spoil(times, is_valid[..., None]))


def _walk(mover: _Mover, seed: Array, start: Array, is_valid: Array, num_steps: int) -> Array:
    """Fill the paths one tile at a time, so that its random numbers stay in cache."""
    paths = jnp.broadcast_to(jnp.where(is_valid, start, -1)[:, None], (len(start), num_steps + 1))
    if not len(start) or not num_steps:
        return paths
    width = _even_share(len(start), _PATHS_AT_ONCE)
    length = _even_share(num_steps, _DRAWS_AT_ONCE // width)
    tiles_per_path = -(-num_steps // length)

    def step(state: Array, chance: Any) -> tuple[Array, Array]:
        return (mover.move(state, chance),) * 2

    def squeezed(array: Array) -> Array:
        """On scalars, XLA compiles the whole loop over a lone path into one kernel."""
        return array[..., 0] if width == 1 else array

    def fill(tile: Array, paths: Array) -> Array:
        # The last tiles overlap earlier ones. Numbers depend only on path and time, so they agree.
        first = jnp.minimum(tile // tiles_per_path * width, len(start) - width)
        time = jnp.minimum(tile % tiles_per_path * length, num_steps - length)
        state = lax.dynamic_slice(paths, (first, time), (width, 1))[:, 0]
        counters = (time + 1 + jnp.arange(length))[:, None], first + jnp.arange(width)
        chances = mover.prepare(noise.threefry(seed, *counters))
        inputs = jax.tree.map(squeezed, (jnp.maximum(state, 0), chances))
        states = lax.scan(step, *inputs)[1].reshape(length, width)
        states = jnp.where(lax.dynamic_slice(is_valid, (first,), (width,)), states, -1)
        return lax.dynamic_update_slice(paths, states.T, (first, time + 1))

    return lax.fori_loop(0, -(-len(start) // width) * tiles_per_path, fill, paths)


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts, of at most ``most`` each, that cover ``count``."""
    return math.ceil(count / math.ceil(count / most))


def _mover(chain: Chain, is_lone: bool) -> _Mover:
    weights = jnp.maximum(chain.weights if chain.is_continuous else chain.values, 0)
    is_absorbing = chain.sum_out(weights) == 0
    if not isinstance(chain, SparseChain):
        table = alias.build(weights + jnp.diag(is_absorbing) if chain.is_continuous else weights)
        if not is_lone or chain.num_states > _STATES_IN_CACHE:
            return _Mover(lambda state, words: alias.draw(table, words, (state,)))
        locate = partial(alias.locate, num_columns=chain.num_states, dtype=table.threshold.dtype)
        return _Mover(partial(alias.pick_by_masks, table), locate)
    if not len(weights):
        return _Mover(lambda state, words: state)
    if not chain.is_continuous:  # Repeated loops may be of either sign.
        loops = chain.sum_out(jnp.where(chain.is_loop, weights, 0))
        share = jnp.maximum(chain.diagonal, 0) / jnp.where(loops > 0, loops, 1)
        weights *= jnp.where(chain.is_loop, chain.at_source(share), 1)
    lengths = chain.sum_out(jnp.ones_like(chain.rows))
    starts = jnp.cumsum(lengths, dtype=np.int32) - lengths
    table = alias.build_ragged(weights, chain.rows, starts, lengths)
    aliases = chain.cols[table.alias]

    def move(state: Array, words: alias.Words) -> Array:
        column, height = alias.locate(words, lengths[state], table.threshold.dtype)
        entry = starts[state] + column
        moved = jnp.where(height <= table.threshold[entry], chain.cols[entry], aliases[entry])
        return jnp.where(is_absorbing[state], state, moved) if chain.is_continuous else moved

    return _Mover(move)
