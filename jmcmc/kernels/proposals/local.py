"""Proposals that change one or two sites, which are the entries of a position's arrays."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jmcmc.core import noise
from jmcmc.core.arrays import is_floating
from jmcmc.core.code import as_pytree_callable
from jmcmc.core.inputs import require_callable
from jmcmc.core.support import Interval
from jmcmc.core.target import LogDensity, as_target
from jmcmc.kernels.proposals.base import MetropolisState, Proposal, Visit


class Edit(NamedTuple):
    """New values for some sites of one array. Sites count along the flattened array."""

    sites: tuple[Array, ...]
    values: tuple[Array, ...]
    log_correction: ArrayLike = 0.0

    def applied_to(self, leaf: Array) -> Array:
        """A changed copy, which fuses with the density that reads it."""
        numbers = jax.lax.iota(np.int32, leaf.size).reshape(leaf.shape)
        for site, value in zip(self.sites, self.values, strict=True):
            leaf = jnp.where(numbers == site, value, leaf)
        return leaf


def below(word: Array, count: int) -> Array:
    """Uniform on 0, …, count − 1, from a random word, to one part in 2³² / count."""
    return jax.lax.rem(word, np.uint32(count)).astype(np.int32)


def read(leaf: Array, site: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(leaf.ravel(), site, 0, False, allow_negative_indices=False)


def as_index(site: Array, shape: tuple[int, ...]) -> Any:
    """What a user would index with: an integer for a vector, and otherwise a tuple of them."""
    return site if len(shape) == 1 else jnp.unravel_index(site, shape)


class LocalProposal(Proposal):
    """Edits one array of the position, chosen in proportion to its size."""

    change: Callable[..., Any] | None
    """Gives an edit's change in the log density, so that the density need not be evaluated."""

    change_signature: ClassVar[str] = "change(position, index, value)"

    def _take_change(self, change: Callable[..., Any] | None) -> None:
        if change is not None:
            require_callable("change", change, self.change_signature)
        self.change = None if change is None else as_pytree_callable(change)

    @abc.abstractmethod
    def edit(self, words: noise.Seed, leaf: Array, notes: Any) -> Edit:
        """A random edit, from two random words."""

    def change_arguments(self, edit: Edit, shape: tuple[int, ...]) -> tuple[Any, ...]:
        return as_index(edit.sites[0], shape), edit.values[0]

    def propose_state(
        self, key: Array, state: MetropolisState, visit: Visit
    ) -> tuple[MetropolisState, ArrayLike]:
        words = noise.seed_of(key)
        leaves, structure = jax.tree.flatten(state.position)
        notes = jax.tree.leaves(state.notes) or [None] * len(leaves)
        if len(leaves) == 1:
            edit = self.edit(words, leaves[0], notes[0])
            return visit(structure.unflatten([edit.applied_to(leaves[0])])), edit.log_correction
        ends = np.cumsum([leaf.size for leaf in leaves])
        chosen = below(noise.threefry(words, 0, 0)[0], ends[-1])
        log_correction: ArrayLike = 0.0
        for number, (leaf, end) in enumerate(zip(leaves, ends, strict=True)):
            if leaf.size:
                is_chosen = (chosen >= end - leaf.size) & (chosen < end)
                edit = self.edit(words, leaf, notes[number])
                leaves[number] = jnp.where(is_chosen, edit.applied_to(leaf), leaf)
                log_correction = jnp.where(is_chosen, edit.log_correction, log_correction)
        return visit(structure.unflatten(leaves)), log_correction


class SiteProposal(LocalProposal):
    """Gives one site a new value that depends only on its old one."""

    @abc.abstractmethod
    def redraw(self, words: Array, values: Array, notes: Any) -> tuple[Array, ArrayLike]:
        """New values and Hastings corrections, elementwise, from a random word for each."""

    def edit(self, words: noise.Seed, leaf: Array, notes: Any) -> Edit:
        site = below(words[0], leaf.size)
        value, log_correction = self.redraw(words[1], read(leaf, site), notes)
        return Edit((site,), (value,), log_correction)


def are_labels(position: PyTree, count: int) -> Array:
    """Whether every site holds one of 0, …, count − 1. Raises if its dtype cannot hold them all."""
    verdicts = []
    for path, leaf in jax.tree.leaves_with_path(position):
        if np.array(count - 1).astype(leaf.dtype).item() != count - 1:
            raise TypeError(
                f"position{jax.tree_util.keystr(path)} has dtype {leaf.dtype}, which cannot hold "
                f"labels up to {count - 1}. Start from int32."
            )
        label = leaf.astype(np.int32)
        verdicts.append(jnp.all((label == leaf) & (label >= 0) & (label < count)))
    return jnp.stack(verdicts).all()


def check_bounds(logdensity: LogDensity, position: PyTree) -> None:
    supports = as_target(logdensity, position).supports
    for (path, leaf), support in zip(jax.tree.leaves_with_path(position), supports, strict=True):
        if is_floating(leaf) and isinstance(support, Interval):
            raise TypeError(
                f"position{jax.tree_util.keystr(path)} has dtype {leaf.dtype}, so its interval "
                "would leave out both ends. Write integers in the start (1, not 1.0)."
            )
