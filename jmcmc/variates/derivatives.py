"""Derivatives of draws: supplied for roots of equations, and refused across jumps.

Differentiating a draw with its random numbers held fixed is right only if the draw moves
continuously with the parameters. Where it jumps, JAX drops the jump's term without a word. A kink
is a jump of the first derivative, and so does the same to the second.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, PyTree

from jmcmc.core.arrays import is_traced, select
from jmcmc.core.guard import refuse_derivative, sensitivity
from jmcmc.core.lasting import LastingJvp
from jmcmc.core.trees import take
from jmcmc.core.vetting import Mask, vetted_zero

Earlier = tuple[Mask, ...]
"""For each derivative that has already been taken, which leaves of the parameters it was in."""
Check = Callable[[PyTree, PyTree, Earlier], Bool[Array, ""]]
"""Whether one more derivative is right, given the parameters that it is in and the others."""

NUM_PROBES = 4096
_NUM_SUSPECTS = 8
_PERTURBATION = 2.0**-6
_NUDGE = 2.0**-6


def _split_moving(parameters: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree, PyTree]:
    """The parameters that have tangents, those tangents, and the other parameters."""
    is_moving = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)
    moving, fixed = eqx.partition(parameters, is_moving)
    return moving, eqx.filter(tangents, is_moving), fixed


def slope(function: Callable[[Array], Array], points: Array) -> Array:
    """The derivative of an elementwise function."""
    return jax.jvp(function, (points,), (jnp.ones_like(points),))[1]


@partial(LastingJvp, num_static=1)
def as_root(residual: Callable[[PyTree, Array], Array], parameters: PyTree, roots: Array) -> Array:
    """``roots``, with derivatives of any order that keep each ``residual`` as it is."""
    return roots


def _as_root_jvp(residual: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    roots = as_root(residual, *primals)
    return roots, _root_tangent(residual, *_split_moving(primals[0], tangents[0]), roots)


as_root.defjvp(_as_root_jvp, symbolic_zeros=True)


@partial(jax.jit, static_argnums=0)
def _root_tangent(
    residual: Any, moving: PyTree, tangents: PyTree, fixed: PyTree, roots: Array
) -> Array:
    push = jax.jvp(lambda now: residual(eqx.combine(now, fixed), roots), (moving,), (tangents,))[1]
    rate = slope(partial(residual, eqx.combine(moving, fixed)), roots)
    # Rounding puts a rare root on the very edge of the support, where the slope is lost.
    is_lost = ~(rate > 0)
    return push * jnp.where(is_lost, 0, -1 / jnp.where(is_lost, 1, rate))


@dataclasses.dataclass(frozen=True)
class _Requirement:
    check: Check
    message: str

    def __call__(self, parameters: PyTree, masks: tuple[Mask, ...]) -> dict[str, Array]:
        is_moving = jax.tree.structure(parameters).unflatten(masks[-1])
        return {self.message: ~self.check(*eqx.partition(parameters, is_moving), masks[:-1])}


def require(check: Check, values: PyTree, parameters: PyTree, message: str) -> PyTree:
    """``values``, whose derivative raises unless ``check`` passes, or under ``jit`` is NaN.

    The check runs only when some of ``parameters`` are being differentiated.
    """
    if not is_traced(parameters):
        return values
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(values))):
        return refuse_derivative(values, sensitivity(parameters), message)
    zero = vetted_zero(_Requirement(check, message), parameters)
    inexact, others = eqx.partition(values, eqx.is_inexact_array)
    return eqx.combine(jax.tree.map(lambda leaf: leaf + zero.astype(leaf.dtype), inexact), others)


def _slope_at_zero(function: Callable[[Array], Array]) -> Array:
    """In reverse mode, as a custom rule may need, unless a loop of unknown length forbids it."""
    try:
        return jax.grad(function)(np.float32(0))
    except ValueError:
        return slope(function, jnp.float32(0))


def is_continuous(
    function: Callable[[PyTree, PyTree], PyTree],
    probes: PyTree,
    moving: PyTree,
    fixed: PyTree,
    earlier: Earlier,
    batch_size: int = NUM_PROBES,
) -> Bool[Array, ""]:
    """Whether ``function(parameters, probe)`` shows no jump as the moving parameters change.

    With ``earlier`` derivatives, it is those that must not jump.

    The probes that bend most over a small change are followed by bisection. A continuous
    function's step shrinks with the interval, and a jump's does not.
    """
    rng = np.random.default_rng(0)

    def irregular(shape: tuple[int, ...], dtype: Any) -> Array:
        # Unequal weights, so that changes of two parameters or two results do not cancel.
        return jnp.asarray(rng.uniform(0.5, 1.5, shape), dtype)

    leaves, structure = jax.tree.flatten(eqx.combine(moving, fixed))
    first = take(probes, 0)
    output = jax.eval_shape(function, eqx.combine(moving, fixed), first)
    weights = jax.tree.map(lambda leaf: irregular(leaf.shape, np.float32), output)
    direction = [irregular(leaf.shape, np.float32) for leaf in leaves]
    is_moving = [leaf is not None for leaf in structure.flatten_up_to(moving)]

    def evaluate(change: Array, floor: Array, probe: PyTree) -> Array:
        def total(leaves: list[Array]) -> Array:
            values = function(jax.tree.unflatten(structure, leaves), probe)
            terms = jax.tree.map(lambda value, weight: jnp.sum(value * weight), values, weights)
            total = jnp.asarray(sum(jax.tree.leaves(terms)))
            return total.real + total.imag

        def moved(start: list[Array], mask: Sequence[bool], change: Array) -> list[Array]:
            return [
                (leaf + change * step * jnp.maximum(abs(base), floor)).astype(leaf.dtype)
                if moves
                else leaf
                for leaf, base, step, moves in zip(start, leaves, direction, mask, strict=True)
            ]

        def derivative(of: Callable, mask: Sequence[bool]) -> Callable:
            return lambda start: _slope_at_zero(lambda change: of(moved(start, mask, change)))

        watched = reduce(derivative, earlier, total)
        return watched(moved(leaves, is_moving, change))

    def has_jump(floor: Array) -> Array:
        def sweep(change: Array) -> Array:
            return lax.map(partial(evaluate, change, floor), probes, batch_size=batch_size)

        changes = np.array([-1, -_NUDGE, 0, _NUDGE, 1], np.float32) * _PERTURBATION
        before, just_before, now, just_after, after = lax.map(sweep, changes)
        bend = jnp.nan_to_num(abs(before - 2 * now + after), posinf=0)
        suspects = lax.top_k(bend.astype(np.float32), _NUM_SUSPECTS)[1]
        chosen = take(probes, suspects)

        def halve(interval: Any, radius: Any) -> tuple[Any, Array]:
            centre, left, right = interval
            middle = jax.vmap(evaluate, (0, None, 0))(centre, floor, chosen)
            is_left = abs(middle - left) > abs(right - middle)
            halves = (centre - radius, left, middle), (centre + radius, middle, right)
            return select(is_left, *halves), abs(right - left)

        radii = (_PERTURBATION * 0.5 ** np.arange(1, 14)).astype(np.float32)
        whole = (jnp.zeros(_NUM_SUSPECTS, np.float32), before[suspects], after[suspects])
        steps = lax.scan(halve, whole, radii)[1]
        size = jnp.maximum(abs(now[suspects]), jnp.nanmean(abs(now)))
        rounding = np.finfo(now.dtype).eps ** 0.5 * size
        # Where a function is steep, rounding makes steps too, but tiny beside all smooth change.
        smooth = jnp.nansum(jnp.minimum(abs(now - just_before), abs(just_after - now))) / _NUDGE
        return jnp.any((steps[-1] > steps[-6] / 2) & (steps[-1] > rounding + 2e-4 * smooth))

    # A scale parameter needs a relative change, and a location near zero an absolute one.
    return ~lax.map(has_jump, np.arange(2, dtype=np.float32)).any()
