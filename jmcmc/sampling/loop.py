"""The compiled loop that runs transitions and stores rows. Warm-up and sampling share it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, any_in_batch, namespace
from jmcmc.core.noise import Seed
from jmcmc.kernels.base import is_info
from jmcmc.sampling.engine import Chains, Engine, Row, call


class Phase(NamedTuple):
    """A run of transitions with one stride: a window of warm-up, or the draws."""

    counter: AnyArray
    """That of its first transition."""
    length: AnyArray
    stride: AnyArray | None
    """Transitions in a row. ``None`` is one, and spares compiled code an inner loop."""
    first_gain: AnyArray = np.float32(0)
    least_gain: AnyArray = np.float32(0)
    """Nudges fade from ``first_gain`` like 1 / t, down to this."""


class Storage(NamedTuple):
    """Rows on the second axis of each leaf. Rows past the end overwrite the last."""

    draws: Row | None
    window: Row | None


def rows_of(engine: Engine, chains: Chains) -> Storage:
    observed = engine.observe(chains.states, chains.infos)
    positions = chains.states.position
    values = positions if engine.record is None else jax.vmap(engine.record)(positions)
    return Storage(Row(values, observed.logdensity, chains.infos), observed)


@jax.jit
def _probe(engine: Engine, kernel: PyTree, states: PyTree, seed: Seed) -> Storage:
    chains = call(engine.transition, kernel, states, seed, np.uint32(0), np.float32(0))
    return rows_of(engine, chains)


def row_shapes(engine: Engine, kernel: PyTree, states: PyTree, seed: Seed) -> Storage:
    return _probe.eval_shape(engine, kernel, states, seed)


def allocate(row: PyTree, num_rows: int | None, like: AnyArray) -> PyTree:
    """Zeros in the namespace of ``like``: one row, or with ``num_rows`` that many."""
    xp, rows = namespace(like), () if num_rows is None else (num_rows,)
    return jax.tree.map(
        lambda leaf: xp.zeros(leaf.shape[:1] + rows + leaf.shape[1:], leaf.dtype), row
    )


def advance(
    engine: Engine,
    seed: Seed,
    chains: Chains,
    storage: Storage,
    phase: Phase,
    begin: AnyArray | None,
) -> tuple[Chains, Storage]:
    """Run the phase from transition ``begin``, which may be in the middle of a row.

    Under an outer ``vmap``, members have their own lengths and strides, but share the row index:
    otherwise each iteration would copy all of ``storage``.
    """
    stride = 1 if phase.stride is None else phase.stride

    def transition(time: AnyArray, chains: Chains) -> Chains:
        gain = jnp.maximum(phase.first_gain / (1 + np.float32(0.25) * time), phase.least_gain)
        counter = phase.counter + time
        return call(engine.transition, chains.kernel, chains.states, seed, counter, gain)

    def fill(carry: tuple[AnyArray, AnyArray, Chains, Storage]) -> tuple:
        row, time, chains, storage = carry

        def extend(time: AnyArray, earlier: Chains) -> Chains:
            chains = transition(time, earlier)
            infos = jax.tree.map(
                lambda new, old: new.including(old, time > row * stride) if is_info(new) else new,
                chains.infos,
                earlier.infos,
                is_leaf=is_info,
            )
            return chains._replace(infos=infos)

        if phase.stride is None:
            stop, chains = row + 1, transition(row, chains)
        else:
            stop = jnp.minimum((row + 1) * stride, phase.length)
            chains = lax.fori_loop(time, stop, extend, chains)
        return row + 1, stop, chains, _write(storage, rows_of(engine, chains), row)

    time = np.uint32(0) if begin is None else begin
    row = np.uint32(0) if begin is None else begin // stride
    carry = (row, time, chains, storage)
    return lax.while_loop(lambda carry: any_in_batch(carry[1] < phase.length), fill, carry)[2:]


def _write(storage: Storage, rows: Storage, index: AnyArray) -> Storage:
    def write(buffer: AnyArray, value: AnyArray) -> AnyArray:
        return lax.dynamic_update_index_in_dim(buffer, value, index, axis=1)

    parts = zip(storage, rows, strict=True)
    return Storage(*(part and jax.tree.map(write, part, row) for part, row in parts))
