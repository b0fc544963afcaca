"""Shapes of draws, and the random numbers that fill them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import is_traced
from jmcmc.core.inputs import as_array_tree, as_count, require_callable
from jmcmc.core.staging import Staged, stage

Shape = tuple[int, ...]

_MAX_DRAWS = 2**31 - 2**20  # Indices are 32-bit, and blocks may overrun the end.
_MAX_BLOCK_ELEMENTS = 2**20
_BLOCK = 8192


class Proposal(Protocol):
    """What ``jmcmc.proposals.Independent`` provides."""

    @property
    def draw(self) -> Callable[[Array], PyTree]: ...

    @property
    def logdensity(self) -> Callable[[PyTree], Any]: ...


def as_shape(shape: Any) -> Shape:
    """A tuple of sizes, from a sequence of them or a single one."""
    is_sequence = isinstance(shape, tuple | list) or (not is_traced(shape) and np.ndim(shape) > 0)
    sizes = tuple(as_count("shape", size, 0) for size in (shape if is_sequence else [shape]))
    if math.prod(sizes) > _MAX_DRAWS:
        raise ValueError(
            f"shape {sizes} asks for more than {_MAX_DRAWS:,} draws. Split the key, and call again."
        )
    return sizes


def tabulate(function: Callable[[Array], PyTree], count: int, block: int = _BLOCK) -> PyTree:
    """``function(arange(count))``, a block at a time, so that its temporaries stay in the cache."""
    index = jnp.arange(min(count, block), dtype=np.uint32)
    if count <= block:
        return function(index)

    def fill(number: Array, results: PyTree) -> PyTree:
        start = jnp.minimum(number * block, count - block)  # The last block overlaps.
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, results, function(index + start.astype(np.uint32)))

    shapes = jax.eval_shape(function, index)
    empty = jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape[1:]), leaf.dtype), shapes)
    return lax.fori_loop(0, -(-count // block), fill, empty)


def words(key: Array, index: Array) -> tuple[Array, Array]:
    """The random bits of the draws at ``index``."""
    # Fused with a table look-up, the generator would not be vectorised.
    return lax.optimization_barrier(noise.threefry(noise.seed_of(key), 0, index))


def levels(key: Array, index: Array, dtype: Any) -> Float[Array, "..."]:
    """Uniforms strictly between 0 and 1, for the draws at ``index``."""
    uniform = noise.uniform(noise.threefry(noise.seed_of(key), 0, index), dtype)
    return lax.optimization_barrier(below_one(uniform))


def below_one(uniform: Float[Array, "..."]) -> Float[Array, "..."]:
    """Rounding gives exactly 1 now and then, where quantile functions are infinite."""
    return jnp.minimum(uniform, 1 - np.finfo(uniform.dtype).epsneg)


def reshape(draws: PyTree, shape: Shape) -> PyTree:
    """Turn the leading axis of every leaf into ``shape``."""
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), draws)


def block_size(most: int, *functions: Staged) -> int:
    """How many calls to make at once: a power of two, lower for functions of large arrays."""
    largest = 1
    for function in functions:
        jaxpr = function.program.jaxpr
        results = [var for equation in jaxpr.eqns for var in equation.outvars]
        largest = max([largest, *(var.aval.size for var in [*jaxpr.invars, *results])])
    return 2 ** max(int(math.log2(min(most, _MAX_BLOCK_ELEMENTS / largest))), 4)


def stage_sampler(name: str, draw: Any, *examples: Any) -> Staged:
    """Trace ``draw(key, *examples)``, for the keys that ``noise.keys`` gives."""
    require_callable(name, draw, "from a key to one draw")

    def checked(key: Array, *arguments: Any) -> PyTree:
        return jax.tree.map(jnp.asarray, as_array_tree(f"{name}'s result", draw(key, *arguments)))

    key = jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32"))
    return stage(checked, key, *examples, differentiable=True)


def stage_scalar(name: str, function: Any, example: PyTree, remedy: str) -> Staged:
    """Trace a function that must return one number."""
    require_callable(name, function, "of one argument")

    def checked(argument: PyTree) -> Array:
        value = jnp.asarray(function(argument))
        if value.shape:
            raise ValueError(
                f"{name} must return a scalar, but it returned shape {value.shape}. {remedy}"
            )
        return value

    return stage(checked, example, differentiable=True)


def stage_logdensity(name: str, logdensity: Any, draw: Staged) -> Staged:
    return stage_scalar(name, logdensity, draw.output, "Sum its terms.")


def stage_proposal(proposal: Proposal) -> tuple[Staged, Staged]:
    """The traced ``draw`` and ``logdensity`` of an independent proposal."""
    # Only a proposal that depends on the current position takes it as a second argument.
    is_dependent = type(proposal).__name__ == "Asymmetric"
    if is_dependent or not (hasattr(proposal, "draw") and hasattr(proposal, "logdensity")):
        raise TypeError(
            "proposal must be jmcmc.proposals.Independent(draw, logdensity), but it is of type "
            f"{type(proposal).__name__}."
        )
    draw = stage_sampler("proposal.draw", proposal.draw)
    return draw, stage_logdensity("proposal.logdensity", proposal.logdensity, draw)
