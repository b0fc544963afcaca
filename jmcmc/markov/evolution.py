"""Distributions after a finite time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jmcmc.core.arrays import AnyArray, any_in_batch, is_traced, matmul, namespace, replace, spoil
from jmcmc.core.lasting import LastingJvp
from jmcmc.markov import checks
from jmcmc.markov.chain import Chain, DenseChain, PerState

# Nested loops of this length hold the checkpoints that let a traced count run backwards.
_RADIX, _DEPTH = 32, 4
MAX_SPARSE_STEPS = _RADIX**_DEPTH
_JUMPS_PER_SPARSE_STEP = 16
_MAX_HALVINGS = 100


def distribution(P: Any, initial: Any, steps: Any) -> Float[Array, "*steps n"]:
    """The distribution after ``steps`` steps, or after that much time for ``Rates``.

    ``initial`` is a state or a distribution. An array of ``steps`` gives one row for each.
    """
    chain = checks.read(P, initial=initial)
    return evolve(chain, checks.read_initial("initial", initial, chain), steps)


def evolve(chain: Chain, initial: PerState, steps: Any) -> Array:
    steps, is_valid = _read_steps(steps, chain)
    size, longest = chain.num_states, None if is_traced(steps) else steps.max(initial=0)
    checks.require_room("distribution", steps.size, size, "Ask for fewer steps at a time.")
    # A product of matrices runs about ten times faster, for each entry, than one with a vector.
    is_short = longest is not None and not chain.is_continuous and longest <= size
    if (is_dense := isinstance(chain, DenseChain)) and not is_short:
        if chain.is_continuous:
            return flow_by_squaring(chain, initial, steps, is_valid)
        return _square(chain, initial, _binary_digits(steps, longest), is_valid)
    if not chain.is_continuous:
        steps = namespace(steps).minimum(steps, 2**30)  # Still refused, but it fits in 32 bits.
    is_widened = chain.dtype == np.float32 and not is_traced(chain, initial, steps)
    step_through = _step_in_float64 if is_widened and not is_dense else _step_through
    result = step_through(chain, initial, steps, is_valid)
    if checks.has_failed(result):
        raise ValueError(
            f"A sparse chain takes one product for each step, so the limit is {MAX_SPARSE_STEPS:,} "
            f"steps, or {_JUMPS_PER_SPARSE_STEP} times as many jumps at the fastest rate, but "
            f"steps is {longest}. Use limiting(P, initial), or pass P dense."
        )
    return result


def _read_steps(steps: Any, chain: Chain) -> tuple[AnyArray, AnyArray]:
    steps = jnp.asarray(steps) if is_traced(steps) else np.asarray(steps)
    if steps.dtype.kind not in "iuf":
        raise TypeError(f"steps must hold real numbers below 2**63, but it is {steps!r:.80}.")
    xp = namespace(steps)
    if chain.is_continuous:
        steps = steps.astype(chain.dtype)
        is_valid = (steps >= 0) & (steps < np.inf)
    else:
        whole = np.dtype(np.int64) if xp is np else jax.dtypes.canonicalize_dtype(int)
        is_valid = (
            (steps >= 0) & (steps == xp.round(steps)) & (steps < 2.0 ** (8 * whole.itemsize - 1))
        )
        steps = xp.where(is_valid, steps, 0).astype(whole)
    if xp is np and not is_valid.all():
        kind = "a finite time" if chain.is_continuous else "a whole number below 2**63"
        raise ValueError(f"steps must be {kind}, and not negative. For the limit, use limiting.")
    return xp.where(is_valid, steps, 0), is_valid


def _binary_digits(steps: AnyArray, longest: Any) -> AnyArray:
    count = 8 * steps.dtype.itemsize - 1
    if longest is not None:
        count = min(count, 16 * (1 + int(longest).bit_length() // 16))
    return steps >> np.arange(count, dtype=steps.dtype).reshape(-1, *[1] * steps.ndim) & 1 > 0


def normalised(mass: Array) -> Array:
    """Without this, rounding in the total would grow with the number of steps."""
    return mass / lax.stop_gradient(mass.sum(-1, keepdims=True))


def jump_rate(chain: Chain) -> Array:
    fastest = lax.stop_gradient(chain.sum_out(chain.weights).max())
    return jnp.where(fastest > 0, fastest, 1)


def _mover(chain: Chain) -> Callable[[Array], Array]:
    """One step. In continuous time it is one tick of a clock that outruns every state."""
    if not chain.is_continuous:
        # Over many steps, a row that sums to a little more than 1 would gather mass.
        totals = lax.stop_gradient(chain.sum_out(chain.values))
        weights, staying = chain.weights / chain.at_source(totals), chain.staying / totals
    else:
        weights = chain.weights / jump_rate(chain)
        staying = 1 - chain.sum_out(weights)
    carry = chain.carrier(weights)
    return lambda mass: carry(mass) + mass * staying


def _flow(move: Callable[[Array], Array], mass: Array, ticks: Array, most: int) -> Array:
    """A Poisson number of moves, of mean ``ticks``, which is at most ``most``."""

    def add_term(carry: tuple[Array, Array], count: Array) -> tuple[tuple[Array, Array], None]:
        term = move(carry[0]) * (ticks / count)
        return (term, carry[1] + term), None

    counts = jnp.arange(1, most + 9 * math.isqrt(most) + 11, dtype=mass.dtype)
    first = mass * jnp.exp(-ticks)
    return normalised(lax.scan(jax.checkpoint(add_term), (first, first), counts)[0][1])


def compose(left: Array, right: Array) -> Array:
    return normalised(matmul(left, right))


def one_step(chain: Chain, ticks: Any = None) -> Float[Array, "n n"]:
    if ticks is None and isinstance(chain, DenseChain):
        return chain.weights + jnp.diag(chain.staying)
    move, identity = jax.vmap(_mover(chain)), jnp.eye(chain.num_states, dtype=chain.dtype)
    return move(identity) if ticks is None else _flow(move, identity, ticks, 1)


def _when(is_needed: Array, change: Callable[[Array], Array], value: Array) -> Array:
    return lax.cond(
        any_in_batch(is_needed), lambda: jnp.where(is_needed, change(value), value), lambda: value
    )


@jax.jit
def _square(chain: Chain, initial: PerState, digits: Array, is_valid: Array) -> Array:
    def apply(carry: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[Any, None]:
        (mass, power), (digit, has_more) = carry, step
        mass = jnp.where(digit[..., None], compose(mass, power), mass)
        return (mass, _when(has_more, lambda power: compose(power, power), power)), None

    is_used = digits.reshape(len(digits), is_valid.size).any(1)
    has_more = is_used.sum() > jnp.cumsum(is_used)
    start = jnp.broadcast_to(initial, (*digits.shape[1:], len(initial))), one_step(chain)
    mass = lax.scan(apply, start, (digits, has_more))[0][0]
    return spoil(mass, chain.is_valid & is_valid[..., None])


@jax.jit
def flow_by_squaring(chain: Chain, initial: PerState, times: Array, is_valid: Array) -> Array:
    def at(time: Array) -> PerState:
        ticks = time * jump_rate(chain)
        halvings = jnp.maximum(jnp.frexp(lax.stop_gradient(ticks))[1], 0)

        def square(power: Array, done: Array) -> tuple[Array, None]:
            return _when(done < halvings, lambda power: compose(power, power), power), None

        power = one_step(chain, ticks * jnp.ldexp(jnp.ones_like(ticks), -halvings))
        power, _ = lax.scan(square, power, jnp.arange(_MAX_HALVINGS))
        return spoil(matmul(initial, power), halvings <= _MAX_HALVINGS)

    mass = lax.map(at, times.ravel()).reshape(times.shape + initial.shape)
    return spoil(mass, chain.is_valid & is_valid[..., None])


@jax.jit
def _step_through(chain: Chain, initial: PerState, times: Array, is_valid: Array) -> Array:
    order = jnp.argsort(times.ravel())
    gaps = jnp.diff(times.ravel()[order], prepend=jnp.zeros(1, times.dtype))
    counts, ticks = gaps, jnp.zeros(gaps.shape, chain.dtype)
    if chain.is_continuous:
        ticks = gaps * jump_rate(chain)
        counts = lax.stop_gradient(ticks // _JUMPS_PER_SPARSE_STEP + 1)
        ticks /= counts
    is_feasible = (counts <= MAX_SPARSE_STEPS).all()

    def advance(mass: PerState, leg: tuple[Array, Array]) -> tuple[PerState, PerState]:
        return (_advance(chain, mass, *leg),) * 2

    counts = jnp.where(is_feasible, counts, 0).astype(np.int32)
    rows = lax.scan(advance, jnp.asarray(initial), (ticks, counts))[1][jnp.argsort(order)]
    mass = rows.reshape(*times.shape, len(initial))
    return spoil(mass, chain.is_valid & is_feasible & is_valid[..., None])


def _step_in_float64(chain: Chain, initial: PerState, times: Array, is_valid: Array) -> Array:
    """In float32 a leak of 1e-8 rounds away at each step, though a million of them add up."""
    with jax.core.eval_context(), jax.enable_x64():
        wide = replace(chain, values=np.asarray(chain.values, np.float64))
        times = times.astype(np.float64) if chain.is_continuous else times
        mass = _step_through(wide, np.asarray(initial, np.float64), times, is_valid)
        return mass.astype(np.float32)


def _stepper(chain: Chain, ticks: Array) -> Callable[[PerState], PerState]:
    move = _mover(chain)
    if chain.is_continuous:
        return lambda mass: _flow(move, mass, ticks, _JUMPS_PER_SPARSE_STEP)
    return lambda mass: normalised(move(mass))


@LastingJvp
def _advance(chain: Chain, mass: PerState, ticks: Array, count: Array) -> PerState:
    step = _stepper(chain, ticks)
    return lax.fori_loop(jnp.int32(0), count, lambda _, mass: step(mass), mass)


@_advance.defjvp
def _advance_jvp(primals: tuple, tangents: tuple) -> tuple[PerState, PerState]:
    def advance(chain: Chain, mass: PerState, ticks: Array) -> PerState:
        return _repeat(_stepper(chain, ticks), _DEPTH, primals[3], mass)

    return jax.jvp(advance, primals[:3], tangents[:3])


def _repeat(step: Callable, depth: int, count: Array, mass: PerState) -> PerState:
    """``count`` steps by loops of fixed length, which reverse mode can run in little memory."""
    if depth == 0:
        return step(mass)

    @jax.checkpoint
    def block(mass: PerState, left: Array) -> tuple[PerState, None]:
        return _when(left > 0, partial(_repeat, step, depth - 1, left), mass), None

    left = count - _RADIX ** (depth - 1) * np.arange(_RADIX, dtype=np.int32)
    return lax.scan(block, mass, left)[0]
