"""Linear solves on a dense chain, from one GTH factorisation.

Derivatives need the differences h[j] − h[i] of a solution, which inside a well can be 1e-40 of h
itself. They are therefore never found by subtracting: back substitution runs on the differences.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jmcmc.core.arrays import any_in_batch, computed_once, replace, spoil
from jmcmc.markov import checks, gth, wide
from jmcmc.markov.chain import Chain, Mask, PerEdge, PerState
from jmcmc.markov.gth import Square, Vector
from jmcmc.markov.lanes import (
    batch_last,
    diagonal,
    index_like,
    is_written_out,
    loop,
    put,
    take,
    total,
)

_SMALL = 32
# An anchor this much less likely than the likeliest state costs derivatives that many digits.
_LEAST_ANCHOR_SHARE = 1e-2


class _Factors(NamedTuple):
    """The system of ``linear.Solver``, factorised. A small one may have a trailing batch axis."""

    factor: Square
    is_stopped: Mask
    is_sound: Bool[Array, "*batch"]

    @classmethod
    def checked(cls, factor: Square, is_stopped: Mask) -> "_Factors":
        """A rate lost to underflow matters only if the chain runs long enough to have used it."""
        factor = jnp.where(is_stopped[:, None], 0, factor)
        pivots, limits = diagonal(factor), np.finfo(factor.dtype)
        duration = _upper(factor, _lower(factor, jnp.maximum(pivots, 1)))
        is_sound = (duration < limits.eps / limits.tiny) & ((pivots == 0) == is_stopped)
        return cls(factor, is_stopped, total(is_sound, jnp.logical_and))

    def potential(self, source: Float[Array, "n *k"]) -> Float[Array, "n *k"]:
        return spoil(_upper(self.factor, _lower(self.factor, source)), self.is_sound)

    def potential_and_differences(self, source: PerState) -> tuple[PerState, PerEdge]:
        gains = spoil(_lower(self.factor, source), self.is_sound)
        differences = _differences(self._jumps(), gains)
        return differences[-1, :-1], differences[:-1, :-1]

    def occupation(self, source: PerState, flux: PerEdge) -> PerState:
        pairs = jnp.concatenate([-flux, source[:, None]], 1)
        pairs = jnp.concatenate([pairs, jnp.zeros_like(pairs[:1])])
        return spoil(_lower_transposed(self.factor, _reroute(self._jumps(), pairs)), self.is_sound)

    def _jumps(self) -> Float[Array, "n n+1"]:
        """Where each state is first seen among later ones. The last column is the sink."""
        to_sink = _lower(self.factor, self.is_stopped.astype(self.factor.dtype))
        later = jnp.where(index_like(self.factor) < index_like(to_sink), self.factor, 0)
        return jnp.concatenate([later, to_sink[:, None]], 1)


class _SmallSolver(NamedTuple):
    """Factorises anew in each solve: a batch then stays in cache, and stores no factors."""

    values: Square
    is_stopped: Mask

    @property
    def is_sound(self) -> Bool[Array, ""]:
        return _factors(*self).is_sound

    def potential(self, source: Float[Array, "n *k"]) -> Float[Array, "n *k"]:
        if source.ndim > 1:
            return _factors(*self).potential(source)
        return self._solve(_Factors.potential, source)

    def potential_and_differences(self, source: PerState) -> tuple[PerState, PerEdge]:
        return self._solve(_Factors.potential_and_differences, source)

    def occupation(self, source: PerState, flux: PerEdge) -> PerState:
        return self._solve(_Factors.occupation, source, flux)

    def _solve(self, method: Callable[..., Any], *sources: Array) -> Any:
        def kernel(values: Square, is_stopped: Mask, *sources: Array) -> Any:
            return method(_factors(values, is_stopped), *sources)

        return batch_last(kernel, _SMALL)(*self, *sources)


DenseSolver = _Factors | _SmallSolver


def solver_of(chain: Chain, is_stopped: Mask) -> DenseSolver:
    return (_SmallSolver if chain.num_states <= _SMALL else _factors)(chain.values, is_stopped)


def potential_without_tiles(values: Square, is_stopped: Mask, source: PerState) -> PerState:
    """Unchecked and slow on many states, but quick to compile: for a branch that is rarely run."""
    factor = gth.leaf(jnp.where(is_stopped[:, None], 0, values), jnp.zeros_like(source))
    factor = jnp.where(is_stopped[:, None], 0, factor)
    return _upper(factor, _lower(factor, source))


def stationary(chain: Chain) -> PerState:
    """The stationary distribution of a chain, which is checked here. NaN if there are several."""
    mass, is_exact, is_valid = attempt(chain)
    return spoil(_rescued(replace(chain, is_valid=is_valid), mass, is_exact), is_valid)


def attempt(chain: Chain) -> tuple[PerState, Bool[Array, ""], Bool[Array, ""]]:
    """The results of ``gth.stationary``, and whether the chain is valid, in one pass over it."""

    def solve(values: Square) -> tuple[Array, ...]:
        values = computed_once(values) if values.ndim > 2 else values  # Transposed only once.
        is_sound = checks.sound_rows(replace(chain, values=values, is_valid=True))
        return *gth.stationary(values), total(is_sound, jnp.logical_and)

    return batch_last(solve, gth.LEAF_SIZE)(chain.values)


def stationary_and_solver(chain: Chain) -> tuple[PerState, DenseSolver]:
    """Also a solver stopped at a likely state, which takes a second pass if the last is not."""
    if chain.num_states <= _SMALL:
        mass = stationary(chain)
        return mass, _SmallSolver(chain.values, chain.states == mass.argmax())
    chain = checks.checked(chain)

    def is_unsettled(carry: tuple[Array, ...]) -> Array:
        passes, factor, mass, _ = carry
        anchor_mass = jnp.where(diagonal(factor) == 0, mass, 0).max()
        is_unlikely = any_in_batch(anchor_mass < _LEAST_ANCHOR_SHARE * mass.max())
        return (passes == 0) | ((passes == 1) & is_unlikely)

    def run(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        passes, _, mass, is_exact = carry
        factor = _factorise(chain.values, (passes > 0) & (chain.states == mass.argmax()))
        kept = lax.cond(passes > 0, lambda: (mass, is_exact), lambda: gth.back_substitute(factor))
        return passes + 1, factor, *kept

    # A loop, so that the factorisation is compiled once.
    start: tuple[Array, ...] = (jnp.int32(0), chain.values, chain.values[0], jnp.bool(False))
    _, factor, mass, is_exact = lax.while_loop(is_unsettled, run, start)
    mass = spoil(_rescued(chain, mass, is_exact), chain.is_valid)
    anchor = jnp.where(diagonal(factor) == 0, mass, -1).argmax()
    return mass, _Factors.checked(factor, chain.states == anchor)


def _rescued(chain: Chain, mass: PerState, is_exact: Array) -> PerState:
    def rescue() -> PerState:
        return jnp.where(is_exact, mass, wide.stationary(chain.values))

    return lax.cond(any_in_batch(chain.is_valid & ~is_exact), rescue, lambda: mass)


def _factorise(values: Square, is_stopped: Mask) -> Square:
    return gth.factorise(jnp.where(is_stopped[:, None], 0, values))


def _factors(values: Square, is_stopped: Mask) -> _Factors:
    return _Factors.checked(_factorise(values, is_stopped), is_stopped)


def _substitute(factor: Square, source: Array, *, lower: bool, transposed: bool = False) -> Array:
    """Solve with one triangle of a factor."""
    if len(factor) <= _SMALL and source.ndim < factor.ndim:  # BLAS is slower on a batch.
        kernel = partial(_substitute_small, has_pivots=lower, reverse=lower == transposed)
        return batch_last(kernel, _SMALL)(factor if transposed else factor.swapaxes(0, 1), source)
    # To BLAS, which is column-major, the transposed factor needs no copy.
    return lax.linalg.triangular_solve(
        gth.triangles(factor).T,
        source.reshape(len(factor), -1),
        left_side=True,
        lower=not lower,
        transpose_a=not transposed,
        unit_diagonal=not lower,
    ).reshape(source.shape)


def _substitute_small(columns: Square, source: Vector, has_pivots: bool, reverse: bool) -> Vector:
    if is_written_out(source):
        known: dict[int, Array] = {}
        for k in range(len(source))[:: -1 if reverse else 1]:
            own = sum((columns[j, k] * value for j, value in known.items()), source[k])
            pivot = columns[k, k]
            known[k] = own / jnp.where(pivot == 0, 1, pivot) if has_pivots else computed_once(own)
        return jnp.stack([known[k] for k in sorted(known)])

    def step(k: Array, values: Vector) -> Vector:
        column, own, state = take(columns, k), take(values, k), index_like(values)
        if has_pivots:
            own /= jnp.where(take(column, k) == 0, 1, take(column, k))
        is_waiting = state < k if reverse else state > k
        return jnp.where(state == k, own, values + jnp.where(is_waiting, own * column, 0))

    return loop(len(source), step, source, reverse)


_lower = partial(_substitute, lower=True)
_upper = partial(_substitute, lower=False)
_lower_transposed = partial(_substitute, lower=True, transposed=True)


def _likeliest(jump: Vector) -> Array:
    """An ``argmax`` in two plain reductions, which run several times faster."""
    return jnp.where(jump == jump.max(), index_like(jump), 0).max()


@partial(batch_last, max_size=_SMALL)
def _differences(jumps: Array, gains: Vector) -> Array:
    """h[l] − h[k], where h[k] = gains[k] + jumps[k] · h and h is 0 at the sink, which is last."""
    size = len(jumps)
    empty = jnp.zeros((size + 1, *jumps.shape[1:]), jumps.dtype)
    if size > _SMALL:
        leads = loop(size, partial(_add_lead, jumps, gains), empty, reverse=True)
        return leads.T - leads

    def row_of(jump: Vector, gain: Array, known: Array) -> Vector:
        return computed_once(sum((jump[via] * known[via] for via in range(len(known))), -gain))

    def step(k: Array, known: Array) -> Array:
        row, state = row_of(take(jumps, k), take(gains, k), known), index_like(jumps[0])
        row = jnp.where(state > k, row, 0)
        return jnp.where(state[:, None] == k, row, jnp.where(state == k, -row[:, None], known))

    if not is_written_out(gains):
        return loop(size, step, empty, reverse=True)
    known = empty[:1, :1]
    for k in reversed(range(size)):
        row = row_of(jumps[k, k + 1 :], gains[k], known)
        top = jnp.concatenate([empty[0, :1], row])
        known = jnp.concatenate([top[None], jnp.concatenate([-row[:, None], known], 1)])
    return known


def _add_lead(jumps: Array, gains: Vector, k: Array, leads: Array) -> Array:
    """h[k] − h[l] for l > k. From the likeliest successor: as accurate, and n times less work."""
    jump = take(jumps, k)
    nearest = _likeliest(jump)
    base = take(leads, nearest) - take(leads, nearest, 1)
    row = jnp.where(index_like(base) > k, base - (jump * base).sum(0) + take(gains, k), 0)
    return put(leads, computed_once(row), k)


@partial(batch_last, max_size=_SMALL)
def _reroute(jumps: Array, pairs: Array) -> Vector:
    """The transpose of ``_differences``: a state hands its flux with later ones to successors."""

    def step(k: Array, carry: tuple[Array, Vector]) -> tuple[Array, Vector]:
        pairs, totals = carry
        jump = take(jumps, k)
        net = jnp.where(index_like(jump) > k, take(pairs, k) - take(pairs, k, 1), 0)
        net = computed_once(net)
        handed = total(net)
        if len(jumps) <= _SMALL:
            pairs += jump[:, None] * net[None]
        else:
            nearest = _likeliest(jump)
            pairs = put(pairs, take(pairs, nearest) + (net - handed * jump), nearest)
        return pairs, put(totals, handed, k)

    return loop(len(jumps), step, (pairs, jnp.zeros_like(jumps[:, 0])))[1]
