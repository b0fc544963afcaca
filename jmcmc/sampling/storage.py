"""The buffers that a run fills: its draws, and the latest window of warm-up."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_traced
from jmcmc.core.noise import Seed
from jmcmc.sampling import devices, streaming
from jmcmc.sampling.engine import Chains, Engine, Row, call
from jmcmc.sampling.job import Job, Plan

# A run that stores only moments still keeps this many draws, for its checks.
_CHECKED_DRAWS = 2048
_CHECKED_DRAWS_PER_CHAIN = 4
# Zeros from NumPy need no compilation, but must be copied to the device.
_MAX_COPIED_BYTES = 2**23


class Stream(NamedTuple):
    moments: PyTree[streaming.Moments]
    draws_per_row: AnyArray
    """Each row of the stored draws keeps the last of so many."""


class Storage(NamedTuple):
    """Rows on the second axis of each leaf. Rows past the end overwrite the last."""

    draws: PyTree[Row]
    window: PyTree[Row]
    """Either may be ``None`` in a phase that does not fill it."""
    stream: Stream | None = None

    def including(
        self, engine: Engine, chains: Chains, row: AnyArray, is_complete: AnyArray
    ) -> "Storage":
        """``row`` and ``is_complete`` may differ by chain. An incomplete row is written again."""
        latest, stream, draw_row = _rows_of(engine, chains), self.stream, row
        if stream is not None:
            moments = streaming.including(stream.moments, latest.draws.values, row, is_complete)
            stream, draw_row = stream._replace(moments=moments), row // stream.draws_per_row
        draws = _write(self.draws, latest.draws, draw_row)
        return Storage(draws, _write(self.window, latest.window, row), stream)


def _rows_of(engine: Engine, chains: Chains) -> Storage:
    observed = engine.observe(chains.states, chains.infos)
    values = engine.recorded(chains.states.position)
    return Storage(Row(values, observed.logdensity, chains.infos), observed)


def _write(buffers: Row | None, row: Row | None, index: AnyArray) -> Row | None:
    def write(buffer: AnyArray, value: AnyArray) -> AnyArray:
        if jnp.ndim(index) == 0:
            return lax.dynamic_update_index_in_dim(buffer, value, index, axis=1)
        return jax.vmap(lax.dynamic_update_index_in_dim, (0, 0, 0, None))(buffer, value, index, 0)

    return buffers and jax.tree.map(write, buffers, row)


@jax.jit
def _probe(engine: Engine, kernel: PyTree, states: PyTree, seed: Seed) -> Storage:
    chains = call(engine.transition, kernel, states, seed, np.uint32(0), np.float32(0))
    return _rows_of(engine, chains)


def allocate(plan: Plan, job: Job, states: PyTree) -> tuple[Storage, PyTree]:
    """Empty storage and blank infos, unless they cannot fit in memory."""
    row = _probe.eval_shape(job.engine._replace(begin=None), job.kernel, states, job.seed)
    num_chains = len(row.draws.logdensity)
    draws_per_row, moments, window = 1, None, None
    if not plan.store_draws:
        most_rows = max(_CHECKED_DRAWS // num_chains, _CHECKED_DRAWS_PER_CHAIN)
        draws_per_row = math.ceil(plan.num_draws / most_rows)
        moments = jax.tree.map(streaming.Moments.shaped_like, row.draws.values)
    if job.adaptation is not None:
        window = _repeated(row.window, job.adaptation.schedule(num_chains).rows)
    draws = _repeated(row.draws, math.ceil(plan.num_draws / draws_per_row))

    shapes = (draws, window, moments, row.draws.infos)
    size = devices.num_bytes(shapes)
    devices.require_memory(size, plan.mesh)
    if is_traced(job.seed):
        zeros = devices.divide(jax.tree.map(jnp.zeros_like, shapes), plan.mesh)
    elif size > _MAX_COPIED_BYTES or plan.mesh is not None:
        sharding = devices.by_chain(plan.mesh)
        zeros = jax.tree.map(
            lambda leaf: jnp.zeros(leaf.shape, leaf.dtype, device=sharding), shapes
        )
    else:
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    draws, window, moments, infos = zeros
    stream = Stream(moments, devices.replicate(np.uint32(draws_per_row), plan.mesh))
    return Storage(draws, window, None if plan.store_draws else stream), infos


def _repeated(row: PyTree, num_rows: int) -> PyTree:
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((len(leaf), num_rows, *leaf.shape[1:]), leaf.dtype), row
    )
