"""How fast a chain approaches equilibrium, in total variation."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jmcmc.core.arrays import is_traced, spoil, to_host
from jmcmc.core.inputs import as_float_array
from jmcmc.core.lasting import LastingJvp
from jmcmc.markov import checks
from jmcmc.markov.chain import Chain, PerState
from jmcmc.markov.equilibrium import stationary_of
from jmcmc.markov.evolution import (
    compose,
    evolve,
    flow_by_squaring,
    jump_rate,
    normalised,
    one_step,
)

_MAX_STATES = 4_096


def total_variation(P: Any, initial: Any, steps: Any) -> Float[Array, "*steps"]:
    """The distance of ``distribution(P, initial, steps)`` from the stationary distribution."""
    chain = checks.read(P, initial=initial)
    initial = checks.read_initial("initial", initial, chain)
    return _distance(evolve(chain, initial, steps), stationary_of(chain))


def mixing_time(P: Any, epsilon: Any = 0.25) -> Float[Array, ""]:
    """The first time at which every start is within ``epsilon`` of π in total variation.

    The result is floating, since it can be huge, and is infinite if that time never comes.
    """
    chain, epsilon = checks.read(P), to_host(as_float_array("epsilon", epsilon))
    if chain.num_states > _MAX_STATES:
        raise ValueError(
            f"mixing_time follows every start at once, so its limit is {_MAX_STATES:,} "
            f"states, but P has {chain.num_states:,}. Use total_variation or spectral_gap."
        )
    least = 100 * np.finfo(chain.dtype).eps
    if epsilon.ndim or not (is_traced(epsilon) or least <= epsilon < 1):
        raise ValueError(
            f"epsilon must be one number below 1, and in {chain.dtype} at least {least:.2g}, but "
            f"it is {epsilon}."
        )
    problem = chain, stationary_of(chain), epsilon.astype(chain.dtype)
    time = _mixing_time(*lax.stop_gradient(problem))
    if chain.is_continuous:
        time = _crossing(*problem, time)
    return spoil(time, (least <= epsilon) & (epsilon < 1)) if is_traced(epsilon) else time


@jax.jit
def _distance(mass: Array, limit: PerState) -> Array:
    return abs(mass - limit).sum(-1) / 2


@jax.jit
def _mixing_time(chain: Chain, limit: PerState, epsilon: Array) -> Array:
    """Find the last time that is too early, one binary digit at a time from the highest."""
    limits = np.finfo(chain.dtype)
    ticks = jnp.asarray(limits.eps, chain.dtype) if chain.is_continuous else None
    unit = 1 if ticks is None else ticks / jump_rate(chain)
    first = normalised(one_step(chain, ticks))

    def is_early(power: Array) -> Array:
        return _distance(power, limit).max() > epsilon

    def add_digit(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        time, _, reached = carry

        def double(leap: tuple[Array, ...]) -> tuple[Array, ...]:
            length, _, power, ahead = leap
            power = compose(power, power)
            return jnp.maximum(2 * length, unit), ahead, power, compose(reached, power)

        def can_double(leap: tuple[Array, ...]) -> Array:
            return is_early(leap[3]) & (leap[0] < np.inf)

        start: tuple[Array, ...] = jnp.zeros_like(time), reached, first, compose(reached, first)
        length, reached, *_ = lax.while_loop(can_double, double, start)
        return time + length, length, reached

    identity, zero = jnp.eye(chain.num_states, dtype=chain.dtype), jnp.zeros((), chain.dtype)
    outset: tuple[Array, ...] = zero, zero + 1, identity
    time, *_ = lax.while_loop(lambda carry: carry[1] > limits.eps * carry[0], add_digit, outset)
    return jnp.where(is_early(identity), time + unit, 0) + 0 * limit.sum()


@LastingJvp
def _crossing(chain: Chain, limit: PerState, epsilon: Array, time: Array) -> Array:
    """``time``, at which the worst distance equals ``epsilon``, as a function of the rest."""
    return time


@_crossing.defjvp
def _crossing_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    def excess(time: Array, chain: Chain, limit: PerState, epsilon: Array) -> Array:
        starts = jnp.eye(chain.num_states, dtype=chain.dtype)
        return _distance(flow_by_squaring(chain, starts, time, np.True_), limit).max() - epsilon

    time = _crossing(*primals)
    slope = jax.jacfwd(excess)(time, *primals[:3])
    change = jax.jvp(partial(excess, time), primals[:3], tangents[:3])[1]
    return time, -change / jnp.where(time == 0, np.inf, slope)
