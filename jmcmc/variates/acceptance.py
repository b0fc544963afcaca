"""Acceptance-rejection: propose X from g, and keep it when U ≤ f(X) / (bound · g(X))."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import any_in_batch, is_traced, select, spoil, to_host
from jmcmc.core.guard import refuse_derivative, sensitivity
from jmcmc.core.inputs import as_float_array, as_key
from jmcmc.core.staging import Staged
from jmcmc.variates import batches
from jmcmc.variates.batches import Proposal, Shape

_MAX_BLOCK = 4096
_PATIENCE = 30  # At the least acceptance rate allowed, a run fails to start once in e^30.
_BOUND_TOLERANCE = 1e-5  # A bound typed to six digits passes.
_MAX_ROUNDING = 0.01
_ACCEPT_STEP = (
    "The accept step has no derivative, so its term would be lost. Use jmcmc.expectation, or "
    "variates.inverse_transform. For draws as data, apply jax.lax.stop_gradient to the parameters."
)


class Accepted(eqx.Module):
    """The result of ``rejection``."""

    draws: PyTree
    acceptance_rate: Float[Array, ""]
    num_nan: Int[Array, ""]
    """How many proposals were rejected because a density was NaN."""
    ok: Bool[Array, ""]
    """Whether the bound held and every draw was made. Usable under ``jit``."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.draws, dtype, copy=copy)


class _Tally(NamedTuple):
    num_rounds: Int[Array, ""]
    num_accepted: Int[Array, ""]
    num_nan: Int[Array, ""]
    excess: Float[Array, ""]
    """The most by which a log ratio exceeded the bound, beyond rounding."""
    rounding: Float[Array, ""]
    """The largest rounding error in the log ratio of an accepted proposal."""

    @property
    def is_sound(self) -> Array:
        return (self.excess <= _BOUND_TOLERANCE) & (self.rounding <= _MAX_ROUNDING)


def rejection(
    key: Array,
    logdensity: Callable[[PyTree], Any],
    proposal: Proposal,
    log_bound: Any,
    shape: int | Shape = (),
    *,
    min_acceptance: float = 1e-5,
) -> Accepted:
    """Draw exactly from ``logdensity``, given ``logdensity − proposal.logdensity <= log_bound``.

    Neither density need be normalised. All draws take from one stream of proposals, so the work
    is that of the average draw, not of the unluckiest. A proposal that exceeds the bound, or an
    acceptance rate under ``min_acceptance``, raises; under ``jit``, ``ok`` is false and floating
    draws are NaN. The draws have no derivative, and asking for one raises.

    >>> proposal = jmcmc.proposals.Independent(jax.random.exponential, lambda x: -x)
    >>> rejection(key, lambda x: -x**2 / 2, proposal, 0.5, (1000,)).draws
    """
    key, shape = as_key(key), batches.as_shape(shape)
    draw, proposal_logdensity = batches.stage_proposal(proposal)
    target = batches.stage_logdensity("logdensity", logdensity, draw)
    log_bound = to_host(as_float_array("log_bound", log_bound))
    if log_bound.shape or not (is_traced(log_bound) or np.isfinite(log_bound)):
        raise ValueError(f"log_bound must be one finite number, but it is {log_bound}.")
    if not 0 < min_acceptance <= 1:
        raise ValueError(f"min_acceptance must be in (0, 1], but it is {min_acceptance}.")

    inputs = (target, draw, proposal_logdensity, log_bound)
    result, tally = _accept(key, *inputs, float(min_acceptance), shape)
    result = refuse_derivative(result, sensitivity(inputs), _ACCEPT_STEP)
    if not is_traced(result.ok) and not result.ok:
        raise ValueError(_explain(to_host(tally), log_bound, float(result.acceptance_rate)))
    return result


