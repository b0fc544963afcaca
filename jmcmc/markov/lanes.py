"""Running a batch of small problems with the batch axis last, where a CPU can vectorise it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcmc.core.arrays import computed_once, is_floating
from jmcmc.core.staging import shape_of

_ENTRIES_IN_CACHE = 5632
_VECTOR_WIDTH = 8
_MOST_TERMS_WRITTEN_OUT = 33
_MOST_STEPS_WRITTEN_OUT = 8


def batch_last(kernel: Callable[..., Any], max_size: int) -> Callable[..., Any]:
    """Make ``vmap`` call ``kernel`` with a trailing batch axis, which it must accept.

    This applies while the first argument has at most ``max_size`` rows. The result has no
    derivative.
    """

    def in_chunks(*batches: Array) -> Any:
        size = len(batches[0])
        vectors = max(4, _ENTRIES_IN_CACHE // _VECTOR_WIDTH // math.prod(batches[0].shape[1:]))
        width = min(size, (vectors | 1) * _VECTOR_WIDTH)  # Odd, to spread rows over cache sets.

        def run(index: Array, results: Any) -> Any:
            start = jnp.minimum(index * width, size - width)  # The last chunk overlaps.
            parts = chunk(*(lax.dynamic_slice_in_dim(batch, start, width) for batch in batches))
            return jax.tree.map(lambda old, new: store(old, new, start), results, parts)

        def chunk(*parts: Array) -> Any:
            results = kernel(*(jnp.moveaxis(part, 0, -1) for part in parts))
            return jax.tree.map(lambda result: jnp.moveaxis(result, -1, 0), results)

        store = functools.partial(lax.dynamic_update_slice_in_dim, axis=0)
        shapes = jax.eval_shape(kernel, *shape_of(batches, leading_axes=1))
        empty = jax.tree.map(lambda like: jnp.zeros((size, *like.shape), like.dtype), shapes)
        return lax.fori_loop(0, -(-size // width), run, empty) if size else empty

    single, batched = (jax.custom_batching.custom_vmap(call) for call in (kernel, in_chunks))

    def rule(depth: int, size: int, is_batched: list[bool], *args: Array) -> tuple[Any, Any]:
        full = [
            arg if flag else jnp.broadcast_to(arg, (size, *arg.shape))
            for arg, flag in zip(args, is_batched, strict=True)
        ]
        lead = full[0].shape[:depth]
        results = batched(*(arg.reshape(math.prod(lead), *arg.shape[depth:]) for arg in full))
        results = jax.tree.map(lambda result: result.reshape(lead + result.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    single.def_vmap(functools.partial(rule, 1))
    batched.def_vmap(functools.partial(rule, 2))
    return lambda *args: (single if len(args[0]) <= max_size else kernel)(*args)


def is_written_out(vector: Array) -> bool:
    """Whether a loop over its entries is short, and on a batch, so that unrolling it pays."""
    return vector.ndim > 1 and len(vector) <= _MOST_STEPS_WRITTEN_OUT


def index_like(array: Array) -> Array:
    """Positions along the first axis, shaped to broadcast against ``array``."""
    return lax.broadcasted_iota(np.int32, array.shape[:1] + (1,) * (array.ndim - 1), 0)


def total(array: Array, combine: Any = jnp.add, axis: int = 0) -> Array:
    """Reduce an axis. Written out for a short one, so that it vectorises over a batch."""
    if array.ndim == 1 or array.shape[axis] > _MOST_TERMS_WRITTEN_OUT:
        return combine.reduce(array, axis)
    result = functools.reduce(combine, jnp.unstack(array, axis=axis))
    return computed_once(result) if is_floating(result) else result


def diagonal(square: Array) -> Array:
    size = len(square)
    return square.reshape(size * size, *square.shape[2:])[:: size + 1]


def take(array: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def put(array: Array, row: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


def loop(count: int, step: Callable[[Array, Any], Any], carry: Any, reverse: bool = False) -> Any:
    """``step(k, carry)`` for each k below ``count``."""
    if reverse:
        return loop(count, lambda done, carry: step(count - 1 - done, carry), carry)
    return lax.fori_loop(0, count, lambda k, carry: step(jnp.int32(k), carry), carry)
