"""Turning what users pass into keys, counts and arrays, or saying what to pass instead."""

import numbers
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_key, is_traced


def as_key(key: Any) -> Array:
    """One typed PRNG key, from a typed or an old-style one."""
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim > 0:
        key = jax.random.wrap_key_data(jax.device_put(key))
    if not is_key(key):
        seed = key if isinstance(key, numbers.Integral) else 0
        raise TypeError(
            f"The first argument, key, must be a PRNG key such as jax.random.key({seed}), "
            f"but it is of type {type(key).__name__}."
        )
    if key.shape:
        raise ValueError(
            f"key must be a single PRNG key, but it holds keys of shape {key.shape}. "
            "Pass one key, or map the whole call over them with jax.vmap."
        )
    return key


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """A Python integer of at least ``minimum``. Whole floats such as ``1e4`` are accepted."""
    if is_traced(value):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Make it static under jit.")
    number = np.asarray(value)
    if number.shape or number.dtype.kind not in "iuf" or not float(number).is_integer():
        raise TypeError(f"{name} must be a whole number, but it is {value!r}.")
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but it is {value}.")
    return int(number)


def as_array(name: str, value: Any) -> AnyArray:
    """A JAX array as it is, and anything else as a NumPy array of a dtype that JAX keeps."""
    if is_traced(value):
        value = jax.numpy.asarray(value)
        # Under an eager derivative, a Python number would come back out of its tracer as one.
        return jax.lax.convert_element_type(value, value.dtype) if value.weak_type else value
    if isinstance(value, jax.Array):
        return value
    array = _as_numpy(name, value)
    kept = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and kept is not array and (kept != array).any():
        raise ValueError(
            f"{name} holds {array[kept != array][0]}, which does not fit in {kept.dtype}. Pass "
            'floats, or call jax.config.update("jax_enable_x64", True).'
        )
    return kept


def as_float_array(name: str, value: Any) -> AnyArray:
    """As ``as_array``, with integers and booleans turned to the default floating dtype."""
    is_jax = isinstance(value, jax.Array) or is_traced(value)
    array = as_array(name, value) if is_jax else _as_numpy(name, value)
    if array.dtype.kind in "biu":
        return array.astype(jax.dtypes.canonicalize_dtype(float))
    return as_array(name, array)


def _as_numpy(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype == object and all(isinstance(item, numbers.Real) for item in array.flat):
        array = np.array(array.tolist())  # A table of mixed or nullable columns.
    if array.dtype.kind not in "biufV":
        raise TypeError(f"{name} must hold real numbers, but it is {value!r:.80}.")
    return array


def is_number_list(value: Any) -> bool:
    """Whether ``value`` is a (nested) list of numbers, which stands for one array."""
    return (
        isinstance(value, list)
        and len(value) > 0
        and all(_is_number(item) or is_number_list(item) for item in value)
    )


def _is_number(value: Any) -> bool:
    """Passed through ``jit`` or ``grad``, a Python number becomes a weakly typed scalar."""
    if isinstance(value, jax.Array):
        return not value.shape and jax.typeof(value).weak_type
    return isinstance(value, numbers.Real)


def as_array_tree(name: str, tree: PyTree) -> PyTree:
    """A pytree whose leaves are all arrays."""
    return jax.tree.map_with_path(
        lambda path, leaf: as_array(name + jax.tree_util.keystr(path), leaf),
        tree,
        is_leaf=is_number_list,
    )


def require_callable(name: str, value: Any, signature: str) -> None:
    if not callable(value):
        raise TypeError(
            f"{name} must be a function {signature}, but it is of type {type(value).__name__}. "
            "Check the order of the arguments."
        )
