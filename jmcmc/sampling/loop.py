"""The compiled loops that run transitions and store rows. Warm-up and sampling share them.

Both run a phase from transition ``begin``, which may be in the middle of a row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, any_in_batch, select, sum_in_batch
from jmcmc.core.noise import Seed
from jmcmc.core.trees import leading_size
from jmcmc.kernels.base import is_info
from jmcmc.sampling.engine import Chains, Engine, call
from jmcmc.sampling.storage import Storage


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

    def gain(self, time: AnyArray) -> AnyArray:
        return jnp.maximum(self.first_gain / (1 + np.float32(0.25) * time), self.least_gain)


Loop = Callable[[Engine, Seed, Chains, Storage, Phase, AnyArray | None], tuple[Chains, Storage]]


def in_step(
    engine: Engine,
    seed: Seed,
    chains: Chains,
    storage: Storage,
    phase: Phase,
    begin: AnyArray | None,
) -> tuple[Chains, Storage]:
    """All chains take each transition together.

    Under an outer ``vmap``, members have their own lengths and strides, but share the row index:
    otherwise each iteration would copy all of ``storage``.
    """
    stride = 1 if phase.stride is None else phase.stride

    def transition(time: AnyArray, chains: Chains) -> Chains:
        counter, gain = phase.counter + time, phase.gain(time)
        return call(engine.transition, chains.kernel, chains.states, seed, counter, gain)

    def fill(carry: tuple[AnyArray, AnyArray, Chains, Storage]) -> tuple:
        row, time, chains, storage = carry

        def extend(time: AnyArray, earlier: Chains) -> Chains:
            chains = transition(time, earlier)
            return chains._replace(infos=_merged(chains.infos, earlier.infos, time > row * stride))

        if phase.stride is None:
            stop, chains = row + 1, transition(row, chains)
        else:
            stop = jnp.minimum((row + 1) * stride, phase.length)
            chains = lax.fori_loop(time, stop, extend, chains)
        is_complete = stop == (row + 1) * stride
        return row + 1, stop, chains, storage.including(engine, chains, row, is_complete)

    time = np.uint32(0) if begin is None else begin
    row = np.uint32(0) if begin is None else begin // stride
    carry = (row, time, chains, storage)
    return lax.while_loop(lambda carry: any_in_batch(carry[1] < phase.length), fill, carry)[2:]


def staggered(
    engine: Engine,
    seed: Seed,
    chains: Chains,
    storage: Storage,
    phase: Phase,
    begin: AnyArray | None,
) -> tuple[Chains, Storage]:
    """Each chain of a stepwise kernel keeps its own time, and draws what it would draw in step.

    Transitions are extended until half of the batch is ready for its next, so that few chains
    wait, and the cost of starting and storing is shared. While their step size is being tuned,
    the chains of one run still go on together.
    """
    steps, stride = engine.steps, 1 if phase.stride is None else phase.stride
    assert steps is not None

    def advance(carry: tuple[AnyArray, AnyArray, Any, Chains, Storage]) -> tuple:
        times, is_ready, work, chains, storage = carry
        kernel, states, infos = chains
        is_active = times < phase.length

        def is_busy(work: Any) -> AnyArray:
            return is_active & (work.is_growing | ((phase.first_gain > 0) & work.is_growing.any()))

        quota = sum_in_batch(is_active.sum()) // 2
        work = lax.while_loop(
            lambda work: sum_in_batch(is_busy(work).sum()) > quota,
            lambda work: steps.extend(kernel, states, work),
            select(is_ready, steps.begin(kernel, states, seed, phase.counter + times), work),
        )
        is_ready = is_active & ~is_busy(work)
        finished, latest = steps.finish(kernel, states, work)
        kernel = select(is_ready.all(), steps.nudge(kernel, latest, phase.gain(times[0])), kernel)
        latest = _merged(latest, infos, times % stride > 0)
        chains = Chains(kernel, *select(is_ready, (finished, latest), (states, infos)))
        row = jnp.minimum(times, phase.length - 1) // stride
        times += is_ready
        storage = storage.including(engine, chains, row, is_ready & (times % stride == 0))
        return times, is_ready, work, chains, storage

    num_chains = leading_size(chains.states)
    times = jnp.full(num_chains, 0 if begin is None else begin, np.uint32)
    work = jax.eval_shape(steps.begin, chains.kernel, chains.states, seed, times)
    carry = (times, np.ones(num_chains, bool), jax.tree.map(jnp.zeros_like, work), chains, storage)
    return lax.while_loop(
        lambda carry: any_in_batch((carry[0] < phase.length).any()), advance, carry
    )[3:]


def _merged(latest: PyTree, earlier: PyTree, is_same_row: AnyArray) -> PyTree:
    return jax.tree.map(
        lambda new, old: new.including(old, is_same_row) if is_info(new) else new,
        latest,
        earlier,
        is_leaf=is_info,
    )
