"""Calling the host's sparse methods from traced code."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PyTree

from jmcmc.core.arrays import is_floating, is_traced, to_host
from jmcmc.markov.chain import Chain, Mask, PerEdge, PerState

_BYTES_COPIED_AT_ONCE = 100_000


class Unsolved(Exception):
    """A method could not verify its answer."""


def on_host(function: Callable[..., PyTree], like: PyTree, chain: Chain, *args: PyTree) -> PyTree:
    """``function(chain, *args)`` on NumPy arrays, with results shaped and typed as ``like``.

    They are NaN or 0 if the chain is invalid or the function raises ``Unsolved``.
    """
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)

    def run(chain: Chain, *args: PyTree) -> PyTree:
        try:
            if not chain.is_valid:
                raise Unsolved
            with np.errstate(all="ignore"):
                results = function(chain, *args)
                return jax.tree.map(lambda new, old: np.asarray(new, old.dtype), results, like)
        except Unsolved:
            return jax.tree.map(_blank, like)

    if not is_traced(chain, args):
        return run(*to_host((chain, *args)))
    leaves, structure = jax.tree.flatten(lax.stop_gradient((chain, *args)))
    dtypes = [leaf.dtype for leaf in leaves]

    # A callback's thread does not inherit jax.enable_x64, so 64-bit numbers cross as two words.
    def callback(*pieces: list[Array]) -> PyTree:
        words = (np.concatenate(part) if part[0].ndim else np.array(part[0]) for part in pieces)
        arrays = (
            part.view(dtype)[..., 0] if dtype.itemsize == 8 else part
            for part, dtype in zip(words, dtypes, strict=True)
        )
        return jax.tree.map(_as_words, run(*jax.tree.unflatten(structure, arrays)))

    shapes = jax.eval_shape(partial(jax.tree.map, _as_words), like)
    pieces = (_in_pieces(_as_words(leaf)) for leaf in leaves)
    results = jax.pure_callback(callback, shapes, *pieces, vmap_method="sequential")
    return jax.tree.map(
        lambda words, old: (
            lax.bitcast_convert_type(words, old.dtype) if words.ndim > old.ndim else words
        ),
        results,
        like,
    )


def _as_words(array: Any) -> Any:
    if array.dtype.itemsize != 8:
        return array
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array[..., None]).view(np.uint32)
    return lax.bitcast_convert_type(array, np.uint32)


def _in_pieces(words: Any) -> list[Any]:
    """JAX has a second thread copy a callback's large arguments. On one core it would never run."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    size = words.size * words.dtype.itemsize
    if cores != 1 or size <= _BYTES_COPIED_AT_ONCE:
        return [words]
    step = max(_BYTES_COPIED_AT_ONCE * len(words) // size, 1)
    return jnp.split(words, list(range(step, len(words), step)))


def _blank(like: Any) -> np.ndarray:
    return np.full(like.shape, np.nan if is_floating(like) else 0, like.dtype)


def per_state(chain: Chain, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((chain.num_states,), dtype)


class SparseSolver(eqx.Module):
    """The system of ``linear.Solver``. Its factors stay on the host."""

    chain: Chain
    is_stopped: Mask

    @classmethod
    def of(cls, chain: Chain, is_stopped: Mask) -> "SparseSolver":
        return cls(chain, jnp.asarray(is_stopped))

    def potential(self, source: Float[Array, "n *k"]) -> Float[Array, "n *k"]:
        return self._call("potential", source, source)

    def potential_and_differences(self, source: PerState) -> tuple[PerState, PerEdge]:
        return self._call("potential_and_differences", (source, self.chain.values), source)

    def occupation(self, source: PerState, flux: PerEdge) -> PerState:
        return self._call("occupation", source, source, flux)

    def _call(self, method: str, like: PyTree, *args: Array) -> PyTree:
        from jmcmc.markov.sparse.system import recall, remember

        def solve(chain: Chain, is_stopped: Mask, *args: np.ndarray) -> PyTree:
            system = recall(chain, is_stopped)
            results = getattr(system, method)(*args)
            if method != "potential":
                remember(system)
            return results

        return on_host(solve, like, self.chain, self.is_stopped, *args)
