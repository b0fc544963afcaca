"""Checking chains and their companions: errors if values can be seen, and NaN if not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from jmcmc.core.arrays import AnyArray, is_traced, namespace, replace, to_host, without_derivative
from jmcmc.core.inputs import as_array, as_float_array
from jmcmc.markov import labels
from jmcmc.markov.chain import (
    USE_FLOAT64,
    Chain,
    Mask,
    PerState,
    SparseChain,
    are_states,
    as_chain,
    as_states,
)

# Wide enough for entries that were rounded to float32 or typed to five decimals.
SUM_TOLERANCE = 5e-5
MAX_DENSE_STATES = 16_384


def read(P: Any, name: str = "P", **companions: Any) -> Chain:
    """A checked chain. ``companions`` are the other arguments that refer to its states."""
    chain = checked(as_chain(P, name), name)
    for argument, value in companions.items():
        labels.require_aligned(argument, value, P, chain.num_states)
    return chain


def checked(chain: Chain, name: str = "P") -> Chain:
    if is_traced(chain):
        return _marked(chain)
    with np.errstate(all="ignore"):
        _raise_if_invalid(to_host(chain), name)
    return chain


@jax.jit
def _marked(chain: Chain) -> Chain:
    """``chain`` with its ``is_valid`` flag worked out."""
    # The barrier stops XLA from spending seconds on constant indices while it compiles.
    fixed = jax.lax.optimization_barrier(jax.lax.stop_gradient(chain))
    is_valid = sound_rows(fixed).all()
    if isinstance(fixed, SparseChain):
        is_valid &= are_states(jnp.stack([fixed.rows, fixed.cols]), chain.num_states).all()
    return replace(chain, is_valid=is_valid)


def sound_rows(chain: Chain) -> Mask:
    """Whether each row has the right sum and nothing negative off the diagonal."""
    values, tolerance = chain.values, SUM_TOLERANCE
    total = chain.sum_out(values)
    if is_traced(chain) or values.min(initial=0) != 0:
        has_negative = chain.any_out((values < 0) & ~chain.is_loop)
        total = namespace(chain).where(has_negative, np.nan, total)
    elif not chain.is_continuous:
        return abs(total - 1) <= tolerance
    diagonal = chain.diagonal
    if isinstance(chain, SparseChain) and is_traced(chain):
        # A scatter adds in sequence, so each entry of a long row brings its own rounding.
        tolerance += chain.sum_out(jnp.full_like(values, np.finfo(chain.dtype).eps / 2))
    if chain.is_continuous:
        return (abs(total) <= -tolerance * diagonal) & (diagonal > -np.inf)
    return (abs(total - 1) <= tolerance) & (diagonal >= -tolerance)


def _raise_if_invalid(chain: Chain, name: str) -> None:
    if sound_rows(chain).all():
        return
    may_be_negative = chain.is_loop & (chain.is_continuous | (chain.values > -SUM_TOLERANCE))
    is_bad = ~np.isfinite(chain.values) | ((chain.values < 0) & ~may_be_negative)
    if is_bad.any():
        row, col, value = (
            np.broadcast_to(part, is_bad.shape)[is_bad][0]
            for part in (chain.at_source(chain.states), chain.at_target(chain.states), chain.values)
        )
        is_generator = not chain.is_continuous and row == col and value < 0
        raise ValueError(
            f"Row {row} of {name} holds {value:g} in column {col}, but "
            f"{'rates' if chain.is_continuous else 'probabilities'} must be finite and not "
            f"negative.{' For a generator, pass markov.Rates(Q).' if is_generator else ''}"
        )
    row = np.argmin(sound_rows(chain))
    if sound_rows(chain.transposed()).all():
        remedy = "Its columns do, so pass its transpose: entry [i, j] is for moving from i to j."
    elif chain.is_continuous:
        remedy = "Set each diagonal entry to minus the sum of the others in its row."
    else:
        remedy = "Divide each row by its sum; an absorbing state has 1 on the diagonal."
    raise ValueError(
        f"Row {row} of {name} sums to {chain.sum_out(chain.values)[row]:.6g}, but every row must "
        f"sum to {int(not chain.is_continuous)}. {remedy}"
    )


def read_vector(name: str, value: Any, chain: Chain) -> AnyArray:
    """One number for each state."""
    vector = as_float_array(name, value)
    if vector.shape != (chain.num_states,):
        raise ValueError(
            f"{name} must hold one number for each of the {chain.num_states} states, but it has "
            f"shape {vector.shape}. For a batch use jax.vmap."
        )
    return vector


def read_differences(name: str, value: Any, chain: Chain, origin: Callable) -> AnyArray:
    """A vector whose constant is arbitrary. That comes off first, or rounding could level it."""
    vector = read_vector(name, value, chain)
    if is_traced(vector) or all(np.can_cast(np.asarray(value), x.dtype) for x in (chain, vector)):
        return vector
    exact = np.asarray(value, np.float64)
    finite = exact[np.isfinite(exact)]
    return (exact - origin(finite) if finite.size else exact).astype(vector.dtype)


def read_function(f: Any, chain: Chain) -> PerState:
    """The finite values of a function of the state, up to a constant."""
    f = jax.vmap(f)(jnp.asarray(chain.states)) if callable(f) else f
    values = read_differences("f", f, chain, lambda values: values[abs(values).argmin()])
    if not is_traced(values) and not (is_finite := np.isfinite(to_host(values))).all():
        raise ValueError(f"f must be finite, but it is not at state {np.argmin(is_finite)}.")
    return values


def read_initial(name: str, initial: Any, chain: Chain) -> PerState:
    """A distribution, from itself or from one state. It is NaN if bad and traced."""
    initial = to_host(as_array(name, initial))
    if initial.ndim == 0:
        initial = as_states(name, initial, chain.num_states) == np.arange(chain.num_states)
    initial = read_vector(name, initial, chain).astype(chain.dtype)
    is_valid = (initial >= 0).all() & (abs(initial.sum() - 1) <= SUM_TOLERANCE)
    if not is_traced(is_valid) and not is_valid:
        raise ValueError(
            f"{name} must be one state, or probabilities that sum to 1, but its entries sum to "
            f"{initial.sum():.6g} and the least is {initial.min():g}."
        )
    return initial * namespace(is_valid).where(is_valid, 1, np.nan).astype(chain.dtype)


def read_target(target: Any, chain: Chain) -> tuple[Mask, Bool[AnyArray, ""]]:
    """A mask, from itself or from indices, and whether those were in range."""
    size = chain.num_states
    target = as_array("target", sorted(target) if isinstance(target, set | frozenset) else target)
    if target.dtype == bool:
        mask, is_valid = read_vector("target", target, chain) > 0, np.True_
    elif is_traced(indices := as_states("target", target, size)):
        mask, is_valid = (
            jnp.zeros(size, bool).at[indices].set(True),
            are_states(indices, size).all(),
        )
    elif indices.shape == (size,) and indices.max() <= 1 < size - 1:
        raise ValueError(
            "target holds a 0 or 1 for each state, but integers are read as indices. For a mask, "
            "pass np.asarray(target, bool)."
        )
    else:
        mask, is_valid = np.bincount(indices.ravel(), minlength=size) > 0, np.True_
    if not is_traced(mask) and not mask.any():
        raise ValueError("target must hold at least one state, but it is empty.")
    return mask, is_valid


def require_room(what: str, rows: int, columns: int, remedy: str) -> None:
    if rows * columns > MAX_DENSE_STATES**2:
        raise ValueError(
            f"{what} needs a dense {rows:,} × {columns:,} array, but the limit is the size of "
            f"{MAX_DENSE_STATES:,} × {MAX_DENSE_STATES:,}. {remedy}"
        )


def has_failed(result: AnyArray) -> bool:
    """Whether a result can be seen to be spoiled."""
    return not is_traced(result) and bool(np.isnan(np.asarray(result)).any())


def solved(result: AnyArray, chain: Chain) -> AnyArray:
    """``result``, unless it shows that a solve on this valid chain failed its own check."""
    if not has_failed(result):
        return result
    remedy = USE_FLOAT64 if chain.dtype == np.float32 else "Merge states or lower the barriers."
    if isinstance(chain, SparseChain):
        raise ValueError(
            "The sparse solve did not converge to an answer that could be verified: P mixes too "
            "slowly to iterate and is too well connected to factorise, or the answer is beyond "
            f"the range of {chain.dtype}. Up to {MAX_DENSE_STATES:,} states, pass P dense. {remedy}"
        )
    raise ValueError(
        f"Some states of P are left so rarely that the answer is beyond the range of "
        f"{chain.dtype}. {remedy}"
    )


def visible(chain: Chain, caller: str) -> Chain:
    """The chain without its derivative, for a result whose shape depends on its values."""
    chain = without_derivative(chain)
    if is_traced(chain):
        raise TypeError(
            f"The shape of {caller}(P) depends on the values of P, so it cannot run under jit or "
            "vmap. Call it outside; stationary, limiting and hitting_probabilities work inside."
        )
    return chain
