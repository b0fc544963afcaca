"""The chains on which a kernel is judged, each with the target that the kernel sees there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import is_floating
from jmcmc.core.target import LogDensity
from jmcmc.core.trees import pooled, take
from jmcmc.kernels.base import CHAIN_AXIS, Kernel, State, refreshed
from jmcmc.kernels.euclidean import EuclideanKernel
from jmcmc.kernels.views import lens_of

# Kernels count their own random numbers up from zero, so they never reach these.
_REFRESH_COUNTER, _SUBKEY_COUNTER = np.uint32(2**32 - 1), np.uint32(2**32 - 2)


class Batch(NamedTuple):
    """Keys, states and contexts have a leading axis of chains."""

    keys: Array
    states: State
    target_of: Callable[[PyTree], LogDensity]
    """Of one chain's context."""
    contexts: PyTree = None
    """All that makes one chain's target differ from another's, such as the other blocks."""

    def map(self, function: Callable[..., Any], *trees: PyTree) -> Any:
        """``function(key, target, state, *trees)`` for each chain."""

        def call(key: Array, context: PyTree, *rest: PyTree) -> Any:
            return function(key, self.target_of(context), *rest)

        return jax.vmap(call, axis_name=CHAIN_AXIS)(self.keys, self.contexts, self.states, *trees)

    def step(self, kernel: Kernel) -> tuple[State, PyTree]:
        return self.map(lambda *arguments: step_chain(kernel, *arguments))

    def subkeys(self, number: Any) -> Array:
        return jax.vmap(lambda key: noise.keys(noise.seed_of(key), _SUBKEY_COUNTER, number))(
            self.keys
        )

    def of_chains(self, indices: Array) -> "Batch":
        keys, states, contexts = take((self.keys, self.states, self.contexts), indices)
        return Batch(keys, states, self.target_of, contexts)

    def inside(
        self,
        number: Any,
        kernel: Kernel,
        states: State,
        positions: PyTree,
        view: Callable[[LogDensity, PyTree], LogDensity],
    ) -> "Batch":
        """For a composite's inner kernel, whose target is ``view(target, outer position)``."""

        def target_of(context: PyTree) -> LogDensity:
            outer, position = context
            return view(self.target_of(outer), position)

        inner = Batch(
            self.subkeys(number), states, target_of, (self.contexts, self.states.position)
        )
        return inner._replace(states=inner.map(lambda *each: _refreshed(kernel, *each), positions))

    def whole(self, parts: PyTree) -> PyTree:
        """Blocks as whole positions. There may be several from each chain in turn."""
        parts = jax.tree.map(lambda leaf: leaf.reshape(len(self.keys), -1, *leaf.shape[1:]), parts)
        return pooled(
            self.map(lambda _, target, __, own: jax.vmap(lens_of(target).whole)(own), parts)
        )


def step_chain(
    kernel: Kernel, key: Array, target: LogDensity, state: State
) -> tuple[State, PyTree]:
    """One transition, by a kernel whose parameters have changed since the last."""
    if not isinstance(kernel, EuclideanKernel):  # Its caches may depend on them.
        state = _refreshed(kernel, key, target, state, state.position)
    return kernel.step(key, target, state)


def _refreshed(
    kernel: Kernel, key: Array, target: LogDensity, state: State, position: PyTree
) -> State:
    key = noise.keys(noise.seed_of(key), _REFRESH_COUNTER, 0)
    return refreshed(kernel, key, target, state, position)


def side_by_side(trees: list[PyTree]) -> PyTree:
    """Several results for each chain, as one chain's after another's."""
    return pooled(jax.tree.map(lambda *leaves: jnp.stack(leaves, 1), *trees))


def frozen(tree: PyTree, unless: Any = None) -> PyTree:
    """Without derivatives. Choosing by ``unless`` stops even those that are NaN."""

    def freeze(leaf: Any) -> Any:
        if not (isinstance(leaf, jax.Array) and is_floating(leaf)):
            return leaf
        still = jax.lax.stop_gradient(leaf)
        return still if unless is None else jnp.where(unless, leaf, still)

    return jax.tree.map(freeze, tree)
