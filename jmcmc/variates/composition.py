"""The composition method: choose a component by its weight, and draw from it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import spoil
from jmcmc.core.inputs import as_key
from jmcmc.core.staging import Staged
from jmcmc.variates import batches, categorical, derivatives
from jmcmc.variates.batches import Shape
from jmcmc.variates.derivatives import Earlier

_JUMPS = (
    "A component's draws jump as its parameters change, so their derivative would miss a term; a "
    "kink does the same to a second derivative. "
    "Use jmcmc.expectation, or for draws as data apply jax.lax.stop_gradient to the parameters."
)


def mixture(
    key: Array,
    weights: Any,
    components: Sequence[Callable[[Array], PyTree]] | Callable[[Array, Array], PyTree],
    shape: int | Shape = (),
) -> PyTree:
    """Draw from component ``i`` with probability in proportion to ``weights[i]``.

    ``components`` lists one function ``key -> draw`` for each weight. Every one of them runs for
    every draw, so for many components of one family pass a single ``(key, index) -> draw``.
    Draws are differentiable in the components' parameters. A derivative in the weights raises.

    >>> mixture(key, [0.3, 0.7], [jax.random.normal, jax.random.exponential], (1000,))
    """
    key, shape = as_key(key), batches.as_shape(shape)
    weights = categorical.as_weights(weights, None)
    if callable(components):
        index = jax.ShapeDtypeStruct((), np.int32)
        staged: Staged | list[Staged] = batches.stage_sampler("components", components, index)
    else:
        staged = _stage_each(list(components), len(weights))
    draws = categorical.refuse_choice_derivative(_compose(key, weights, staged, shape), weights)
    size = np.int32(len(weights))
    return derivatives.require(_moves_continuously, draws, (staged, size), _JUMPS)


def _stage_each(components: list[Any], num_weights: int) -> list[Staged]:
    if len(components) != num_weights:
        raise ValueError(
            f"There are {num_weights} weights but {len(components)} components. Give one of each."
        )
    staged = [batches.stage_sampler(f"components[{i}]", draw) for i, draw in enumerate(components)]
    shapes = [jax.tree.map(lambda leaf: leaf.shape, component.output) for component in staged]
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"components[{index}] draws shape {shape}, but components[0] draws {shapes[0]}. "
                "All must draw the same structure and shapes."
            )
    return staged


def _draw_one(components: Staged | list[Staged], choice: tuple[Array, Array]) -> PyTree:
    key, index = choice
    if isinstance(components, Staged):
        return components(key, index)

    def choose(*leaves: Array) -> Array:
        dtype = jnp.result_type(*leaves)
        return lax.select_n(index, *(leaf.astype(dtype) for leaf in leaves))

    return jax.tree.map(choose, *(component(key) for component in components))


@jax.jit(static_argnames="shape")
def _compose(
    key: Array, weights: Float[Array, " n"], components: Staged | list[Staged], shape: Shape
) -> PyTree:
    count = math.prod(shape)
    indices = categorical.draw_indices(key, weights, (count,))

    def draw(index: Array) -> PyTree:
        choices = noise.keys(noise.seed_of(key), 1, index), jnp.maximum(indices[index], 0)
        return jax.vmap(_draw_one, (None, 0))(components, choices)

    return spoil(batches.reshape(batches.tabulate(draw, count), shape), jnp.all(weights >= 0))


@jax.jit(static_argnames="earlier")
def _moves_continuously(moving: PyTree, fixed: PyTree, earlier: Earlier) -> Bool[Array, ""]:
    index = jnp.arange(derivatives.NUM_PROBES, dtype=np.int32)
    probes = (noise.keys(np.zeros(2, np.uint32), 0, index), index % fixed[1])
    return derivatives.is_continuous(
        lambda parameters, choice: _draw_one(parameters[0], choice), probes, moving, fixed, earlier
    )
