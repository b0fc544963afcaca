"""Array code that runs in NumPy on concrete values and in JAX under tracing.

An eager JAX operation compiles on first use, for about 20 ms. Small computations between
compiled programs are therefore written once against ``namespace(...)``, and cost nothing to start.
"""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

T = TypeVar("T")

AnyArray = Any
"""A NumPy array, a JAX array or a tracer."""


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be seen."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_staging() -> bool:
    """Whether an enclosing ``jit`` or ``scan`` turns even constants into tracers."""
    return is_traced(jax.device_put(np.int32(0)))


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_floating(leaf: AnyArray) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def namespace(*trees: PyTree) -> Any:
    """``jax.numpy`` if any leaf is a JAX array, and otherwise ``numpy``."""
    for leaf in jax.tree.leaves(trees):
        if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):
            return jnp
    return np


def all_finite(tree: PyTree) -> AnyArray:
    """Whether no floating leaf holds a NaN or an infinity."""
    leaves = filter(is_floating, jax.tree.leaves(tree))
    checks = (namespace(leaf).isfinite(leaf).all() for leaf in leaves)
    return functools.reduce(operator.and_, checks, np.True_)


def to_host(tree: T) -> T:
    """Concrete JAX arrays as NumPy arrays. Tracers and keys stay as they are."""

    def fetch(leaf: Any) -> Any:
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return np.asarray(leaf) if is_concrete and not is_key(leaf) else leaf

    return jax.tree.map(fetch, tree)


def without_derivative(tree: T) -> T:
    """``lax.stop_gradient``, which on concrete arrays would dispatch once for each leaf."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def matmul(left: AnyArray, right: AnyArray) -> AnyArray:
    """A matrix product at full precision: accelerators round float32 to 10 bits by default."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left @ right
    return jnp.matmul(left, right, precision="highest")


def computed_once(floats: AnyArray) -> AnyArray:
    """The same finite values, with their computation kept out of their consumers.

    XLA copies a chain of cheap operations, however long, into each consumer, but stops at a
    division. ``lax.optimization_barrier`` would say this directly, but JAX 0.10 drops it too soon.
    """
    return floats / (1 + 0 * floats)


def while_loop(should_continue: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    """``lax.while_loop`` under tracing, and a Python loop otherwise."""
    while not is_traced(carry):
        if not should_continue(carry):
            return carry
        carry = body(carry)
    return jax.lax.while_loop(should_continue, body, carry)


def select(condition: AnyArray, if_true: T, if_false: T) -> T:
    """Choose between two pytrees. ``condition`` matches the leading axes of every leaf."""
    xp = namespace(condition, if_true, if_false)

    def choose(first: AnyArray, second: AnyArray) -> AnyArray:
        missing = max(np.ndim(first), np.ndim(second)) - condition.ndim
        mask = condition.reshape(condition.shape + (1,) * missing)
        return xp.where(mask, first, second)

    return jax.tree.map(choose, if_true, if_false)


def spoil(tree: T, is_valid: AnyArray) -> T:
    """Turn floating leaves to NaN unless ``is_valid``; a product spoils their gradients too."""

    def scale(leaf: AnyArray) -> AnyArray:
        if not is_floating(leaf):
            return leaf
        return leaf * jnp.where(is_valid, 1, jnp.nan).astype(leaf.dtype)

    return jax.tree.map(scale, tree)


def cond(condition: AnyArray, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """``lax.cond`` under tracing, and a Python branch otherwise."""
    if is_traced(condition):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def cast_like(tree: T, like: T) -> T:
    """``tree`` with arrays of the same dtypes as ``like``, as the carry of a loop must have."""
    xp = namespace(tree)
    return jax.tree.map(lambda new, old: xp.asarray(new, old.dtype), tree, like)


def replace(module: T, **fields: Any) -> T:
    """A copy of a module with some fields changed, without running its constructor."""
    changed = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)
    return changed


def any_in_batch(flag: AnyArray) -> AnyArray:
    """``flag``, or under ``vmap`` whether it is set for any member.

    As a loop's condition it keeps the counter shared, and spares a masked copy of the whole carry
    in each iteration. The body must then leave a finished member's results alone.
    """
    return sum_in_batch(flag.astype(np.int32)) > 0


@jax.jit  # Each trace of a custom rule is a new object, which would defeat ``staging``.
def sum_in_batch(count: AnyArray) -> AnyArray:
    """``count``, or under ``vmap`` its sum over the members."""
    identity = jax.custom_batching.custom_vmap(lambda count: count)
    identity.def_vmap(lambda _, __, counts: (sum_in_batch(counts.sum(dtype=count.dtype)), False))
    return identity(count)
