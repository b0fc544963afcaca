"""Measuring, indexing and searching pytrees."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree


def leading_size(tree: PyTree) -> int:
    """The length of the first axis, which all leaves share."""
    return len(jax.tree.leaves(tree)[0])


def num_scalars(tree: PyTree, leading_axes: int = 0) -> int:
    """In all leaves, not counting their first axes."""
    return sum(math.prod(np.shape(leaf)[leading_axes:]) for leaf in jax.tree.leaves(tree))


def take(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def pooled(draws: PyTree) -> PyTree:
    """Leaves (chains, draws, ...) as one chain after another."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), draws)


def nodes_in(tree: PyTree, kind: Any) -> list[Any]:
    """The outermost nodes that are instances of ``kind``."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def map_nodes(change: Callable[[Any], Any], tree: PyTree, kind: Any) -> PyTree:
    """``tree``, with ``change`` applied to each of those nodes."""
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, kind) else node,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )
