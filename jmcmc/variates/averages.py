"""The mean of an integrand's terms, with its error and checks, in memory that does not grow."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import AnyArray, all_finite
from jmcmc.core.estimate import Estimate
from jmcmc.variates.designs import Design
from jmcmc.variates.integrands import Integrand, OnBox, Weighted

MAX_TAIL_INDEX = 0.6
"""Above ½ the variance is infinite. The margin allows for the error of the index's estimate."""

_MAX_SHARE = 0.05
_MAX_TAIL_SIZE = 256


class WeightedEstimate(Estimate):
    """An estimate by importance sampling, with the diagnostics of its weights.

    With a target density p the weights are p/q. Without one they are the sizes of the terms, |f|/q.
    """

    ess: Float[Array, ""] = eqx.field(kw_only=True)
    """The effective sample size, (Σw)² / Σw²."""
    tail_index: Float[Array, ""] = eqx.field(kw_only=True)
    """Hill's estimate of k, where weights have finite moments below order 1/k."""
    log_mean_weight: Float[Array, ""] = eqx.field(kw_only=True)
    """With a normalised proposal, the log of the target's normalising constant."""


class Checks(NamedTuple):
    is_finite: Bool[Array, ""]
    is_spread: Bool[Array, ""]
    """Whether some terms are not zero, and no single one dominates."""
    has_light_tail: Bool[Array, ""]


class _Sum(NamedTuple):
    """Running sums of one array of terms."""

    total: Float[Array, "num_replicates ..."]
    lost: Float[Array, "num_replicates ..."]
    """What rounding has left out of the total (Kahan's compensation)."""
    size: Float[Array, "num_replicates ..."]
    largest: Float[Array, "num_replicates ..."]

    @classmethod
    def of(cls, terms: Array, design: Design) -> "_Sum":
        terms = terms.reshape(design.width, design.num_replicates, *terms.shape[1:])
        total, sizes = terms.sum(0), abs(lax.stop_gradient(terms))
        return cls(total, jnp.zeros_like(total), sizes.sum(0), sizes.max(0))

    def plus(self, other: "_Sum") -> "_Sum":
        addend = other.total + self.lost
        total = self.total + addend
        lost = lax.stop_gradient(addend - (total - self.total))
        return _Sum(total, lost, self.size + other.size, jnp.maximum(self.largest, other.largest))


def _is_sum(node: object) -> bool:
    return isinstance(node, _Sum)


class _State(NamedTuple):
    """Without weights, all fields but the first are ``None``."""

    values: PyTree[_Sum]
    weights: PyTree[_Sum] = None
    squared_weights: AnyArray = None
    top: AnyArray = None
    """The largest log weights, falling."""
    shift: AnyArray = None
    """The log of the unit in which the sums are kept."""