def _explain(tally: _Tally, log_bound: Array, rate: float) -> str:
    if tally.rounding > _MAX_ROUNDING:
        return (
            f"The log densities are so large that they round by {tally.rounding:.2g}. "
            "Subtract their constants, or use float64."
        )
    if not tally.is_sound:
        return (
            f"log_bound is too small: it is {log_bound:.7g}, but logdensity − proposal.logdensity "
            f"reached {log_bound + tally.excess:.7g}. Raise it to the greatest value of that "
            "difference, or if there is none, use a proposal with heavier tails."
        )
    return (
        f"The acceptance rate is {rate:.2g}, below min_acceptance, and {tally.num_nan} proposals "
        "had a NaN density. Lower log_bound, use a closer proposal, or lower min_acceptance."
    )


@jax.jit(static_argnames="shape")
def _accept(
    key: Array,
    target: Staged,
    draw: Staged,
    proposal_logdensity: Staged,
    log_bound: Array,
    min_acceptance: Array,
    shape: Shape,
) -> tuple[Accepted, _Tally]:
    target, draw, proposal_logdensity, log_bound = lax.stop_gradient(
        (target, draw, proposal_logdensity, log_bound)
    )
    count, seed = math.prod(shape), noise.seed_of(key)
    block = batches.block_size(min(2 * count + 16, _MAX_BLOCK), target, draw)
    lanes = jnp.arange(block, dtype=np.uint32)
    dtype = jnp.result_type(target.output, proposal_logdensity.output, np.float32)

    def is_running(tally: _Tally) -> Array:
        allowed = (tally.num_accepted + _PATIENCE) / min_acceptance / block
        return (tally.num_accepted < count) & (tally.num_rounds < allowed) & tally.is_sound

    def add_round(state: tuple[Array, PyTree, _Tally]) -> tuple[Array, PyTree, _Tally]:
        index, draws, tally = state
        proposed = jax.vmap(draw)(noise.keys(seed, index, lanes))
        log_f, log_g = jax.vmap(target)(proposed), jax.vmap(proposal_logdensity)(proposed)
        log_ratio = (log_f - log_g - log_bound).astype(dtype)
        uniform = noise.uniform(noise.threefry(seed, index, lanes + block), dtype)
        is_accepted = uniform <= jnp.exp(log_ratio)  # On a CPU, a float64 log is not vectorised.
        rounding = jnp.nan_to_num(np.finfo(dtype).eps * (abs(log_f) + abs(log_g)), posinf=0)
        rounding = jnp.where(is_accepted, rounding, 0).astype(dtype)
        excess = jnp.where(is_accepted, log_ratio - 4 * rounding, 0)

        rank = jnp.cumsum(is_accepted, dtype=np.int32)
        slot = jnp.where(is_accepted, tally.num_accepted + rank - 1, count)
        draws = jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), draws, proposed)
        updated = _Tally(
            tally.num_rounds + 1,
            tally.num_accepted + rank[-1],
            tally.num_nan + jnp.isnan(log_ratio).sum(dtype=np.int32),
            jnp.maximum(tally.excess, excess.max()),
            jnp.maximum(tally.rounding, rounding.max()),
        )
        return index + 1, draws, select(is_running(tally), updated, tally)

    empty = jax.tree.map(
        lambda leaf: jnp.zeros((max(count, 1), *leaf.shape), leaf.dtype), draw.output
    )
    start = _Tally(*jnp.zeros(3, np.int32), *jnp.zeros(2, dtype))
    _, draws, tally = lax.while_loop(
        lambda state: any_in_batch(is_running(state[2])), add_round, (jnp.uint32(0), empty, start)
    )
    ok = (tally.num_accepted >= count) & tally.is_sound
    rate = tally.num_accepted.astype(dtype) / tally.num_rounds / block
    draws = batches.reshape(jax.tree.map(lambda leaf: leaf[:count], draws), shape)
    return Accepted(spoil(draws, ok), rate, tally.num_nan, ok), tally
