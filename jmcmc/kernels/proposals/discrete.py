"""Proposals for categories, integers and permutations."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jmcmc.core.inputs import as_count
from jmcmc.core.noise import Seed
from jmcmc.kernels.proposals.local import Edit, LocalProposal, SiteProposal, are_labels, below, read
from jmcmc.kernels.requirement import Requirement


class Resample(SiteProposal):
    """Move one site to another of the categories 0, …, num_categories − 1, all equally likely.

    ``change(position, index, value)`` may give the change in log density from that assignment.

    >>> kernel = jmcmc.Metropolis(Resample(3))
    """

    num_categories: int = eqx.field(static=True)

    def __init__(self, num_categories: int, *, change: Callable[..., Any] | None = None) -> None:
        self.num_categories = as_count("num_categories", num_categories, minimum=2)
        self._take_change(change)

    def inspect(self, position: PyTree) -> tuple[PyTree, tuple[Requirement, ...]]:
        message = f"Resample needs every site to start at one of 0, …, {self.num_categories - 1}."
        return None, (Requirement(are_labels(position, self.num_categories), message),)

    def redraw(self, words: Array, values: Array, notes: Any) -> tuple[Array, ArrayLike]:
        other = below(words, self.num_categories - 1)
        return (other + (other >= values)).astype(values.dtype), 0.0


class Step(SiteProposal):
    """Add to one integer, or subtract from it, a whole number from 1 to ``max_step``.

    Declare bounds with ``support=jmcmc.support.interval(lower, upper)``, or by a log density of
    −inf. A step beyond them is rejected, which keeps the ends at their right probabilities.
    ``change`` is as for ``Resample``.

    >>> kernel = jmcmc.Metropolis(Step())
    """

    max_step: int = eqx.field(static=True)

    def __init__(self, max_step: int = 1, *, change: Callable[..., Any] | None = None) -> None:
        self.max_step = as_count("max_step", max_step)
        self._take_change(change)

    def inspect(self, position: PyTree) -> tuple[PyTree, tuple[Requirement, ...]]:
        for path, leaf in jax.tree.leaves_with_path(position):
            if leaf.dtype == bool or np.array(self.max_step).astype(leaf.dtype) != self.max_step:
                raise TypeError(
                    f"position{jax.tree_util.keystr(path)} has dtype {leaf.dtype}, which cannot "
                    f"take steps of {self.max_step}. Start from int32, or for bits use Flip."
                )
        return None, ()

    def redraw(self, words: Array, values: Array, notes: Any) -> tuple[Array, ArrayLike]:
        is_up = words & 1 == 1
        size = (1 + below(words >> 1, self.max_step)).astype(values.dtype)
        moved = jnp.where(is_up, values + size, values - size)
        has_wrapped = (moved > values) != is_up
        return moved, jnp.where(has_wrapped, -jnp.inf, 0.0)


class Swap(LocalProposal):
    """Exchange two entries of a vector, such as a permutation.

    The two are chosen independently. When they coincide the chain stays, and without that it
    could alternate for ever between even and odd permutations. ``change(position, first, second)``
    may give the change in log density from exchanging two different entries.

    >>> kernel = jmcmc.Metropolis(Swap())
    """

    change_signature: ClassVar[str] = "change(position, first, second)"

    def __init__(self, *, change: Callable[..., Any] | None = None) -> None:
        self._take_change(change)

    def inspect(self, position: PyTree) -> tuple[PyTree, tuple[Requirement, ...]]:
        for path, leaf in jax.tree.leaves_with_path(position):
            if leaf.ndim != 1:
                raise ValueError(
                    f"Swap exchanges entries of a vector, but position{jax.tree_util.keystr(path)} "
                    f"has shape {leaf.shape}. To reorder rows, sample a permutation of their "
                    "indices; to move single entries, flatten the array."
                )
        return None, ()

    def edit(self, words: Seed, leaf: Array, notes: Any) -> Edit:
        first, second = below(words[0], leaf.size), below(words[1], leaf.size)
        return Edit((first, second), (read(leaf, second), read(leaf, first)))

    def change_arguments(self, edit: Edit, shape: tuple[int, ...]) -> tuple[Any, ...]:
        return edit.sites