def _block(integrand: Integrand, design: Design, prepared: Array, index: Array) -> _State:
    terms = jax.vmap(jax.vmap(integrand.term, -1), -2)(integrand.inputs(design, prepared, index))
    values, log_weights = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), terms)
    if log_weights is None:
        return _State(jax.tree.map(lambda terms: _Sum.of(terms, design), values))
    log_sizes = log_weights
    if isinstance(integrand, Weighted) and integrand.target is None:
        sizes = sum(abs(leaf).reshape(len(leaf), -1).sum(1) for leaf in jax.tree.leaves(values))
        log_sizes = lax.stop_gradient(log_weights + jnp.log(sizes))
    limits = np.finfo(log_sizes.dtype)
    # Where f is zero throughout, its derivative need not be, and still needs a unit.
    unit_of_zero = jnp.maximum(log_weights.max() + np.log(limits.tiny) / 2, limits.min)
    shift = lax.stop_gradient(jnp.where(log_sizes.max() == -np.inf, unit_of_zero, log_sizes.max()))
    weights = jnp.exp(log_sizes - shift)
    # Where f is zero its weight may overflow, yet its term is zero.
    factors = jnp.exp(jnp.minimum(log_weights - shift, np.log(np.finfo(shift.dtype).max) - 1))
    values = jax.tree.map(lambda leaf: _Sum.of((leaf.T * factors).T, design), values)
    count = design.num_replicates * design.length
    tail_size = min(_MAX_TAIL_SIZE, max(count // 10, 2), design.block_size)
    top = lax.top_k(lax.stop_gradient(log_sizes - shift).astype(np.float32), tail_size)[0]
    return _State(values, _Sum.of(weights, design), jnp.sum(weights**2), top, shift)


def _in_unit(state: _State, shift: Array) -> _State:
    change = state.shift - shift
    factor = jnp.exp(change)
    values, weights = jax.tree.map(lambda leaf: leaf * factor, (state.values, state.weights))
    top = state.top + change.astype(np.float32)
    return _State(values, weights, state.squared_weights * factor**2, top, shift)


def _merge(old: _State, new: _State) -> _State:
    if old.shift is None:
        return _State(jax.tree.map(_Sum.plus, old.values, new.values, is_leaf=_is_sum))
    shift = jnp.maximum(old.shift, new.shift)
    old, new = _in_unit(old, shift), _in_unit(new, shift)
    values, weights = jax.tree.map(_Sum.plus, old[:2], new[:2], is_leaf=_is_sum)
    top = lax.top_k(jnp.concatenate([old.top, new.top]), len(old.top))[0]
    return _State(values, weights, old.squared_weights + new.squared_weights, top, shift)


def _accumulate(key: Array, integrand: Integrand, design: Design) -> _State:
    prepared = integrand.prepare(design, noise.seed_of(key))
    # Reverse mode recomputes each block instead of storing all of them.
    block = jax.checkpoint(
        lambda index: _block(integrand, design, prepared, index), prevent_cse=False
    )
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, np.uint32(0)))
    if empty.shift is not None:
        empty = empty._replace(
            top=empty.top - np.inf, shift=empty.shift + np.finfo(empty.shift.dtype).min
        )
    indices = jnp.arange(design.num_blocks, dtype=np.uint32)
    return lax.scan(lambda state, index: (_merge(state, block(index)), None), empty, indices)[0]


def _mean_and_error(terms: _Sum, weights: Array) -> tuple[Array, Array]:
    """A ratio of sums over replicates, with its standard error by the delta method."""
    mean = terms.total.sum(0) / weights.sum()
    residuals = lax.stop_gradient(
        terms.total - jnp.tensordot(weights, mean, 0, precision="highest")
    )
    size, count = terms.size.sum(0), len(weights)
    unit = jnp.where(size > 0, size, 1)  # Squares of tiny or huge terms would leave the range.
    variance = jnp.sum(abs(residuals / unit) ** 2, axis=0) * count / (count - 1)
    # Sobol points can be more accurate than the arithmetic.
    error = jnp.sqrt(variance + np.finfo(mean.dtype).eps ** 2) * size / weights.sum()
    return mean, lax.stop_gradient(error)


@jax.jit(static_argnames="design")
def average(key: Array, integrand: Integrand, design: Design) -> tuple[Estimate, Checks]:
    state = _accumulate(key, integrand, design)
    sums, structure = jax.tree.flatten(state.values, _is_sum)
    count = float(design.num_replicates * design.length)
    if isinstance(integrand, Weighted) and integrand.target is not None:
        results = [_mean_and_error(terms, state.weights.total) for terms in sums]
    else:
        lengths = np.full(design.num_replicates, design.length, np.float32)
        results = [_mean_and_error(terms, jnp.asarray(lengths)) for terms in sums]
        if state.shift is not None:
            results = jax.tree.map(lambda leaf: leaf * jnp.exp(state.shift), results)
    value, stderr = (jax.tree.unflatten(structure, column) for column in zip(*results, strict=True))

    share = max(_MAX_SHARE, 50 / count)
    is_finite = all_finite(results)
    is_dominated = [jnp.any(terms.largest.max(0) > share * terms.size.sum(0)) for terms in sums]
    is_seen = jnp.stack([terms.largest.any() for terms in sums]).any()
    if isinstance(integrand, OnBox):
        is_seen |= jnp.any(integrand.lower == integrand.upper)
    checks = Checks(is_finite, is_seen & ~jnp.stack(is_dominated).any(), jnp.bool(True))
    if state.weights is None:
        return Estimate(value, stderr, checks.is_finite & checks.is_spread), checks

    total = state.weights.total.sum()
    tail_index = jnp.mean(state.top[:-1] - state.top[-1])
    checks = checks._replace(has_light_tail=tail_index <= MAX_TAIL_INDEX)
    return WeightedEstimate(
        value,
        stderr,
        jnp.stack(checks).all(),
        ess=lax.stop_gradient(total**2 / state.squared_weights),
        tail_index=tail_index,
        log_mean_weight=jnp.log(total / count) + state.shift,
    ), checks
